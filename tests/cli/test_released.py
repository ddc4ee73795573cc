"""Files that the release 2b245fd stored. tests/paddle and tests/torch open the bridges' share."""

import pytest


@pytest.fixture
def released(testdata):
    return testdata / "released" / "2b245fd"


@pytest.mark.parametrize(
    "name", ["torch", "torch-small", "torch-offloaded", "paddle-small", "pair", "pair.backward"]
)
def test_a_program_comes_back_byte_for_byte(tool, released, name):
    assert tool(released / f"{name}.json", "-").stdout == (released / f"{name}.json").read_text()


def test_transfers_without_waits_are_still_proved_run_and_planned_again(tool, released):
    original, offloaded = released / "torch.json", released / "torch-offloaded.json"
    assert "graphopt.wait" not in offloaded.read_text()
    tool("verify", original, offloaded)
    tool.rewrite("fit{budget=min host_memory=1g}", offloaded)
    tool("verify", original, "out.json", "--run", "--poison", "--device=cpu")


def test_a_profile_times_its_program(tool, released):
    plain, timed = (
        tool.json("stats", released / "paddle.json", *flags)
        for flags in ([], ["--profile", released / "profile.json"])
    )
    assert timed["seconds"] > 10 * plain["seconds"]


def test_the_runtime_resumes_from_its_saved_state(tool, released):
    flags = [
        f"--inputs={released}/run.safetensors",
        f"--expect={released}/next.safetensors",
        "--tolerance=1e-4",
    ]
    report = tool.json("run", released / "paddle-small.json", "--device=cpu", *flags)
    assert (report["verdict"], report["made_up_inputs"]) == ("equal", 1)  # the batch is not saved
