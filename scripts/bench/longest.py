"""The longest sequence that fits an 80 GiB card: eager, with checkpointing, with the best manual recipe, and
graphopt.

    scripts/bench/run longest [--models llama-1b ...]

Nothing runs: all four are metered on fake tensors, by step_meter.py. The models are those of
beside_recipes.py, on one sequence, with AdamW's state. Each peak must leave the same share of the card for
the context and the allocator.
"""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch._subclasses.fake_tensor import FakeTensorMode

import graphopt.torch
import recipes
from beside_recipes import MODELS, build
from step_meter import Meter

CARD, USABLE = 80 * 2**30, 0.9
CHUNK = 2048  # tokens in a chunk of the loss, and at least so many in a tile of an MLP
MOST_TILES = 32


def peak_of(step: Callable[[Any], object], net: Any, length: int) -> int:
    ids = torch.zeros(1, length, dtype=torch.long)
    net.zero_grad()
    with Meter() as meter:
        step(ids)
    return int(meter.peak)


def longest(peak: Callable[[int], int], room: int, start: int) -> int:
    """Interpolates until a length fits and is within 2% of the room, and rounds to 1,024."""
    (n0, peak0), n, best = (0, 0), start, 0
    for _ in range(8):
        found = peak(n)
        best = max(best, n) if found <= room else best
        guess = int(n + (room - found) * (n - n0) / (found - peak0)) // 1024 * 1024
        if 0.98 * room <= found <= room or guess in (n, best):
            break
        (n0, peak0), n = (n, found), guess
    return best


def measure(name: str) -> None:
    net = build(name, False).model.net
    trained = sum(parameter.nbytes for parameter in net.parameters() if parameter.requires_grad)
    room = int(USABLE * CARD) - sum(parameter.nbytes for parameter in net.parameters()) - 2 * trained
    layers = len(net.model.layers)

    def by_recipe(choose: Callable[[int], recipes.Recipe], start: int) -> int:
        return longest(
            partial(peak_of, lambda ids: recipes.step(net, choose(ids.shape[1]), ids, ids), net), room, start
        )

    def best_recipe(length: int) -> recipes.Recipe:
        return recipes.Recipe(layers=layers, chunk=CHUNK, mlp=min(MOST_TILES, length // CHUNK))

    eager = by_recipe(lambda _: recipes.Recipe(), 8192)
    checkpointed = by_recipe(lambda _: recipes.Recipe(layers=layers), 2 * eager)
    manual = by_recipe(best_recipe, 4 * checkpointed)
    graphopt.torch.fit(net, "min", quiet=True)
    ours = longest(
        partial(peak_of, lambda ids: net(input_ids=ids, labels=ids).loss.backward(), net), room, manual
    )
    print(f"| {name} | {eager:,} | {checkpointed:,} | {manual:,} | {ours:,} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    print("| Model | Eager | Checkpointing | Best recipe | graphopt |\n" + "|---" * 5 + "|")
    # With real data transformers finds that the sequence is not packed, and builds no mask. Fake data cannot
    # tell it.
    unpacked = mock.patch("transformers.masking_utils.find_packed_sequence_indices", lambda _: None)
    with FakeTensorMode(allow_non_fake_inputs=True), unpacked:
        for name in parser.parse_args().models:
            measure(name)


if __name__ == "__main__":
    main()
