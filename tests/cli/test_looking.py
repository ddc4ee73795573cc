"""What shows a plan: the peak's make-up, limits, explanations, the page, help and completion."""

import html
import json
import re
import subprocess

import pytest

from browser import page_after
from graphopt._core.executable import find_program
from hostile import NASTY


@pytest.fixture
def transformer(testdata):
    return testdata / "paddle" / "transformer.json"


def test_the_peak_by_scope_and_value(tool, transformer, testdata):
    report = tool.json("stats", transformer)
    assert sum(scope["bytes"] for scope in report["peak_scopes"]) == report["peak_bytes"]
    assert sum(scope["activations"] for scope in report["peak_scopes"]) == report["at_peak"]["activations"]
    assert report["peak_scopes"][0]["instances"] >= 12
    assert report["largest_values"][0]["bytes"] == 8 * 128 * 512 * 4
    largest = tool("stats", testdata / "graphopt" / "v1-torch.json").stdout.partition("the largest values")[2]
    assert re.search(r" at \S+\.py:\d+", largest)


def test_limits_give_status_1(tool, transformer):
    tool("stats", transformer, "--max-peak=165MiB", "--max-overhead=0")
    assert "exceeds --max-peak" in tool("stats", transformer, "--max-peak=164 MiB", status=1).stderr
    tool("--passes=recompute", transformer, "out.json", "--max-overhead=10%", status=1)
    assert not (tool.folder / "out.json").exists()
    tool("--passes=recompute", transformer, "out.json", "--max-overhead=60%", "--max-peak=40m")
    assert "added time of 51." in tool("stats", "out.json", "--max-overhead=50%", status=1).stderr
    tool("diff", transformer, "out.json", "--max-overhead=60%")
    tool("diff", transformer, "out.json", "--max-peak=10MiB", status=1)


def explanations(tool, source, passes, selector):
    report = tool.json(f"--passes={passes}", source, "out.json", f"--explain={selector}")
    return {(entry["action"], entry["detail"]) for entry in report["passes"][-1]["explanations"]}


@pytest.mark.parametrize(
    ("passes", "selector", "action", "reason"),
    [
        ("recompute{every=1}", "op:gelu", "recomputed", "is inside the segment"),
        ("recompute{every=1}", "TransformerEncoderLayer_3", "kept", "is a checkpoint"),
        ("recompute{every=1}", "op:dropout", "kept", "other results are rebuilt from"),
        ("recompute{exclude=gelu}", "op:gelu", "kept", "an option excludes"),
        ("offload", "op:softmax", "offloaded", "each way on the link"),
        ("offload{min_size=1MiB}", "op:layer_norm", "kept", "smaller than min_size"),
        (
            "fit{budget=40%}",
            "op:layer_norm",
            "recomputed",
            "for each GiB saved); all recomputation in the plan takes",
        ),
        ("fit{budget=80%}", "op:softmax", "kept", "recomputing would take"),
        ("fit{budget=80% keep=op:softmax}", "op:softmax", "kept", "the option keep"),
        ("auto-recompute", "op:scale", "recomputed", "recomputing takes"),
        ("auto-recompute", "x", "resident", "before the step"),
        ("fit{budget=80%}", "op:gelu", "freed", "does not need the value"),
    ],
)
def test_a_decision_is_explained(tool, transformer, passes, selector, action, reason):
    found = explanations(tool, transformer, passes, selector)
    assert any(action == own and reason in detail for own, detail in found), found


def test_explanations_open_with_the_largest_decisions_by_module(tool, transformer):
    words = ["--passes=recompute{every=1}", transformer, "out.json"]
    (entry,) = tool.json(*words, "--explain")["passes"]
    first = entry["modules"][0]
    assert (first["scope"], first["instances"]) == (
        "Transformer/TransformerEncoder/TransformerEncoderLayer/MultiHeadAttention",
        12,
    )
    assert [each["bytes"] for each in entry["modules"]] == sorted(
        (each["bytes"] for each in entry["modules"]), reverse=True
    )
    brief = tool(*words, "--explain").stdout
    assert brief == tool("--explain", *words[1:], words[0]).stdout
    assert len(brief.splitlines()) < 30 and f"{first['action']} {first['scope']} x12" in brief
    full = tool(*words, "--explain", "op:gelu").stdout
    assert full.index("24.0 MiB recomputed") < full.index("is recomputed:")


def test_few_rows_still_name_the_largest_module(tool, testdata):
    program = json.loads((testdata / "graphopt" / "v1-torch.json").read_text())
    for i, op in enumerate(program["ops"]):
        op["scope"] = "abcdef"[i % 6]
    (tool.folder / "in.json").write_text(json.dumps(program))
    report = tool.json("stats", "in.json", "--top=2")
    first, others = report["peak_scopes"]
    assert first["scope"] in "abcdef" and others["scope"] == "(others)"
    assert first["bytes"] + others["bytes"] == report["peak_bytes"]


def test_stats_give_the_total(tool, transformer):
    report = tool.json("stats", transformer)
    assert report["total_bytes"] == report["peak_bytes"] + sum(report["resident_bytes"].values())
    assert f"total          {report['total_bytes'] / 2**20:.3g} MiB" in tool("stats", transformer).stdout


def test_a_diff_gives_time_and_size_by_module_and_markdown_leads_with_a_failure(tool, transformer):
    tool("--passes=recompute{every=1}", transformer, "out.json")
    report = tool.json("diff", transformer, "out.json", "--max-peak=1MiB", status=1)
    added = report["after"]["seconds"] - report["before"]["seconds"]
    assert sum(group["seconds"] for group in report["groups"]) == pytest.approx(added, rel=1e-3)
    (failure,) = report["exceeded_limits"]
    words = ["diff", transformer, "out.json", "--format=markdown"]
    comment = tool(*words, "--max-peak=1MiB", status=1).stdout
    assert comment.startswith(f"**Failed: {failure}**")
    assert "Failed" not in tool(*words, "--max-peak=1GiB").stdout
    sizes = [float(size) for size in re.findall(r"\| ([\d.]+) MiB \| \+", comment)]
    assert len(sizes) > 3 and sizes == sorted(sizes, reverse=True)


@pytest.mark.parametrize("goal", ["budget=1MiB", "device_memory=17MiB", "device_memory=1MiB"])
def test_the_page_is_written_when_fit_fails(tool, testdata, goal):
    words = [f"--passes=fit{{{goal}}}", testdata / "paddle" / "mlp.json", "out.json", "--report=report.html"]
    message = tool(*words, status=3).stderr.splitlines()[-1].removeprefix("graphopt: error: ")
    assert not (tool.folder / "out.json").exists()
    page = page_after(tool.folder / "report.html", "").replace("<wbr>", "")
    assert f'<div id="failures"><p>{message}</p>' in html.unescape(page)
    assert "Total memory" in page and "Resident" in page
    assert (
        ("<td>recomputed</td>" in page) == ("Budget for the peak" in page) == (goal != "device_memory=1MiB")
    )


def test_the_page_shows_the_plan(tool, testdata):
    report = tool.json(
        "--passes=dgc{nranks=4},recompute",
        testdata / "paddle" / "mlp.json",
        "out.json",
        "--report=report.html",
    )
    assert not re.search(r"(src|href)=|url\(|https?:", (tool.folder / "report.html").read_text())
    page = page_after(tool.folder / "report.html", "")
    assert f"Alive at the peak, after: {report['after']['peak_bytes'] / 2**20:.3g} MiB" in page
    assert re.search(r"<td>Sequential/Dense x\d</td><td>recomputed", page.replace("<wbr>", ""))
    assert "Gathering moves fewer bytes below 1007 ranks" in page
    assert re.findall(r'id="(\w+)" hidden=""', page) == ["placement"]
    point = """const canvas = byId("before"), box = canvas.getBoundingClientRect();
        canvas.dispatchEvent(new PointerEvent("pointermove", {clientX: box.left + 78}));
        byId("title").textContent = "painted " + canvas.getContext("2d").getImageData(300, 160, 1, 1).data;"""
    page = page_after(tool.folder / "report.html", point)
    assert "Alive under the pointer, before: 2 MiB in 1 value<" in page
    assert "painted 76,120,168,255" in page


@pytest.mark.parametrize(
    ("flags", "shown"), [(["--dim=n=8"], "Figures are for the sizes n=8."), ([], "lower bound")]
)
def test_the_page_names_its_sizes(tool, testdata, flags, shown):
    tool("--passes=dce", *flags, "--report=report.html", testdata / "graphopt" / "v1.json", "out.json")
    assert shown in page_after(tool.folder / "report.html", 'byId("data").remove();').replace("<wbr>", "")


def test_the_page_names_its_gpu_and_the_whole_verdict_and_can_be_zoomed(tool, testdata):
    words = ["--passes=dgc{nranks=2}", "--hardware=a100", "--report=report.html"]
    tool(*words, testdata / "demo" / "resnet50.json", "out.json")
    zoom = """const canvas = byId("after"), box = canvas.getBoundingClientRect();
        for (const [kind, x] of [["pointerdown", 200], ["pointerup", 400]])
          canvas.dispatchEvent(new PointerEvent(kind, {clientX: box.left + x}));
        byId("title").textContent = `shows ${(after.end - after.begin) / after.ops.length}`;"""
    page = page_after(tool.folder / "report.html", zoom).replace("<wbr>", "")
    assert "modelled for the GPU a100" in page and "the updates differ for" in page
    assert 0.15 < float(re.findall(r"shows ([\d.]+)", page)[0]) < 0.25
    assert re.search(r'id="alive">.*?<td>[^<]* x\d+</td>', page)  # like modules are folded


def test_names_stay_text_on_the_page(tool):
    op = {
        "op": NASTY,
        "in": [],
        "out": [{"name": NASTY, "type": "f32[99]"}],
        "scope": NASTY,
        "facts": {"pure": True},
    }
    for name, ops in (("a.json", []), ("b.json", [op])):
        (tool.folder / name).write_text(
            json.dumps({"format": "graphopt", "version": 1, "ops": ops, "outputs": []})
        )
    tool("diff", "a.json", "b.json", "--report=report.html", status=1)
    page = page_after(tool.folder / "report.html", "")
    assert "<img" not in page
    assert html.unescape(page.replace("<wbr>", "")).count("</script><img src=x onerror=alert(1)>") >= 4


def test_timing_and_dumps(tool, transformer):
    done = tool("--passes=recompute,dce", transformer, "out.json", "--timing", "--dump-dir=dumps")
    assert re.findall(r"info: (\w+) took", done.stderr) == ["recompute", "dce"]
    dumps = sorted((tool.folder / "dumps").iterdir())
    assert [dump.name for dump in dumps] == ["00-input.json", "01-recompute.json", "02-dce.json"]
    assert dumps[0].read_bytes() == transformer.read_bytes()
    assert dumps[2].read_bytes() == (tool.folder / "out.json").read_bytes()


def test_dumps_of_an_earlier_run_are_set_aside_and_other_files_stay(tool, transformer):
    tool("--passes=recompute,cse,dce", transformer, "out.json", "--dump-dir=dumps")
    (tool.folder / "dumps" / "03-notes.json").write_text("mine")
    tool("--passes=dce", "dumps/02-cse.json", "out.json", "--dump-dir=dumps")
    names = sorted(dump.name for dump in (tool.folder / "dumps").iterdir())
    assert [name for name in names if name.endswith(".json")] == [
        "00-input.json",
        "01-dce.json",
        "02-cse.json",
        "03-notes.json",
    ]
    assert (tool.folder / "dumps" / "00-input.json.old").read_bytes() == transformer.read_bytes()


@pytest.mark.parametrize(
    "forgery", ["x\n::error::forged", "::error::forged", "x\u2028::error::forged", "x\r::error"]
)
def test_no_name_starts_a_line_of_its_own(tool, forgery):
    def write(path, op):
        value = {"name": forgery, "type": "f32[]"}
        inputs = [{"name": forgery + "s", "type": "f32[]", "kind": "state"}]
        ops = [
            {
                "op": op,
                "in": [forgery + "s"],
                "out": [value],
                "scope": forgery,
                "source": forgery,
                "facts": {"pure": True},
            },
            {
                "op": "aten.copy_.default",
                "in": [forgery + "s", forgery],
                "facts": {"pure": True, "writes": [0]},
            },
        ]
        program = {"format": "graphopt", "version": 1, "inputs": inputs, "ops": ops, "outputs": [forgery]}
        (tool.folder / path).write_text(json.dumps(program | {"card": forgery}))

    for path, op in (("a.json", "aten.sin.default"), ("b.json", "aten.cos.default"), ("c.json", forgery)):
        write(path, op)
    for status, *words in [
        (0, "stats", "c.json"),
        (0, "print", "c.json"),
        (0, "run", "a.json"),
        (4, "run", "c.json"),
        (1, "verify", "a.json", "c.json"),
        (1, "verify", "a.json", "b.json", "--run"),
        (1, "diff", "a.json", "c.json"),
        (1, "diff", "a.json", "c.json", "--format=unified"),
        (1, "diff", "a.json", "c.json", "--format=markdown"),
        (3, "--passes=fit{budget=1}", "c.json", "out.json"),
        (2, "stats", forgery),
    ]:
        done = tool(*words, status=status)
        assert "error" in done.stdout + done.stderr
        assert not [
            line for line in (done.stdout + done.stderr).splitlines() if line.lstrip().startswith("::")
        ], words


def test_help_for_one_pass(tool):
    text = tool("--help-pass=fit").stdout
    assert "budget=SIZE|X%|min" in text
    assert "sparsity" not in text


@pytest.mark.parametrize(
    ("word", "meant"),
    [
        ("--passes=recomptue", "recompute"),
        ("--passes=fit{bugdet=50%}", "budget"),
        ("--passes=optimizer{kind=adam}", "adamw"),
        ("--passes=recompute{checkpoints=op:gleu}", "gelu"),
        ("--passes=recompute{segments=TransformerEncoderLayr}", "TransformerEncoderLayer"),
        ("--passes=loss{kind=ce}", "cross_entropy"),
        ("--pases=fit", "--passes"),
        ("dif", "diff"),
    ],
)
def test_a_typing_mistake_gets_a_suggestion(tool, transformer, word, meant):
    assert f"did you mean '{meant}'?" in tool(word, transformer, "out.json", status=2).stderr


@pytest.mark.parametrize(
    ("line", "word", "offered"),
    [
        ("graphopt di", "di", ["diff"]),
        ("graphopt stats --max-", "--max-", ["--max-peak", "--max-overhead"]),
        ("graphopt --passes=fit,d", "fit,d", ["fit,dgc", "fit,dce"]),
        ("graphopt --passes='dgc,fit{effort=2 bu", "dgc,fit{effort=2 bu", ["dgc,fit{effort=2 budget="]),
        ("graphopt --passes=fit in.js", "in.js", []),
    ],
)
def test_bash_completes(line, word, offered):
    script = """source <("$0" --completion); COMP_LINE=$1 COMP_POINT=${#1}; read -ra COMP_WORDS <<<"$1"
        COMP_CWORD=$((${#COMP_WORDS[@]} - 1)); _graphopt graphopt "$2"; printf '%s\\n' "${COMPREPLY[@]}" """
    output = subprocess.check_output(["bash", "-c", script, find_program(), line, word], text=True)
    assert list(filter(None, output.splitlines())) == offered
