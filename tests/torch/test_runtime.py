"""The bundled runtime, held to PyTorch's eager mode."""

import os
import re
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file
from torch_differences import differences_from_eager

import graphopt.torch
from halves import assert_halves_equal_the_whole
from runtime_cases import KERNELS, write_kernel_case
from torch_models import TINY


@pytest.mark.parametrize("name", KERNELS)
def test_a_kernel_agrees_with_pytorch(tool, device, name):
    flags = write_kernel_case(tool.folder, name)
    tool(
        "run",
        f"{name}.json",
        device,
        f"--inputs={name}.inputs",
        f"--expect={name}.expected",
        "--poison",
        *flags,
    )


@pytest.mark.parametrize("updates", [False, True])
@pytest.mark.parametrize("name", TINY)
def test_a_model_agrees_with_pytorch(tool, device, name, updates):
    errors = differences_from_eager(name, tool.folder, updates, device)
    assert len(errors) > 20
    assert {key: error for key, error in errors.items() if not error < 1e-4} == {}


@pytest.fixture(scope="module", params=TINY)
def step(request, tmp_path_factory):
    """With dropout and AdamW."""
    model, make_batch = TINY[request.param]()
    path = tmp_path_factory.mktemp(request.param) / "step.json"
    graphopt.torch.export(path, model, kwargs=make_batch(), optimizer=torch.optim.AdamW(model.parameters()))
    return path


@pytest.mark.parametrize(
    "passes",
    [
        "recompute",
        "recompute{every=1}",
        "auto-recompute",
        "auto-recompute{policy=fusion}",
        "offload{min_size=1KiB}",
        "recompute,offload{min_size=1KiB}",
        "fit{budget=min}",
        "fit{budget=60% host-memory=1GiB}",
    ],
)
def test_a_rewrite_gives_the_same_bits_in_the_predicted_memory(tool, device, step, passes):
    # The fusion policy may not recompute convolutions or batch norms, which leaves it nothing in a ResNet.
    assert tool.rewrite(passes, step)["changed"] or ("fusion" in passes and "resnet" in step.parent.name)
    report = tool.json("verify", step, "out.json", "--run", device, "--steps=3", "--poison")
    assert (report["verdict"], report["tolerance"]) == ("equal", 0)
    for side in "ab":
        assert report[side]["arena_bytes"] == pytest.approx(report[side]["predicted_peak_bytes"], rel=0.05)


@pytest.mark.parametrize("plan", ["", "auto-recompute,", "fit{budget=60%},"])
def test_the_halves_of_a_step_equal_the_whole(tool, device, step, plan):
    assert_halves_equal_the_whole(tool, device, step, plan)


@pytest.mark.parametrize("name", TINY)
def test_inference_is_the_model_in_eval_mode(tool, device, name):
    model, make_batch = TINY[name]()
    batch = make_batch()
    graphopt.torch.export(tool.folder / "in.json", model, kwargs=batch)
    graphopt.torch.load(tool.folder / "in.json", model).save_inputs(tool.folder / "inputs", **batch)
    assert tool.rewrite("split{inference}", "in.json")["warnings"] == []
    (loss,) = tool.json("run", "out.json", device, "--inputs=inputs")["scalar_outputs"].values()
    assert loss == pytest.approx([model.eval()(**batch).item()], rel=1e-5)
    with pytest.raises(graphopt.GraphoptError, match="one half of a split step"):
        graphopt.torch.load(tool.folder / "out.json", model)


def test_dgc_gives_what_it_gives_in_pytorch(tool, device):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(30, 40), torch.nn.Tanh(), torch.nn.Linear(40, 5))
    optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9)
    x = torch.randn(16, 30)
    graphopt.torch.export(
        tool.folder / "in.json", model, (x,), loss=lambda net, x: net(x).square().mean(), optimizer=optimizer
    )
    tool.rewrite(
        "dgc{min_elements=100 rampup_begin_step=2 rampup_step=4 sparsity=0.5,0.9 clip_norm=0.1}", "in.json"
    )
    step = graphopt.torch.load(tool.folder / "out.json", model, optimizer)
    step.save_inputs(tool.folder / "inputs", x)
    for _ in range(10):
        step(x)
    tool("run", "out.json", device, "--inputs=inputs", "--steps=10", "--save=results")
    results = load_file(tool.folder / "results")
    assert results["graphopt.dgc.residual.0.weight"].count_nonzero() == 0.9 * 30 * 40
    for name, want in (model.state_dict() | step.state_dict()).items():
        torch.testing.assert_close(results[name], want, rtol=1e-4, atol=1e-6)


def test_a_dynamic_step_runs_at_the_bound_size(tool, device):
    model = torch.nn.Sequential(torch.nn.Linear(6, 8), torch.nn.Flatten(0), torch.nn.Tanh())
    graphopt.torch.export(
        tool.folder / "in.json",
        model,
        (torch.randn(4, 6),),
        loss=lambda net, x: net(x).mean(),
        dynamic={"arg0": {0: "rows"}},
    )
    x = torch.randn(9, 6)
    graphopt.torch.load(tool.folder / "in.json", model).save_inputs(tool.folder / "inputs", x)
    (loss,) = tool.json("run", "in.json", device, "--inputs=inputs", "--dim=rows=9")[
        "scalar_outputs"
    ].values()
    assert loss == pytest.approx([model(x).mean().item()], rel=1e-5)


def test_the_gpu_check_passes_from_its_folder_and_can_fail(tmp_path, device, testdata):
    script = testdata.parent / "scripts" / "gpu-check"
    subprocess.run([script, "pack", tmp_path], env=os.environ | {"GRAPHOPT_IS_BUILT": "1"}, check=True)
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) < 60 * 2**20
    # One case is made to expect the results of another.
    subprocess.run(
        "tar -xzf bundle.tar.gz && cp cases/gelu.expected cases/tanh.expected && "
        "tar -I 'gzip -1' -cf bundle.tar.gz --remove-files lib cases python",
        shell=True,
        cwd=tmp_path,
        check=True,
    )
    done = subprocess.run(
        [tmp_path / "gpu-check", device.split("=")[1]],
        capture_output=True,
        text=True,
        env=os.environ | {"PYTHON": sys.executable},
    )
    assert done.returncode == 1
    assert "FAILED tanh\n" in done.stdout
    assert "is beside a kernel" in done.stdout
    assert re.search(r"the bridge: \d+ passed, 0 failed", done.stdout)
    assert done.stdout.endswith(f"{len(KERNELS) + len(TINY) + 10} passed, 1 failed\n")
