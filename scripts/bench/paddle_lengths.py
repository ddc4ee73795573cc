"""Thirty steps of a small Llama over 25 lengths under `graphopt.paddle.fit`, against eager mode's time.

All of it counts: tracing, planning with an empty cache, and the optimizer.
"""

import argparse
import os
import random
import time
from collections.abc import Sequence

import numpy as np
import paddle

import graphopt.paddle
from paddle_llama import Llama

WORDS, WIDTH, DEPTH, BATCH = 1024, 128, 4, 4
LENGTHS, STEPS = range(32, 132, 4), 30


def build() -> Llama:
    paddle.seed(0)
    return Llama(WORDS, WIDTH, DEPTH)


def train(layer: Llama, lengths: Sequence[int]) -> tuple[float, list[float]]:
    """The seconds, and the losses."""
    optimizer, losses = paddle.optimizer.AdamW(1e-3, parameters=layer.parameters()), []
    start = time.perf_counter()
    for length in lengths:
        loss = layer(paddle.randint(WORDS, shape=[BATCH, length]))
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        losses.append(loss.item())
    return time.perf_counter() - start, losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--budget", default="60%")
    parser.add_argument("--orders", nargs="+", default=["shuffled", "rising"], choices=["shuffled", "rising"])
    arguments = parser.parse_args()
    os.environ["GRAPHOPT_CACHE"] = ""
    chance = random.Random(0)
    lengths = [*LENGTHS, *chance.sample(LENGTHS, STEPS - len(LENGTHS))]
    chance.shuffle(lengths)
    train(build(), lengths[:2])  # Paddle's own start is no part of either time
    print("| Lengths | Eager | Fitted | Ratio | Plans | Largest step |\n|---|---|---|---|---|---|")
    for order in arguments.orders:
        ordered = sorted(lengths) if order == "rising" else lengths
        eager, expected = train(build(), ordered)
        layer = graphopt.paddle.fit(build(), arguments.budget, quiet=True)
        fitted, losses = train(layer, ordered)
        np.testing.assert_allclose(losses, expected, rtol=1e-4)
        report = graphopt.paddle.report(layer)
        print(
            f"| {order} | {eager:.1f} s | {fitted:.1f} s | {fitted / eager:.1f} | {report.plans_made} | "
            f"{report.line()} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
