"""Runs a split step on the bundled runtime."""

import json

from safetensors.numpy import load_file


def assert_halves_equal_the_whole(tool, device, source, plan):
    report = tool.json(f"--passes={plan}split", source, "out.json")
    assert all(entry["changed"] for entry in report["passes"])
    assert (
        report["after"]["peak_bytes"]
        <= 1.02 * (report["passes"][0] if plan else report["before"])["peak_bytes"]
    )
    manifest = json.loads((tool.folder / "out.manifest.json").read_text())
    tool("run", source, device, "--save=whole")
    tool("run", "out.json", device, "--save=forward", "--poison")
    tool("run", manifest["backward"], device, "--inputs=forward", "--save=backward", "--poison")
    results = load_file(tool.folder / "forward") | load_file(tool.folder / "backward")
    for name, want in load_file(tool.folder / "whole").items():
        assert results[name].tobytes() == want.tobytes(), name
