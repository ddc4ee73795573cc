"""Wrong rewrites of real Paddle programs, each of which the proof has to reject."""

import copy

import pytest

from pir import Pir, set_attribute


@pytest.fixture
def plant(tool, testdata):
    def check(model, passes, damage, *flags):
        original = testdata / "paddle" / f"{model}.json"
        tool.rewrite(passes, original)
        tool("verify", *flags, original, "out.json")
        program = Pir(tool.folder / "out.json")
        damage(program)
        proof = tool.json("verify", *flags, original, program.write(tool.folder / "wrong.json"), status=1)
        assert proof["verdict"] == "different"
        return proof

    return check


def redirect(program, old, new):
    for op in program.ops:
        for operand in op.get("I", []):
            if operand["%"] == old:
                operand["%"] = new


def twin_of(op):
    twin = copy.deepcopy(op)
    for result in twin["O"]:
        result["%"] += 1_000_000
    return twin


def test_a_swapped_operand(plant):
    proof = plant("mlp", "recompute", lambda program: program.find("matmul", clone=True)[0]["I"].reverse())
    assert "(pd_op.matmul in Sequential/Dense_" in proof["divergence"]
    assert "takes as operand" in proof["divergence"]
    assert proof["different_outputs"] == []


def test_a_changed_attribute(plant):
    proof = plant(
        "mlp",
        "recompute",
        lambda program: set_attribute(program.find("gelu", clone=True)[0], "approximate", "0.a_bool", True),
    )
    assert "attribute 'approximate' differs" in proof["divergence"]


def test_a_redrawn_mask(plant):
    def damage(program):
        rebuilt = program.find("dropout_grad", clone=True)[0]
        again = twin_of(next(op for op in program.find("dropout") if op["O"][1]["%"] == rebuilt["I"][0]["%"]))
        program.ops.insert(program.ops.index(rebuilt), again)
        redirect(program, rebuilt["O"][0]["%"], again["O"][0]["%"])

    assert "draws from" in plant("transformer", "recompute", damage)["divergence"]


def test_another_dropouts_mask(plant):
    def damage(program):
        rebuilt = program.find("dropout_grad", clone=True)[0]
        rebuilt["I"][0]["%"] = next(
            op for op in program.find("dropout") if op["O"][0]["TT"] == rebuilt["O"][0]["TT"]
        )["O"][1]["%"]

    assert "pd_op.dropout" in plant("transformer", "recompute", damage)["divergence"]


def test_statistics_updated_twice(plant):
    def damage(program):
        copied_mean = program.find("assign", clone=True)[0]
        redirect(program, copied_mean["O"][0]["%"], copied_mean["I"][0]["%"])

    proof = plant("resnet", "recompute", damage)
    assert sum(name.endswith(".w_1") for name in proof["different_states"]) == 1  # one running mean
    assert not proof["only_updates_differ"]


def test_a_parameter_updated_twice(plant):
    proof = plant(
        "mlp", "recompute", lambda program: program.ops.append(twin_of(program.find("momentum_")[0]))
    )
    assert proof["different_states"] == ["linear_0.w_0", "linear_0.w_0_velocity_0"]
    assert "writes linear_0.w_0 once more than A does" in proof["divergence"]


def test_a_read_after_a_write(plant):
    def damage(program):
        """Changes a checkpoint in place just before a clone reads it."""
        clone = program.find("matmul", clone=True)[0]
        write = twin_of(program.find("gelu")[0]) | {"#": "1.tanh_", "A": [], "I": [dict(clone["I"][0])]}
        program.ops.insert(program.ops.index(clone), write)

    assert "(pd_op.tanh_) has overwritten it" in plant("mlp", "recompute", damage)["divergence"]


def test_a_deleted_fetch(plant):
    def damage(program):
        fetch = program.find("memcpy")[-1]
        redirect(program, fetch["O"][0]["%"], fetch["I"][0]["%"])

    assert "in host memory" in plant("mlp", "offload", damage)["divergence"]


def test_a_fence_that_is_given_an_axis(plant):
    def damage(program):
        program.find("slice")[0]["O"][0]["TT"]["D"][1] = [1]

    assert "(pd_op.unsqueeze_) has overwritten it" in plant("mlp", "recompute", damage)["divergence"]


def test_the_flag_for_dgc_does_not_excuse_a_wrong_gradient(plant):
    proof = plant(
        "mlp", "dgc", lambda program: program.find("gelu_grad")[-1]["I"].reverse(), "--updates-may-differ"
    )
    assert not proof["only_updates_differ"]


def test_a_program_without_fetches_is_still_checked(tool, testdata):
    program = Pir(testdata / "paddle" / "mlp.json")
    del program.ops[next(i for i, op in enumerate(program.ops) if op["#"] == "1.full_like") :]
    program.write(tool.folder / "a.json")
    program.find("matmul")[3]["I"].reverse()
    assert (
        "B does not compute"
        in tool("verify", "a.json", program.write(tool.folder / "b.json"), status=1).stdout
    )


def test_two_formats_cannot_be_compared(tool, testdata):
    assert tool(
        "verify", testdata / "paddle" / "mlp.json", testdata / "graphopt" / "v1.json", status=4
    ).stdout.startswith("unknown")
