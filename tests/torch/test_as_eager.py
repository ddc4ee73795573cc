"""A step that runs in eager mode runs here, and in no more memory."""

import ast
import contextlib
import copy
import json
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import graphopt
import graphopt.torch
from graphopt import GraphoptError
from stock_torch import assert_same_bits, batches_of, compiled, momentum, train
from torch_memory import measured_peak


class Chain(nn.Sequential):
    def forward(self, x):
        return super().forward(x).float().square().mean()


class Widening(torch.autograd.Function):
    """A product with a narrow weight, which it widens again for the gradient, as quantized layers do."""

    @staticmethod
    def forward(context, x, weight):
        context.save_for_backward(weight)
        return x @ weight.float()

    @staticmethod
    def backward(context, gradient):
        return gradient @ context.saved_tensors[0].float().T, None


class Quantized(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("weight", torch.randint(-9, 9, (256, 256), dtype=torch.int8))
        self.bias = nn.Parameter(torch.zeros(256))

    def forward(self, x):
        return Widening.apply(x + self.bias, self.weight).tanh()


class Checkpointed(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(256, 1024), nn.GELU(), nn.Linear(1024, 256), nn.Tanh())

    def forward(self, x):
        return x + checkpoint(super().forward, x, use_reentrant=False)


class Unrolled(nn.Linear):
    def forward(self, x):
        with torch.autocast("cpu", torch.bfloat16):
            for _ in range(12):
                x = super().forward(x).tanh()
        return x


FRUGAL = {
    "its own recomputation": lambda: (Chain(*(Quantized() for _ in range(8))), torch.randn(16, 256)),
    "checkpoints": lambda: (Chain(*(Checkpointed() for _ in range(6))), torch.randn(2048, 256)),
    "one cast for many calls": lambda: (Chain(Unrolled(512, 512)), torch.randn(8, 512)),
}


def peak_of(step, model, x):
    step(x)
    model.zero_grad()
    return measured_peak(lambda: step(x))


@pytest.mark.parametrize("name", FRUGAL)
def test_neither_route_raises_the_peak_of_a_frugal_model(name, tmp_path):
    model, x = FRUGAL[name]()
    eager, reports = peak_of(compiled(None)(model, None), model, x), []
    for passes in ("", "auto-recompute", "fit{budget=100%}"):
        step = compiled("graphopt", options={"passes": passes, "report": reports.append})(model, None)
        assert peak_of(step, model, x) <= 1.05 * eager, passes
    graphopt.torch.export(tmp_path / "step.json", model, (x,))
    assert peak_of(graphopt.torch.load(tmp_path / "step.json", model), model, x) <= 1.05 * eager
    assert 0.7 * eager <= graphopt.stats(tmp_path / "step.json")["peak_bytes"] <= 1.05 * eager
    assert 0.7 * eager <= reports[0]["before"]["peak_bytes"] <= 1.05 * eager


class OverChannels(nn.Module):
    """On a CPU, the fake result of such a batch norm has other strides than the real one."""

    def __init__(self, reader):
        super().__init__()
        self.reader, self.first, self.norm = reader, nn.Linear(8, 8), nn.BatchNorm1d(8)

    def forward(self, x):
        return self.reader(self.norm(self.first(x).transpose(1, 2))).sin().sum()


@torch.library.custom_op("testing::first_half", mutates_args=())
def first_half(x: torch.Tensor) -> torch.Tensor:
    """Like many custom kernels, it takes its operand to be contiguous."""
    return x.as_strided([x.numel() // 2], [1]).clone()


first_half.register_fake(lambda x: x.new_empty(x.numel() // 2))


@pytest.mark.parametrize(
    "reader",
    [
        lambda h: h.transpose(1, 2).reshape(-1, 8) * torch.arange(8),
        lambda h: h.reshape(-1) * torch.arange(512) / 512,
        lambda h: h.contiguous().as_strided([4, 60], [128, 2]),
        lambda h: torch.view_as_complex(h.transpose(1, 2).contiguous().view(4, 16, 4, 2)).abs(),
        lambda h: h.sum() + first_half(h.transpose(1, 2).contiguous().detach()) * h.flatten()[:256],
    ],
)
def test_real_strides_may_differ_from_fake_ones(reader, tmp_path):
    def from_file(model, _):
        graphopt.torch.export(tmp_path / "step.json", model, batches[0])
        return graphopt.torch.load(tmp_path / "step.json", model)

    model, batches = OverChannels(reader).double(), batches_of(lambda: (torch.randn(4, 16, 8).double(),), 1)
    want = train(model, batches, compiled(None))
    for make_step in (compiled("graphopt", fullgraph=True), from_file):
        torch.testing.assert_close(train(model, batches, make_step), want)


@torch.library.custom_op("testing::jitter", mutates_args=())
def jitter(x: torch.Tensor) -> torch.Tensor:
    return x + torch.rand_like(x)


jitter.register_fake(torch.empty_like)
jitter.register_autograd(lambda _, gradient: gradient)


def test_a_custom_op_may_draw_without_saying_so(tmp_path):
    class Jittered(nn.Linear):
        def forward(self, x):
            hidden = super().forward(x)
            return (jitter(hidden) * jitter(hidden)).sin()

    model = Chain(*(Jittered(8, 8) for _ in range(3)))
    batches = batches_of(lambda: (torch.randn(64, 8),), 2)
    got = train(
        model, batches, compiled("graphopt", options={"passes": "recompute{every=1}", "save": tmp_path})
    )
    ops = json.loads((tmp_path / "graph0.out.json").read_text())["ops"]
    assert any(op.get("recomputed") and "jitter" in op["op"] for op in ops)
    assert_same_bits(got, train(model, batches, compiled(None)))


def test_sparse_gradients_are_delivered_and_an_update_of_them_is_refused(tmp_path):
    model, tokens = Chain(nn.Embedding(50, 8, sparse=True), nn.Linear(8, 8)), torch.randint(50, (16,))
    theirs = copy.deepcopy(model)
    graphopt.torch.export(tmp_path / "step.json", model, (tokens,))
    for step in (graphopt.torch.load(tmp_path / "step.json", model), compiled("graphopt")(model, None)):
        step(tokens)
        theirs(tokens).backward()
        assert model[0].weight.grad.is_sparse
        torch.testing.assert_close(model[0].weight.grad.to_dense(), theirs[0].weight.grad.to_dense())
    with pytest.raises(GraphoptError, match=r"'0\.weight' has a sparse gradient"):
        graphopt.torch.export(tmp_path / "step.json", model, (tokens,), optimizer=momentum(model))


def test_a_grouped_product_counts_its_flops(tmp_path):
    class Experts(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.zeros(4, 32, 48, dtype=torch.bfloat16))

        def forward(self, x, ends):
            return torch._grouped_mm(x, self.weight, ends).square().sum()

    example = torch.zeros(64, 32, dtype=torch.bfloat16), torch.tensor([16, 32, 48, 64], dtype=torch.int32)
    report = graphopt.torch.export(tmp_path / "step.json", Experts(), example)
    assert report["after"]["flops"] == 2 * (2 * 64 * 32 * 48)  # the product, and the weight's gradient


def test_private_names_of_pytorch_are_used_in_one_folder():
    def is_private(name):
        return any(part.startswith("_") and not part.startswith("__") for part in name.split("."))

    found = []
    for path in Path(graphopt.torch.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Attribute) and is_private(node.attr) and node.attr != "_replace":
                found += (
                    []
                    if ast.unparse(node.value) in ("self", "sys", "aten", "torch.ops.aten", "super()")
                    else [path.parent.name]
                )
            if isinstance(node, ast.ImportFrom) and node.module.startswith("torch"):
                found += [
                    path.parent.name for alias in node.names if is_private(f"{node.module}.{alias.name}")
                ]
    assert set(found) == {"_compat"}


@pytest.mark.parametrize("inside_a_region", [False, True])
def test_a_cast_is_shared_only_as_long_as_autocast_keeps_it(inside_a_region):
    class Clipped(nn.Linear):
        def forward(self, x):
            for _ in range(2):
                with torch.autocast("cpu"):
                    x = super().forward(super().forward(x))
                with torch.no_grad():
                    self.weight.mul_(0.5)
            return x.float().square().sum()

    def results(wrap):
        torch.manual_seed(0)
        torch.compiler.reset()
        model = Clipped(8, 8)
        with torch.autocast("cpu") if inside_a_region else contextlib.nullcontext():
            loss = wrap(model)(torch.randn(4, 8))
        loss.backward()
        return loss, model.weight.grad

    got, want = results(lambda model: torch.compile(model, backend="graphopt")), results(lambda model: model)
    assert all(map(torch.equal, got, want))


@pytest.mark.parametrize("is_causal", [False, True])
def test_attention_with_shared_key_heads_counts_its_flops(tmp_path, is_causal):
    def loss(model, x):
        queries = model(x)
        keys = queries[:, :2]
        return F.scaled_dot_product_attention(queries, keys, keys, is_causal=is_causal, enable_gqa=True).sum()

    graphopt.torch.export(tmp_path / "step.json", nn.Linear(16, 16), (torch.randn(3, 4, 32, 16),), loss=loss)
    linear, product = 2 * 3 * 4 * 32 * 16 * 16, 2 * 3 * 4 * 32 * 32 * 16
    attention = 7 * product // (2 if is_causal else 1)
    assert graphopt.stats(tmp_path / "step.json")["flops"] == 2 * linear + attention
