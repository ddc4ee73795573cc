"""`split`, with the halves on the bundled runtime."""

import json

import pytest

from halves import assert_halves_equal_the_whole


@pytest.mark.parametrize(
    ("name", "plan"),
    [
        ("mlp", ""),
        ("mlp", "offload,"),
        ("resnet", "recompute,"),
        ("transformer", "fit{budget=40%},"),
        ("transformer", ""),
    ],
)
def test_the_halves_in_turn_equal_the_whole(tool, device, testdata, name, plan):
    assert_halves_equal_the_whole(tool, device, testdata / "paddle" / f"{name}.json", plan)


def test_the_files_can_be_named(tool, testdata):
    source = testdata / "paddle" / "mlp.json"
    (tool.folder / "parts").mkdir()
    tool("--passes=split{backward=parts/b.json manifest=parts/m.json}", source, "f.json")
    manifest = json.loads((tool.folder / "parts" / "m.json").read_text())
    assert (manifest["forward"], manifest["backward"], manifest["updates"]) == ("../f.json", "b.json", True)
    names = [
        entry["name"]
        for key in ("inputs", "parameters", "state", "outputs", "saved")
        for entry in manifest[key]
    ]
    assert len(names) == len(set(names))
    assert "give the option manifest=FILE" in tool("--passes=split", source, "-", status=2).stderr
    assert "must be the last pass" in tool("--passes=split,dce", source, "f.json", status=2).stderr


@pytest.mark.parametrize("name", ["mlp", "resnet", "transformer"])
def test_cse_keeps_the_peak_of_recompute(tool, testdata, name):
    report = tool.json("--passes=recompute,cse", testdata / "paddle" / f"{name}.json", "out.json")
    first, second = report["passes"]
    assert second["peak_bytes"] <= first["peak_bytes"] < 0.9 * report["before"]["peak_bytes"]
