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


def results(op):
    return op["O"] if isinstance(op["O"], list) else [op["O"]]


def producer(program, operand):
    return next(op for op in program.ops if any(result["%"] == operand["%"] for result in results(op)))


def skip_the_clearing(program, rebuilt, where):
    rebuilt["I"][1] = where["I"][1]


def swap_the_branches(program, rebuilt, where):
    where["I"][1:] = where["I"][:0:-1]


def clear_with(value):
    def damage(program, rebuilt, where):
        fill = producer(program, where["I"][2])
        set_attribute(producer(program, fill["I"][1]), "value", "0.a_f64", value)

    return damage


def take_the_rate_from_the_zero(program, rebuilt, where):
    rebuilt["I"][2] = producer(program, where["I"][2])["I"][1]


MASK_REPLAY_BUGS = {
    "not cleared": skip_the_clearing,
    "swapped branches": swap_the_branches,
    "ones": clear_with(1.0),
    "negative zeros": clear_with(-0.0),
    "another rate": take_the_rate_from_the_zero,
    "another mode": lambda _, rebuilt, __: set_attribute(rebuilt, "mode", "0.a_str", "downgrade_in_infer"),
    "test mode": lambda _, rebuilt, __: set_attribute(rebuilt, "is_test", "0.a_bool", True),
}


@pytest.mark.parametrize("bug", MASK_REPLAY_BUGS)
def test_a_dropout_rebuilt_wrongly_from_its_mask(plant, bug):
    def damage(program):
        for rebuilt in program.find("dropout_grad", clone=True):
            MASK_REPLAY_BUGS[bug](program, rebuilt, producer(program, rebuilt["I"][1]))

    assert "pd_op.dropout" in plant("transformer", "recompute", damage)["divergence"]


@pytest.mark.parametrize("name", ["all_reduce", "all_reduce_"])
@pytest.mark.parametrize(("factor", "bias"), [(4.0, 0.0), (1.0, 0.0), (0.25, 0.0), (4.0, 1.0)])
def test_an_all_reduce_among_four_ranks_may_only_become_a_scaling_by_four(tool, testdata, name, factor, bias):
    program = Pir(testdata / "paddle" / "mlp.json")
    update = program.find("momentum_")[0]
    gradient = next(r for op in program.ops for r in results(op) if r["%"] == update["I"][1]["%"])
    exchange = {
        "#": f"1.{name}",
        "A": [],
        "I": [update["I"][1]],
        "O": [gradient | {"%": 1_000_000}],
        "OA": [],
    }
    set_attribute(exchange, "ring_id", "0.a_i32", 0)
    set_attribute(exchange, "reduce_type", "0.a_i32", 0)
    set_attribute(exchange, "op_role", "0.a_i32", 1)  # backward
    update["I"][1] = {"%": 1_000_000}
    program.ops.insert(program.ops.index(update), exchange)
    tool.rewrite("dgc{nranks=4 min_elements=1}", program.write(tool.folder / "a.json"))

    program = Pir(tool.folder / "out.json")
    (scale,) = (op for op in program.ops if op["#"].startswith("1.scale") and op["O"][0]["%"] == 1_000_000)
    set_attribute(producer(program, scale["I"][1]), "value", "0.a_f64", factor)
    set_attribute(scale, "bias", "0.a_f32", bias)
    is_right = (factor, bias) == (4, 0)
    changed = program.write(tool.folder / "b.json")
    proof = tool.json("verify", "--updates-may-differ", "a.json", changed, status=0 if is_right else 1)
    assert proof["only_updates_differ"] == is_right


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
