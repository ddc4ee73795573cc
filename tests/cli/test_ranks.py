"""What DGC sends, and the runtime under mpirun, on loopback."""

import json
import os
import signal
import subprocess

import numpy as np
import pytest
from safetensors.numpy import load_file

from dgc_reference import LOOPBACK, MPIRUN, launch
from graphopt._core.executable import find_program

RAMP = "rampup_begin_step=1 rampup_step=3 sparsity=0.4,0.9,0.999"


@pytest.fixture
def mlp(testdata):
    return testdata / "paddle" / "mlp.json"


def rank(*words, count=1):
    return ["-n", count, find_program(), "run", "--device=cpu", "--json", *words]


def mpirun(tool, *words, succeeds=True):
    return launch([*MPIRUN, *words], tool.folder, succeeds)


def test_the_measured_payload_is_what_stats_says(tool, mlp):
    report = tool.rewrite(f"dgc{{nranks=2 {RAMP}}}", mlp)
    assert "sparsity 0.4 from step 1" in report["notes"][3]
    assert ["by dense all-reduce" in note for note in report["notes"][2:6]] == [False, True, False, False]
    exchange = tool.json("stats", "out.json")["exchange"]
    sent = json.loads(mpirun(tool, *rank("out.json", "--steps=5", count=2)).stdout)["step_bytes_sent"]
    assert sent == [*exchange["stage_bytes"], exchange["stage_bytes"][-1]]
    compressed, skipped = 4 * (784 * 256 + 7 * 256 * 256), 4 * (8 * 256 + 256 * 10 + 10)
    assert (exchange["dense_bytes"], exchange["collectives"]) == (compressed + skipped, 4)
    assert exchange["added_state_bytes"] == compressed + 8
    assert 450 < compressed / (sent[-1] - skipped) < 510


def test_three_steps_a_restart_and_three_more_equal_six(tool, mlp):
    tool.rewrite(f"recompute,dgc{{nranks=2 {RAMP} bucket_size=1MiB}},fit{{budget=90%}}", mlp)
    mpirun(tool, *rank("out.json", "--steps=6", "--save=whole{rank}", "--poison", count=2))
    mpirun(tool, *rank("out.json", "--steps=3", "--save=part{rank}", count=2))
    mpirun(tool, *rank("out.json", "--steps=3", "--inputs=part{rank}", "--save=part{rank}", count=2))
    for number in range(2):
        assert (tool.folder / f"part{number}").read_bytes() == (tool.folder / f"whole{number}").read_bytes()
    first, second = (load_file(tool.folder / f"whole{number}") for number in range(2))
    same = {name for name in first if np.array_equal(first[name], second[name])}
    assert {"linear_0.w_0", "linear_0.b_0", "linear_0.b_0_velocity_0"} <= same
    assert same.isdisjoint({"output:loss", "linear_0.w_0_velocity_0", "graphopt.dgc.residual.linear_0.w_0"})


def test_without_nranks_any_number_of_ranks_train_alike(tool, mlp):
    states = []
    for option in ("nranks=3", ""):
        tool.rewrite(f"dgc{{{option} {RAMP}}}", mlp)
        mpirun(tool, *rank("out.json", "--steps=3", "--save=state{rank}", count=3))
        states += [load_file(tool.folder / f"state{number}") for number in (0, 2)]
    for name in ("linear_0.w_0", "linear_0.b_0"):
        np.testing.assert_array_equal(states[2][name], states[3][name])
        np.testing.assert_allclose(states[2][name], states[0][name], rtol=1e-5, atol=1e-7)
    tool("run", "out.json", "--device=cpu")


def test_the_model_of_the_exchange(tool, mlp):
    tool.rewrite("dgc", mlp)
    exchange = tool.json("stats", "out.json", "--network-bandwidth=1e9", "--network-latency=1e-5")["exchange"]
    assert exchange["break_even_ranks"] == pytest.approx(1000, rel=0.01)
    points = {point["ranks"]: point for point in exchange["scaling"]}
    assert (min(points), max(points)) == (2, 4096)
    assert points[8]["dense_seconds"] == pytest.approx(6e-5 + 2 * 7 / 8 * exchange["dense_bytes"] / 1e9)
    payload = 7 * exchange["selected_bytes"] + 2 * 7 / 8 * exchange["skipped_bytes"]
    assert points[8]["gathered_seconds"] == pytest.approx(12e-5 + payload / 1e9)
    assert points[2048]["gathered_seconds"] > points[2048]["dense_seconds"]
    assert "break-even   1007 ranks" in tool("stats", "out.json").stdout


def test_stages_share_the_ramp_evenly(tool, mlp):
    notes = tool.rewrite("dgc{nranks=1 rampup_step=10 sparsity=0.5,0.9,0.99}", mlp)["notes"]
    assert notes[1:] == ["sparsity 0.5 from step 0", "sparsity 0.9 from step 4", "sparsity 0.99 from step 7"]


def test_too_many_ranks_for_gathering_is_a_warning(tool, mlp):
    assert "exceeds a dense all-reduce" in tool.rewrite("dgc{nranks=2048}", mlp)["warnings"][0]
    assert not any("all_gather" in op["op"] for op in tool.ops())


def test_ranks_that_disagree_say_so(tool, mlp):
    tool.rewrite("dgc{nranks=2}", mlp)
    tool.rewrite("dgc{nranks=2 sparsity=0.9}", mlp, "other.json")
    tool.rewrite("dgc{nranks=1}", mlp, "one.json")
    assert (
        "the program is for 2 ranks, but runs on 1; start it with mpirun -n 2"
        in tool("run", "out.json", status=2).stderr
    )
    for words, message in [
        (rank("one.json", count=2), "for 1 rank, but runs on 2; rewrite the original with dgc{nranks=2}"),
        (rank("out.json", count=3), "the program is for 2 ranks, but runs on 3"),
        (rank("out.json", "--save=state", count=2), "put {rank} into the name"),
        (
            [*rank("out.json"), ":", *rank("other.json")],
            "disagree on the program: rank 0 differs from rank 1",
        ),
        ([*rank("out.json"), ":", *rank("out.json", "--steps=2")], "disagree on --steps"),
        ([*rank("out.json"), ":", *rank("out.json", "--seed=1")], "disagree on the parameters"),
    ]:
        done = mpirun(tool, *words, succeeds=False)
        assert (done.returncode, message in done.stderr) == (2, True), done.stderr


@pytest.mark.parametrize(
    ("blow", "message"), [(signal.SIGSTOP, "did not answer within 3 s"), (signal.SIGKILL, "signal 9")]
)
def test_a_rank_that_hangs_or_dies_ends_the_run(tool, mlp, blow, message):
    tool.rewrite("dgc{nranks=2}", mlp)
    words = rank("out.json", "--steps=100000", "--timeout=3")
    victim = ["-n", 1, "sh", "-c", 'echo $$ >pid; exec "$@"', "sh", *words[2:]]
    with subprocess.Popen(
        list(map(str, [*MPIRUN, *words, ":", *victim])),
        cwd=tool.folder,
        env=os.environ | LOOPBACK,
        stderr=subprocess.STDOUT,
        stdout=subprocess.PIPE,
        text=True,
    ) as job:
        try:
            assert " of 100000" in job.stdout.readline()
            os.kill(int((tool.folder / "pid").read_text()), blow)
            assert message in job.communicate(timeout=60)[0]
            assert job.returncode != 0
        finally:
            job.terminate()


def test_decay_enters_once_however_many_ranks(tool):
    """With a gradient of zero, one rank and four make the same updates."""
    inputs = [{"name": name, "type": "f32[64]", "kind": "parameter"} for name in ("w", "u")]
    inputs += [{"name": "x", "type": "f32[64]"}, {"name": "rate", "type": "f32[]", "kind": "state"}]
    facts = {"pure": True, "writes": [0, 3], "update": {"parameter": 0, "gradient": 1}}
    gradient = {
        "op": "aten.mul.Scalar",
        "in": ["x"],
        "out": [{"name": "g", "type": "f32[64]"}],
        "attrs": {"other": 0},
    }
    update = {
        "op": "graphopt.sgd.default",
        "in": ["w", "g", "rate", "u"],
        "attrs": {"momentum": 0.9, "weight_decay": 50.0},
    }
    ops = [gradient | {"facts": {"pure": True}, "phase": "backward"}, update | {"facts": facts}]
    (tool.folder / "in.json").write_text(
        json.dumps({"format": "graphopt", "version": 1, "inputs": inputs, "ops": ops, "outputs": []})
    )
    for ranks, steps in ((1, 1), (1, 5), (4, 5)):
        report = tool.rewrite(f"dgc{{nranks={ranks} min_elements=1 sparsity=0.9}}", "in.json")
        assert report["counts"]["compressed_parameters"] == 1
        mpirun(tool, *rank("out.json", f"--steps={steps}", f"--save={ranks}-{steps}-{{rank}}", count=ranks))
    early, alone, together = (load_file(tool.folder / name)["w"] for name in ("1-1-0", "1-5-0", "4-5-3"))
    np.testing.assert_allclose(together, alone, rtol=1e-6)
    assert not np.allclose(early, alone)


def test_a_constant_gradient_is_compressed_like_any_other(tool, testdata):
    program = json.loads((testdata / "graphopt" / "v1-torch.json").read_text())
    total = next(op for op in program["ops"] if op["op"] == "aten.sum.dim_IntList")
    total |= {"op": "aten.zeros.default", "in": [], "attrs": {"size": [1, 8]}}
    (tool.folder / "in.json").write_text(json.dumps(program))
    tool.rewrite("dgc{nranks=2 min_elements=1 sparsity=0.75}", "in.json")
    tool("verify", "in.json", "out.json", "--updates-may-differ")
    sent = json.loads(mpirun(tool, *rank("out.json", "--steps=2", count=2)).stdout)["step_bytes_sent"]
    # A quarter of two 8 x 8 weights and four vectors of 8, as a position and an entry of 4 bytes each.
    assert sent == [(2 * 64 + 4 * 8) // 4 * (4 + 4)] * 2


def test_the_whole_models_compression_and_the_link_on_which_it_pays(tool, testdata):
    mlp = testdata / "paddle" / "mlp.json"
    usual, whole = (tool.rewrite(f"dgc{{nranks=4 {option}}}", mlp) for option in ("", "min_elements=1"))
    assert usual["figures"]["compression"] < 270 < whole["figures"]["compression"]
    assert "min_elements=1 compresses" in usual["notes"][-1]
    speed = whole["figures"]["break_even_bytes_per_second"]
    report = tool.json("stats", "out.json", f"--network-bandwidth={speed}")
    (point,) = [each for each in report["exchange"]["scaling"] if each["ranks"] == 4]
    added = report["seconds"] - tool.json("stats", mlp)["seconds"]
    assert point["dense_seconds"] - point["gathered_seconds"] == pytest.approx(added, rel=0.1)
    assert (
        report["exchange"]["compression"]
        == report["exchange"]["dense_bytes"] / report["exchange"]["stage_bytes"][-1]
    )
