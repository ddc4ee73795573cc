"""Programs that fetch and store inputs which are kept off the device."""

import json

import pytest

COUNT, SIZE = 8, 4 * 2**20


def op(name, operands, result=None):
    results = [{"name": result, "type": f"f32[{SIZE // 4}]"}] if result else []
    return {"op": name, "in": operands, "out": results, "facts": {"pure": True}}


@pytest.fixture
def update(tool):
    """As a foreach op has it: each op on all tensors, and then the next."""
    names = [f"{kind}{i}" for kind in "wg" for i in range(COUNT)]
    inputs = [{"name": name, "type": f"f32[{SIZE // 4}]", "kind": "state", "on_host": True} for name in names]
    ops = [op("graphopt.fetch.default", [name], f"old_{name}") for name in names]
    ops += [op("aten.sub.Tensor", [f"old_w{i}", f"old_g{i}"], f"new_w{i}") for i in range(COUNT)]
    ops += [op("graphopt.store.default", [f"new_w{i}", f"w{i}"]) for i in range(COUNT)]
    program = {"format": "graphopt", "version": 1, "inputs": inputs, "ops": ops, "outputs": []}
    (tool.folder / "in.json").write_text(json.dumps(program))
    return "in.json"


def test_an_update_is_planned_tensor_by_tensor_with_both_directions_at_once(tool, update):
    report = tool.json(f"--passes=fit{{budget={5 * SIZE}}}", update, "out.json", "--link-bandwidth=1e9")
    assert report["passes"][0]["proof"]["verdict"] == "proved"
    assert report["after"]["peak_bytes"] <= 5 * SIZE < report["before"]["peak_bytes"]
    assert 2 * COUNT < report["after"]["seconds"] / (SIZE / 1e9) < 2 * COUNT + 1.5


def swap_targets(ops):
    first, second = [each["in"] for each in ops if "store" in each["op"]][:2]
    first[1], second[1] = second[1], first[1]


def drop_a_store(ops):
    ops.remove(next(each for each in ops if "store" in each["op"]))


def drop_the_wait_for_a_store(ops):
    ops.remove(next(each for each in ops if "wait" in each["op"] and each["in"][0].startswith("new")))


@pytest.mark.parametrize("spoil", [swap_targets, drop_a_store, drop_the_wait_for_a_store])
def test_the_proof_notices(tool, update, spoil):
    tool(f"--passes=fit{{budget={5 * SIZE}}}", update, "out.json")
    program = json.loads((tool.folder / "out.json").read_text())
    spoil(program["ops"])
    (tool.folder / "out.json").write_text(json.dumps(program))
    assert "different" in tool("verify", update, "out.json", status=1).stdout.lower()
