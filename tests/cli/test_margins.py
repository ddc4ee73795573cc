"""The options by which `fit` tries one budget after another."""

import pytest

from graphs import chain

MIB = 2**20


@pytest.fixture
def step(tool):
    """Its peak is 41 MiB, and the lowest is a few."""
    return chain((40, f"u8[{MIB}]")).write(tool.folder / "step.json")


def test_a_preferred_budget_is_met_if_a_plan_can(tool, step):
    assert tool.rewrite("fit{budget=50MiB prefer=20MiB}", step)["peak_bytes"] == 20 * MIB
    assert tool.rewrite("fit{budget=30MiB prefer=1MiB}", step)["peak_bytes"] == 30 * MIB
    assert not tool.rewrite("fit{budget=50MiB prefer=1MiB}", step)["changed"]
    assert tool.rewrite("fit{free_memory=1GiB prefer=20MiB allowance=0}", step)["peak_bytes"] == 20 * MIB


def test_margins_leave_room_for_scratch_if_a_plan_can(tool, step):
    report = tool.rewrite("fit{budget=25MiB margins}", step)
    assert (report["peak_bytes"], report["counts"]["allowance_bytes"]) == (23 * MIB, 0)
    assert tool.rewrite("fit{budget=42MiB margins}", step)["peak_bytes"] == 38 * MIB
    lowest = tool.rewrite("fit{budget=min}", step)["peak_bytes"]
    assert tool.rewrite(f"fit{{budget={lowest} margins}}", step)["peak_bytes"] == lowest


def test_margins_leave_room_for_longer_batches(tool):
    step = chain((40, "u8[n,1024]"), n=1024).write(tool.folder / "step.json")
    assert tool.rewrite("fit{budget=20MiB margins}", step)["peak_bytes"] == 17 * MIB
    assert tool.rewrite("fit{budget=20MiB margins outgrown}", step)["peak_bytes"] == 13 * MIB
    report = tool.rewrite("fit{budget=45MiB margins outgrown}", step)
    assert (report["changed"], report["counts"]["allowance_bytes"]) == (False, 0)


@pytest.mark.parametrize("option", ["budget", "free_memory", "device_memory"])
def test_or_lowest_does_not_fail(tool, step, option):
    lowest = tool.rewrite("fit{budget=min}", step)["peak_bytes"]
    report = tool.rewrite(f"fit{{{option}=1 margins or_lowest}}", step)
    assert report["peak_bytes"] == lowest and "lowest peak" in report["warnings"][0]


@pytest.mark.parametrize("size", [MIB, 256 * MIB])
def test_the_lowest_plan_names_the_least_free_memory_that_is_accepted(tool, size):
    step = chain((10, f"u8[{size}]")).write(tool.folder / "step.json")
    lowest = tool.rewrite("fit{budget=min margins}", step)
    free = lowest["counts"]["free_memory_bytes"]
    assert free <= lowest["peak_bytes"] / 0.85 + 1
    assert free + size < lowest["counts"]["needed_device_bytes"] < 1.4 * (free + size)
    report = tool.rewrite(f"fit{{free_memory={free} margins}}", step)
    assert report["peak_bytes"] + report["counts"]["allowance_bytes"] <= free
    tool(f"--passes=fit{{free_memory={free - 1} margins}}", step, "out.json", status=3)


@pytest.mark.parametrize("options", ["outgrown", "budget=9MiB prefer=1,2"])
def test_options_that_mean_nothing_are_refused(tool, step, options):
    tool(f"--passes=fit{{{options}}}", step, "out.json", status=2)
