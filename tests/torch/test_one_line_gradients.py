"""Hooks, reducers and optimizers get a fitted model's gradients as eager mode's: real, and in turn."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import graphopt.torch
from fitting import Net, assert_as_eager, backward, block, fit, llama, rows, tokens
from torch_memory import measured_peak

MIB = 2**20


def test_hooks_see_ordinary_tensors_in_eager_modes_order_from_one_plan():
    def run(model, step):
        seen, handles = [], []
        for name, each in model.named_parameters():
            handles.append(
                each.register_hook(lambda g, name=name: seen.append((name, type(g), g.sum().item())))
            )
            handles.append(
                each.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad.numpy().sum()))
            )
        for part in range(2):
            backward(model, step + part)
        for handle in handles:
            handle.remove()
        orders.append([each[:2] for each in seen[::2]])
        return [each[2] for each in seen[::2]], seen[1::2]

    orders = []
    assert not assert_as_eager(Net(), run, "70%", steps=1).is_frugal
    assert orders[0] == orders[1]


def test_a_gradient_that_a_hook_moves_into_a_bucket_stays_there():
    def move(parameter):
        buckets.append(torch.empty_like(parameter).copy_(parameter.grad))
        parameter.grad.data = buckets[-1].data

    model, buckets = fit(Net()), []
    for each in model.parameters():
        each.register_post_accumulate_grad_hook(move)
    backward(model, 0)
    for bucket in buckets:
        bucket.fill_(7)
    assert all((each.grad == 7).all() for each in model.parameters())


def test_a_function_that_reads_grad_finds_what_eager_mode_has_accumulated_by_then():
    class Looks(torch.autograd.Function):
        @staticmethod
        def forward(ctx, h, net):
            ctx.net = net
            return h / 2

        @staticmethod
        def backward(ctx, gradient):
            known = [each.grad.sum() for each in ctx.net.parameters() if each.grad is not None]
            return gradient / (2 + len(known)) + sum(known) / 1e7, None

    assert_as_eager(Net(lambda net, h: Looks.apply(h, net)), budget="80%")


def test_two_leaves_with_one_gradient_do_not_share_memory():
    model = Net(lambda net, h: h + (net.first + net.second), depth=1)
    model.first, model.second = nn.Parameter(torch.zeros(32)), nn.Parameter(torch.zeros(32))
    backward(fit(model, "100%"), 0)
    assert model.first.grad.data_ptr() != model.second.grad.data_ptr()


def test_an_optimizer_in_the_hooks_never_has_all_gradients_at_once():
    def update(parameter):
        torch.optim.SGD([parameter], 0.01).step()
        parameter.grad = None

    models = nn.Sequential(*(block(256) for _ in range(12))), None
    models, x = (models[0], copy.deepcopy(models[0])), torch.randn(16, 256)
    size = sum(each.nbytes for each in models[0].parameters())
    for each in (*models[0].parameters(), *models[1].parameters()):
        each.register_post_accumulate_grad_hook(update)
    fit(models[1], size // 3, exact=True)
    for _ in range(2):
        peaks = [measured_peak(lambda model=model: model(x).square().mean().backward()) for model in models]
        assert peaks[1] <= size // 3
    assert all(map(torch.equal, *(model.parameters() for model in models)))


def test_hooks_that_keep_the_gradients_do_not_get_that_budget():
    model = nn.Sequential(*(block(256) for _ in range(12)))
    size = sum(each.nbytes for each in model.parameters())
    for each in model.parameters():
        each.register_post_accumulate_grad_hook(lambda _: None)
    with pytest.raises(torch.OutOfMemoryError, match="as hooks keep the gradients"):
        fit(model, size // 3)(torch.randn(16, 256)).sum().backward()


def test_results_are_ordinary_after_the_backward_pass_unless_they_are_too_large():
    model = fit(llama(8192), 8 * MIB)
    output = model(**tokens())
    predictions = output.logits.argmax(-1)
    output.loss.backward()
    assert (
        type(output.loss) is type(predictions) is type(output.past_key_values.layers[0].keys) is torch.Tensor
    )
    assert output.loss.requires_grad and type(output.logits) is not torch.Tensor
    torch.optim.SGD(model.parameters(), 1).step()
    assert (
        measured_peak(lambda: torch.equal(output.logits.argmax(-1), predictions) or pytest.fail()) <= 8 * MIB
    )


def test_two_threads_train_a_model_each():
    def train(model):
        for step in range(4):
            backward(model, step)
        return [each.grad for each in model.parameters()]

    models = [fit(Net(depth=depth), "70%", exact=True) for depth in (3, 4)]
    with ThreadPoolExecutor(2) as pool:
        found = list(pool.map(train, models))
    torch.testing.assert_close(found, [train(Net(depth=depth)) for depth in (3, 4)], rtol=0, atol=0)
    assert all(graphopt.torch.report(model).verdict == "proved" for model in models)


def test_another_thread_writes_between_the_passes():
    def run(model, step):
        loss = model(rows(seed=step))
        with ThreadPoolExecutor(1) as pool:
            pool.submit(lambda: model.blocks[0][0].bias.data.add_(1)).result()
        loss.backward()

    assert_as_eager(Net(), run)
    model = fit(Net())
    loss = model(rows())
    with ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: model.blocks[0][0].bias.detach().add_(1)).result()
    with pytest.raises(
        graphopt.GraphoptError, match=r"blocks.0.0 reads was changed in place by another thread"
    ):
        loss.backward()


@pytest.mark.parametrize("look", ["hook", "retain", "grad"])
def test_a_result_keeps_its_place_in_a_graph_that_is_retained(look):
    def run(model, step):
        hidden = model.blocks[1](model.blocks[0](rows(seed=step)))
        loss = model.blocks[2](hidden).square().mean()
        loss.backward(retain_graph=True)
        if look == "grad":
            return torch.autograd.grad(loss + hidden.sum(), hidden)
        hidden.register_hook(lambda gradient: gradient.flip(0)) if look == "hook" else hidden.retain_grad()
        (loss + hidden.mean()).backward()
        return hidden.grad if look == "retain" else None

    assert_as_eager(Net(), run, "90%")
