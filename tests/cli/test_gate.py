"""What CI relies on: a budget holds for the result, and one gate judges memory, time and results."""

import json

import pytest

from pir import Pir


@pytest.fixture
def mlp(testdata):
    return testdata / "paddle" / "mlp.json"


def test_a_budget_holds_whatever_passes_follow(tool, testdata):
    resnet = testdata / "paddle" / "resnet.json"
    report = tool.json("--passes=fit{budget=60% effort=0.1},dgc{nranks=2},split", resnet, "out.json")
    assert [each["name"] for each in report["passes"]] == ["fit", "dgc", "fit", "split"]
    assert "raised the peak" in report["passes"][2]["notes"][0]
    assert report["after"]["peak_bytes"] <= 0.6 * report["before"]["peak_bytes"]


def test_a_budget_that_later_passes_make_impossible_is_refused(tool, mlp):
    lowest = tool.json("--passes=fit{budget=min effort=0.1}", mlp, "low.json")["after"]["peak_bytes"]
    passes = f"--passes=fit{{budget={lowest} effort=0.1}},dgc{{nranks=2 bucket_size=1GiB}}"
    error = tool.json(passes, mlp, "out.json", status=3)["error"]
    assert "the passes after fit raised the peak" in error["message"] and error["lowest_peak_bytes"] > lowest
    assert not (tool.folder / "out.json").exists()


@pytest.mark.parametrize(
    ("passes", "flag"),
    [("recompute", None), ("tile{batch count=2}", "--rounding-may-differ"), ("dgc", "--updates-may-differ")],
)
def test_the_gate_judges_results_too(tool, mlp, passes, flag):
    tool.rewrite(passes, mlp)
    gate = ["diff", mlp, "out.json", "--max-peak=1GiB", "--max-overhead=900%"]
    if flag:
        (failure,) = tool.json(*gate, status=1)["exceeded_limits"]
        assert flag in failure
    tool(*gate, *filter(None, [flag]))
    tool("diff", mlp, "out.json", "--max-peak=1KiB", "--results-may-differ", status=1)


def test_the_gate_fails_a_wrong_rewrite(tool, mlp):
    (tool.folder / "wrong.json").write_text(mlp.read_text().replace('"1.add"', '"1.subtract"', 1))
    gate = ["diff", mlp, "wrong.json", "--max-peak=1GiB", "--format=markdown"]
    comment = tool(*gate, "--rounding-may-differ", "--updates-may-differ", status=1).stdout
    assert comment.startswith("**Failed: the results differ") and "subtract" in comment.splitlines()[0]
    tool(*gate, "--results-may-differ")


@pytest.mark.parametrize("passes", ["recompute,dgc", "dgc{nranks=1},fit{effort=0.1}"])
def test_gradients_are_compared_by_execution_where_updates_differ(tool, mlp, passes):
    tool.rewrite(passes, mlp)
    run = ["verify", mlp, "out.json", "--run", "--device=cpu"]
    tool(*run, status=1)
    tool(*run, "--updates-may-differ")
    assert "--steps" in tool(*run, "--updates-may-differ", "--steps=2", status=2).stderr
    program = Pir(tool.folder / "out.json")
    program.find("gelu_grad")[-1]["I"].reverse()
    program.write(tool.folder / "out.json")
    different = tool.json(*run, "--updates-may-differ", status=1)["different"]
    assert different and all(name.endswith("@GRAD") for name in different)


@pytest.mark.parametrize(
    ("element", "allowed"), [("f64", 1e-10), ("f32", 1e-4), ("f16", 2e-3), ("bf16", 1.6e-2)]
)
def test_the_tolerance_suits_the_type(tool, element, allowed):
    def write(name, factor):
        value = {"name": "y", "type": f"{element}[256]"}
        op = {"op": "aten.mul.Scalar", "in": ["x"], "out": [value], "attrs": {"other": factor}}
        program = {"format": "graphopt", "version": 1, "inputs": [value | {"name": "x", "kind": "data"}]}
        (tool.folder / name).write_text(json.dumps(program | {"ops": [op], "outputs": ["y"]}))

    write("a.json", 1)
    for error, status in ((allowed / 2, 0), (allowed * 2, 1)):
        write("b.json", 1 + error)
        report = tool.json(
            "verify", "a.json", "b.json", "--run", "--rounding-may-differ", "--device=cpu", status=status
        )
        assert report["tolerance"] == allowed


def test_the_page_has_the_warnings(tool, mlp):
    tool("--passes=dgc{nranks=1}", mlp, "out.json", "--report=page.html")
    assert "dgc: on one rank nothing is exchanged" in (tool.folder / "page.html").read_text()


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("module @jit_f {\n  func.func @main() {\n    stablehlo.return\n  }\n}", "StableHLO"),
        ("// a comment\nfunc.func @f() { return }", "this is MLIR"),
        ("HloModule jit_f\n", "HLO"),
        ("PK\x03\x04", "graphopt.convert"),
    ],
)
def test_other_formats_are_named(tool, text, named):
    assert named in tool("stats", "-", input=text, status=2).stderr


@pytest.mark.parametrize(
    ("passes", "message"),
    [
        ("auto-recompute{max_overhead=10}", "would be 1000%"),
        ("optimizer{momentum=0.999999999}", "below 1 in float32"),
    ],
)
def test_a_number_that_would_be_taken_for_another_is_refused(tool, mlp, passes, message):
    assert message in tool(f"--passes={passes}", mlp, "out.json", status=2).stderr


def test_a_parameter_that_another_op_may_write_is_averaged(tool, mlp):
    program = Pir(mlp)
    program.find("matmul_grad")[2]["#"] = "1.acme_grad_"
    report = tool.rewrite("dgc", program.write(tool.folder / "in.json"))
    assert "another op may write it during the step" in [each["detail"] for each in report["decisions"]]
    assert tool.json("verify", "in.json", "out.json", "--updates-may-differ")["accepted"]
