"""What `fit` did to a step, in either bridge."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from graphopt._core.budgets import size_text
from graphopt._core.executable import GraphoptError, Report, StrPath, rewrite_text

_VERDICTS = {
    "unchanged": "its ops are unchanged",
    "proved": "proved the same",
    "rounding": "proved equal up to rounding",
}


class Planned(Protocol):
    """The program, and what it was planned with."""

    @property
    def text(self) -> str: ...
    @property
    def passes(self) -> str: ...
    @property
    def flags(self) -> Sequence[str]: ...


def placement_lines(placement: dict[str, dict[str, int]]) -> list[str]:
    return [
        f"on the {place}: " + ", ".join(f"{size_text(size)} of {kind}" for kind, size in sizes.items())
        for place, sizes in placement.items()
        if any(sizes.values())
    ]


@dataclass(frozen=True)
class FitReport:
    """Sizes are in bytes, and leave out what is resident: parameters, the optimizer's state and the batch."""

    peak_before: int  # in eager mode
    peak_after: int
    budget: int
    added_time: float  # modelled, as a share of the step's
    verdict: str  # `unchanged`, `proved` or `rounding`
    is_frugal: bool  # the step ran piecewise, so later ones are faster
    plans_made: int  # so far, by the program or from its cache
    notes: list[str]  # the program's, on what it tiled, recomputed and offloaded
    details: Report | None = field(repr=False)  # as `graphopt --json` gives them
    _plan: Planned | None = field(repr=False, compare=False)
    assumes: list[str] = field(default_factory=list)  # what the verdict takes for granted
    seconds: float = 0  # modelled
    # Of a model that is streamed: by `device`, `host` and `disk`, its weights, gradients and optimizer state.
    placement: dict[str, dict[str, int]] = field(default_factory=dict)

    def line(self) -> str:
        return (
            f"peak {size_text(self.peak_before)} -> {size_text(self.peak_after)} (budget "
            f"{size_text(self.budget)}), "
            f"modelled time {self.added_time:+.1%}, {_VERDICTS[self.verdict]}"
        )

    def __str__(self) -> str:
        pieces = ["the step needed data before its end, so it ran piecewise; a like step is planned whole"]
        # The pass's own figure leaves out what earlier passes saved, so the first line has the one to go by.
        notes = [note for note in self.notes if not note.startswith("adds ")]
        notes += [*placement_lines(self.placement), *self._link_lines(), *pieces * self.is_frugal]
        return "\n  ".join([self.line(), *notes, *(f"assumes: {each}" for each in self.assumes)])

    def _link_lines(self) -> list[str]:
        if not self.details or not (link := self.details["after"]["traffic_bytes"].get("link")):
            return []
        offloaded = self.details["after"]["host_peak_bytes"]
        return [
            f"the forward and backward pass move up to {size_text(link)} over the link, and offload "
            f"{size_text(offloaded)} of activations"
        ]

    def write_html(self, path: StrPath) -> None:
        """The page of `graphopt --report`. The step is planned once more for it."""
        plan = self._plan
        if plan is None or not plan.text:
            raise GraphoptError("the step fits as it is, so there is no plan to show")
        text = plan.text
        if state := sum(
            self.placement.get(place, {}).get("optimizer state", 0) for place in ("host", "disk")
        ):
            program = json.loads(text)  # the update is a program of its own
            program["inputs"].append(
                {"name": "optimizer", "type": f"u8[{state}]", "kind": "state", "on_host": True}
            )
            text = json.dumps(program)
        rewrite_text(text, plan.passes, [*plan.flags, f"--report={os.path.abspath(path)}"])
