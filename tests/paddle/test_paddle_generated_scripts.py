"""Seeded training scripts, held to eager Paddle. `scripts/bench/run paddle_generated_scripts` runs 5,000.

GRAPHOPT_FIRST_SEED and GRAPHOPT_SCRIPTS choose which are tried.
"""

import os
import re

import paddle
import pytest

import graphopt
from bench_scripts import run_script
from paddle_scripts import judge as judging
from paddle_scripts import phrases
from paddle_scripts.generator import generate
from training_scripts.script import Action, Script

FIRST = int(os.environ.get("GRAPHOPT_FIRST_SEED", 0))
COUNT = int(os.environ.get("GRAPHOPT_SCRIPTS", 40))


def test_scripts_are_right():
    output = run_script(
        "paddle_generated_scripts",
        f"--first={FIRST}",
        f"--count={COUNT}",
        "--refusals",
        "--option=effort=0.02",
    )
    forced, refused = map(
        int, re.search(r"\((\d+) in less memory.*, (\d+) refused, 0 wrong", output).groups()
    )
    assert forced >= 0.2 * COUNT and refused <= 0.2 * COUNT, output


def test_the_first_seeds_have_every_layer_and_habit():
    text = "\n".join(str(generate(seed)) for seed in range(0, 400, 4))
    assert [each for each in phrases.LAYERS + phrases.HABITS if each.splitlines()[0] not in text] == []


PLAIN = Script(
    seed=0,
    actions=(
        Action("model = fit(Net([Residual(nn.Dropout()), Residual()]))"),
        Action("x = batch(256, 0)"),
        Action("y = model(x)", step=1),
        Action("y.square().mean().backward()", step=1),
        Action("see_state(model)"),
    ),
    exact=True,
    budget_kind="roomy",
    share=0.7,
)


def after_head(hook):
    return lambda model: model.head.register_forward_post_hook(lambda _, __, y: hook(y))


def throw(error):
    raise error


@pytest.mark.parametrize(
    ("spoil", "verdict", "kind"),
    [
        (lambda model: None, "right", ""),
        (lambda model: model.head.bias.register_hook(lambda gradient: 1.001 * gradient), "wrong", "value"),
        (after_head(lambda y: y + 0 * paddle.rand([1])), "wrong", "value"),
        (after_head(lambda y: y + (y[0, 0] * paddle.zeros([2**20]))[0]), "wrong", "budget"),
        (after_head(lambda y: throw(KeyError("k"))), "wrong", "raises KeyError: 'k'"),
        (after_head(lambda y: throw(graphopt.GraphoptError("3 is too much"))), "refused", "N is too much"),
    ],
)
def test_the_judge_notices(spoil, verdict, kind, monkeypatch):
    def fit(model, **_):
        spoil(model)
        return model

    monkeypatch.setattr(judging, "PATIENCE", 0)  # eager mode frees at once
    outcome = judging.judge(PLAIN, fit=fit)
    assert (outcome.verdict, outcome.kind) == (verdict, kind), outcome.text
