"""What the PyTorch bridge stored at the release 2b245fd."""

import pytest
import torch
from torch import nn

import graphopt.torch

X = torch.linspace(-2, 2, 64 * 16).view(64, 16).sin()


def resumed(folder, name):
    model = nn.Sequential(
        *(layer for _ in range(4) for layer in (nn.Linear(16, 16), nn.BatchNorm1d(16), nn.GELU()))
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    state = torch.load(folder / "torch.pt")
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    return graphopt.torch.load(folder / name, model, optimizer), state["step"]


def test_training_with_dgc_resumes_as_it_did_then(testdata):
    step, state = resumed(testdata / "released" / "2b245fd", "torch-small.json")
    step.load_state_dict(state)
    assert [step(X).item() for _ in range(3)] == pytest.approx([0.33661667, 0.28608859, 0.27315575], rel=1e-4)


def test_its_state_serves_a_program_that_is_made_today(testdata, tmp_path):
    folder = testdata / "released" / "2b245fd"
    graphopt.rewrite(
        folder / "torch.json", tmp_path / "new.json", "recompute,dgc{min_elements=64 sparsity=0.9}"
    )
    losses = []
    for name in ("torch-small.json", tmp_path / "new.json"):
        step, state = resumed(folder, name)
        step.load_state_dict(state)
        losses.append([step(X).item() for _ in range(3)])
    assert losses[0] == losses[1]


def test_transfers_without_waits_still_train(testdata):
    plain, offloaded = (
        resumed(testdata / "released" / "2b245fd", name)[0] for name in ("torch.json", "torch-offloaded.json")
    )
    assert [offloaded(X) for _ in range(3)] == [plain(X) for _ in range(3)]
