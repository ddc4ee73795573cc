"""Compare auto-recompute with Paddle's own auto_recompute on one decomposed program, in one run.

    .venv/bin/python scripts/paddle_auto_recompute.py

The program is the forward and backward pass of testdata's transformer, in Paddle's primitive ops.
"""

import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import paddle
from paddle.autograd.ir_backward import grad
from paddle.base import core
from paddle.decomposition import auto_recompute, decompose
from paddle.pir import Value

import graphopt
import graphopt.paddle
import paddle_models
from paddle_peak import MIB, working_peaks

PIPELINES = [
    "auto-recompute{policy=fusion}",
    "auto-recompute{policy=fusion aggressive}",
    "auto-recompute{max_overhead=10%}",
    "auto-recompute",
]


@dataclass
class Joint:
    program: paddle.static.Program
    scope: paddle.static.Scope
    inputs: list[Value]
    loss: Value
    gradients: list[Value]
    forward_ops: int

    def save(self, prefix: Path) -> Path:
        fetch = {"loss": self.loss} | {f"gradient_{i}": gradient for i, gradient in enumerate(self.gradients)}
        return graphopt.paddle.save_program(prefix, self.program, fetch, self.scope)


def decomposed(depth: int = 12, batch: int = 8, length: int = 128) -> Joint:
    """Call it in static mode."""
    main, startup, scope = paddle.static.Program(), paddle.static.Program(), paddle.static.Scope()
    paddle.seed(0)
    core._set_prim_all_enabled(True)
    try:
        with paddle.static.program_guard(main, startup), paddle.utils.unique_name.guard():
            layer = paddle_models.Transformer(512, length, 128, depth)
            x, y = (paddle.static.data(name, [batch, length], "int64") for name in "xy")
            (loss,) = decompose(main, [paddle.nn.functional.cross_entropy(layer(x), y)])
            forward_ops = len(main.global_block().ops)
            gradients = grad(loss, layer.parameters())
    finally:
        core._set_prim_all_enabled(False)
    paddle.static.Executor().run(startup, scope=scope)
    return Joint(main, scope, [x, y, *layer.parameters()], loss, gradients, forward_ops)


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
