"""DGC under torchrun with gloo, and on the runtime under mpirun, on loopback. The ranks run this file."""

import json
import os
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from safetensors.numpy import load_file, save_file
from torch import nn
from torch.distributed import _functional_collectives as collectives

import dgc_reference as reference
import graphopt
import graphopt.torch
from dgc_reference import CLIP, DECAY, MOMENTUM, MPIRUN, OPTIONS, RATE, STEPS, launch
from gloo_ranks import process_group
from graphopt._core.executable import find_program

VARIANTS = {
    "plain": ({}, ""),
    "nesterov": ({"nesterov": True, "clip": CLIP}, f"clip_norm={CLIP} bucket_size=10KB"),
}


class Averaged(torch.autograd.Function):
    """All-reduces the gradients of its operands as one buffer."""

    @staticmethod
    def forward(_, *weights):
        return tuple(w.view_as(w) for w in weights)

    @staticmethod
    def backward(_, *gradients):
        fused = collectives.all_reduce(torch.cat([g.flatten() for g in gradients]), "sum", dist.group.WORLD)
        parts = (fused / dist.get_world_size()).split([g.numel() for g in gradients])
        return tuple(part.view_as(g) for part, g in zip(parts, gradients, strict=True))


class Weights(nn.Module):
    def __init__(self, fused=False, seed=0, dtype=torch.float32):
        super().__init__()
        self.fused = fused
        for name, w in reference.draw(seed).items():
            self.register_parameter(name, nn.Parameter(torch.from_numpy(w).to(dtype)))

    def forward(self, **batch):
        weights = Averaged.apply(*self.parameters()) if self.fused else self.parameters()
        return sum((x * (w + w * w / 128)).sum() for w, x in zip(weights, batch.values(), strict=True))


def tensors(rank, step, dtype=torch.float32):
    return {f"x_{name}": torch.from_numpy(x).to(dtype) for name, x in reference.batch(rank, step).items()}


def sgd(model, nesterov=False):
    return torch.optim.SGD(model.parameters(), RATE, MOMENTUM, weight_decay=DECAY, nesterov=nesterov)


def compress(name, model, optimizer, options, dtype=torch.float32):
    graphopt.torch.export(f"{name}.in.json", model, kwargs=tensors(0, 0, dtype), optimizer=optimizer)
    return graphopt.rewrite(f"{name}.in.json", f"{name}.json", f"dgc{{{options}}}")["passes"][0]


def train(rank, ranks):
    """Each rank but the first starts from other weights, which load replaces."""
    for name, (variant, options) in (VARIANTS | {"fused": ({}, ""), "any": ({}, "")}).items():
        model = Weights(fused=name == "fused", seed=rank)
        optimizer = sgd(model, variant.get("nesterov", False))
        count = "" if name == "any" else f"nranks={ranks}"
        report = compress(f"{name}{rank}", model, optimizer, f"{count} {OPTIONS} {options}")
        assert report["counts"]["replaced_all_reduces"] == (name == "fused")
        step = graphopt.torch.load(f"{name}{rank}.json", model, optimizer)
        sent = []
        for number in range(STEPS):
            step(**tensors(rank, number))
            sent.append(step.bytes_sent)
        if name not in ("nesterov", "any"):
            reference.assert_follows_ramp(ranks, sent)
        np.savez(f"{name}{rank}", **{key: w.numpy() for key, w in model.state_dict().items()})


def resume(rank, ranks):
    """With AdamW in bfloat16. It goes on from a checkpoint if there is one."""
    model = Weights(dtype=torch.bfloat16)
    optimizer = torch.optim.AdamW(model.parameters(), 0.05)
    options = f"nranks={ranks} min_elements=1000 rampup_begin_step=1 rampup_step=4 sparsity=0.7,0.9"
    report = compress(f"adam{rank}", model, optimizer, options, torch.bfloat16)
    assert "not the paper's method" in report["warnings"][0]
    step = graphopt.torch.load(f"adam{rank}.json", model, optimizer)
    holders = (model, optimizer, step)
    resumes = Path(f"half{rank}").exists()
    for holder, state in zip(holders, torch.load(f"half{rank}") if resumes else [], strict=resumes):
        holder.load_state_dict(state)
    for number in range(3 * resumes, 6):
        step(**tensors(rank, number, torch.bfloat16))
        if number == 2:
            torch.save([holder.state_dict() for holder in holders], f"half{rank}")
    torch.save(model.state_dict() | step.state_dict(), f"{'resumed' if resumes else 'whole'}{rank}")


def go_wrong(rank, ranks):
    def load(options, timeout=60):
        model = Weights()
        optimizer = sgd(model)
        compress(f"wrong{rank}", model, optimizer, f"min_elements=1000 {options}")
        dist.barrier()
        return graphopt.torch.load(f"wrong{rank}.json", model, optimizer, timeout=timeout)

    with pytest.raises(graphopt.GraphoptError, match=r"for 1 rank, but runs on 2; .* dgc\{nranks=2\}"):
        load("nranks=1")
    with pytest.raises(graphopt.GraphoptError, match="the program is for 3 ranks, but runs on 2"):
        load("nranks=3")
    with pytest.raises(graphopt.GraphoptError, match="disagree on the program: rank 0 differs from rank 1"):
        load(f"nranks=2 sparsity=0.9{rank}")
    step = load("nranks=2")
    step.load_state_dict({key: value + rank for key, value in step.state_dict().items()})
    with pytest.raises(graphopt.GraphoptError, match="disagree on the number of steps"):
        step(**tensors(rank, 0))

    hanging, dying = load("nranks=2", timeout=3), load("nranks=2")
    if rank == 1:
        while not Path("timed_out").exists():
            time.sleep(0.1)
        os._exit(0)
    for step in (hanging, dying):
        with pytest.raises(graphopt.GraphoptError, match="a rank has died, or did not answer"):
            step(**tensors(rank, 0))
        Path("timed_out").touch()


def torchrun(folder, ranks, job):
    words = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    words += ["--master-addr=127.0.0.1", f"--master-port={reference.free_port()}", "--local-addr=127.0.0.1"]
    launch([*words, __file__, job.__name__], folder, PYTHONPATH=str(Path(reference.__file__).parent))


@pytest.mark.parametrize("ranks", [2, 4])
def test_gloo_follows_the_paper(tmp_path, ranks):
    torchrun(tmp_path, ranks, train)
    for name, (variant, _) in (VARIANTS | {"fused": ({}, ""), "any": ({}, "")}).items():
        reference.assert_trained(
            [np.load(tmp_path / f"{name}{rank}.npz") for rank in range(ranks)], **variant
        )
    assert "_c10d_functional.all_reduce" in (tmp_path / "fused0.in.json").read_text()
    assert "_c10d_functional.all_reduce" not in (tmp_path / "fused0.json").read_text()


def test_gloo_resumes(tmp_path):
    for _ in range(2):
        torchrun(tmp_path, 2, resume)
    whole, resumed = (
        [torch.load(tmp_path / f"{name}{rank}") for rank in range(2)] for name in ("whole", "resumed")
    )
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)
    assert whole[0]["graphopt.dgc.step"] == 6
    assert whole[0]["graphopt.dgc.residual.a"].dtype == torch.float32
    assert torch.equal(whole[0]["a"], whole[1]["a"])
    assert not torch.equal(whole[0]["graphopt.dgc.residual.a"], whole[1]["graphopt.dgc.residual.a"])


def test_gloo_never_hangs(tmp_path):
    torchrun(tmp_path, 2, go_wrong)


@pytest.mark.parametrize("name", VARIANTS)
@pytest.mark.parametrize("ranks", [2, 4])
def test_mpi_follows_the_paper(tmp_path, monkeypatch, ranks, name):
    """A run keeps its batch, so there is one for each ten steps."""
    monkeypatch.chdir(tmp_path)
    variant, options = VARIANTS[name]
    model = Weights()
    optimizer = sgd(model, variant.get("nesterov", False))
    compress("step", model, optimizer, f"nranks={ranks} {OPTIONS} {options}")
    sent = []
    for rank in range(ranks):
        graphopt.torch.load("step.in.json", model, optimizer).save_inputs(f"state{rank}", **tensors(0, 0))
    for first in range(0, STEPS, 10):
        for rank in range(ranks):
            arrays = {key: x.numpy() for key, x in tensors(rank, first).items()}
            save_file(arrays | {"rate0": np.array(RATE)}, f"batch{rank}")
        words = ["run", "step.json", "--device=cpu", "--steps=10", "--json", "--poison", "--save=state{rank}"]
        words += ["--inputs=state{rank}", "--inputs=batch{rank}"]
        sent += json.loads(launch([*MPIRUN, "-n", ranks, find_program(), *words], ".").stdout)[
            "step_bytes_sent"
        ]
    results = [load_file(f"state{rank}") for rank in range(ranks)]
    reference.assert_trained(
        results, **variant, batch=lambda rank, step: reference.batch(rank, step // 10 * 10)
    )
    if name == "plain":
        reference.assert_follows_ramp(ranks, sent)


if __name__ == "__main__":
    with process_group():
        globals()[sys.argv[1]](dist.get_rank(), dist.get_world_size())
