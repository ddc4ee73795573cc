"""Shape inference, held to the shapes that stock Paddle computes."""

import json

import numpy as np
import paddle
import pytest
from paddle.base.core import serialize_pir_program

import paddle_op_cases
import paddle_shape_cases
from paddle_op_cases import program_of
from pir import NewPir, Pir

WITH_GRADIENTS = paddle_op_cases.WITH_GRADIENTS | paddle_shape_cases.WITH_GRADIENTS
CASES = paddle_op_cases.CASES | paddle_shape_cases.FORWARD_ONLY | WITH_GRADIENTS


def real_shapes(program, shapes, values):
    feed = {
        f"x{i}": np.random.default_rng(i).uniform(0.1, 1, shape).astype("f") for i, shape in enumerate(shapes)
    }
    if any(op.name() == "pd_op.rnn" for op in program.global_block().ops):
        feed["state"] = np.zeros(1, "uint8")
    paddle.enable_static()
    try:
        with paddle.static.scope_guard(paddle.static.Scope()):
            results = paddle.static.Executor().run(program, feed, values)
            return [None if each is None else list(each.shape) for each in results]
    finally:
        paddle.disable_static()


def tensor_types(spelt):
    if spelt["#"] == "0.t_vec":
        return [found for member in spelt["D"] for found in tensor_types(member)]
    return [spelt["D"]] if spelt["#"] == "0.t_dtensor" else []


def make_dynamic(path):
    """Opens each dimension above 1 in a file. Returns the flags that bind those of its inputs."""
    pir, flags = Pir(path), []
    for op in pir.ops:
        is_input = op["#"] == "1.data"
        for found in (
            (each for result in op["O"] for each in tensor_types(result["TT"])) if op["#"] != "p" else ()
        ):
            name = next(each["AT"]["D"] for each in op["A"] if each["N"] == "name") if is_input else None
            flags += [
                f"--dim={name}.{axis}={size}" for axis, size in enumerate(found[1]) if is_input and size > 1
            ]
            if is_input or any(operand["%"] for operand in op["I"]):
                found[1] = [-1 if size > 1 else size for size in found[1]]
    pir.write(path)
    return flags


def dims_of(text):
    return json.loads(text[text.index("[") :].replace("?", "-1"))


def inferred_and_real(tool, program, shapes):
    """For the first result of each op that gives a tensor: the op, and both shapes."""
    serialize_pir_program(program, str(tool.folder / "in.json"))
    ops = list(program.global_block().ops)
    inferred = tool.json("print", "in.json", *make_dynamic(tool.folder / "in.json"))["ops"]
    judged = [each for each in inferred if each["out"] and each["out"][0]["type"][0] in "fibuc"]
    judged = [each for each in judged if each["op"] != "builtin.split"]  # einsum's cache has a wrong type
    real = real_shapes(program, shapes, [ops[each["index"]].result(0) for each in judged])
    found = [dims_of(each["out"][0].get("bound_type", each["out"][0]["type"])) for each in judged]
    triples = zip([each["op"] for each in judged], found, real, strict=True)
    return [each for each in triples if each[2] is not None]  # Paddle has not allocated it


def assert_as_declared(tool, path):
    """Every result has the type that Paddle has written for it, and none lacks a bound."""
    declared = tool.json("print", path)["ops"]
    Pir(path).write(tool.folder / "open.json")
    flags = make_dynamic(tool.folder / "open.json")
    inferred = tool.json("print", "open.json", *flags)["ops"]
    assert [
        (op["op"], found.get("bound_type"), wanted["type"])
        for op, twin in zip(inferred, declared, strict=True)
        for found, wanted in zip(op["out"], twin["out"], strict=True)
        if "?" not in wanted["type"] and found["bytes"] != wanted["bytes"]
    ] == []
    assert tool.json("stats", "open.json", *flags)["unbounded_ops"] == []


@pytest.mark.parametrize("name", CASES)
def test_each_op_has_paddles_shape(tool, name):
    function, *shapes = CASES[name]
    program = program_of(function, shapes, name in WITH_GRADIENTS)
    serialize_pir_program(program, str(tool.folder / "static.json"))
    assert_as_declared(tool, tool.folder / "static.json")
    compared = inferred_and_real(tool, program, shapes)
    assert compared and [each for each in compared if each[1] != each[2]] == []


@pytest.mark.parametrize("name", paddle_shape_cases.NOT_RUN)
def test_an_op_that_does_not_run_here_has_the_shape_that_paddle_declares(tool, name):
    function, *shapes = paddle_shape_cases.NOT_RUN[name]
    serialize_pir_program(program_of(function, shapes, False), str(tool.folder / "static.json"))
    assert_as_declared(tool, tool.folder / "static.json")


@pytest.mark.parametrize("name", ["mlp", "resnet", "transformer"])
def test_a_whole_step_has_paddles_shapes(tool, testdata, name):
    assert_as_declared(tool, testdata / "paddle" / f"{name}.json")


@pytest.mark.parametrize("name", paddle_shape_cases.BOUNDED)
def test_a_size_that_depends_on_data_is_taken_at_its_largest(tool, name):
    program = program_of(paddle_shape_cases.BOUNDED[name], [(5, 7)], False)
    assert [each for each in inferred_and_real(tool, program, [(5, 7)]) if each[1] != each[2]] == []


def test_peak_formulas_hold_at_other_sizes(tool):
    def attend(x):
        rows, length = paddle.shape(x)[0], paddle.shape(x)[1]
        q, k = paddle.split(x[:, 1:], 2, -1)
        return (
            paddle.bmm(q, k.transpose([0, 2, 1])).tanh().reshape([rows, -1]).sum()
            + paddle.ones([length // 2]).sum()
        )

    serialize_pir_program(program_of(attend, [(-1, -1, 8)], True), str(tool.folder / "in.json"))
    report = tool.json("in.json", "out.json", "--dim=batch=2,x0.1=16", "--peak-formulas")
    sizes = {"batch": 3, "x0.1": 101}
    sums = report["after"]["peak_formulas"]["total"]
    bound = max(
        sum(size * np.prod([sizes[name] for name in names]) for size, names in terms) for terms in sums
    )
    assert bound == pytest.approx(
        tool.json("stats", "in.json", "--dim=batch=3,x0.1=101")["peak_bytes"], abs=8
    )


def test_a_size_with_no_bound_is_named_and_passes_no_limit(tool):
    program = NewPir()
    (counts,) = program.add("acme_counts", [program.data("x", [8])], [("f32", [-1])], {})
    (result,) = program.add("tanh", [counts], [("f32", [-1])], {})
    program.add("fetch", [result], [("f32", [-1])], {"name": "y", "col": 0})
    program.write(tool.folder / "in.json")
    assert tool.json("stats", "in.json")["unbounded_ops"] == ["op 1 (pd_op.acme_counts)"]
    for words in (
        ["stats", "in.json"],
        ["diff", "in.json", "in.json"],
        ["in.json", "out.json", "--report=page.html"],
    ):
        assert "no bound is known for the memory of op 1" in tool(*words).stdout
        assert "acme_counts" in tool.json(*words, "--max-peak=1GiB", status=4)["error"]["message"]
    tool("in.json", "out.json", "--report=page.html")
    assert "no bound is known" in (tool.folder / "page.html").read_text()
    tool("--passes=fit{budget=1GiB}", "in.json", "out.json", status=4)
    tool("stats", "in.json", "--max-peak=1", status=1)


def test_a_reshape_by_two_open_sizes_is_not_taken_for_empty(tool):
    program = program_of(lambda x: x.reshape([-1, x.sum().astype("int64")]).tanh(), [(5, 7)], False)
    serialize_pir_program(program, str(tool.folder / "in.json"))
    (place,) = tool.json("stats", "in.json")["unbounded_ops"]
    assert "pd_op.reshape" in place


def test_a_length_that_paddle_wrongly_declares_as_one_is_inferred(tool):
    peaks = []
    for rows in (-1, 512):
        program = program_of(lambda x, w: (x @ w).tanh().sum(), [(rows, 3, 8), (1, 8, 64)], True)
        serialize_pir_program(program, str(tool.folder / "in.json"))
        peaks.append(tool.json("stats", "in.json", *["--dim=batch=512"] * (rows < 0))["peak_bytes"])
    assert peaks[0] >= peaks[1] >= 2 * 512 * 3 * 64 * 4
