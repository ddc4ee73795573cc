"""The command line as scripts use it."""

import json
import os
import re
import resource
import shutil
from pathlib import Path

import jsonschema
import pytest

from pir import Pir


@pytest.fixture
def mlp(testdata):
    return testdata / "paddle" / "mlp.json"


@pytest.fixture
def sample(testdata):
    return testdata / "graphopt" / "v1.json"


def test_the_main_job(tool, mlp):
    done = tool("--passes=recompute,dgc", mlp, "out.json")
    for part in (
        "peak memory    34.1 MiB -> ",
        "modelled time  ",
        "FLAGS_enable_pir_in_executor_trace_run=1",
        "skipped, as the parameter has fewer",
    ):
        assert part in done.stdout
    assert "set nranks to save traffic" in done.stderr and "out.new_state.json" in done.stderr
    assert "gradients are unchanged" in tool("verify", mlp, "out.json", status=1).stdout
    proof = tool.json("verify", "--updates-may-differ", mlp, "out.json")
    assert "linear_0.w_0" in proof["different_states"]
    tool.rewrite("dgc{nranks=1}", mlp)
    assert (
        "linear_0.b_0" not in tool.json("verify", "--updates-may-differ", mlp, "out.json")["different_states"]
    )


def test_no_passes_give_the_same_bytes(tool, testdata):
    files = sorted([*testdata.glob("graphopt/*.json"), *testdata.glob("paddle/*.json")])
    assert len(files) >= 4
    for path in files:
        assert "peak memory" in tool("--passes=", path, "out.json").stdout
        assert (tool.folder / "out.json").read_bytes() == path.read_bytes()


def test_files_that_others_saved_come_back_byte_for_byte(tool, testdata):
    """A stand-in has their features. GRAPHOPT_PIR_FILES may name a folder of real ones, such as exports."""
    stand_in = Pir(testdata / "paddle" / "resnet.json")
    stand_in.document["base_code"]["version"] = 1
    files = [stand_in.write(tool.folder / "old.json")]
    if folder := os.environ.get("GRAPHOPT_PIR_FILES"):
        files += Path(folder).resolve().glob("*.json")
        assert len(files) > 1
    for path in files:
        tool(path, "out.json")
        assert (tool.folder / "out.json").read_bytes() == path.read_bytes()


def test_streams_repeatability_and_rewriting_in_place(tool, mlp):
    piped = tool("--passes=auto-recompute,dgc", "-", "-", input=mlp.read_text())
    assert "peak memory" in piped.stderr
    shutil.copy(mlp, tool.folder / "stats")
    (tool.folder / "stats").chmod(0o600)
    (tool.folder / "link.json").symlink_to("stats")
    tool("--passes=auto-recompute,dgc", "link.json", "link.json")
    assert (tool.folder / "stats").read_text() == piped.stdout
    assert (tool.folder / "stats").stat().st_mode & 0o777 == 0o600


def test_a_failed_write_leaves_the_old_file(tool, mlp):
    (tool.folder / "out.json").write_text("old")
    done = tool(
        mlp, "out.json", status=2, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
    )
    assert "out.json: cannot write it" in done.stderr
    assert os.listdir(tool.folder) == ["out.json"]
    assert (tool.folder / "out.json").read_text() == "old"
    assert "No such file" in tool(mlp, "missing/out.json", status=2).stderr


def test_what_graphopt_does_not_understand_survives_a_rewrite(tool, mlp):
    program = Pir(mlp)
    program.document["base_code"]["version"] = 2
    program.document["note"] = {"ops": [1.5, None]}
    for op in program.find("matmul") + program.find("gelu_grad"):
        op["Z"] = op["I"][0]["Z"] = op["O"][0]["Z"] = op["A"][0]["Z"] = "kept"
        op["A"].append({"AT": {"#": "0.a_f32", "D": -0.0}, "N": "zero"})
    tool.rewrite("recompute", program.write(tool.folder / "in.json"))
    result = Pir(tool.folder / "out.json")
    assert (result.document["base_code"]["version"], result.document["note"]) == (2, {"ops": [1.5, None]})
    ops = result.find("matmul") + result.find("matmul", clone=True) + result.find("gelu_grad")
    assert len(ops) > 17
    for op in ops:
        assert op["Z"] == op["I"][0]["Z"] == op["O"][0]["Z"] == op["A"][0]["Z"] == "kept"
        assert '"D": -0.0' in json.dumps(op["A"])


def test_layout_and_key_order_do_not_change_the_result(tool, sample):
    tool("--passes=recompute", sample, "plain.json")
    text = json.dumps(json.loads(sample.read_text()), indent=3, sort_keys=True).replace("\n", "\r\n")
    (tool.folder / "é in.json").write_bytes(text.encode("utf-8-sig"))
    tool("--passes=recompute", "é in.json", "out.json")
    assert (tool.folder / "out.json").read_bytes() == (tool.folder / "plain.json").read_bytes()


def test_graphopt_json_is_one_op_a_line_and_fits_its_schema(tool, sample, testdata):
    report = tool.json("--passes=recompute,offload{values=d}", "--dim", "n=1024", sample, "out.json")
    assert [entry["proof"]["verdict"] for entry in report["passes"]] == ["proved", "proved"]
    text = (tool.folder / "out.json").read_text()
    document = json.loads(text)
    assert [
        json.loads(line.rstrip(",")) for line in text.splitlines() if line.startswith('  {"op"')
    ] == document["ops"]
    schema = json.loads((testdata.parent / "docs" / "graphopt.schema.json").read_text())
    jsonschema.validate(document, schema)
    for path in (sample, sample.with_name("v1-torch.json")):
        jsonschema.validate(json.loads(path.read_text()), schema)
    tool("verify", sample, "out.json")


def test_stats_counts_by_hand(tool, sample):
    stats = tool.json("stats", "--dim=n=1024", sample)
    # At matmul_grad: a, b and d are saved; then de and dc, dw2, and the outputs.
    assert stats["peak_bytes"] == 5 * 2**20 + 2**18 + 8 * 1024 + 4
    assert stats["resident_bytes"] == {"parameters": 2**19, "state": 1024, "data": 2**20 + 4}
    assert stats["ops"] == {"total": 16, "forward": 8, "backward": 5, "update": 3}
    assert stats["traffic_bytes"]["collectives"] == 2**18
    assert tool.json("stats", sample)["unbound_dims"] == ["n"]
    assert tool.json("stats", "--dim=n=1024", "--flops=1e9", sample)["seconds"] == pytest.approx(
        0.2684, abs=1e-4
    )


def test_help_and_listings(tool, mlp):
    assert tool("--version").stdout.startswith("graphopt 0.")
    assert "graphopt verify A B" in tool("--help").stdout
    assert "--updates-may-differ" in tool("verify", "--help").stdout
    assert "prefetch=N" in tool("--list-passes").stdout
    lines = tool("print", mlp).stdout.splitlines()
    assert [line for line in lines if line.startswith("#")] == ["# forward", "# backward", "# update"]
    assert (
        sum(" = pd_op." in line for line in lines)
        == len(tool.ops(mlp))
        == tool.json("stats", mlp)["ops"]["total"]
    )


def test_the_docs_name_every_option(tool, testdata):
    pages = ("passes.md", "fit.md", "dgc.md", "training.md")
    sections = re.split(
        r"^#+ ", "".join((testdata.parent / "docs" / name).read_text() for name in pages), flags=re.M
    )
    for entry in tool.json("--list-passes"):
        own = [text for text in sections if entry["name"] in text.partition("\n")[0].split(", ")]
        assert len(own) == 1, f"the docs need one heading for {entry['name']}"
        missing = [option["name"] for option in entry["options"] if f"`{option['name']}`" not in own[0]]
        assert missing == [], f"name these in backticks under the heading {entry['name']}"
