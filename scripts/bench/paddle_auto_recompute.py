"""Compare auto-recompute with Paddle's own auto_recompute on one decomposed program, in one run.

    scripts/bench/run paddle_auto_recompute

The program is the forward and backward pass of testdata's transformer, in Paddle's primitive ops.
"""

import tempfile
import time
from pathlib import Path

import numpy as np
import paddle
from paddle.decomposition import auto_recompute

import graphopt
import graphopt.paddle
from paddle_decomposed import PIPELINES, decomposed
from paddle_memory import MIB, working_peaks


def main() -> None:
    paddle.enable_static()
    joint = decomposed()
    batch = {name: np.random.default_rng(0).integers(512, size=(8, 128)) for name in "xy"}
    with tempfile.TemporaryDirectory() as folder:
        state = Path(folder, "original")
        original = joint.save(state)
        before = graphopt.stats(original)
        print(f"{before['ops']['total']} ops\n")
        print("| Planner | Measured peak, MiB | Predicted | Modelled time | Planning, s | Proof |")
        print("|---|---|---|---|---|---|")

        def report(planner: str, path: Path, seconds: float) -> None:
            stats = graphopt.stats(path)
            measured = min(working_peaks(graphopt.paddle.load(path, state), batch, 2))
            cells = [
                f"{measured / MIB:.1f}",
                f"{stats['peak_bytes'] / MIB:.1f}",
                f"{stats['seconds'] / before['seconds'] - 1:+.1%}",
            ]
            print(
                "|",
                " | ".join([planner, *cells, f"{seconds:.2f}", graphopt.verify(original, path)["verdict"]]),
                "|",
                flush=True,
            )

        report("none", original, 0)
        joint = decomposed()
        start = time.perf_counter()
        auto_recompute(
            joint.program, joint.inputs, [joint.loss], [], joint.forward_ops - 1, joint.forward_ops
        )
        seconds = time.perf_counter() - start
        report("Paddle's `auto_recompute`", joint.save(Path(folder, "paddle")), seconds)
        for passes in PIPELINES:
            start = time.perf_counter()
            graphopt.rewrite(original, Path(folder, "ours.json"), passes)
            report(f"`{passes}`", Path(folder, "ours.json"), time.perf_counter() - start)


if __name__ == "__main__":
    main()
