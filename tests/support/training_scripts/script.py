"""What a script is. Nothing here depends on a framework."""

from dataclasses import dataclass
from typing import Literal

# How the budget follows from eager mode's measured peaks:
#   bytes    a share of the largest step's, given in bytes
#   percent  the same, given as a text such as "70%"
#   roomy    the smallest step fits as it is, so only a larger one needs a plan
#   min      the lowest peak, which sets no limit to check
BudgetKind = Literal["bytes", "percent", "roomy", "min"]


@dataclass(frozen=True)
class Action:
    """A few lines of Python. If they raise an exception, the script goes on with the next action.

    Calls, losses and backward passes have the number of their `step`. The budget holds from the first action
    with a number to the last with the same one. All other actions are the script's own work.
    """

    code: str
    step: int | None = None


@dataclass(frozen=True)
class Script:
    seed: int
    actions: tuple[Action, ...]
    exact: bool
    budget_kind: BudgetKind
    share: float

    def steps(self) -> list[range]:
        """The positions of each step's actions."""
        found: dict[int, range] = {}
        for position, action in enumerate(self.actions):
            if action.step is not None:
                found[action.step] = range(found.get(action.step, [position])[0], position + 1)
        return list(found.values())

    def __str__(self) -> str:
        heading = f"# Seed {self.seed}: exact={self.exact}, budget {self.budget_kind} {self.share:.0%}"
        return "\n".join([heading, *(action.code for action in self.actions)])
