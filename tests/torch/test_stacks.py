"""`graphopt.torch.fit` under the libraries that people train with. `scripts/bench/run stacks` has more."""

from functools import partial
from pathlib import Path

import pytest

import graphopt.torch
import stack_check
import stacks
from gloo_ranks import run_two_ranks

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("lora", {"dropout": 0.1}),
        ("dpo", {}),
        ("mixture_of_experts", {}),
        ("lightning_fit", {"whole": True}),
        ("vision", {}),
    ],
)
def test_a_stack_trains_in_a_quarter_of_its_peak(name, settings):
    assert stack_check.judge(name, partial(stacks.STACKS[name], **settings), None)


def test_lightning_trains_a_streamed_model_as_eager_mode_does(tmp_path):
    def streamed(model):
        models.append(model)
        total = 6 * sum(each.nbytes for each in model.parameters())
        return graphopt.torch.fit(model, "1GiB", device_memory=total, disk=tmp_path, exact=True, effort=0.02)

    models = []
    assert stacks.lightning_fit(streamed, whole=True) == stacks.lightning_fit(lambda model: model, whole=True)
    assert graphopt.torch.report(models[0]).placement["disk"]["optimizer state"] > 0


def test_ddp_and_fsdp_on_two_ranks(tmp_path):
    run_two_ranks(tmp_path, stack_check.__file__, "ddp", "fsdp2")
