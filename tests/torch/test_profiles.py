"""A profile measured in PyTorch. Its allocator is the judge."""

import json

import pytest
import torch
from torch import nn

import graphopt
import graphopt.torch
from torch_memory import measured_peak


def loss_of(model, x):
    return model(x).square().mean()


def test_a_profile_trains_nothing_and_makes_the_peak_hold(tool):
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Conv2d(8, 8, 7, padding=3), nn.BatchNorm2d(8), nn.Dropout()) for _ in range(4)]
    model, x = (
        nn.Sequential(*blocks).double(),
        torch.randn(1, 8, 48, 48).double(),
    )  # float64 unfolds its images
    optimizer, path = torch.optim.SGD(model.parameters(), 0.1, 0.9), tool.folder / "step.json"
    graphopt.torch.export(path, model, (x,), loss=loss_of, optimizer=optimizer)
    step = graphopt.torch.load(path, model, optimizer)
    state, generator = (
        {name: each.clone() for name, each in model.state_dict().items()},
        torch.get_rng_state(),
    )
    step.write_profile(tool.folder / "profile.json", x)
    torch.testing.assert_close(dict(model.state_dict()), state, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), generator)
    entries = json.loads((tool.folder / "profile.json").read_text())["ops"]
    assert all(entry["seconds"] > 0 for entry in entries)

    graphopt.torch.export(
        tool.folder / "other.json", model, (x[..., :40],), loss=loss_of, optimizer=optimizer
    )
    assert "of another model, or other sizes?" in tool("stats", "other.json", "--profile=profile.json").stderr
    assert "warning" not in tool("stats", path, "--profile=profile.json").stderr

    measured = measured_peak(lambda: step(x))
    assert tool.json("stats", path)["peak_bytes"] < measured / 2
    assert tool.json("stats", path, "--profile=profile.json")["peak_bytes"] == pytest.approx(
        measured, rel=0.03
    )
    budget = int(0.92 * measured)
    tool(f"--passes=fit{{budget={budget}}}", "--profile=profile.json", path, "small.json")
    small = graphopt.torch.load(tool.folder / "small.json", model, optimizer)
    assert measured_peak(lambda: small(x)) <= 1.01 * budget


def test_a_loss_of_the_wrong_form_is_explained(tmp_path):
    with pytest.raises(graphopt.GraphoptError, match=r"It is `loss\(model, \*args"):
        graphopt.torch.export(tmp_path / "a.json", nn.Linear(2, 2), (torch.ones(2),) * 2, loss=nn.MSELoss())
