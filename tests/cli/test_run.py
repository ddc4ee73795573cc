"""`run` and `verify --run`, with no framework."""

import json
import os
import shutil
import subprocess

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from graphopt._core.executable import find_program


def write_program(path, inputs, ops, outputs):
    """An input is (name, type, kind), and an op is (name, operands, result, type, attributes)."""
    program = {
        "format": "graphopt",
        "version": 1,
        "inputs": [dict(zip(("name", "type", "kind"), entry, strict=True)) for entry in inputs],
        "ops": [
            {
                "op": op,
                "in": operands,
                "out": [{"name": name, "type": type_}],
                "attrs": attrs,
                "facts": {"pure": True},
            }
            for op, operands, name, type_, attrs in ops
        ],
        "outputs": outputs,
    }
    path.write_text(json.dumps(program))


def write_chain(path, *functions):
    names = ["x", *(f"h{i}" for i in range(len(functions)))]
    ops = [(f"aten.{f}.default", [names[i]], names[i + 1], "f32[4,5]", {}) for i, f in enumerate(functions)]
    write_program(path, [("x", "f32[4,5]", "data")], ops, names[-1:])


@pytest.fixture
def mlp(testdata):
    return testdata / "paddle" / "mlp.json"


@pytest.mark.parametrize(
    ("name", "passes"),
    [
        *(
            (name, passes)
            for name in ("mlp", "resnet", "transformer")
            for passes in ("recompute", "auto-recompute", "offload", "fit{budget=min}")
        ),
        ("transformer", "recompute,offload{target=cpu}"),
        ("transformer", "fit{budget=30% host-memory=1GiB}"),
        ("transformer", "simplify,auto-recompute{policy=fusion}"),
    ],
)
def test_a_rewrite_gives_the_same_bits_in_the_predicted_memory(tool, device, testdata, name, passes):
    source = testdata / "paddle" / f"{name}.json"
    assert tool.rewrite(passes, source)["changed"]
    report = tool.json("verify", source, "out.json", "--run", device, "--steps=2", "--poison")
    assert (report["verdict"], report["tolerance"]) == ("equal", 0)
    for side in "ab":
        assert report[side]["arena_bytes"] == pytest.approx(report[side]["predicted_peak_bytes"], rel=0.05)


def test_dropout_replayed_from_a_seed_gives_the_same_bits(tool, device, testdata):
    tool.rewrite("seed-dropout", testdata / "paddle" / "transformer.json", "seeded.json")
    tool.rewrite("recompute{dropout=seed}", "seeded.json")
    assert any(op["op"] == "pd_op.dropout" for op in tool.clones())
    assert tool.json("verify", "seeded.json", "out.json", "--run", device)["verdict"] == "equal"


def test_a_fitted_program_runs_where_the_original_does_not(tool, device, testdata):
    source = testdata / "paddle" / "transformer.json"
    tool.rewrite("fit{budget=35%}", source)
    tool("run", "out.json", device, "--memory-limit=100MiB")
    assert (
        "out of memory: the limit is 100"
        in tool("run", source, device, "--memory-limit=100MiB", status=3).stderr
    )


def test_made_up_inputs_train(tool, device, mlp):
    losses = tool.json("run", mlp, device, "--steps=6")["scalar_outputs"]["loss"]
    assert losses[0] == pytest.approx(np.log(10), rel=0.1)
    assert losses == sorted(set(losses), reverse=True)
    assert tool.json("run", mlp, device, "--seed=1")["scalar_outputs"]["loss"] != losses[:1]


def test_a_saved_run_resumes(tool, device, testdata):
    tool.rewrite(
        "dgc{rampup_begin_step=1 rampup_step=2 sparsity=0.9,0.99}", testdata / "paddle" / "transformer.json"
    )
    tool("run", "out.json", device, "--steps=3", "--save=whole")
    tool("run", "out.json", device, "--steps=2", "--save=part")
    tool("run", "out.json", device, "--inputs=part", "--save=part")
    assert (tool.folder / "part").read_bytes() == (tool.folder / "whole").read_bytes()
    assert load_file(tool.folder / "whole")["graphopt.dgc.step"] == [3]


@pytest.mark.parametrize("name", ["resnet", "transformer"])
def test_the_number_of_threads_changes_no_bit(tool, testdata, name):
    for threads in ("1", "3"):
        words = ["run", testdata / "paddle" / f"{name}.json", "--device=cpu", f"--save={threads}"]
        assert f"cpu ({threads} thread" in tool(*words, env=os.environ | {"OMP_NUM_THREADS": threads}).stdout
    assert (tool.folder / "1").read_bytes() == (tool.folder / "3").read_bytes()


def test_the_first_value_that_differs_is_named(tool, device):
    write_chain(tool.folder / "a.json", "abs", "sin", "exp")
    write_chain(tool.folder / "b.json", "abs", "cos", "exp")
    text = tool("verify", "a.json", "b.json", "--run", device, status=1).stdout
    assert "different: 'output:h2'" in text
    assert "the first value to differ is h1, from op 1 (aten.cos.default)" in text
    tool("verify", "a.json", "b.json", "--run", device, "--tolerance=10")


def test_a_comparison_of_nans_proves_nothing(tool, device):
    write_chain(tool.folder / "a.json", "sin", "log")
    assert "NaNs proves nothing" in tool("verify", "a.json", "a.json", "--run", device, status=4).stdout
    assert "there are NaNs in output:h1" in tool("run", "a.json", device).stderr


def test_all_ops_without_kernels_are_listed(tool):
    write_chain(tool.folder / "a.json", "erfinv", "digamma", "exp", "erfinv")
    error = tool("run", "a.json", "--save=results", status=4).stderr
    assert "no kernels for:\n  aten.digamma.default (1 call)\n  aten.erfinv.default (2 calls)\n" in error
    assert not (tool.folder / "results").exists()


def test_npy_files_are_inputs(tool, device):
    write_chain(tool.folder / "a.json", "neg")
    x = np.arange(20.0).reshape(4, 5)
    np.save(tool.folder / "x.npy", x)
    np.save(tool.folder / "other.npy", x.astype(np.float16) + 1)
    for given, want in (("x.npy", -x), ("x=other.npy", -x - 1)):
        tool("run", "a.json", device, "--inputs", given, "--save=results")
        assert np.array_equal(load_file(tool.folder / "results")["output:h0"], want)


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"x": np.zeros((5, 4), np.float32)}, "the input 'x' is f32[4,5], but f32[5,4] is given"),
        ({"x": np.zeros((4, 5), np.int64)}, "but i64[4,5] is given"),
        ({"z": np.zeros((4, 5), np.float32)}, "the program has no input 'z'"),
    ],
)
def test_a_wrong_input_is_named(tool, tensors, message):
    write_chain(tool.folder / "a.json", "neg")
    save_file(tensors, tool.folder / "inputs")
    assert message in tool("run", "a.json", "--inputs=inputs", status=2).stderr


def test_a_tensor_file_that_is_cut_short_is_refused(tool):
    write_chain(tool.folder / "a.json", "neg")
    save_file({"x": np.zeros((4, 5), np.float32)}, tool.folder / "safe")
    np.save(tool.folder / "x.npy", np.zeros((4, 5), np.float32))
    for name in ("safe", "x.npy"):
        whole = (tool.folder / name).read_bytes()
        for size in (0, 7, 20, len(whole) - 1):
            (tool.folder / "cut").write_bytes(whole[:size])
            assert "error: cut: " in tool("run", "a.json", "--inputs=x=cut", status=2).stderr


@pytest.mark.parametrize("index", [-1, 3, 2**40])
def test_an_index_out_of_range_is_an_error(tool, device, index):
    inputs = [("table", "f32[3,2]", "parameter"), ("ids", "i64[50]", "data")]
    write_program(
        tool.folder / "a.json",
        inputs,
        [("aten.embedding.default", ["table", "ids"], "y", "f32[50,2]", {})],
        ["y"],
    )
    tool("run", "a.json", device)  # made-up indices are in range
    np.save(tool.folder / "ids.npy", np.full(50, index))
    assert (
        "op 0 (aten.embedding.default): an index is out of range"
        in tool("run", "a.json", device, "--inputs=ids.npy", status=2).stderr
    )


def test_expected_tensors_that_differ_are_status_1(tool):
    write_chain(tool.folder / "a.json", "neg")
    x = np.ones((4, 5), np.float32)
    save_file({"x": x}, tool.folder / "inputs")
    save_file({"output:h0": x * -1.001}, tool.folder / "expected")
    tool("run", "a.json", "--inputs=inputs", "--expect=expected", "--tolerance=1e-4", status=1)
    tool("run", "a.json", "--inputs=inputs", "--expect=expected", "--tolerance=1e-2")


def test_a_measured_profile_steers_fit(tool, device, mlp):
    tool("run", mlp, device, "--steps=2", "--write-profile=profile.json")
    profile = json.loads((tool.folder / "profile.json").read_text())
    assert {"pd_op.matmul", "pd_op.gelu_grad", "pd_op.momentum_"} <= {entry["op"] for entry in profile["ops"]}
    assert all(entry["seconds"] > 0 for entry in profile["ops"])
    report = tool.json("--passes=fit{budget=50%}", "--profile=profile.json", mlp, "out.json")
    assert report["before"]["seconds"] >= sum(entry["seconds"] for entry in profile["ops"])


def test_a_trace_has_copies_on_their_own_track(tool, device, mlp):
    tool.rewrite("offload", mlp)
    tool("run", "out.json", device, "--trace=trace.json")
    events = json.loads((tool.folder / "trace.json").read_text())["traceEvents"]
    tracks = {(event["name"], event["tid"]) for event in events if event["ph"] == "X"}
    assert {("pd_op.matmul", 0), ("pd_op.memcpy", 1)} <= tracks


def test_without_a_gpu_auto_says_so_and_cuda_is_status_4(tool):
    write_chain(tool.folder / "a.json", "neg")
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    assert "running on cpu" in tool("run", "a.json", env=hidden).stderr
    error = tool("run", "a.json", "--device=cuda", env=hidden, status=4).stderr
    assert "CUDA cannot be used" in error
    assert "undefined symbol" not in error


def test_the_program_needs_no_cuda_module(tool):
    write_chain(tool.folder / "a.json", "neg")
    alone = shutil.copy(find_program(), tool.folder)
    done = subprocess.run(
        [alone, "run", "a.json"], cwd=tool.folder, capture_output=True, text=True, check=True
    )
    assert "built without nvcc" in done.stderr
    assert "cuda" not in subprocess.check_output(["ldd", alone], text=True).replace(str(tool.folder), "")


@pytest.mark.parametrize("padding", [-1, 2**63 - 1])
def test_a_window_out_of_range_is_an_error(tool, padding):
    inputs = [("x", "f32[1,1,4,4]", "data"), ("w", "f32[1,1,1,1]", "parameter")]
    attributes = {"stride": [1, 1], "padding": [padding] * 2, "dilation": [1, 1], "groups": 1}
    convolution = ("aten.convolution.default", ["x", "w", None], "y", "f32[1,1,4,4]", attributes)
    write_program(tool.folder / "a.json", inputs, [convolution], ["y"])
    assert "padding is out of range" in tool("run", "a.json", status=2).stderr
