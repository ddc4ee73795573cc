"""Programs of any number of ops, in three shapes: a deep chain, stacked diamonds and a wide graph."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

Node = tuple[str, list[str], str, int]  # its kind, operands, result and layer


def forward(shape: str, layers: int) -> Iterator[Node]:
    """Four ops and a weight for each layer. The last result is `h{layers}`."""
    for i in range(layers):
        before, weight, after = f"h{i}", f"w{i}", f"h{i + 1}"
        yield "matmul", ["h0" if shape == "wide" else before, weight], f"a{i}", i
        yield "tanh", [f"a{i}"], f"b{i}", i
        yield "sin", [f"a{i}" if shape == "diamonds" else f"b{i}"], f"c{i}", i
        other = {"chain": "h0", "diamonds": f"b{i}", "wide": before}[shape]
        yield "add", [f"c{i}", other], after, i


def write_step(path: Path, shape: str, ops: int) -> None:
    """A training step in graphopt JSON, with as much on a line as the PyTorch bridge writes."""
    layers = ops // 11
    lines = []

    def add(op: str, operands: list[Any], result: str, layer: int, phase: str, **facts: Any) -> str:
        type_ = "f32[128,128]" if result.startswith("dw") else "f32[512,128]"
        results = [{"name": result, "type": type_}] if result else []
        line: dict[str, Any] = {"op": op, "in": operands, "out": results}
        line |= {
            "scope": f"model.layers.{layer}.mlp",
            "phase": phase,
            "facts": dict(sorted(({"pure": True} | facts).items())),
        }
        lines.append(json.dumps(line | {"source": f"modeling_network.py:{100 + len(op)}"}))
        return result

    nodes = list(forward(shape, layers))
    for kind, operands, result, layer in nodes:
        add(
            f"aten.{kind}.default",
            operands,
            result,
            layer,
            "forward",
            fusion="heavy" if kind == "matmul" else "fusible",
        )
    terms = {f"h{layers}": [add("aten.ones_like.default", [f"h{layers}"], "seed", layers, "backward")]}
    for kind, operands, result, layer in reversed(nodes):
        gradient = (
            add("aten.add.Tensor", terms.pop(result), f"d{result}", layer, "backward")
            if len(terms[result]) > 1 or kind == "add"
            else terms.pop(result)[0]
        )
        for operand in operands:
            if operand != "h0":
                reads = [gradient, *(other for other in operands if other != operand or kind != "matmul")]
                name = f"d{operand}" if operand[0] == "w" else f"d{operand}_{result}"
                term = (
                    gradient
                    if kind == "add"
                    else add(f"aten.{kind}_backward.default", reads, name, layer, "backward")
                )
                terms.setdefault(operand, []).append(term)
    for i in range(layers):
        update = {"gradient": 1, "parameter": 0}
        add(
            "graphopt.sgd.default",
            [f"w{i}", f"dw{i}", "rate", None],
            "",
            i,
            "update",
            writes=[0],
            update=update,
        )
    inputs = [{"name": "h0", "type": "f32[512,128]"}, {"name": "rate", "type": "f64[]"}]
    inputs += [{"name": f"w{i}", "type": "f32[128,128]", "kind": "parameter"} for i in range(layers)]
    header = json.dumps({"format": "graphopt", "version": 1, "inputs": inputs, "outputs": [f"h{layers}"]})
    path.write_text(header[:-1] + ', "ops": [\n' + ",\n".join(lines) + "]}\n")


def write_export(path: Path, shape: str, ops: int) -> None:
    """A forward-only program in PIR JSON."""
    layers = ops // 5
    ids: dict[str, int] = {}

    def value(name: str) -> dict[str, Any]:
        dims = [128, 128] if name[0] == "w" else [512, 128]
        return {
            "%": ids.setdefault(name, len(ids) + 1),
            "TT": {"#": "0.t_dtensor", "D": [{"#": "0.t_f32"}, dims, "NCHW", [], 0]},
        }

    def op(kind: str, operands: list[str], result: str, **attributes: Any) -> str:
        tags = {str: "0.a_str", bool: "0.a_bool"}
        tagged = [{"AT": {"#": tags[type(data)], "D": data}, "N": name} for name, data in attributes.items()]
        flags = [{"AT": {"#": "0.a_array", "D": [{"#": "0.a_bool", "D": False}]}, "N": "stop_gradient"}]
        line = {
            "#": f"1.{kind}",
            "A": tagged,
            "I": [{"%": ids[name]} for name in operands],
            "O": [value(result)],
            "OA": flags,
        }
        return json.dumps(line, separators=(",", ":"))

    weights = [
        {"#": "p", "A": [0, 1, 1, f"w{i}"], "O": value(f"w{i}"), "OA": [1, 0, 1]} for i in range(layers)
    ]
    lines = [
        *(json.dumps(weight, separators=(",", ":")) for weight in weights),
        op("data", [], "h0", name="x"),
    ]
    for kind, operands, result, layer in forward(shape, layers):
        plain = {"transpose_x": False, "transpose_y": False} if kind == "matmul" else {}
        lines.append(op(kind, operands, result, **plain, struct_name=f"/Net/Block_{layer}/"))
    lines.append(op("fetch", [f"h{layers}"], "fetched", name="y"))
    block = '{"#":"block_0","args":[],"ops":[' + ",".join(lines) + "]}"
    version = '"base_code":{"magic":"pir","trainable":true,"version":4}'
    path.write_text("{" + version + ',"program":{"regions":[{"#":"region_0","blocks":[' + block + "]}]}}")
