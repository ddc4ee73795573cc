"""Plans one traced call of a fitted layer for a budget."""

import math
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import paddle

from graphopt._core.budgets import Budget, size_text
from graphopt._core.cache import rewrite_cached
from graphopt._core.executable import BUDGET_NOT_MET, GraphoptError, Report, listing, rewrite_text
from graphopt.paddle._run.pairs import SplitPair
from graphopt.paddle._run.training import TrainingProgram
from graphopt.paddle._trace.calls import Call, Trace


@dataclass(frozen=True)
class Plan:
    text: str  # the step as it was traced, as are `passes` and `flags` what it was planned with
    passes: str
    flags: Sequence[str]
    report: Report
    pair: SplitPair
    peak: int


class Step:
    """The forward and backward pass of one call. Its peaks include room for the caller's loss."""

    def __init__(self, text: str, flags: Sequence[str], quiet: bool) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="graphopt")
        self._flags, self._waiting = list(flags), None if quiet else "planning"
        rates = [flag for flag in flags if not flag.startswith(("--report", "--explain", "--max-"))]
        self._text, report = rewrite_text(text, "backward{train=false}", rates)
        self._seeds = [each for each in listing(self._text, {})["inputs"] if each["kind"] == "gradient"]
        # A loss makes the gradient of each result, and usually one more such tensor, as a softmax is.
        self.room_for_loss = 2 * sum(seed["bytes"] for seed in self._seeds)
        self.eager_peak = report["after"]["peak_bytes"] + self.room_for_loss
        self.plan: Plan | None = None
        self._is_measured = False

    def _file(self, name: str) -> Path:
        return Path(self._folder.name, name)

    def measure(self, call: Call, trace: Trace, budget: Budget, limit: int, options: str) -> None:
        """Profiles a first plan, on copies of the layer's tensors. Later plans go by that."""
        path, profile = self._file("first.json"), self._file("profile.json")
        if self._is_measured:
            return
        path.write_text(self._rewrite(budget, limit, options)[1], encoding="utf-8")
        trainer = TrainingProgram(path, {name: tensor.numpy() for name, tensor in trace.tensors.items()})
        feed = {name: tensor.numpy() for name, tensor in call.inputs.items()}
        for seed in self._seeds:
            shape = [
                int(size)
                for size in seed.get("bound_type", seed["type"]).partition("[")[2][:-1].split(",")
                if size
            ]
            feed[seed["name"]] = np.ones(shape, "float32")
        trainer.write_profile(profile, {name: feed[name] for name in trainer.fed})
        self._flags.append(f"--profile={profile}")
        self._is_measured = True

    def _rewrite(self, budget: Budget, limit: int, options: str) -> tuple[str, str, Report]:
        """The pipeline, the planned program and the report."""
        room = max(0, limit - self.room_for_loss)
        goal = (
            f"free_memory={room}"
            if budget.is_free_memory()
            else f"budget={room if budget.share != 0 else 'min'}"
        )
        passes = f"fit{{{goal} margins {options}}}"
        try:
            return passes, *rewrite_cached(self._text, passes, self._flags, self._waiting)
        except GraphoptError as error:
            if error.status != BUDGET_NOT_MET or budget.is_free_memory():
                raise
            raise self._refusal(limit, error.details) from None

    def _refusal(self, limit: int, details: Report) -> GraphoptError:
        lowest, cause = details["lowest_peak_bytes"] + self.room_for_loss, details["cause"]
        share = f"{math.ceil(100 * lowest / self.eager_peak)}%"
        text = (
            f"no plan was found within {size_text(limit)}. "
            f"The step takes {size_text(self.eager_peak)} as it is, "
            f'and budget="min" or "{share}" would do. The lowest peak found is {size_text(lowest)}, {cause}'
        )
        if self.room_for_loss > lowest / 10:
            text += (
                f". Of that peak {size_text(self.room_for_loss)} is room for a loss on the layer's results, "
                "which a layer that returns its loss does not need"
            )
        return GraphoptError(text, BUDGET_NOT_MET, details)

    def fit(self, layer: paddle.nn.Layer, trace: Trace, budget: Budget, limit: int, options: str) -> Plan:
        passes, planned, report = self._rewrite(budget, limit, options)
        path = self._file("pair.json")
        rewrite_text(planned, "split", target=path)
        pair = SplitPair(path.with_suffix(".manifest.json"), layer, trace.tensors)
        peak = report["after"]["peak_bytes"] + self.room_for_loss
        self.plan = Plan(self._text, passes, self._flags, report, pair, peak)
        return self.plan
