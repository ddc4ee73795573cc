"""`fit` as a script sees it."""

import json
import os
import re

import pytest


@pytest.fixture
def mlp(testdata):
    return testdata / "paddle" / "mlp.json"


@pytest.mark.parametrize("name", ["mlp", "resnet", "transformer"])
def test_the_written_program_is_within_the_budget(tool, testdata, name):
    source = testdata / "paddle" / f"{name}.json"
    report = tool.rewrite("fit{budget=45%}", source)
    budget = report["counts"]["budget_bytes"]
    assert budget == int(0.45 * tool.json("stats", source)["peak_bytes"])
    assert tool.json("stats", "out.json")["peak_bytes"] <= budget
    assert 0 < report["figures"]["least_added_seconds"] <= report["figures"]["added_seconds"]
    tool("verify", source, "out.json")


def test_a_budget_not_met_is_status_3_and_names_one_that_can_be(tool, mlp):
    (tool.folder / "out.json").write_text("old")
    done = tool("--passes=fit{budget=1MiB}", mlp, "out.json", status=3)
    assert ((tool.folder / "out.json").read_text(), done.stdout) == ("old", "")
    lowest = int(re.search(r"lowest peak found is .*? \((\d+) bytes\), at .*op \d+ \(pd_op", done.stderr)[1])
    assert tool.rewrite(f"fit{{budget={lowest}}}", mlp)["peak_bytes"] <= lowest


def test_plans_repeat_on_any_number_of_cores(tool, mlp):
    tool("--passes=fit{budget=35%}", mlp, "a.json")
    one_core = {min(os.sched_getaffinity(0))}
    tool("--passes=fit{budget=35%}", mlp, "b.json", preexec_fn=lambda: os.sched_setaffinity(0, one_core))
    assert (tool.folder / "a.json").read_bytes() == (tool.folder / "b.json").read_bytes()


def test_more_effort_is_never_worse_and_shows_progress(tool, mlp):
    runs = [
        tool(f"--passes=fit{{budget=30% effort={effort}}}", "--json", mlp, "out.json") for effort in (1, 2, 3)
    ]
    seconds = [json.loads(done.stdout)["after"]["seconds"] for done in runs]
    assert seconds == sorted(seconds, reverse=True)
    assert "round 3 of 3" in runs[2].stderr


def test_the_curve_alone_changes_nothing(tool, mlp):
    curve = tool.rewrite("fit{curve}", mlp)["curve"]
    assert (tool.folder / "out.json").read_bytes() == mlp.read_bytes()
    peaks, seconds = ([point[key] for point in curve] for key in ("peak_bytes", "seconds"))
    assert len(curve) > 4
    assert (peaks, seconds) == (sorted(set(peaks), reverse=True), sorted(set(seconds)))


def test_a_share_scales_a_budget_in_bytes(tool, mlp):
    report = tool.json("--passes=fit{budget=80MiB}", "--budget-share=0.25", mlp, "out.json")
    assert report["passes"][0]["counts"]["budget_bytes"] == 20 * 2**20


def test_a_profile_steers_the_plan(tool):
    def op(name, operands, size):
        result = {"name": name, "type": f"u8[{size}]"}
        return {"op": f"demo.{name}", "in": operands, "out": [result], "facts": {"pure": True}}

    ops = [op("a", [], 1000), op("b", [], 1001), op("c", ["a", "b"], 1), op("wide", ["c"], 2000)]
    ops += [op("d", ["wide"], 1), op("e", ["d", "a", "b"], 1)]
    program = {"format": "graphopt", "version": 1, "ops": ops, "outputs": ["e"]}
    (tool.folder / "in.json").write_text(json.dumps(program))
    slow_a = {"op": "demo.a", "in": [], "out": ["u8[1000]"], "seconds": 1}
    (tool.folder / "times.json").write_text(
        json.dumps({"format": "graphopt-profile", "version": 1, "ops": [slow_a]})
    )
    for flags, clone in [([], "demo.a"), (["--profile=times.json"], "demo.b")]:
        tool("--passes=fit{budget=3100}", *flags, "in.json", "out.json")
        assert [op["op"] for op in tool.clones()] == [clone]


def test_a_profile_gives_scratch_and_stands_for_ops_that_it_lacks(tool):
    def op(name, size):
        return {
            "op": "demo.f",
            "in": ["x"],
            "out": [{"name": name, "type": f"u8[{size}]"}],
            "facts": {"pure": True},
        }

    program = {
        "format": "graphopt",
        "version": 1,
        "inputs": [{"name": "x", "type": "u8[0]"}],
        "outputs": ["b"],
    }
    (tool.folder / "in.json").write_text(json.dumps(program | {"ops": [op("a", 1000), op("b", 2000)]}))
    entry = {"op": "demo.f", "in": ["u8[0]"], "out": ["u8[1000]"], "seconds": 1, "scratch_bytes": 3000}

    def stats(status=0, **keys):
        profile = {"format": "graphopt-profile", "version": 1, "ops": [entry]} | keys
        (tool.folder / "profile.json").write_text(json.dumps(profile))
        done = tool("stats", "in.json", "--profile=profile.json", "--json", status=status)
        return (
            done.stderr
            if status
            else [json.loads(done.stdout)[key] for key in ("peak_bytes", "scratch_bytes", "seconds")]
        )

    assert stats() == [4000, 3000, pytest.approx(1)]
    assert stats(extrapolate=True) == [8000, 6000, pytest.approx(3)]
    assert "ops[0].scratch_bytes: expected a size" in stats(2, ops=[entry | {"scratch_bytes": -1}])
    assert "at ops[0]" in stats(2, extrapolate=True, ops=[entry | {"in": ["u9[0]"]}])


def test_presets_rates_and_profiles_set_the_modelled_time(tool, testdata):
    def seconds(*flags):
        return tool.json("stats", "--dim=n=1024", *flags, testdata / "graphopt" / "v1.json")["seconds"]

    assert seconds("--hardware=h100") < seconds("--hardware=a100")
    assert seconds("--memory-bandwidth=1e9", "--hardware=a100") == seconds(
        "--memory-bandwidth=1e9", "--flops=19.5e12", "--launch-seconds=5e-6"
    )
    assert seconds("--profile", testdata / "profiles" / "v1.json") == pytest.approx(0.25, rel=1e-3)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--passes=fit{budget=lots}"], "'lots' is not a size"),
        (["--passes=fit{effort=0}"], "above 0"),
        (["--passes=fit{keep=nothing}"], "keep: .*nothing"),
        (["--hardware=abacus"], "'abacus' is not one of v100"),
        (["--profile=times.json"], r"times.json: at ops\[0\].seconds: expected a number from 0"),
        (["--profile=other.json"], "other.json: the profile times none of the program's ops"),
    ],
)
def test_bad_usage(tool, mlp, words, message):
    for name, seconds in [("times.json", -1), ("other.json", 1)]:
        profile = {"format": "graphopt-profile", "version": 1, "ops": [{"op": "a", "seconds": seconds}]}
        (tool.folder / name).write_text(json.dumps(profile))
    assert re.search(message, tool(*words, mlp, "out.json", status=2).stderr)


def test_of_a_pinned_layer_norm_only_the_needed_results_are_held(tool, testdata):
    source = testdata / "paddle" / "transformer.json"
    report = tool.json(
        "--passes=fit{budget=30% keep=op:layer_norm}", source, "out.json", "--explain=op:layer_norm"
    )
    assert not any(op["op"] == "pd_op.layer_norm" for op in tool.clones())
    assert {entry["action"] for entry in report["passes"][0]["explanations"]} == {"kept"}
    tool.rewrite("split{inference}", source)
    alive = tool.json("stats", "out.json", "--top=1000")["largest_values"]
    assert not any(value["op"] == "pd_op.layer_norm" and value["type"] == "f32[8,128]" for value in alive)


def test_a_plan_that_beats_the_bound_by_offloading_is_not_given_that_bound(tool, testdata):
    source = testdata / "paddle" / "transformer.json"
    alone = tool.rewrite("fit{budget=50%}", source)["figures"]
    (report,) = tool.json(
        "--passes=fit{budget=50% host_memory=1g}", "--link-bandwidth=1e16", source, "out.json"
    )["passes"]
    assert (
        report["figures"]["least_added_seconds"]
        <= report["figures"]["added_seconds"]
        < alone["least_added_seconds"]
    )
    assert "lower bound" not in " ".join(report["notes"])


def test_device_memory_reports_an_allowance_that_adds_up(tool, testdata):
    report = tool.json(
        "--passes=fit{device_memory=200MiB}", testdata / "paddle" / "transformer.json", "out.json"
    )
    (fit,), after = report["passes"], report["after"]
    assert fit["changed"]
    assert (
        after["peak_bytes"] + sum(after["resident_bytes"].values()) + fit["counts"]["allowance_bytes"]
        <= 200 << 20
    )
    assert "for the context" in fit["notes"][0]
