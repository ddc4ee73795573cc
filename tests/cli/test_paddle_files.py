"""What graphopt makes of Paddle's marks, names and ops."""

import pytest

from pir import NewPir, Pir, attribute, set_attribute


@pytest.fixture
def mlp(testdata):
    return Pir(testdata / "paddle" / "mlp.json")


@pytest.mark.parametrize("name", ["mlp", "resnet", "transformer"])
def test_phases_are_inferred(tool, testdata, name):
    ops = tool.ops(testdata / "paddle" / f"{name}.json")
    assert next(op["op"] for op in ops if op["phase"] == "backward") == "pd_op.full_like"
    assert {op["phase"] for op in ops if op["op"].endswith(("_grad", "add_n"))} == {"backward"}
    assert {op["op"] for op in ops if op["phase"] == "update"} - {"pd_op.full"} in (
        {"pd_op.momentum_"},
        {"pd_op.adamw_"},
    )


def test_a_checkpoint_by_id_op_type_or_scope_is_the_same(tool, mlp):
    path = mlp.write(tool.folder / "in.json")
    ids = ",".join(f"%{op['O'][0]['%']}" for op in mlp.find("gelu"))
    results = {
        tool(f"--passes=recompute{{checkpoints={selector}}}", path, "-").stdout
        for selector in (ids, "pd_op.gelu", "gelu", "scope:Dense*")
    }
    assert len(results) == 1
    assert results != {path.read_text()}


@pytest.mark.parametrize(("name", "layers"), [("mlp", 8), ("resnet", 8), ("transformer", 12)])
def test_layers_are_found(tool, testdata, name, layers):
    assert (
        tool.rewrite("recompute{every=1}", testdata / "paddle" / f"{name}.json")["counts"]["segments"]
        == layers
    )


def test_namescope_marks_and_roles(tool, mlp):
    for op in mlp.ops:
        scope = attribute(op, "struct_name") or ""
        if "Dense_2" in scope or "Dense_3" in scope:
            excluded = "_exclude_rc" if "Dense_2" in scope and op["#"] == "1.add" else ""
            set_attribute(op, "op_namescope", "0.a_str", f"/auto_parallel/rc_7{excluded}/")
        if op["#"] in ("1.gelu", "1.matmul", "1.add") or op["#"].endswith("_grad"):
            set_attribute(op, "op_role", "0.a_i32", int(op["#"].endswith("_grad")))
    tool.rewrite("recompute", mlp.write(tool.folder / "in.json"))
    assert [(op["op"], op["scope"].split("/")[1]) for op in tool.clones()] == [
        ("pd_op.gelu", "Dense_2"),
        ("pd_op.matmul", "Dense_3"),
        ("pd_op.add", "Dense_3"),
    ]
    assert [attribute(op, "op_role") for op in Pir(tool.folder / "out.json").find("gelu", clone=True)] == [1]


@pytest.mark.parametrize("change", [{"#": "3.my_gelu"}, {"#": "1.gelu_v9"}, {"#": "1.add"}])
def test_an_unknown_op_is_kept_and_never_cloned(tool, mlp, change):
    """The last is an op with other operands than this Paddle gives it."""
    position = mlp.ops.index(mlp.find("gelu")[3])
    mlp.ops[position].update(change)
    report = tool.rewrite("recompute{segments=Sequential}", mlp.write(tool.folder / "in.json"))
    assert report["changed"]
    assert "never run twice" in report["notes"][0]
    assert Pir(tool.folder / "out.json").ops[position] == mlp.ops[position]
    assert not [op for op in tool.clones() if op["scope"] == "Sequential/Dense_3"]


def test_dgc_is_not_applied_twice(tool, mlp):
    assert tool.rewrite("dgc,dgc", mlp.write(tool.folder / "in.json"))["notes"] == [
        "the program is compressed already"
    ]


def test_offload_composes_and_says_when_it_saves_nothing(tool, testdata):
    path = testdata / "paddle" / "transformer.json"
    first, second = tool.json("--passes=recompute{every=1},offload", path, "out.json")["passes"]
    assert second["peak_bytes"] < 0.75 * first["peak_bytes"]
    assert {attribute(op, "dst_place_type") for op in Pir(tool.folder / "out.json").find("memcpy")} == {1, 2}
    report = tool.json("--passes=offload{target=cpu}", path, "out.json")
    assert report["after"]["peak_bytes"] >= 0.98 * report["before"]["peak_bytes"]
    assert "save nothing" in report["passes"][0]["notes"][1]


def test_a_custom_op_may_write_its_operand_whatever_its_name(tool):
    for name, is_read_first in (("before.json", True), ("after.json", False)):
        program = NewPir()
        (h,) = program.add("sin", [program.data("x", [8])], [("f32", [8])], {})
        if not is_read_first:
            program.add("acme_quantize", [h], [("f32", [1])], {})
        (y,) = program.add("tanh", [h], [("f32", [8])], {})
        if is_read_first:
            program.add("acme_quantize", [h], [("f32", [1])], {})
        program.add("fetch", [y], [("f32", [8])], {"name": "y", "col": 0})
        program.write(tool.folder / name)
    assert tool.json("verify", "before.json", "after.json", status=4)["verdict"] == "unknown"
