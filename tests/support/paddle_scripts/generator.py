"""A script for each seed."""

import random
import textwrap
from collections.abc import Sequence

from paddle_scripts import phrases
from training_scripts.script import Action, BudgetKind, Script

FAMILY = 4  # so many seeds in a row have the same model and budget, and so share some of their plans
ROWS, OTHER_ROWS = 256, (96, 200, 333)
BUDGET_KINDS: list[BudgetKind] = ["bytes", "bytes", "bytes", "percent", "percent", "roomy", "min"]


class _Writer:
    def __init__(self, seed: int) -> None:
        self.random = random.Random(seed)
        self.actions: list[Action] = []
        self.step = 0

    def happens(self, chance: float) -> bool:
        return self.random.random() < chance

    def add(self, code: str, is_in_budget: bool = False) -> None:
        blanks = {
            "<p>": f"model.parameters()[{self.random.choice([0, 1, 2, -1, -2, -3])}]",
            "<m>": f"model.blocks[{self.random.randrange(3)}]",
            "<rows>": str(self.random.choice(OTHER_ROWS) if self.happens(0.3) else ROWS),
            "<seed>": str(self.step),
        }
        for blank, text in blanks.items():
            code = code.replace(blank, text)
        self.actions.append(Action(code, self.step if is_in_budget else None))

    def some(self, mean: float, choices: Sequence[str]) -> None:
        while self.happens(mean / (1 + mean)):
            self.add(self.random.choice(choices))

    def usually(self, plain: str, others: Sequence[str], chance: float) -> str:
        return self.random.choice(others) if self.happens(chance) else plain

    def model(self, family: int) -> None:
        """The families take the layers and the habits in turn, so that a few hundred seeds have them all."""
        lines = [phrases.HABITS[family % len(phrases.HABITS)]]
        lines += self.random.sample(phrases.HABITS, self.random.randrange(3))
        lines += [self.random.choice(phrases.REFUSED_HABITS)] * self.happens(0.03)
        body = textwrap.indent("\n".join([*dict.fromkeys(lines), "return h"]), "    ")
        blocks = [
            f"def habit(self, a, h):\n{body}\nblocks.append(Habit(habit))",
            f"blocks.append({phrases.LAYERS[family % len(phrases.LAYERS)]})",
            "blocks.append(Residual())",
            "blocks.append(Residual(nn.Tanh()))",
        ]
        self.random.shuffle(blocks)
        for code in ("blocks, last, encoder = [], None, nn.Linear(WIDTH, WIDTH)", *blocks):
            self.add(code)
        self.add("model = fit(Net(blocks))")

    def one_step(self, call: str) -> None:
        self.step += 1
        self.some(0.7, phrases.CHANGES)
        self.add(self.usually("x = batch(<rows>, <seed>)", phrases.BATCHES, 0.2))
        self.add(self.usually(call, phrases.CALLS, 0.1), is_in_budget=True)
        self.add(self.usually("loss = y.square().mean()", phrases.LOSSES, 0.3), is_in_budget=True)
        self.some(0.15, phrases.BETWEEN_THE_PASSES)
        self.add(self.usually("loss.backward()", phrases.BACKWARDS, 0.2), is_in_budget=True)
        self.add("see('the step', [y, loss, x, grad(x if x.is_leaf else encoder.weight), grad(outside)])")
        self.add("see('what left', [kept, table, recent, box.value, vars(config).get('last'), last, bank])")
        self.add("see_state(model)")
        if self.happens(0.75):
            self.add(f"optimizer.step(); optimizer.clear_grad(set_to_zero={self.happens(0.5)})")
        self.add("table.pop('aux', None); table.pop('feature', None)")


def generate(seed: int, exact: bool | None = None) -> Script:
    """With no `exact`, three scripts in four are."""
    family = seed // FAMILY
    writer = _Writer(family)
    kind, share = writer.random.choice(BUDGET_KINDS), writer.random.choice([0.7, 0.8, 0.9])
    writer.model(family)
    writer.random = random.Random(f"script {seed}")
    writer.add(f"optimizer = {writer.random.choice(phrases.OPTIMIZERS)}")
    call = writer.usually("y = model(x)", phrases.CALLS, 0.4)
    for _ in range(writer.random.choice([2, 2, 3])):
        writer.one_step(call)
    return Script(seed, tuple(writer.actions), family % 4 != 3 if exact is None else exact, kind, share)
