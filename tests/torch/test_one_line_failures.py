"""What `fit` cannot do, it says by name, and it can be switched off."""

import pytest
import torch
from accelerate.utils.memory import should_reduce_batch_size
from torch import nn

import graphopt.torch
from fitting import Net, assert_as_eager, backward, fit, llama, rows, tokens
from torch_memory import measured_peak


def test_a_kernels_error_names_the_layer_and_the_line():
    model = Net(lambda net, h: h + net.table(torch.full((len(h),), 9)))
    model.table = nn.Embedding(4, 32)
    with pytest.raises(
        IndexError, match=r"out of range.*in the layer table, called at test_one_line_failures.py:\d+"
    ):
        fit(model)(rows()).backward()
    model.between = lambda net, h: h
    assert_as_eager(model)


@pytest.mark.parametrize("budget", ["1%", "64KiB", 65536])
def test_a_step_that_cannot_fit_is_out_of_memory_and_quotes_the_budget(budget):
    model = fit(Net(depth=2), budget, exact=True)
    advice = r"Try a budget of [\d.]+ \w+, or a smaller batch with gradient accumulation, or exact=False$"
    with pytest.raises(torch.OutOfMemoryError, match=f"the budget of {budget}.*{advice}") as error:
        backward(model, 0)
    assert isinstance(error.value, graphopt.GraphoptError) and should_reduce_batch_size(error.value)
    assert all(each.grad is None for each in model.parameters())


def test_unfit_and_the_variable_switch_it_off(monkeypatch):
    model = fit(Net())
    assert type(model(rows())) is not torch.Tensor
    assert type(graphopt.torch.unfit(model)(rows())) is torch.Tensor
    monkeypatch.setenv("GRAPHOPT_DISABLE", "1")
    assert type(fit(model)(rows())) is torch.Tensor
    monkeypatch.setenv("GRAPHOPT_DISABLE", "0")
    assert type(fit(model)(rows())) is not torch.Tensor


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_evaluation_keeps_to_the_budget(mode):
    model, batch, losses = llama(8192, use_cache=False), tokens(), []
    with mode():
        eager = measured_peak(lambda: losses.append(model(**batch).loss))
        fit(model, eager // 5)
        assert measured_peak(lambda: losses.append(model(**batch).loss)) <= eager // 5
    assert type(losses[1]) is torch.Tensor
    torch.testing.assert_close(*losses)


def test_generation_gives_the_same_tokens():
    model, prompt = llama().eval(), tokens(2, 8)["input_ids"]
    expected = model.generate(prompt, max_new_tokens=6, do_sample=False)
    assert torch.equal(fit(model, "1GiB").generate(prompt, max_new_tokens=6, do_sample=False), expected)
