"""The identities that the proof derives, assumes and refuses, on programs written by hand."""

import json
import re
from pathlib import Path

import pytest

MATRIX = "f32[4,4]"
VIEW = {"views": [{"result": 0, "operand": 0}]}
IN_PLACE = VIEW | {"writes": [0]}


def op(name, operands, result, kind=MATRIX, facts=None, **attributes):
    return {
        "op": name,
        "in": operands.split(),
        "out": [{"name": result, "type": kind}],
        "attrs": attributes,
        "facts": {"pure": True} | (facts or {}),
    }


def write(tool, name, *ops):
    inputs = [{"name": "x", "type": MATRIX}, {"name": "y", "type": MATRIX}]
    inputs += [{"name": "w", "type": MATRIX, "kind": "parameter"}, {"name": "rate", "type": "f32[]"}]
    program = {"format": "graphopt", "version": 1, "inputs": inputs, "ops": ops, "outputs": ["z"]}
    (tool.folder / name).write_text(json.dumps(program))
    return name


def test_the_checker_includes_no_code_that_rewrites():
    """But for decompositions and inferred lengths, on which only the verdict "equal up to rounding" rests."""
    shared = "prepare|tiling_rule|tile_cuts|decompositions|named_lengths"
    allowed = rf"(support|ir|formats|analysis|check)/.*|frameworks/({shared}).hpp"
    sources = list((Path(__file__).parents[2] / "lib" / "check").rglob("*.?pp"))
    assert sources
    for source in sources:
        text = source.read_text()
        assert [h for h in re.findall(r'#include "(.*)"', text) if not re.fullmatch(allowed, h)] == []
        assert not re.search(r"mask_replay|localize_gradients|TileOps|Resizing|rule\W+resize", text)
        assert ("decompose_for_tiling" in text) == (source.name == "tiled_comparison.cpp")


def with_and_without(tool, declared_copy):
    first = op(declared_copy, "x", "n", facts={"copy": True})
    return (
        write(tool, "a.json", first, op("aten.add.Tensor", "n y", "z")),
        write(tool, "b.json", op("aten.add.Tensor", "x y", "z")),
    )


def test_a_known_copy_is_derived(tool):
    assert tool.json("verify", *with_and_without(tool, "aten.clone.default"))["assumed"] == []


def test_a_known_op_does_not_become_a_copy_by_saying_so(tool):
    assert (
        tool.json("verify", *with_and_without(tool, "aten.neg.default"), status=1)["verdict"] == "different"
    )


def test_an_unknown_copy_is_assumed_only_where_that_is_needed(tool):
    a, b = with_and_without(tool, "acme.pass")
    assert tool.json("verify", a, a)["assumed"] == []
    assert tool.json("verify", a, b)["assumed"] == ["acme.pass is a copy"]
    assert "assuming that acme.pass is a copy" in tool("verify", a, b).stdout
    assert "assumes that acme.pass is a copy" in tool("diff", a, b, status=1).stdout
    assert tool.rewrite("simplify", a)["proof"]["assumed"] == ["acme.pass is a copy"]


@pytest.mark.parametrize(
    ("name", "attributes", "status"),
    [("mul", {}, 0), ("add", {}, 0), ("add", {"alpha": 2}, 1), ("sub", {}, 1)],
)
def test_only_some_operands_commute(tool, name, attributes, status):
    a = write(tool, "a.json", op(f"aten.{name}.Tensor", "x y", "z", **attributes))
    b = write(tool, "b.json", op(f"aten.{name}.Tensor", "y x", "z", **attributes))
    tool("verify", a, b, status=status)


def on_host(each):
    return each | {"out": [result | {"on_host": True} for result in each["out"]]}


def test_a_result_on_the_host_is_another_result(tool):
    ones = op("aten.ones.default", "", "z", size=[4, 4])
    tool("verify", write(tool, "a.json", ones), write(tool, "b.json", on_host(ones)), status=1)


def test_a_split_is_proved_with_a_backward_result_on_the_host(tool):
    backward = [on_host(op("acme.count", "h", "n", "i64[]")), op("acme.gradient", "h n", "z")]
    source = write(
        tool, "a.json", op("acme.layer", "x w", "h"), *(each | {"phase": "backward"} for each in backward)
    )
    assert tool.rewrite("split", source)["proof"]["verdict"] == "proved"


def mask_where(*condition):
    """0 where `visible` holds, and minus infinity elsewhere."""
    return [
        op("aten.arange.default", "", "i", "i64[4]", end=4),
        *condition,
        op("aten.expand.default", "visible", "wide", "bool[4,4]", VIEW, size=[4, 4]),
        op("aten.scalar_tensor.default", "", "zero", "f32[]", s=0.0),
        op("aten.scalar_tensor.default", "", "low", "f32[]", s={"float": "-inf"}),
        op("aten.where.self", "wide zero low", "mask"),
    ]


def compared(relation, other):
    return mask_where(op(f"aten.{relation}.Scalar", "i", "visible", "bool[4]", other=other))


def window(width):
    return mask_where(
        op("aten.unsqueeze.default", "i", "j", "i64[4,1]", VIEW, dim=1),
        op("aten.sub.Tensor", "j i", "offset", "i64[4,4]"),
        op("aten.abs.default", "offset", "distance", "i64[4,4]"),
        op("aten.le.Scalar", "distance", "near", "bool[4,4]", other=width),
        op("aten.ones.default", "", "always", "bool[]", size=[]),
        op("aten.bitwise_and.Tensor", "always near", "visible", "bool[4,4]"),
    )


def inverted(filling, factor):
    return [
        op("aten.full.default", "", "given", size=[4, 4], fill_value=filling),
        op("aten.rsub.Scalar", "given", "hidden", other=1.0),
        op("aten.mul.Tensor", "hidden", "mask", other=factor),
    ]


ZEROS = op("aten.zeros.default", "", "mask", size=[4, 4])
MASKS = {
    "zeros": (True, [ZEROS]),
    "i >= 0": (True, compared("ge", 0)),
    "i < 4": (True, compared("lt", 4)),
    "a wide window": (True, window(3)),
    "inverted ones": (True, inverted(1, -3e38)),
    "i > 0": (False, compared("gt", 0)),
    "i <= 2": (False, compared("le", 2)),
    "a narrow window": (False, window(2)),
    "inverted zeros": (False, inverted(0, -3e38)),
    "zero times infinity": (False, inverted(1, 1e300)),
    "an input": (False, [op("aten.clone.default", "y", "mask")]),
    "overwritten": (False, [ZEROS, op("aten.add_.Tensor", "mask y", "sum", facts=IN_PLACE)]),
    "an overflow": (
        False,
        mask_where(
            op("aten.add.Tensor", "i", "large", "i64[4]", other=126),
            op("aten._to_copy.default", "large", "wrapped", "i8[4]", dtype={"dtype": "int8"}),
            op("aten.ge.Scalar", "wrapped", "visible", "bool[4]", other=0),
        ),
    ),
}


def masked(tool, mask, reader="aten._softmax.default"):
    add = op("aten.add.Tensor", "x mask", "scores", facts={"copy": True})
    return (
        write(tool, "a.json", *mask, add, op(reader, "scores", "z", dim=-1)),
        write(tool, "b.json", op(reader, "x", "z", dim=-1)),
    )


@pytest.mark.parametrize("case", MASKS)
def test_a_softmax_ignores_a_mask_only_if_that_is_shown_to_be_zero(tool, case):
    is_zero, mask = MASKS[case]
    a, b = masked(tool, mask)
    assert tool.json("verify", a, b, status=0 if is_zero else 1)["assumed"] == []


def test_a_removed_mask_does_not_count_as_a_change_to_the_softmax(tool):
    changes = tool.json("diff", *masked(tool, [ZEROS]), status=1)["ops"]
    assert [(each["change"], each["op"]) for each in changes] == [
        ("removed", "aten.zeros.default"),
        ("removed", "aten.add.Tensor"),
    ]


def test_another_op_could_tell_the_sign_of_a_zero(tool):
    tool("verify", *masked(tool, [ZEROS], "acme.sign"), status=1)


@pytest.mark.parametrize(("reduction", "right"), [("sum", 4), ("avg", 1)])
@pytest.mark.parametrize("facts", [{}, IN_PLACE])
def test_dgc_must_scale_as_the_all_reduce_did(tool, reduction, right, facts):
    name = "_c10d_functional.all_reduce_.default" if facts else "_c10d_functional.all_reduce.default"
    exchange = op(name, "g", "total", reduce_op=reduction) | {"facts": {"collective": True} | facts}
    update = {"op": "graphopt.sgd.default", "in": ["w", "total", "rate", None], "phase": "update"}
    update["facts"] = {"pure": True, "writes": [0], "update": {"parameter": 0, "gradient": 1}}
    backward = [each | {"phase": "backward"} for each in (op("aten.mm.default", "x z", "g"), exchange)]
    source = write(tool, "a.json", op("aten.mm.default", "x w", "z"), *backward, update)
    tool.rewrite("dgc{nranks=4 min_elements=1}", source)
    program = json.loads((tool.folder / "out.json").read_text())
    (scaling,) = (each for each in program["ops"] if each.get("out") == exchange["out"])
    for factor in (1, 4):
        scaling["attrs"]["other"] = factor
        (tool.folder / "b.json").write_text(json.dumps(program))
        tool("verify", "--updates-may-differ", "a.json", "b.json", status=0 if factor == right else 1)


def test_simplify_keeps_a_false_copy(tool):
    tool("--passes=simplify", "--no-verify", with_and_without(tool, "aten.neg.default")[0], "out.json")
    assert [each["op"] for each in tool.ops()] == ["aten.neg.default", "aten.add.Tensor"]


@pytest.mark.parametrize("case", MASKS)
@pytest.mark.parametrize("reader", ["aten._softmax.default", "acme.sign"])
def test_simplify_drops_a_mask_only_where_the_proof_follows(tool, case, reader):
    is_zero, mask = MASKS[case]
    tool.rewrite("simplify", masked(tool, mask, reader)[0])
    assert (len(tool.ops()) == 1) == (is_zero and reader != "acme.sign")
