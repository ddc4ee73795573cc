"""Seeded training scripts, held to eager mode. `scripts/bench/run generated_scripts` runs 20,000.

GRAPHOPT_FIRST_SEED and GRAPHOPT_SCRIPTS choose which are tried.
"""

import os
import re
import signal
import time
from dataclasses import replace

import pytest
import torch

import graphopt
from bench_scripts import run_script
from forking import Crash, in_children
from graphopt.torch._lazy import traces
from training_scripts import phrases
from training_scripts.generator import generate
from training_scripts.judge import judge
from training_scripts.meter import mark, metering
from training_scripts.script import Action, Script
from training_scripts.shrinking import shrunk
from training_scripts.streaming import judge_maybe_streamed

FIRST = int(os.environ.get("GRAPHOPT_FIRST_SEED", 0))
COUNT = int(os.environ.get("GRAPHOPT_SCRIPTS", 240))


def test_scripts_are_right():
    output = run_script(
        "generated_scripts", f"--first={FIRST}", f"--count={COUNT}", "--refusals", "--option=effort=0.02"
    )
    forced, refused = map(
        int, re.search(r"\((\d+) in less memory.*, (\d+) refused, 0 wrong", output).groups()
    )
    assert forced >= 0.4 * COUNT and refused <= 0.1 * COUNT, output


def test_scripts_are_right_with_streamed_weights():
    output = run_script(
        "generated_scripts",
        f"--first={FIRST}",
        "--count=32",
        "--option=effort=0.02",
        "--option=streamed=True",
    )
    assert int(re.search(r"(\d+) right .* 0 wrong", output)[1]) >= 28, output


@pytest.mark.parametrize(
    "seed", [7153, 7276], ids=["a hook fails after an update", "a kernel fails before a hook"]
)
def test_a_failing_backward_pass_is_right_with_streamed_weights(seed):
    outcome = judge_maybe_streamed(generate(seed), {"effort": 0.02, "streamed": True})
    assert outcome.verdict == "right", outcome.text


def test_scripts_are_right_with_traced_blocks(monkeypatch):
    monkeypatch.setattr(traces, "_SECONDS_TO_TRACE", 0)
    outcomes = {
        seed: judge(generate(seed, False), {"effort": 0.02}) for seed in range(FIRST, FIRST + 240, 40)
    }
    assert {seed: each.text for seed, each in outcomes.items() if each.verdict == "wrong"} == {}


def unfitted(model, **_):
    return model


def test_eager_mode_agrees_with_itself():
    outcomes = {seed: judge(generate(seed), {"budget": None}, unfitted) for seed in range(0, 600, 13)}
    assert {seed: each.text for seed, each in outcomes.items() if each.verdict != "right"} == {}


def test_the_first_seeds_have_every_layer():
    text = "\n".join(str(generate(seed)) for seed in range(0, 600, 4))
    assert [layer for layer in phrases.LAYERS if layer.removeprefix("~") not in text] == []


PLAIN = Script(
    seed=0,
    actions=(
        Action("model = fit(Net([mlp(nn.Dropout()), mlp(), mlp()]))"),
        Action("x = batch(256, 0)"),
        Action("y = model(x)", step=1),
        Action("y.square().mean().backward()", step=1),
        Action("see_state(model)"),
        Action("model(x[:, 1:])"),
    ),
    exact=True,
    budget_kind="roomy",
    share=0.7,
)


def test_a_later_pass_into_a_checkpointed_model_counts_what_the_first_left():
    actions = (
        Action("model = fit(Net([]))"),
        Action("x = batch(256, 1)"),
        Action("y = checkpoint(model, x, use_reentrant=False)", step=1),
        Action("cut = y.detach().requires_grad_(); cut.square().mean().backward()", step=1),
        Action("y.backward(cut.grad)", step=1),
    )
    outcome = judge(replace(PLAIN, actions=actions, budget_kind="bytes"), {"effort": 0.02})
    assert outcome.verdict == "refused" and "lowest peak found is 80.0 KiB" in outcome.text


def test_a_steps_own_peak_is_not_lowered_by_the_release_of_older_memory():
    with metering() as usage:
        older = torch.ones(1024)
        mark("first")
        kept = [torch.ones(1024)]
        del older
        kept.append(torch.ones(1024))
        mark("last")
    assert (usage.peak("first", "last"), usage.rise("first", "last")) == (4096, 8192)


def after_head(hook):
    return lambda model: model.head.register_forward_hook(lambda _, __, y: hook(y))


def throw(error):
    raise error


def nudge_gradient(model):
    model.head.bias.register_hook(lambda gradient: gradient.nextafter(gradient + 1))


def leak(model):
    model.leaked = torch.ones(2**13)


def pad_batch(model):
    model.register_forward_pre_hook(lambda _, given: torch.ones(256, 16) if given[0].shape[1] < 16 else None)


@pytest.mark.parametrize(
    ("spoil", "verdict", "kind"),
    [
        (lambda model: None, "right", ""),
        (nudge_gradient, "wrong", "value"),
        (after_head(lambda y: y + 0 * torch.rand(1)), "wrong", "value"),
        (after_head(lambda y: y + torch.zeros(2**17)[0]), "wrong", "budget"),
        (leak, "wrong", "leak"),
        (pad_batch, "wrong", "does not raise"),
        (after_head(lambda y: throw(KeyError("k"))), "wrong", "raises KeyError: 'k'"),
        (after_head(lambda y: throw(graphopt.GraphoptError("3 is too much"))), "refused", "N is too much"),
    ],
)
def test_the_judge_notices(spoil, verdict, kind):
    def fit(model, **_):
        spoil(model)
        return model

    outcome = judge(PLAIN, fit=fit)
    assert (outcome.verdict, outcome.kind) == (verdict, kind), outcome.text


@pytest.mark.parametrize(("factor", "verdict"), [(1 + 1e-6, "right"), (1 + 1e-3, "wrong")])
def test_a_script_that_is_not_exact_may_round_differently(factor, verdict):
    def fit(model, **_):
        model.head.weight.register_hook(lambda gradient: factor * gradient)
        return model

    assert judge(replace(PLAIN, exact=False), fit=fit).verdict == verdict


def test_shrinking_keeps_what_the_fault_needs():
    script = generate(0)
    needed = (script.actions[1], next(each for each in script.actions if each.code.startswith("model = ")))
    assert shrunk(script, lambda shorter: set(needed) <= set(shorter.actions)).actions == needed


def test_a_crash_or_a_hang_costs_one_item():
    def work(item):
        if item == "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(60 * (item == "hang"))
        return item.upper()

    assert dict(in_children(work, [["a", "crash", "hang", "b"]], seconds=2)) == {
        "a": "A",
        "crash": Crash("the process ended with SIGKILL"),
        "hang": Crash("no answer in 2 s"),
        "b": "B",
    }
