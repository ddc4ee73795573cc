"""A script for each seed."""

import random
import re
import textwrap
from collections.abc import Callable, Sequence

from training_scripts import phrases
from training_scripts.script import Action, BudgetKind, Script

FAMILY = 12  # so many seeds in a row have the same model and budget, and so share most of their plans
ROWS, OTHER_ROWS = 256, (128, 384, 512)
BUDGET_KINDS: list[BudgetKind] = ["bytes", "bytes", "bytes", "bytes", "bytes", "percent", "roomy", "roomy"]


class _Writer:
    def __init__(self, seed: int, exact: bool) -> None:
        self.random, self.exact = random.Random(seed), exact
        self.actions: list[Action] = []
        self.step = 0

    def happens(self, chance: float) -> bool:
        return self.random.random() < chance

    def pick(self, choices: Sequence[str]) -> str:
        usable = [each.removeprefix("~") for each in choices if self.exact or not each.startswith("~")]
        return self.random.choice(usable)

    def add(self, code: str, is_in_budget: bool = False) -> None:
        blanks = {
            "<p>": f"trained(model)[{self.random.choice([0, 1, 2, -1, -2, -3])}]",
            "<w>": f"weights(model)[{len(self.actions) % 4 - 2}]",
            "<m>": f"model.blocks[{self.random.randrange(3)}]",
            "<block>": str(self.random.randrange(2)),
            "<state>": self.pick(phrases.SAVED + phrases.UNSAVED),
            "<rows>": str(self.random.choice(OTHER_ROWS) if self.happens(0.15) else ROWS),
            "<seed>": str(self.step),
        }
        for blank, text in blanks.items():
            code = code.replace(blank, text)
        code, _, later = code.partition("\n<next step>\n")
        self.actions.append(Action(code, self.step if is_in_budget else None))
        self.actions += [Action(later, -self.step)] * bool(later)

    def some(self, mean: float, *kinds: Callable[[], str]) -> None:
        while self.happens(mean / (1 + mean)):
            self.add(self.random.choice(kinds)())

    def read(self, results: Sequence[str], buffers: Sequence[str]) -> str:
        is_direct = self.happens(0.25)
        target = self.pick(buffers if is_direct else [*results, *results, *buffers])
        expression = self.pick(phrases.DIRECT_READS if is_direct else phrases.READS)
        return f"see({target!r}, {expression.replace('<t>', target)})"

    def write(self, saved: Sequence[str], unsaved: Sequence[str], result: str | None, risk: float = 0) -> str:
        """`risk` is the chance that it may be one that autograd refuses."""
        target = self.pick([*saved, *unsaved])
        may_count = target in unsaved or self.happens(risk)
        code = self.pick(phrases.UNCOUNTED_WRITES + phrases.COUNTED_WRITES * may_count)
        value = f"0.1 * {result}.detach().mean().tanh()" if result and self.happens(0.5) else "0.1"
        return code.replace("<t>", target).replace("<v>", value)

    def habit(self) -> str:
        buffers = ["self.shift", "self.shared"]
        lines = []
        for _ in range(self.random.randint(1, 2)):
            kind = self.random.randrange(5)
            if kind == 0:
                lines.append(self.read(["a", "h"], buffers))
            elif kind == 1:
                lines.append(self.write(["a", "self.up.weight"], ["h", "self.up.bias", *buffers], "a"))
            elif kind == 2:
                target = self.pick(buffers)
                lines += [self.write([], [target], "h"), self.read([], [target])]
            else:
                lines.append(self.pick(phrases.HABITS))
        body = textwrap.indent("\n".join(lines), "    ")
        return f"def habit(self, a, h):\n{body}\nblocks.append(Habit(habit))"

    def model(self, family: int) -> None:
        """The families take the layers in turn, so that a few hundred seeds have them all."""
        turn = [phrases.LAYERS[(2 * family + each) % len(phrases.LAYERS)] for each in range(2)]
        turn[1] = turn[1] if family < len(phrases.LAYERS) else self.pick(phrases.LAYERS)
        layers = [self.pick([each] if self.exact or each[0] != "~" else phrases.LAYERS) for each in turn]
        blocks = [f"blocks.append({layer})" for layer in [*layers, "mlp()"]]
        blocks.append(self.habit() if self.happens(0.6) else "blocks.append(mlp())")
        self.random.shuffle(blocks)
        if not self.exact and self.happens(0.4):
            blocks.append("blocks.append(Apply(wide_loss, nn.Linear(WIDTH, 512)))")
        for block in blocks:
            self.add(block)
        self.add("model = fit(Net(blocks))")

    def before_step(self) -> None:
        state = phrases.SAVED + phrases.UNSAVED
        self.some(0.35, lambda: self.pick(phrases.HOOKS))
        self.some(0.35, lambda: self.pick(phrases.CHANGES), lambda: self.write([], state, None))
        if self.happens(0.15):
            self.step += 1
            self.add(self.pick(phrases.INTERLUDES), is_in_budget=True)
            if self.happens(0.3):
                self.add("model.load_state_dict(first_state)")

    def one_step(self, uses: list[str]) -> None:
        """`uses` come at every step, as the lines of a loop do."""

        def usually(plain: str, others: Sequence[str], chance: float) -> str:
            return self.pick(others) if self.happens(chance) else plain

        def read() -> str:
            return self.read(["y", "loss"], ["model.shift", "model.scale"])

        def write() -> str:
            return self.write([*phrases.SAVED, "y"], [*phrases.UNSAVED, "x"], "y", risk=0.15)

        def use() -> str:
            return self.pick(phrases.USES)

        def write_gradient() -> str:
            return "for g in gradients(model)[::4]:\n    " + self.write([], ["g"], "y")

        self.step += 1
        self.add(usually("x = batch(<rows>, <seed>)", phrases.BATCHES, 0.15))
        call = usually("y = model(x)", phrases.CALLS, 0.25)
        if "func.jvp" in call and any("Habit" in action.code for action in self.actions):
            call = "y = model(x)"  # writes to state under a transform are undefined, and can crash eager mode
        if "dual_level" in call and self.exact:
            call = "y = model(x)"  # PyTorch has other formulas for the tangents of a tensor subclass
        self.add(call, is_in_budget=True)
        self.some(0.1, lambda: self.read(["y"], ["model.shift"]), write)
        self.add(usually("loss = y.square().mean()", phrases.LOSSES, 0.1), is_in_budget=True)
        for line in uses:
            self.add(line)
        self.some(0.7, read, write, write, use, lambda: self.pick(phrases.BETWEEN_THE_PASSES))
        self.add(usually("loss.backward()", phrases.BACKWARDS, 0.25), is_in_budget=True)
        self.add("torch.set_default_dtype(torch.float32); torch.backends.mkldnn.enabled = True")
        self.add("while buckets: buckets.pop().mul_(0.5)")
        self.some(0.5, read, write, use, write_gradient, lambda: self.pick(phrases.AFTER_BACKWARD))
        accumulates = self.happens(0.25)
        if not accumulates:
            self.add("optimizer.step()")
        self.some(0.4, read, read, use)
        self.add("see_state(model)")
        if not accumulates:
            self.add(f"optimizer.zero_grad(set_to_none={self.happens(0.7)})")
        if self.happens(0.6):
            self.add("x = y = loss = None")


def generate(seed: int, exact: bool | None = None) -> Script:
    """With no `exact`, three scripts in four are."""
    family = seed // FAMILY
    writer = _Writer(family, family % 4 != 3 if exact is None else exact)
    kind = "min" if writer.happens(0.03) else writer.random.choice(BUDGET_KINDS)
    share = writer.random.choice([0.7, 0.8, 0.9])
    writer.model(family)
    first = len(writer.actions)

    writer.random = random.Random(f"script {seed}")
    writer.add(f"optimizer = {writer.pick(phrases.OPTIMIZERS)}")
    uses = [writer.pick(phrases.USES)] if writer.happens(0.25) else []
    for _ in range(writer.random.choice([2, 2, 3])):
        writer.before_step()
        writer.one_step(uses)

    extras = {
        "other": ("other = fit(Net([mlp(), mlp(nn.Tanh(), nn.Dropout(0.1))]))", "see_state(other)"),
        "encoder": ("encoder = nn.Linear(WIDTH, WIDTH)", "see_state(encoder)"),
        "first_state": ("first_state = copy.deepcopy(model.state_dict())", None),
    }
    text = "\n".join(action.code for action in writer.actions)
    for name, (opening, closing) in extras.items():
        if re.search(rf"\b{name}\b", text):
            writer.actions.insert(first, Action(opening))
            if closing:
                writer.add(closing)
    return Script(seed, tuple(writer.actions), writer.exact, kind, share)
