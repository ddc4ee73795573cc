"""An ExportedProgram, converted, computes on the runtime what its module does."""

import json

import torch
import torch.export.experimental
from safetensors.torch import load_file, save_file
from torch import nn

from graphopt.convert import convert, main

X = torch.linspace(-2, 2, 48).view(6, 8).sin()


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU(True), nn.Linear(16, 8))
        self.offset = torch.arange(8.0)

    def forward(self, x, scale=2.0):
        return ((self.layers(x) + self.offset) * scale).reshape(x.shape[0] * 2, 4)


def run(tool, x, *flags):
    save_file({"x": x}, tool.folder / "x.safetensors")
    inputs = ["--inputs=out.safetensors", "--inputs=x.safetensors"]
    tool("run", "out.json", *inputs, "--save=after.safetensors", *flags)
    after = load_file(tool.folder / "after.safetensors")
    outputs = json.loads((tool.folder / "out.json").read_text())["outputs"]
    return [after[f"output:{name}"] for name in outputs], after


def test_results_and_buffers_are_the_modules_at_another_size(tool):
    model, sizes = Net(), ({0: torch.export.Dim("batch")}, None)
    torch.export.save(torch.export.export(model, (X, 2.0), dynamic_shapes=sizes), tool.folder / "in.pt2")
    convert(tool.folder / "in.pt2", tool.folder / "out.json")
    (result,), after = run(tool, X[:5].clone(), "--dim=x_0=5")
    torch.testing.assert_close(result, model(X[:5]))
    torch.testing.assert_close(after["layers.1.running_var"], model.layers[1].running_var)
    assert "layers.3" in {op["scope"] for op in tool.ops()}
    small, large = (tool.json("stats", "out.json", f"--dim=x_0={n}")["peak_bytes"] for n in (100, 1000))
    assert large > 9 * small


def test_a_joint_graph_keeps_its_backward_pass_and_can_be_recomputed(tool):
    class Loss(nn.Sequential):
        def forward(self, x):
            return super().forward(x).square().mean()

    torch.manual_seed(0)
    model = Loss(*(layer for _ in range(6) for layer in (nn.Linear(8, 8), nn.GELU())))
    x = X.repeat(20, 1)
    joint = torch.export.experimental._export_forward_backward(torch.export.export(model, (x,)))
    torch.export.save(joint, tool.folder / "in.pt2")
    convert(tool.folder / "in.pt2", tool.folder / "out.json")
    tool.rewrite("recompute", "out.json")
    assert tool.clones()
    (loss, *gradients), _ = run(tool, x)
    torch.testing.assert_close(loss, model(x))
    torch.testing.assert_close(gradients, list(torch.autograd.grad(model(x), list(model.parameters()))))


def test_bad_input_is_named_and_nothing_is_written(tmp_path, monkeypatch, capsys):
    class Branch(nn.Module):
        def forward(self, x):
            return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))

    monkeypatch.chdir(tmp_path)
    torch.export.save(torch.export.export(Branch(), (X,)), "branch.pt2")
    torch.save(X, "tensor.pt2")
    (tmp_path / "text.pt2").write_text("text")
    for name, message in [
        ("branch.pt2", "it has the higher-order op cond"),
        ("tensor.pt2", "PyTorch cannot load it"),
        ("text.pt2", "it is not an archive"),
    ]:
        assert main([name, "out.json"]) == 2
        assert f"{name}: {message}" in capsys.readouterr().err
    assert {path.suffix for path in tmp_path.iterdir()} == {".pt2"}
