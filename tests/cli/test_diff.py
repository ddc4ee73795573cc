"""`diff`, on rewrites and on two versions of a model."""

import json
import os
import pty
import random
import subprocess

import pytest

from graphopt._core.executable import find_program
from hostile import NASTY


def layered(layers=6, activation="relu", width=8, scope="net", after_sum=False):
    inputs, ops = [{"name": "x", "type": f"f32[4,{width}]"}], []

    def add(op, operands, layer, **attrs):
        out = [{"name": f"v{len(ops)}", "type": f"f32[4,{width}]"}]
        where = f"{scope}.h.{layer}"
        ops.append(
            {
                "op": f"aten.{op}.default",
                "in": operands,
                "out": out,
                "attrs": attrs,
                "scope": where,
                "facts": {"pure": True},
            }
        )
        return out[0]["name"]

    x = "x"
    for layer in range(layers):
        inputs.append({"name": f"w{layer}", "type": f"f32[{width},{width}]", "kind": "parameter"})
        left, right = (
            add(activation, [add("mm", [x, f"w{layer}"], layer)], layer),
            add("softmax", [x], layer, dim=1),
        )
        x = add("sub", [left, right], layer)
        x = add("tanh", [x], layer) if after_sum else x
    return {"format": "graphopt", "version": 1, "inputs": inputs, "ops": ops, "outputs": [x]}


def compare(tool, a, b, *flags, status=1):
    for name, program in (("a.json", a), ("b.json", b)):
        (tool.folder / name).write_text(json.dumps(program))
    return tool("diff", "a.json", "b.json", *flags, status=status).stdout


def changes(tool, a, b):
    return [(op["change"], op["op"].split(".")[1]) for op in json.loads(compare(tool, a, b, "--json"))["ops"]]


def renamed_and_shuffled(program, seed):
    text = json.dumps(program)
    for value in program["inputs"] + [value for op in program["ops"] for value in op.get("out", [])]:
        text = text.replace(json.dumps(value["name"]), json.dumps("new_" + value["name"][::-1]))
    program = json.loads(text)
    waiting, program["ops"], known = program["ops"], [], {value["name"] for value in program["inputs"]}
    choose = random.Random(seed).choice
    while waiting:
        op = choose([op for op in waiting if known.issuperset(op["in"])])
        waiting.remove(op)
        program["ops"].append(op)
        known.update(value["name"] for value in op["out"])
    return program


@pytest.mark.parametrize("seed", range(3))
def test_names_and_order_are_no_difference(tool, seed):
    assert "no structural difference" in compare(
        tool, layered(), renamed_and_shuffled(layered(), seed), status=0
    )


def test_a_reorder_that_moves_the_peak_is_noted(tool):
    def program(order):
        ops = {f"big{i}": ("exp" if i else "sin", "x", "f32[1000]") for i in range(2)}
        ops |= {f"sum{i}": ("sum", f"big{i}", "f32[]") for i in range(2)}
        lines = [
            {
                "op": ops[n][0],
                "in": [ops[n][1]],
                "out": [{"name": n, "type": ops[n][2]}],
                "facts": {"pure": True},
            }
            for n in order.split()
        ]
        return layered(0) | {"ops": lines, "outputs": ["sum0", "sum1"]}

    text = compare(tool, program("big0 big1 sum0 sum1"), program("big0 sum0 big1 sum1"), status=0)
    assert "reordered, which moves the peak" in text


def test_the_order_of_effects_is_a_difference(tool):
    def program(order):
        ops = [{"op": name, "in": ["x"], "facts": {"collective": True}} for name in order]
        return layered(0) | {"ops": ops}

    assert "the same ops, but" in compare(tool, program("ab"), program("ba"))


def test_an_inserted_op_leaves_its_neighbours_unchanged(tool):
    assert changes(tool, layered(), layered(after_sum=True)) == [("added", "tanh")] * 6
    assert changes(tool, layered(after_sum=True), layered()) == [("removed", "tanh")] * 6


def test_unbound_sizes_are_called_lower_bounds(tool):
    a, b = (json.loads(json.dumps(layered(n)).replace("[4,", "[n,")) for n in (1, 2))
    assert "lower bounds; bind n as in --dim n=32" in compare(tool, a, b)
    assert "lower bounds" not in compare(tool, a, b, "--dim=n=4")


def test_one_change_is_one_line(tool):
    swapped, retuned = layered(), layered()
    swapped["ops"][7]["in"].reverse()
    retuned["ops"][6]["attrs"]["dim"] = 0
    assert changes(tool, layered(), swapped) == [("changed", "sub")]
    assert changes(tool, layered(), retuned) == [("changed", "softmax")]
    assert "net.h.1: softmax: dim 1 -> 0" in compare(tool, layered(), retuned)
    lines = compare(tool, layered(), retuned, "--format=unified").splitlines()[2:]
    assert [line[0] for line in lines] == [*" " * 6, "-", "+", *" " * 17]


def test_two_versions_of_a_model(tool):
    assert changes(tool, layered(), layered(7)) == [("added", op) for op in ("mm", "relu", "softmax", "sub")]
    assert changes(tool, layered(7), layered()) == [
        ("removed", op) for op in ("mm", "relu", "softmax", "sub")
    ]
    assert set(changes(tool, layered(), layered(activation="gelu"))) == {
        ("added", "gelu"),
        ("removed", "relu"),
        ("changed", "sub"),
    }
    assert {change for change, _ in changes(tool, layered(), layered(width=16))} == {"changed"}
    assert "  net.h.* x6: gelu x6\n" in compare(tool, layered(), layered(activation="gelu"))
    compare(tool, layered(), layered(scope="renamed"), status=0)


@pytest.fixture
def rewritten(tool, testdata):
    source = testdata / "paddle" / "transformer.json"
    tool.rewrite("recompute,offload,dgc{nranks=4 rampup_begin_step=2}", source)
    return source, "out.json"


def test_a_large_rewrite_reads_on_one_screen(tool, rewritten):
    text = tool("diff", *rewritten, status=1).stdout
    assert len(tool.ops()) > 5000
    assert len(text.splitlines()) <= 32
    headings = [
        line.split(":")[0]
        for line in text.splitlines()
        if line.endswith(("ops", "iB")) and ": " in line and line[0] != " "
    ]
    assert headings == ["recomputed", "offloaded", "compressed"]
    assert "TransformerEncoderLayer" in text
    assert all(figure in text for figure in ("peak memory", "modelled time", "host traffic", "collectives"))
    report = tool.json("diff", *rewritten, status=1)
    recomputed = {op["b"] for op in report["ops"] if op["change"] == "recomputed"}
    assert recomputed >= {op["index"] for op in tool.clones()}
    tool("diff", "out.json", "out.json")


def test_dot_is_limited_to_a_scope(tool, rewritten):
    graph = tool(
        "diff", *rewritten, "--format=dot", "--scope=TransformerEncoderLayer_3/MultiHeadAttention", status=1
    ).stdout
    plain = subprocess.run(["dot", "-Tplain"], input=graph, capture_output=True, text=True, check=True).stdout
    assert 20 < plain.count("\nnode ") < 300
    assert "lightblue" in plain
    assert "matches no scope" in tool("diff", *rewritten, "--scope=Nothing", status=2).stderr


def test_names_stay_text(tool):
    a, b = layered(1, scope=NASTY), layered(1, activation=NASTY, scope=NASTY)
    for form in ("text", "unified", "markdown", "dot"):
        assert not {"\x1b", "\x9b"} & set(compare(tool, a, b, f"--format={form}"))
    for words in (
        ["stats", "b.json"],
        ["print", "b.json"],
        ["verify", "a.json", "b.json"],
        ["run", "b.json"],
    ):
        done = subprocess.run([find_program(), *words], cwd=tool.folder, capture_output=True, text=True)
        assert "\\x1b[2J\\x9b" in done.stdout + done.stderr
    rows = [line for line in compare(tool, a, b, "--format=markdown").splitlines() if "script" in line]
    assert rows
    assert all(row.replace("\\\\", "").replace("\\|", "").count("|") == 7 and "\\<img" in row for row in rows)
    graph = compare(tool, a, b, "--format=dot")
    picture = subprocess.run(["dot", "-Tsvg"], input=graph, capture_output=True, text=True, check=True).stdout
    assert "&lt;img src=x" in picture
    assert "<img" not in picture


@pytest.mark.parametrize(("environment", "is_coloured"), [({}, True), ({"NO_COLOR": "1"}, False)])
def test_colour_on_a_terminal(tool, environment, is_coloured):
    assert "\x1b" not in compare(tool, layered(), layered(7))
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "NO_COLOR": ""} | environment
    subprocess.run(
        [find_program(), "diff", "a.json", "b.json"], cwd=tool.folder, stdout=theirs, env=environment
    )
    assert (b"\x1b[32madded" in os.read(ours, 4096)) == is_coloured


@pytest.mark.parametrize(("key", "values"), [("constant", ("AAAA", "AAAB")), ("parameter", ("w0", "w1"))])
def test_what_an_input_is_bound_to_is_compared(tool, key, values):
    a, b = layered(), layered()
    a["inputs"][1][key], b["inputs"][1][key] = values
    assert f"1 input changed: the {key} of w0" in compare(tool, a, b)
    assert f"input 'w0' has another '{key}'" in tool("verify", "a.json", "b.json", status=1).stdout
    renamed = compare(tool, a, renamed_and_shuffled(b, 0), status=1 if key == "constant" else 0)
    assert ("  proved to be the same, with renamed inputs" in renamed) == (key == "parameter")


def test_whose_gradient_an_output_is_is_compared(tool):
    a = layered() | {"outputs": ["v23", "v0", "v4"], "torch": {"gradients": ["w0", "w1"]}}
    assert "results        different" in compare(tool, a, a | {"torch": {"gradients": ["w1", "w0"]}})
    assert "output 1 is the gradient of 'w0' in A" in tool("verify", "a.json", "b.json", status=1).stdout
    compare(tool, a, renamed_and_shuffled(a, 0), status=0)


def test_an_inputs_kind_and_a_results_keys_are_compared(tool):
    b = layered()
    b["inputs"][1]["kind"] = "state"
    assert "w0 parameter -> state" in compare(tool, layered(), b)
    b = layered()
    b["ops"][0]["out"][0]["at"] = [1]
    assert "results        different" in compare(tool, layered(), b)
