"""A file's declared facts cannot hide what an ATen op does."""

import json

import pytest


def op(name, operands, result, attrs=None, **facts):
    results = [{"name": result, "type": "f32[64]"}] if result else []
    return {
        "op": f"aten.{name}",
        "in": [*operands],
        "out": results,
        "attrs": attrs or {},
        "facts": {"pure": True} | facts,
    }


def write(path, *ops):
    inputs = [{"name": name, "type": "f32[64]"} for name in "xy"]
    path.write_text(
        json.dumps({"format": "graphopt", "version": 1, "inputs": inputs, "ops": ops, "outputs": ["z"]})
    )
    return path


START = [op("sin.default", "x", "a"), op("cos.default", "y", "b")]
SUM = op("add.Tensor", "ab", "z")
WRITE_THROUGH_V = op("neg_.default", "v", None, writes=[0])

HIDDEN = {
    "in place": [op("mul_.Tensor", "ab", "n")],
    "in place, with no kernel here": [op("lgamma_.default", "a", "n")],
    "in place, with no result": [op("copy_.default", "ab", None)],
    "an augmented assignment": [op("__ilshift__.Tensor", "ab", "n")],
    "an out overload": [op("acos.out", "yb", "n")],
    "a later member of a list": [
        op("_foreach_neg_.default", ["n", "b"], None, {"self": [{}, {}]}, writes=[0])
    ],
    "running statistics": [op("_native_batch_norm_legit.default", ["x", None, None, "a", "b"], "n")],
    "a view": [op("view.default", "a", "v", {"size": [64]}), WRITE_THROUGH_V],
    "a view with no kernel here": [op("as_strided.default", "a", "v"), WRITE_THROUGH_V],
    "a view of the wrong operand": [
        op("view_as.default", "an", "v", views=[{"result": 0, "operand": 1}]),
        WRITE_THROUGH_V,
    ],
    "a draw": [op("rand_like.default", "a", "n")],
}


@pytest.mark.parametrize("case", HIDDEN)
def test_a_hidden_effect_is_not_proved_harmless(tool, case):
    before = write(tool.folder / "a.json", *START, SUM)
    spare = (
        []
        if any(out["name"] == "n" for each in HIDDEN[case] for out in each["out"])
        else [op("exp.default", "x", "n")]
    )
    assert (
        tool.json(
            "verify", before, write(tool.folder / "b.json", *START, *spare, *HIDDEN[case], SUM), status=1
        )["verdict"]
        == "different"
    )


@pytest.mark.parametrize("name", ["mul.Tensor", "__and__.Tensor", "view_copy.default"])
def test_an_op_with_a_similar_name_stays_harmless(tool, name):
    before = write(tool.folder / "a.json", *START, SUM)
    tool("verify", before, write(tool.folder / "b.json", *START, op(name, "ab", "v"), WRITE_THROUGH_V, SUM))


def test_a_hidden_write_survives_dce_and_the_file_is_unchanged(tool):
    tool(write(tool.folder / "in.json", *START, op("mul_.Tensor", "ab", "n"), SUM), "plain.json")
    tool.rewrite("dce", "plain.json")
    text = (tool.folder / "out.json").read_text()
    assert text == (tool.folder / "plain.json").read_text()
    assert "aten.mul_.Tensor" in text
    assert "writes" not in text


def test_an_op_without_a_kernel_does_not_run_as_the_copy_that_it_claims_to_be(tool):
    done = tool(
        "run",
        write(tool.folder / "in.json", op("digamma.default", "x", "z", copy=True)),
        "--device=cpu",
        status=4,
    )
    assert "aten.digamma.default" in done.stderr
