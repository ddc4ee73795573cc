"""What the bridges ask the executable, so that they parse no message and count no memory themselves."""

import contextlib
import json
import math
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from graphopt._core.budgets import Budget, parse_bytes
from graphopt._core.executable import BUDGET_NOT_MET, GraphoptError, find_program, parse_pipeline, rewrite
from graphs import Graph, chain, wide_blocks


@pytest.fixture
def step(tool):
    return chain((8, "u8[1048576]")).write(tool.folder / "step.json")


@pytest.mark.parametrize(
    ("words", "places", "reason"),
    [
        (["stats", "missing.json"], "", "missing.json"),
        (["--nonsense"], "", "--nonsense"),
        (["--passes=fit{budget=lots}", "--parse"], "--passes: fit: option budget: ", "'lots' is not a size"),
        (["--passes=fit{effort=0}", "step.json", "-"], "step.json: fit: ", "above 0"),
    ],
)
def test_a_failure_is_json_too(tool, step, words, places, reason):
    done = tool(*words, "--json", status=2)
    error = json.loads(done.stdout)["error"]
    assert error.keys() == {"status", "message", "reason"}
    assert done.stderr == f"graphopt: error: {error['message']}\n"
    assert (error["status"], error["message"]) == (2, places + error["reason"])
    assert reason in error["reason"]


@pytest.mark.parametrize(
    "option", ["budget=1MiB", "free_memory=1MiB", "device_memory=2MiB", "device_memory=1"]
)
def test_every_refusal_has_the_lowest_peak_and_its_cause(tool, step, option):
    with pytest.raises(GraphoptError) as caught:
        rewrite(step, tool.folder / "out.json", f"fit{{{option}}}")
    details = caught.value.details
    assert details["status"] == caught.value.status == BUDGET_NOT_MET
    assert details["lowest_peak_bytes"] == tool.rewrite("fit{budget=min}", step)["peak_bytes"]
    assert details["cause"].startswith("at ") and "which allocates 1.00 MiB" in details["cause"]
    assert ("allowance_bytes" in details) == ("memory" in option)


def test_a_limit_that_is_exceeded_is_an_error_beside_the_report(tool, step):
    report = tool.json("--max-peak=1", step, "out.json", status=1)
    assert report["error"]["status"] == 1 and report["after"]["peak_bytes"] > 1
    with pytest.raises(GraphoptError):
        rewrite(step, tool.folder / "out.json", "", flags=["--max-peak=1"])


def test_a_pipeline_is_parsed_into_canonical_options_that_parse_back():
    passes = parse_pipeline(
        "fit{host-memory=1 KiB budget=50% tile curve=false keep='a b',c free_memory=1k,2k prefer=3},"
        "fit{budget=min},dgc{sparsity=0.75 nranks=8},dce"
    )
    assert [(each["name"], each["options"]) for each in passes] == [
        (
            "fit",
            {
                "host_memory": 1024,
                "budget": {"share": 0.5},
                "tile": True,
                "curve": False,
                "keep": ["a b", "c"],
            }
            | {"free_memory": [1024, 2048], "prefer": 3},
        ),
        ("fit", {"budget": "min"}),
        ("dgc", {"sparsity": [0.75], "nranks": 8}),
        ("dce", {}),
    ]
    assert (passes[0]["text"]["tile"], passes[0]["text"]["host_memory"]) == ("tile", "host_memory=1024")
    again = ",".join(f"{each['name']}{{{' '.join(each['text'].values())}}}" for each in passes)
    assert parse_pipeline(again) == passes


def test_budgets_are_read_by_the_executable():
    assert [Budget.parse(each) for each in ("1 MiB", 4096, "25 %", "min", None)] == [
        Budget(bytes=2**20),
        Budget(bytes=4096),
        Budget(share=0.25),
        Budget(share=0.0),
        Budget(),
    ]
    assert Budget.parse("1 MiB").text == "1 MiB"
    for size in ("min", "5%", "1,2", "1 tile", '1" tile', "1}", ""):
        with pytest.raises(GraphoptError, match=r"^host_memory: .* is not a size"):
            parse_bytes("host_memory", size)


def largest_of(sums, sizes):
    return max(sum(factor * math.prod(map(sizes.get, names)) for factor, names in terms) for terms in sums)


def two_lengths():
    graph = Graph(n=64, m=64)
    value = graph.input("x", "f32[n,m]")
    for type_text in (
        "f32[n,n]",
        "f32[7]",
        "f16[m,100]",
        "f32[7]",
        "u8[n-n/3,(m+1)/2]",
        "f32[7]",
        "u8[9000]",
    ):
        value = graph.add("acme.op", [value], type_text)
    graph.outputs = [value]
    return graph


@pytest.mark.parametrize(
    ("graph", "passes", "excess"),
    [
        (chain((40, "f32[n,256]"), n=64), "fit{budget=100%}", 0),
        (chain((40, "f32[n,256]"), n=64), "fit{budget=30%}", 0),
        (chain((4, "f32[n,256]"), (4, "f32[4096]"), n=64), "", 0),
        (wide_blocks(1, "n", n=1000), "tile{count=3}", 0.01),
        (two_lengths(), "", 0),
    ],
)
def test_formulas_bound_the_peak_at_any_size(tool, graph, passes, excess):
    source = graph.write(tool.folder / "in.json")
    report = tool.json(f"--passes={passes}", "--peak-formulas", source, "out.json")
    for side, path in (("before", source), ("after", "out.json")):
        formulas = report[side]["peak_formulas"]
        assert "0" in formulas and len(formulas["total"]) <= 5
        assert 1 <= largest_of(formulas["total"], graph.dims) / report[side]["peak_bytes"] <= 1 + excess
        for scale in ((3, 5), (1, 900), (700, 2), (2000, 3001)):
            sizes = dict(zip(graph.dims, scale, strict=False))
            peak = tool.json("stats", path, *(f"--dim={name}={size}" for name, size in sizes.items()))[
                "peak_bytes"
            ]
            assert peak <= largest_of(formulas["total"], sizes) <= 1.02 * peak + (8192 if excess else 0)


def test_a_verdict_lists_the_decompositions_that_it_assumed(tool, step):
    source = wide_blocks(1).write(tool.folder / "in.json")
    assert tool.rewrite("tile{count=2}", source)["proof"]["assumes"] == [
        "a mean is a sum divided by the count"
    ]
    assert "assuming that a mean is a sum" in tool("verify", source, "out.json", status=1).stdout
    assert tool.rewrite("fit", step)["proof"]["assumes"] == []


def is_running(pid):
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    return False


def open_when_read(pipe):
    """The executable then waits for the pipe's contents."""
    for _ in range(600):
        with contextlib.suppress(OSError):
            return os.open(pipe, os.O_WRONLY | os.O_NONBLOCK)
        time.sleep(0.05)
    raise TimeoutError


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT])
@pytest.mark.parametrize("is_bridge", [True, False])
def test_the_executable_ends_with_a_bridge_and_outlives_any_other_parent(tmp_path, ending, is_bridge):
    os.mkfifo(pipe := tmp_path / "pipe")
    wrapper = tmp_path / "wrapper"
    wrapper.write_text(f'#!/bin/sh\necho $$ > "{tmp_path}/pid"\nexec "{find_program()}" "$@"\n')
    wrapper.chmod(0o755)
    code = (
        "import signal, subprocess, graphopt; signal.signal(signal.SIGINT, signal.default_int_handler); "
        + (
            f"graphopt.stats('{pipe}')"
            if is_bridge
            else f"subprocess.Popen(['{wrapper}', 'stats', '{pipe}']).wait()"
        )
    )
    with subprocess.Popen(
        [sys.executable, "-c", code], env=os.environ | {"GRAPHOPT": str(wrapper)}
    ) as script:
        writer = open_when_read(pipe)
        try:
            pid = int((tmp_path / "pid").read_text())
            script.send_signal(ending)
            deadline = time.monotonic() + (20 if is_bridge else 1)
            while is_running(pid) and time.monotonic() < deadline:
                time.sleep(0.05)
            assert is_running(pid) != is_bridge
        finally:
            os.close(writer)
