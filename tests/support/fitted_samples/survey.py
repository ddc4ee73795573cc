"""Runs all steps in child processes, and tallies them."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

from fitted_samples.judge import NOT_DETERMINISTIC, Outcome, describe, judge, probe
from fitted_samples.samples import all_names, has_undefined_results, samples_of
from forking import Crash, Item, in_children

SAMPLES_A_STEP, STEPS_A_CHILD = 16, 32


@dataclass(frozen=True)
class Step:
    name: str
    numbers: tuple[int, ...]  # of its samples
    is_fitted: bool = True  # if not, it only tells whether eager mode survives


@dataclass(frozen=True)
class Result:
    outcome: Outcome
    count: int  # of the samples that it is for
    skips: list[str]  # why the others were left out
    sample: str  # the first, in words


def _cut(items: list[Item], size: int) -> list[list[Item]]:
    return [items[first : first + size] for first in range(0, len(items), size)]


@dataclass
class Tally:
    """For one op or module."""

    verdicts: Counter[str] = field(default_factory=Counter)  # of its samples, or `unsampled`
    reasons: Counter[str] = field(default_factory=Counter)  # for those that are not right
    kernels: int = 0
    repeated: int = 0

    def add(self, verdict: str, reason: str, count: int = 1) -> None:
        self.verdicts[verdict] += count
        if verdict != "right":
            self.reasons[f"{verdict}: {reason}"] += count


@dataclass
class Survey:
    device: str
    jobs: int = 1
    most: int | None = None  # samples of each op
    say: Callable[[str], object] = print
    tallies: dict[str, Tally] = field(default_factory=lambda: defaultdict(Tally))

    def names(self) -> list[str]:
        """For the CPU they are listed here, so that all children share the import. CUDA forbids that."""
        if self.device == "cpu":
            return all_names()
        [(_, names)] = in_children(lambda _: all_names(), [[None]])
        assert not isinstance(names, Crash), names
        return names

    def run(self, names: list[str]) -> None:
        failed = {}
        for step, result in self._results(self._steps(names)):
            if isinstance(result, Crash):
                failed[step] = Outcome("wrong", result.text)
            elif result.outcome.verdict != "right":
                failed[step] = result.outcome
            else:
                self._add(step, result)
        self._one_by_one(failed)

    def _one_by_one(self, failed: dict[Step, Outcome]) -> None:
        singles = {Step(step.name, (number,)): step for step in failed for number in step.numbers}
        unexplained, crashes = dict(failed), {}
        for single, result in self._results(list(singles)):
            if isinstance(result, Crash):
                crashes[replace(single, is_fitted=False)] = result
            else:
                self._add(single, result)
            if isinstance(result, Crash) or result.outcome.verdict != "right":
                unexplained.pop(singles[single], None)
        for single, result in self._results(list(crashes)):
            if isinstance(result, Crash):
                self.tallies[single.name].add("skipped", "eager mode crashes or hangs")
            else:
                self._add(single, replace(result, outcome=Outcome("wrong", crashes[single].text)))
        for step, outcome in unexplained.items():  # one of its samples takes the blame
            self.tallies[step.name].add("right", "", -1)
            self._add(step, Result(outcome, 1, [], "only together"))

    def _add(self, step: Step, result: Result) -> None:
        tally, outcome = self.tallies[step.name], result.outcome
        for reason in result.skips:
            tally.add("skipped", reason)
        tally.add(outcome.verdict, re.sub(r"\d+", "N", outcome.text)[:100], result.count)
        tally.kernels += outcome.kernels
        tally.repeated += outcome.repeated
        if outcome.verdict in ("wrong", "refused"):
            self.say(f"{step.name} {list(step.numbers)}: {outcome.verdict}: {outcome.text} ({result.sample})")

    def _results(self, steps: list[Step]) -> Iterator[tuple[Step, Result | Crash]]:
        groups = _cut(steps, STEPS_A_CHILD)
        return in_children(
            self._try, groups, self.jobs, 180, lambda result: result.outcome.verdict == "wrong"
        )

    def _try(self, step: Step) -> Result:
        samples = samples_of(step.name, self.device)  # on the stand-in, how many may depend on stale memory
        probes = [probe(samples[number % len(samples)], self.device) for number in step.numbers]
        usable = [each for each in probes if each.why_skipped is None]
        outcome = judge(usable, self.device) if usable and step.is_fitted else Outcome("right")
        skips = [each.why_skipped for each in probes if each.why_skipped]
        return Result(outcome, len(usable), skips, str(probes[0].sample))

    def _count(self, name: str) -> int | str:
        try:
            return len(samples_of(name, self.device))
        except Exception as error:
            return describe(error)

    def _steps(self, names: list[str]) -> list[Step]:
        steps = []
        for name, count in in_children(self._count, _cut(names, 200), self.jobs):
            if not isinstance(count, int):
                self.tallies[name].add("unsampled", count.text if isinstance(count, Crash) else count[:80])
                continue
            numbers = list(range(0, count, max(1, -(-count // self.most)) if self.most else 1))
            if self.device == "cpu" and has_undefined_results(name):
                self.tallies[name].add("skipped", NOT_DETERMINISTIC, len(numbers))
            else:
                steps += [Step(name, tuple(part)) for part in _cut(numbers, SAMPLES_A_STEP)]
        return steps
