"""One run of a script, in eager mode or fitted."""

import contextlib
import gc
import sys
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
import torch._dynamo
from torch import nn

import graphopt
from training_scripts import toolkit
from training_scripts.meter import Usage, mark, metering, own_work
from training_scripts.script import Action, Script

# They come after a script's own actions, and what is held is measured before each.
ENDING = (
    # A call that got no backward pass holds its inputs until the next call, or a few more if its graph lives.
    Action(
        "x = y = loss = target = cut = start = None\n"
        "with torch.no_grad():\n    for _ in range(9): model.head(batch(1, 0))"
    ),
    Action("see('what was kept', kept); see('the total', total)"),
)


@dataclass(frozen=True)
class Raised:
    """An exception, without the frames that it would keep alive."""

    kind: type[BaseException]
    text: str

    def __str__(self) -> str:
        return f"{self.kind.__name__}: {self.text}"


@dataclass
class Run:
    """The marks in `usage` are `before N` and `after N` for action N, then `held` and `dropped`."""

    witness: toolkit.Witness = field(default_factory=toolkit.Witness)
    raised: dict[int, Raised] = field(default_factory=dict)
    refused_at: int | None = None  # the run ends with this action
    warning: str | None = None  # graphopt's first
    ignored: list[str] = field(default_factory=list)  # exceptions that Python could only print
    usage: Usage = field(default_factory=Usage)


@contextlib.contextmanager
def _fresh_settings(run: Run) -> Iterator[None]:
    """The collector is off, so that memory does not depend on when it runs."""
    hook, was_collecting = sys.unraisablehook, gc.isenabled()
    sys.unraisablehook = lambda each: run.ignored.append(repr(each.exc_value))
    gc.disable()
    torch._dynamo.config.run_gc_after_compile = False  # which would make the run's objects old
    torch.default_generator.manual_seed(0)
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("ignore")
            warnings.simplefilter("always", graphopt.GraphoptWarning)
            yield
        ours = (str(each.message) for each in caught if issubclass(each.category, graphopt.GraphoptWarning))
        run.warning = next(ours, None)
    finally:
        sys.unraisablehook = hook
        torch.set_default_dtype(torch.float32)
        torch.backends.mkldnn.enabled = True
        if was_collecting:
            gc.enable()


def _act(run: Run, position: int, action: Action, names: dict[str, Any]) -> None:
    code = compile(action.code, f"<action {position}>", "exec")
    run.witness.seen.append({})
    mark(f"before {position}")
    try:
        with own_work() if action.step is None else contextlib.nullcontext():
            exec(code, names)
    except Exception as error:
        run.raised[position] = Raised(type(error), " ".join(str(error).split()))
        if isinstance(error, graphopt.GraphoptError) and error.status in (
            None,
            3,
        ):  # or the executable failed
            run.refused_at = position
    mark(f"after {position}")


def _collect(generation: int) -> None:
    """All that a run has made is young. After an exception, autograd holds that pass until the next one."""
    torch.ones((), requires_grad=True).backward()
    gc.collect(generation)


def run_script(script: Script, fit: Callable[[nn.Module], nn.Module]) -> Run:
    run = Run()
    _collect(1)  # or the garbage of earlier code would be freed during the run, and lower its figures
    # Once PyTorch's OpInfo samples are imported, it forbids assigning a backend's flag.
    with torch.backends.__allow_nonbracketed_mutation(), _fresh_settings(run), metering() as run.usage:
        names = toolkit.names(run.witness, fit)
        for position, action in enumerate(script.actions + ENDING):
            if action is ENDING[-1]:
                _collect(0)
                mark("held")
            _act(run, position, action, names)
            if run.refused_at is not None:
                break
        names.clear()
        _collect(1)
        mark("dropped")
    return run
