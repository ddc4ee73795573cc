"""What real steps contain, by both routes, held to PyTorch's own results."""

import copy
import functools
import json
import logging

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import graphopt
import graphopt.torch
from stock_torch import assert_same_bits, batches_of, compiled, train


@torch.library.custom_op("testing::swirl", mutates_args=())
def swirl(x: torch.Tensor, turns: float) -> torch.Tensor:
    return (x * turns).sin()


swirl.register_fake(lambda x, turns: torch.empty_like(x))
swirl.register_autograd(
    lambda ctx, grad: (grad * (ctx.saved_tensors[0] * 2).cos() * 2, None),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(inputs[0]),
)


class Block(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body = body
        self.first, self.second = nn.Linear(16, 16), nn.Linear(16, 16)
        self.register_buffer("count", torch.ones(16))

    def forward(self, x):
        return self.second(self.body(self, self.first(x)).tanh())


class Net(nn.Module):
    def __init__(self, body=lambda block, h: h.sin()):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.Sequential(*(Block(body) for _ in range(4)))

    def forward(self, x):
        return self.blocks(x).float().square().mean()


def strided(block, h):
    return (h.transpose(0, 1).sin().permute(2, 1, 0).cos()[:, ::2].mean(1).T + h[:1].expand_as(h)).flip(0)


def many_results(block, h):
    a, b, _, d = h.chunk(4, -1)
    variance, mean = torch.var_mean(h, -1, keepdim=True)
    return torch.cat([a * b, d.sin(), a.exp(), F.layer_norm(b, [4])], -1) * variance + mean


def reads_then_counts(block, h):
    result = h * block.count[:8].repeat(2).sin()
    block.count.add_(1)
    return result


def in_place(block, h):
    h = h * 2
    h[..., :4].mul_(3)
    return h.relu_()


def attention(block, h):
    heads = h.view(8, 32, 2, 8).transpose(1, 2)
    return (
        F.scaled_dot_product_attention(heads, heads.sin(), heads, is_causal=True).transpose(1, 2).flatten(2)
    )


def half_precision(block, h):
    with torch.autocast("cpu", torch.bfloat16):
        return F.gelu(block.first(block.first(h))).float()


def odd_arguments(block, h):
    masked = h.masked_fill(torch.tensor([True, False] * 8), float("-inf")).softmax(-1)
    turned = (h.to(torch.complex64) * (0.5 + 2j)).imag
    return (
        masked
        + turned
        + h[:, torch.arange(31, -1, -1)].div(3, rounding_mode=None)
        + F.gelu(h, approximate="tanh")
    )


BODIES = {
    "views": strided,
    "many results": many_results,
    "buffer update": reads_then_counts,
    "in place": in_place,
    "fused attention": attention,
    "autocast": half_precision,
    "random": lambda block, h: F.dropout(h, 0.5).sin() * torch.rand_like(h) + torch.randn(16),
    "custom op": lambda block, h: swirl(h, 2.0),
    "top-k": lambda block, h: h.gather(-1, h.topk(16).indices).sin(),
    "odd arguments": odd_arguments,
}


@pytest.fixture
def batches():
    return batches_of(lambda: (torch.randn(8, 32, 16),), 3)


def by_file(folder, passes, example, **settings):
    def make(model, _optimizer):
        graphopt.torch.export(folder / "in.json", model, example, **settings)
        assert graphopt.rewrite(folder / "in.json", folder / "out.json", passes)["passes"][-1]["changed"]
        return graphopt.torch.load(folder / "out.json", model)

    return make


def assert_both_routes_agree(model, batches, folder, passes="recompute{every=1}", judge="aot_eager"):
    want = train(model, batches, compiled(judge, fullgraph=True))
    options = {"passes": passes, "save": folder}
    assert_same_bits(train(model, batches, compiled("graphopt", fullgraph=True, options=options)), want)
    assert '"recomputed": true' in (folder / "graph0.out.json").read_text()
    assert_same_bits(train(model, batches, by_file(folder, passes, batches[0])), want)


@pytest.mark.parametrize("name", BODIES)
def test_recomputing_keeps_the_bits(name, batches, tool):
    # Eager mode casts a weight once for all its calls, and so does graphopt. aot_eager does not.
    assert_both_routes_agree(
        Net(BODIES[name]), batches, tool.folder, judge=None if name == "autocast" else "aot_eager"
    )
    clones = " ".join(op["op"] for op in tool.clones())
    wanted = {"fused attention": "flash_attention", "random": "rand_like", "custom op": "testing.swirl"}
    assert wanted.get(name, "addmm") in clones
    assert "topk" not in clones


def test_offloading_keeps_strides(batches, tmp_path):
    assert_both_routes_agree(
        Net(strided), batches, tmp_path, "recompute{every=1 exclude=sin,cos},offload{min_size=1}"
    )


def test_tied_and_frozen_parameters(batches, tmp_path):
    model = Net()
    model.blocks[3].first.weight = model.blocks[1].first.weight
    model.blocks[0].requires_grad_(False)
    model.blocks[2].second.weight.requires_grad_(False)
    assert_both_routes_agree(model, batches, tmp_path)


def test_channels_last(tmp_path):
    class Convolutions(nn.Sequential):
        def forward(self, x):
            return super().forward(x).square().mean()

    model = Convolutions(*(nn.Sequential(nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4), nn.SiLU()) for _ in range(3)))
    batches = batches_of(
        lambda: (torch.randn(2, 4, 16, 16).contiguous(memory_format=torch.channels_last),), 3
    )
    assert_both_routes_agree(model.to(memory_format=torch.channels_last), batches, tmp_path)


def test_two_calls_before_one_backward_pass_of_a_recomputed_batch_norm(tool):
    model = nn.Sequential(
        *(nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 8)) for _ in range(3))
    )
    x = torch.randn(2, 64, 8)

    def gradients(backend, **settings):
        twin = copy.deepcopy(model)
        forward = torch.compile(twin, backend=backend, **settings)
        (forward(x[0]) - forward(x[1])).square().sum().backward()
        return {name: p.grad for name, p in twin.named_parameters()} | twin.state_dict(prefix="state.")

    options = {"passes": "recompute{every=1}", "save": tool.folder}
    assert_same_bits(gradients("graphopt", options=options), gradients("aot_eager"))
    assert any("batch_norm" in op["op"] for op in tool.clones("graph0.out.json"))


def test_checkpoint_regions_are_segments_and_saves_are_obeyed(batches, tool):
    save_sines = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.sin.default])

    class Checkpointed(Net):
        def forward(self, x):
            x = checkpoint(self.blocks[0], x, use_reentrant=False)
            x = checkpoint(self.blocks[1], x, use_reentrant=False, context_fn=save_sines)
            return self.blocks[3](self.blocks[2](x)).square().mean()

    def from_file(model, _):
        graphopt.torch.export(tool.folder / "in.json", model, batches[0])
        assert not tool.rewrite("recompute", "in.json")["changed"]  # the step recomputes them as it is
        return graphopt.torch.load(tool.folder / "out.json", model)

    want = train(Checkpointed(), batches, compiled("aot_eager", fullgraph=True))
    options = {"passes": "", "save": tool.folder}
    for make_step in (from_file, compiled("graphopt", fullgraph=True, options=options)):
        assert_same_bits(train(Checkpointed(), batches, make_step), want)
    assert [op["op"] for op in tool.clones("graph0.out.json")] == [op["op"] for op in tool.clones()]
    ops = json.loads((tool.folder / "in.json").read_text())["ops"]
    assert {(op["scope"][:8], op["segment"]) for op in ops if "segment" in op} == {
        ("blocks.0", 0),
        ("blocks.1", 1),
    }
    assert {op["scope"][:8] for op in tool.clones()} == {"blocks.0", "blocks.1"}
    assert [op["scope"] for op in tool.clones() if op["op"] == "aten.sin.default"] == ["blocks.0"]


def test_repeated_work_and_needless_copies_are_removed(batches, tool):
    model = Net(lambda block, h: h.sin().clone() * h.sin())
    report = graphopt.torch.export(tool.folder / "out.json", model, batches[0])
    assert report["after"]["seconds"] < report["before"]["seconds"]
    names = [op["op"] for op in tool.ops()]
    assert (names.count("aten.sin.default"), names.count("aten.clone.default")) == (4, 0)


def uneven_batches():
    torch.manual_seed(1)
    return [(torch.randn(rows, length, 16),) for rows, length in [(8, 32), (3, 10), (17, 64), (2, 5)]]


def halving(block, h):
    pooled = F.avg_pool1d(h.transpose(1, 2), 2).sin().flatten(2).mean(-1)
    return F.dropout(torch.cat([h, h[:, :1]], 1).sin()[:, 1:], 0.1) * pooled[:, None] / h.shape[1]


def test_dynamic_shapes_in_the_backend():
    model, batches = Net(halving), uneven_batches()
    want = train(model, batches, compiled("aot_eager", dynamic=True))
    with pytest.warns(
        graphopt.GraphoptWarning, match=r"for the sizes .*=32 \(L\['x'\].size\(\)\[1\]\)"
    ) as caught:
        got = train(
            model, batches, compiled("graphopt", dynamic=True, options={"passes": "recompute{every=1}"})
        )
    assert_same_bits(got, want)
    assert sum("for the sizes" in str(warning.message) for warning in caught) < len(batches)


def test_dynamic_shapes_in_a_file(tool):
    model, batches = Net(halving), uneven_batches()
    make_step = by_file(tool.folder, "auto-recompute", batches[0], dynamic={"arg0": {0: "rows", 1: "length"}})
    assert_same_bits(
        train(model, batches, make_step), train(model, batches, compiled("aot_eager", dynamic=True))
    )
    small, large = tool.json("stats", "in.json"), tool.json("stats", "in.json", "--dim=rows=80")
    assert (small["dims"]["rows"], small["dims"]["length"]) == (8, 32)
    assert large["peak_bytes"] == pytest.approx(10 * small["peak_bytes"], rel=0.05)


def test_a_size_that_tracing_ruled_out_is_refused_before_anything_changes(tmp_path):
    model = Net(lambda block, h: reads_then_counts(block, h).sin() if len(h) > 4 else h)
    graphopt.torch.export(tmp_path / "step.json", model, (torch.randn(8, 16),), dynamic={"arg0": {0: "rows"}})
    step = graphopt.torch.load(tmp_path / "step.json", model)
    with pytest.raises(RuntimeError, match="exported for rows >= 5"):
        step(torch.randn(3, 16))
    assert model.blocks[0].count[0] == 1


def test_graph_breaks_stay_correct_and_never_each_get_the_whole_budget(batches):
    class Broken(Net):
        def forward(self, x):
            x = self.blocks[1](self.blocks[0](x))
            torch._dynamo.graph_break()
            return self.blocks[3](self.blocks[2](x)).square().mean()

    with pytest.raises(Exception, match="divided the step, so the budget"):
        train(Broken(), batches, compiled("graphopt", options={"passes": "dce,fit{budget=1MiB}"}))
    got = train(Broken(), batches, compiled("graphopt", options={"passes": "recompute{every=1}"}))
    assert_same_bits(got, train(Broken(), batches, compiled("aot_eager")))


def test_a_higher_order_op_runs_in_the_backend_and_is_named_by_export(batches, tmp_path):
    model = Net(lambda block, h: torch.cond(h.sum() > 0, torch.sin, torch.cos, (h.exp(),)))
    got = train(
        model, batches, compiled("graphopt", fullgraph=True, options={"passes": "recompute{every=1}"})
    )
    assert_same_bits(got, train(model, batches, compiled("aot_eager", fullgraph=True)))
    with pytest.raises(graphopt.GraphoptError, match=r"cond at test_features.py:\d+ cannot be written"):
        graphopt.torch.export(tmp_path / "step.json", model, batches[0])


def test_inductor_takes_the_partition(batches):
    model = Net(lambda block, h: F.dropout(h.sin(), 0.25))
    reports = []
    partitioner = graphopt.torch.Partitioner("recompute{every=1}", report=reports.append)
    got = train(model, batches, compiled("inductor", options={"custom_partitioner_fn": partitioner}))
    torch.testing.assert_close(got, train(model, batches, compiled("inductor")))
    assert reports[0]["passes"][-1]["counts"]["recomputed_ops"] > 0
    # The graph is in Inductor's cache by now.
    partitioner = graphopt.torch.Partitioner("dce", report=reports.append)
    train(model, batches, compiled("inductor", options={"custom_partitioner_fn": partitioner}))
    assert reports[-1]["passes"][-1]["name"] == "dce"


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_offloading_and_replayed_dropout_on_a_gpu(batches):
    model = Net(lambda block, h: F.dropout(strided(block, h), 0.5)).cuda()
    batches = [(x.cuda(),) for (x,) in batches]
    options = {"passes": "recompute{every=1},offload{min_size=1}"}
    assert_same_bits(
        train(model, batches, compiled("graphopt", options=options)),
        train(model, batches, compiled("aot_eager")),
    )


def test_an_export_logs_no_error(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("torch._dynamo"), "handlers", [caplog.handler])
    graphopt.torch.export(
        tmp_path / "step.json", nn.Linear(4, 4), (torch.ones(2, 4),), loss=lambda m, x: m(x).sum()
    )
    assert [record.message for record in caplog.records if record.levelno >= logging.ERROR] == []
