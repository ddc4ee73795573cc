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


def whole_step(tool, more=()):
    """Six layers, each with a weight, a velocity and an update. `more` goes before the updates."""
    kind, layers = "f32[256,256]", range(6)

    def product(left, right, result, phase):
        out = [{"name": result, "type": kind}]
        return {
            "op": "aten.mm.default",
            "in": [left, right],
            "out": out,
            "phase": phase,
            "facts": {"pure": True},
        }

    inputs = [
        {"name": "x0", "type": kind},
        {"name": "rate", "type": "f64[]", "kind": "state", "on_host": True},
    ]
    inputs += [{"name": f"w{i}", "type": kind, "kind": "parameter"} for i in layers]
    inputs += [{"name": f"v{i}", "type": kind, "kind": "state"} for i in layers]
    ops = [product(f"x{i}", f"w{i}", f"x{i + 1}", "forward") for i in layers]
    for i in reversed(layers):
        later = "x6" if i == 5 else f"d{i + 1}"
        ops += [product(f"x{i}", later, f"g{i}", "backward"), product(later, f"w{i}", f"d{i}", "backward")]
    ops += more
    for i in layers:
        operands = [f"w{i}", f"g{i}", "rate", f"v{i}"]
        ops.append(
            {
                "op": "graphopt.sgd.default",
                "in": operands,
                "attrs": {"momentum": 0.9},
                "facts": {"pure": True},
            }
        )
    program = {"format": "graphopt", "version": 1, "inputs": inputs, "ops": ops, "outputs": ["x6"]}
    (tool.folder / "in.json").write_text(json.dumps(program))
    return program


def fit_to(tool, mib, host="64MiB", **options):
    passes = f"--passes=fit{{device_memory={mib}MiB host_memory={host} allowance=0 effort=0.1}}"
    return tool.json(passes, "in.json", "out.json", **options)


def test_a_whole_step_is_streamed_only_if_nothing_else_fits_and_the_runtime_keeps_every_bit(tool):
    whole_step(tool)
    assert not any(fit_to(tool, 6)["after"]["streamed_bytes"].values())
    report = fit_to(tool, 3)
    assert report["after"]["total_bytes"] <= 3 * 2**20 < sum(report["before"]["resident_bytes"].values())
    assert report["after"]["streamed_bytes"]["state"] > 0
    assert "proved" in tool("verify", "in.json", "out.json").stdout
    assert "bit for bit" in tool("verify", "in.json", "out.json", "--run", "--steps=2").stdout


def test_streaming_keeps_to_host_memory(tool):
    whole_step(tool)
    after = fit_to(tool, 4, "1.5MiB")["after"]
    assert 0 < sum(after["streamed_bytes"].values()) + after["host_peak_bytes"] <= 1.5 * 2**20
    fit_to(tool, 2, "1MiB", status=3)


def test_a_parameter_whose_view_sees_the_update_stays(tool):
    view = {"op": "aten.t.default", "in": ["w0"], "out": [{"name": "view", "type": "f32[256,256]"}]}
    program = whole_step(tool, [view | {"facts": {"pure": True}}])
    (tool.folder / "in.json").write_text(json.dumps(program | {"outputs": ["x6", "view"]}))
    fit_to(tool, 3)
    streamed = {
        each["name"]
        for each in json.loads((tool.folder / "out.json").read_text())["inputs"]
        if "on_host" in each
    }
    assert "w1" in streamed and "w0" not in streamed


def test_the_proof_notices_a_parameter_that_is_not_stored_or_is_read_on_the_host(tool):
    whole_step(tool)
    fit_to(tool, 3)
    text = (tool.folder / "out.json").read_text()
    unstored, unfetched = json.loads(text), json.loads(text)
    drop_a_store(unstored["ops"])
    next(each for each in unfetched["ops"] if "mm" in each["op"] and "fetched" in each["in"][1])["in"][1] = (
        "w0"
    )
    for program in (unstored, unfetched):
        (tool.folder / "out.json").write_text(json.dumps(program))
        assert "different" in tool("verify", "in.json", "out.json", status=1).stdout
