"""A fitted model keeps to its budget, by the record of PyTorch's own allocator."""

import copy
import gc
import random
import weakref

import pytest
import torch
import transformers as hf
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import graphopt
import graphopt.torch
from fitting import Net, assert_as_eager, block, fit, llama, rows, tokens
from graphopt._core import cache as _cache
from torch_memory import measured_peak

MIB = 2**20


def peaks(model, run, steps=3):
    """Of each step, the first included."""
    found = []
    for step in range(steps):
        model.zero_grad()
        found.append(measured_peak(lambda step=step: run(model, step)))
    return found


def assert_within(share, model, run):
    budget = int(share * max(peaks(model, run, 1)))
    assert max(peaks(fit(model, budget), run)) <= budget


X = rows(4096)


def test_a_penalty_on_an_inputs_gradient_is_planned_with_its_step():
    def run(model, _):
        x = X.detach().requires_grad_()
        (slope,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
        slope.square().mean().backward()

    width = X.shape[-1]
    model = nn.Sequential(*(nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(6)))
    assert_within(0.4, model, run)
    assert not graphopt.torch.report(model).is_frugal


def test_unread_logits_take_no_memory_though_they_are_cast_and_looked_over():
    def run(model, step):
        output = model(**tokens(seed=step))
        output.logits = output.logits.float().contiguous()
        assert output.logits.shape == (4, 128, 8192)
        output.loss.backward()

    model = fit(llama(8192), 6 * MIB)
    assert max(peaks(model, run)) <= 6 * MIB  # the logits are 16 MiB


def test_a_loss_outside_the_model_is_tiled_too():
    def run(model, step):
        batch = tokens(seed=step)
        logits = model(batch["input_ids"]).logits
        logits.log_softmax(-1).gather(2, batch["labels"][..., None]).sum(
            (1, 2)
        ).diff().sigmoid().mean().backward()

    assert_within(0.2, llama(8192), run)


def test_two_calls_share_the_budget():
    assert_within(0.3, Net(), lambda model, _: (model(X) + model(X.flip(0))).backward())


def test_a_step_that_reads_its_data_is_frugal_once_and_then_planned_whole():
    def run(model, _):
        loss = model(X)
        loss.item()
        loss.backward()

    model = Net(lambda net, h: h.sin() if h.std() > 0 else h, depth=6)
    assert_within(0.5, model, run)
    assert not graphopt.torch.report(model).is_frugal


def test_accumulating_needs_no_second_copy_of_the_gradients():
    model = nn.Sequential(*(block(256) for _ in range(8)))
    size, x = sum(each.nbytes for each in model.parameters()), torch.randn(512, 256)

    def run(model, _):
        for _ in range(3):
            model(x).square().mean().backward()

    assert max(peaks(fit(model, size + 6 * MIB), run)) <= size + 6 * MIB < 2 * size


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_model_with_its_own_checkpoints_goes_lower_and_never_higher(reentrant):
    def run(model, step):
        model(**tokens(8, seed=step)).loss.backward()

    model = llama(use_cache=False)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    own = peaks(model, run, 1)[0]
    assert max(peaks(fit(copy.deepcopy(model), 100 * own), run)) <= own
    assert max(peaks(fit(model, "50%"), run, 1)) <= own / 2


def test_a_step_that_has_fitted_says_nothing_of_the_next():
    # Two calls that each fit need not fit together.
    model = fit(Net(), 5 * MIB)
    model(X[:1024]).backward()
    assert max(peaks(model, lambda model, _: sum(model(X[:1024]) for _ in range(3)).backward())) <= 5 * MIB


class Strided(Net):
    def forward(self, x, stride):
        return super().forward(x[::stride])


GROWING = {
    "a mask": (lambda: Net(lambda net, h: h[: len(net.mask)][net.mask[: len(h)]]), None),
    "a count": (lambda: Net(lambda net, h: h[: net.mask.sum().item()]), None),
    "a list": (lambda: Net(lambda net, h: h[: sum(net.mask.tolist())]), None),
    "an integer": (Strided, (16, 16, 1)),
}


@pytest.mark.parametrize("name", GROWING)
def test_a_step_that_has_fitted_may_grow_with_its_data(name):
    def run(model, step):
        model.mask = torch.arange(len(X)) < (64, 64, len(X))[step]
        (model(X, strides[step]) if strides else model(X)).backward()

    make, strides = GROWING[name]
    assert max(peaks(fit(make(), 12 * MIB), run)) <= 12 * MIB < peaks(make(), run)[-1]


def test_a_step_may_start_deep_in_the_model():
    model = nn.Sequential(nn.Sequential(nn.Sequential(Net())))
    assert_within(0.4, model, lambda model, _: model[0][0][0](X).backward())


def test_an_eager_step_may_have_checkpoints():
    model = Net(lambda net, h: checkpoint(net.blocks[0], h, use_reentrant=False))
    assert assert_as_eager(model, budget="1GiB").verdict == "unchanged"


def test_a_buffer_that_is_written_slice_by_slice_is_not_copied():
    def fills(net, h):
        buffer = torch.zeros(len(h), 1024)
        for start in range(0, 1024, 256):
            buffer[:, start : start + 32] = h.detach()
        return h + buffer.sum(1, keepdim=True) / 100

    def run(model, _):
        model(X).backward()

    eager = peaks(Net(fills, 1), run, 1)[0]
    assert peaks(fit(Net(fills, 1), 100 * eager), run, 1)[0] <= eager


def test_a_buffer_of_which_only_a_slice_is_used_is_not_allocated():
    def works_in_a_corner(net, h):
        tile = torch.empty(len(h), 4096)[:, :32]
        torch.sin(h.detach(), out=tile)
        return h + tile.mul_(2).exp_()

    assert_within(0.1, Net(works_in_a_corner), lambda model, _: model(X).backward())


def test_hundreds_of_lengths_take_a_few_plans():
    model, twin = fit(Net(), 3 * MIB), Net()
    lengths = random.Random(0).sample(range(64, 4096), 200)
    for step, count in enumerate([*sorted(lengths[:20]), *lengths[20:]]):
        peak = peaks(model, lambda model, _, count=count: model(X[:count]).backward(), 1)[0]
        assert peak <= 3 * MIB
        if step % 10 == 0:
            peaks(twin, lambda model, _, count=count: model(X[:count]).backward(), 1)
            torch.testing.assert_close(*([each.grad for each in net.parameters()] for net in (model, twin)))
    assert graphopt.torch.report(model).plans_made <= 8


def test_tiles_follow_both_the_batch_and_the_length():
    shapes = [(4, 128), (4, 100), (3, 150), (5, 77), (2, 201), (4, 99)]

    def run(model, step):
        loss = model(**tokens(*shapes[step])).loss
        (loss * (1 + step / 7)).backward()
        return loss.detach()

    assert assert_as_eager(llama(4096), run, 5 * MIB, len(shapes), exact=False).verdict == "rounding"


def test_a_short_batch_recomputes_nothing():
    def flops(model, count):
        with FlopCounterMode(display=False) as counter:
            model(X[:count]).backward()
        return counter.get_total_flops()

    model = fit(Net(), 5 * MIB, exact=True)
    assert flops(model, 4096) > flops(Net(), 4096)
    assert flops(model, 256) == flops(Net(), 256)


def test_a_step_that_cannot_fit_says_why_before_it_allocates():
    model = fit(Net(), "1MiB", exact=True)

    def run():
        with pytest.raises(
            graphopt.GraphoptError, match=r"within the budget of 1MiB.*lowest peak found is.* in blocks\.\d"
        ) as error:
            model(X).backward()
        assert error.value.status == 3

    assert measured_peak(run) < MIB / 16


def test_nothing_of_a_step_outlives_it():
    model, x = fit(Net()), rows()
    batch = weakref.ref(x)
    gc.disable()
    try:
        (loss := model(x)).backward()
        del x
        assert batch() is None and loss > 0
        weight = weakref.ref(model.blocks[0][0].weight)
        del model, loss
        assert weight() is None
    finally:
        gc.enable()


def test_plans_come_from_the_disk_unless_they_are_damaged(monkeypatch, tmp_path):
    monkeypatch.setenv("GRAPHOPT_CACHE", str(tmp_path))
    calls, rewrite = [], _cache.rewrite_text
    monkeypatch.setattr(_cache, "rewrite_text", lambda *args: (calls.append(1), rewrite(*args))[1])
    for expected in (1, 1):
        assert_as_eager(Net(), steps=1)
        assert len(calls) == expected
    (plan,) = tmp_path.iterdir()
    plan.write_bytes(plan.read_bytes()[:-20] + bytes(20))
    assert_as_eager(Net(), steps=1)
    monkeypatch.setenv("GRAPHOPT_CACHE", str(plan))  # which is no folder
    assert_as_eager(Net(), steps=1)
    assert len(calls) == 3


# torch.compile's backend


def compiled(module, budget):
    return torch.compile(module, backend="graphopt", options={"passes": f"fit{{budget={budget}}}"})


class Broken(Net):
    def forward(self, x):
        x = self.blocks[2](self.blocks[1](self.blocks[0](x)))
        torch._dynamo.graph_break()
        return self.blocks[5](self.blocks[4](self.blocks[3](x.relu_()))).square().mean()


def by_block(model, budget):
    model.blocks = nn.ModuleList(compiled(each, budget) for each in model.blocks)
    return model


@pytest.mark.parametrize(("kind", "prepare"), [(Broken, compiled), (Net, by_block)])
def test_the_backend_plans_several_graphs_against_one_budget(kind, prepare):
    torch.compiler.reset()
    model, twin = kind(depth=6), kind(depth=6)
    budget = peaks(model, lambda model, _: model(X).backward(), 1)[0] // 2
    assert max(peaks(prepare(model, budget), lambda model, _: model(X).backward())) <= budget
    twin(X).backward()
    assert all(
        torch.equal(ours.grad, theirs.grad)
        for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True)
    )


def test_the_backend_counts_overlapping_calls_and_longer_batches():
    torch.compiler.reset()
    model = compiled(Net(depth=6), 9 * MIB)
    with pytest.warns(graphopt.GraphoptWarning, match="second call"):
        assert max(peaks(model, lambda model, _: (model(X) + model(X)).backward())[1:]) <= 9 * MIB
    model = compiled(Net(depth=6), 9 * MIB + 1)
    batches = [X[: len(X) // 8], X[: len(X) // 4], X]
    assert max(peaks(model, lambda model, step: model(batches[step]).backward(), 3)) <= 9 * MIB


def test_the_backend_sees_data_that_is_assigned_between_two_graphs():
    def binarized(_, h):
        h.data = h.data.sign()
        return h

    torch.compiler.reset()
    assert compiled(Net(binarized, depth=1), 9 * MIB)(X) == 1


def test_a_graph_is_planned_again_when_a_size_outgrows_its_budget_in_bytes():
    torch.compiler.reset()
    reports, passes = [], f"dce,fit{{budget={9 * MIB}}}"
    model = torch.compile(
        Net(depth=6), backend="graphopt", dynamic=True, options={"passes": passes, "report": reports.append}
    )
    batches = [X[: len(X) // 4], X[: len(X) // 8], X]
    with pytest.warns(graphopt.GraphoptWarning, match="the plan is for the sizes"):
        assert max(peaks(model, lambda model, step: model(batches[step]).backward(), 3)) <= 1.08 * 9 * MIB
    assert len(reports) == 2


@pytest.mark.parametrize(
    "wrap",
    [lambda model: model, lambda model: lambda x: 2 * model(x), lambda model: lambda x: model.forward(x)],
)
def test_the_budget_holds_inside_torch_compile(wrap):
    torch.compiler.reset()
    model, twin = fit(Net(depth=6), 9 * MIB, exact=True), Net(depth=6)
    call = torch.compile(wrap(model), backend="aot_eager")
    assert max(peaks(model, lambda *_: call(X).backward())) <= 9 * MIB
    assert peaks(twin, lambda *_: wrap(twin)(X).backward())[-1] > 15 * MIB
    torch.testing.assert_close(
        *([p.grad for p in each.parameters()] for each in (model, twin)), rtol=0, atol=0
    )


def test_one_whole_graph_of_a_fitted_model_is_refused_but_exports_work(tmp_path):
    torch.compiler.reset()
    model = fit(Net(depth=2))
    with pytest.raises(Exception, match="compiles a fitted model by itself"):
        torch.compile(lambda x: model(x), backend="eager", fullgraph=True)(X)
    for strict in (False, True):
        assert torch.export.export(model, (X,), strict=strict).module()(X) == Net(depth=2)(X)
    model.blocks[0].register_forward_hook(lambda _, __, y: y)
    graphopt.torch.export(tmp_path / "step.json", model, (X,))
    assert graphopt.torch.load(tmp_path / "step.json", model)(X) == Net(depth=2)(X)


# largest


def test_the_largest_batch_fits_and_a_quarter_more_does_not(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)

    def make_batch(n):
        return torch.empty(n, 32, device="meta")

    with torch.device("meta"):
        model = Net(depth=2)
    options = {"device_memory": "256MiB", "exact": True}
    found = []
    assert measured_peak(lambda: found.append(graphopt.torch.largest(model, make_batch, **options))) < MIB
    assert graphopt.torch.largest(model, make_batch, **options, limit=100) == 100
    # The program's own answer, for a step that torch.compile has traced. Its ops come in another order and so
    # strand another amount in the allocator, which only the stand-in's test of `largest` can judge.
    context_and_scratch = 256 * MIB // 8 + 256 * MIB // 12
    for n, fits in ((found[0], True), (found[0] * 5 // 4, False)):
        with torch._subclasses.FakeTensorMode():
            twin = Net(depth=2)
            graphopt.torch.export(
                "step.json", twin, (torch.empty(n, 32),), optimizer=torch.optim.AdamW(twin.parameters())
            )
        try:
            graphopt.rewrite(
                "step.json", "small.json", f"fit{{device_memory=256MiB allowance={context_and_scratch}}}"
            )
            assert fits
        except graphopt.GraphoptError as error:
            assert not fits and error.status == 3


def test_largest_counts_on_streaming_only_if_asked():
    with torch.device("meta"):
        model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024, bias=False) for _ in range(8)))
    arguments = model, lambda n: torch.empty(n, 1024, device="meta"), "96MiB"
    with pytest.raises(graphopt.GraphoptError, match=r"alone take 128 MiB; try streamed=True"):
        graphopt.torch.largest(*arguments)
    with pytest.raises(graphopt.GraphoptError, match=r"take 128 MiB of the host"):
        graphopt.torch.largest(*arguments, streamed=True, host_memory="100MiB")
    found = graphopt.torch.largest(*arguments, streamed=True, exact=True)
    assert 1000 < found < 96 * MIB // (3 * 4096) and "the host needs 128 MiB" in found.explain()


def test_largest_soon_gives_up_on_a_card_that_is_too_small():
    def between(net, h):
        return h + torch.ones(2**22).cumsum(0)[-32:]

    tried = []
    with torch.device("meta"):
        model = Net(between, depth=1)
    with pytest.raises(graphopt.GraphoptError, match="not even n = 1 fits"):
        graphopt.torch.largest(
            model, lambda n: tried.append(n) or torch.empty(n, 32, device="meta"), "36MiB", exact=True
        )
    assert len(tried) - tried.index(max(tried)) <= 6  # those before the largest are only recorded


def test_largest_counts_a_cards_attention_and_only_the_adapters_state():
    from peft import LoraConfig, get_peft_model

    config = hf.LlamaConfig(
        vocab_size=1024,
        hidden_size=2048,
        intermediate_size=2048,
        num_hidden_layers=1,
        num_attention_heads=16,
        attention_dropout=0.1,
    )
    with torch.device("meta"):
        model = hf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    with pytest.raises(graphopt.GraphoptError, match="state alone take"):
        graphopt.torch.largest(model, lambda n: tokens(1, n), "200MiB")
    model = get_peft_model(model, LoraConfig(r=4, target_modules=["q_proj"], lora_dropout=0.1))
    # On a CPU, attention with dropout would hold 16 n² scores, which are 2 GiB at this length.
    assert graphopt.torch.largest(model, lambda n: tokens(1, n), "2GiB", exact=True) > 8192
    assert all(each.is_meta and each.grad is None for each in model.parameters())
