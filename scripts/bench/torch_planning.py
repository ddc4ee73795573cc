"""Time graphopt beside PyTorch's partitioner on one large joint graph, in one run.

    scripts/bench/run torch_planning

The model has the shape of Llama-65B, on fake tensors. Peaks are by PyTorch's MemTracker.
"""

import gc
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch import config, partitioners
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed._tools.mem_tracker import MemTracker
from torch.fx._lazy_graph_module import _make_graph_module
from torch.fx.graph import _BoxedCodeGen

import graphopt.torch
from graphopt._core.executable import find_program
from torch_models import llama_80

Halves = tuple[fx.GraphModule, fx.GraphModule]
ROUNDS = 3


class Finished(Exception):
    pass


def timed(work: Callable[[], Any]) -> tuple[float, Any]:
    gc.collect()
    start = time.perf_counter()
    result = work()
    return time.perf_counter() - start, result


def peak_of(halves: Halves) -> int:
    """Runs both halves, and lets the backward one free what the forward one saved."""
    forward, backward = halves
    inputs = [node.meta["val"] for node in forward.graph.find_nodes(op="placeholder")]
    backward.graph.set_codegen(_BoxedCodeGen())
    backward.recompile()
    tracker = MemTracker()
    tracker.track_external(*inputs)
    resident = tracker.get_tracker_snapshot()[torch.device("cpu")]["Total"]
    with inputs[0].fake_mode, torch.no_grad(), tracker:
        loss, *saved = forward(*inputs)
        saved.append(torch.ones_like(loss))
        backward.forward(saved)
    return int(tracker.get_tracker_snapshot("peak")[torch.device("cpu")]["Total"] - resident)


def compare(joint: fx.GraphModule, inputs: Any, **settings: Any) -> None:
    def run(partitioner: Callable[..., Halves]) -> tuple[float, Halves]:
        graph = fx.Graph()
        graph.output(graph.graph_copy(joint.graph, {})).meta = joint.graph.output_node().meta
        return timed(partial(partitioner, _make_graph_module(joint, graph), inputs, **settings))

    def race(name: str, budget: float, passes: Callable[[int], str]) -> None:
        theirs, bridge, program = [], [], []
        for _ in range(ROUNDS):
            with config.patch(activation_memory_budget=budget):
                seconds, halves = run(partitioners.min_cut_rematerialization_partition)
            theirs.append(seconds)
            peak = peak_of(halves)
            seconds, halves = run(graphopt.torch.Partitioner(passes(peak)))
            bridge.append(seconds)
            command = [
                find_program(),
                f"--passes={passes(peak)}",
                f"{folder}/graph0.in.json",
                f"{folder}/out.json",
            ]
            program += [
                timed(partial(subprocess.run, command, check=True, capture_output=True))[0] for _ in range(5)
            ]
        their, our = statistics.median(theirs), statistics.median(program)
        print(
            f"| {name} | {their:.2f} s | {peak / 2**30:.0f} GiB | `{passes(peak)}` | {our:.3f} s | "
            f"{statistics.median(bridge):.2f} s | {their / statistics.median(bridge):.1f}x | "
            f"{peak_of(halves) / 2**30:.0f} GiB |",
            flush=True,
        )

    with tempfile.TemporaryDirectory() as folder:
        run(graphopt.torch.Partitioner("", save=Path(folder)))
        gc.freeze()  # or each collection would walk the traced model
        print(f"{len(joint.graph.nodes)} nodes")
        print(
            "| PyTorch | Time | Peak | graphopt | Process | With the bridge | Faster by | Peak |\n"
            + "|---" * 8
            + "|"
        )
        race("min-cut", 1.0, lambda _: "auto-recompute")
        race("budget 0.3", 0.3, lambda peak: f"fit{{budget={peak}}}")
    raise Finished


def main() -> None:
    backend = aot_autograd(fw_compiler=lambda graph, _: graph, partition_fn=compare)
    with FakeTensorMode(allow_non_fake_inputs=True):
        model, make_batch = llama_80()
        try:
            torch.compile(model, backend=backend, fullgraph=True, dynamic=False)(**make_batch())
        except torch._dynamo.exc.BackendCompilerFailed as failure:
            if not isinstance(failure.inner_exception, Finished):
                raise


if __name__ == "__main__":
    main()
