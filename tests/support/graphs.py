"""Small programs in graphopt JSON, written op by op."""

import json
from pathlib import Path
from typing import Any

Json = dict[str, Any]


class Graph:
    """New values are on the GPU `gpu`."""

    def __init__(self, **dims: int) -> None:
        self.dims, self.gpu = dims, 0
        self.inputs: list[Json] = []
        self.ops: list[Json] = []
        self.outputs: list[str] = []

    def _value(self, name: str, type_text: str) -> Json:
        return {"name": name, "type": type_text} | ({"gpu": self.gpu} if self.gpu else {})

    def input(self, name: str, type_text: str, kind: str = "data") -> str:
        self.inputs.append(self._value(name, type_text) | {"kind": kind})
        return name

    def add(
        self, op: str, operands: list[str], type_text: str, attrs: Json | None = None, **facts: Any
    ) -> str:
        name = f"v{len(self.ops)}"
        keys = {"op": op, "in": operands, "out": [self._value(name, type_text)]}
        self.ops.append(keys | {"attrs": attrs or {}, "facts": {"pure": True} | facts})
        return name

    def write(self, path: Path) -> Path:
        header = {"format": "graphopt", "version": 1, "dims": self.dims}
        path.write_text(
            json.dumps(header | {"inputs": self.inputs, "ops": self.ops, "outputs": self.outputs})
        )
        return path


def chain(*stages: tuple[int, str], **dims: int) -> Graph:
    """A training step. Each GPU in turn has so many layers, whose activations have this type."""
    graph, saved = Graph(**dims), []
    value = graph.input("x", stages[0][1])
    for graph.gpu, (layers, type_text) in enumerate(stages):
        for _ in range(layers):
            value = graph.add("acme.layer", [value], type_text, seconds=1e-3)
            saved.append((graph.gpu, value, type_text))
    for graph.gpu, activation, type_text in reversed(saved):
        value = graph.add("acme.layer_grad", [value, activation], type_text, seconds=2e-3, gradient=True)
    graph.outputs = [value]
    return graph


def wide_blocks(gpus: int, rows: str = "1024", **dims: int) -> Graph:
    """On each GPU, a block that is far wider inside than out, and a mean. Only tiles lower its peak."""
    graph = Graph(**dims)
    narrow, wide = f"f32[{rows},16]", f"f32[{rows},1024]"
    value = graph.input("x", narrow)
    for graph.gpu in range(gpus):
        if graph.gpu > 0:
            value = graph.add("aten._to_copy.default", [value], narrow, copy=True)
        up = graph.input(f"up{graph.gpu}", "f32[16,1024]", "parameter")
        down = graph.input(f"down{graph.gpu}", "f32[1024,16]", "parameter")
        inner = graph.add("aten.relu.default", [graph.add("aten.mm.default", [value, up], wide)], wide)
        graph.outputs.append(
            graph.add("aten.mean.default" if not dims else "aten.sum.default", [inner], "f32[]")
        )
        value = graph.add("aten.mm.default", [inner, down], narrow)
    graph.outputs.append(value)
    return graph
