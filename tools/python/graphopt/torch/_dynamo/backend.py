"""The torch.compile backend, and the partitioner for Inductor."""

import hashlib
import json
import logging
import secrets
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any

import torch
from torch import fx

from graphopt._core.cache import rewrite_cached
from graphopt._core.executable import (
    GraphoptError,
    GraphoptWarning,
    Report,
    StrPath,
    find_program,
    parse_pipeline,
    rewrite_text,
)
from graphopt.torch._compat import aot, dynamo
from graphopt.torch._compat.collector import without_collecting
from graphopt.torch._compat.shapes import guard_growth, shape_env
from graphopt.torch._dynamo.autocast import share_casts
from graphopt.torch._dynamo.boundary import write_joint
from graphopt.torch._dynamo.causal import restore_causal_attention
from graphopt.torch._dynamo.halves import build_halves
from graphopt.torch._dynamo.saved import Guarded
from graphopt.torch._dynamo.sharing import RecordedGraph, compiled_while_alone, is_in_a_step, shared_budget
from graphopt.torch._ir.writer import Json, ProgramWriter

_log = logging.getLogger("graphopt")


@dataclass(frozen=True)
class Partitioner(aot.CustomPartitionerFn):
    """Divides a joint graph as graphopt plans it. For Inductor, pass it as `custom_partitioner_fn`."""

    passes: str = "auto-recompute"
    flags: Sequence[str] = ()  # for the graphopt program, such as `--flops=1e14`
    _: KW_ONLY
    save: StrPath | None = None  # a folder for each graph's program, before and after
    report: Callable[[Report], object] | None = None  # is given each graph's report

    def __call__(
        self, gm: fx.GraphModule, joint_inputs: Sequence[object], **kwargs: Any
    ) -> tuple[fx.GraphModule, fx.GraphModule]:
        with without_collecting():
            return self._partition(gm, kwargs)

    def _partition(self, gm: fx.GraphModule, kwargs: dict[str, Any]) -> tuple[fx.GraphModule, fx.GraphModule]:
        count = kwargs["num_fwd_outputs"]
        joint, writer, text = write_joint(gm, count, kwargs.get("static_lifetime_input_indices") or [])
        if writer.has_checkpoints:  # so that budgets and reports start from the step as its user runs it
            text = rewrite_text(text, "apply-checkpoints")[0]
        ops = self._plan(text, writer)
        for_inductor = kwargs.get("compiler") == "inductor"
        if for_inductor and any(op["op"] == "graphopt.to_host" for op in ops):
            raise GraphoptError('Inductor cannot compile offloading; use backend="graphopt" for it')
        return build_halves(gm, joint, writer, ops, count, for_inductor)

    def uuid(self) -> str:
        """Inductor's cache key. A cached graph is not planned again, so it would not be reported or saved."""
        if self.save or self.report:
            return secrets.token_hex()  # with None, every such partitioner would share one entry
        digest = hashlib.sha256(repr(self).encode())
        for path in [Path(find_program()), *sorted(Path(__file__).parents[1].rglob("*.py"))]:
            digest.update(path.read_bytes())
        return digest.hexdigest()

    def _plan(self, text: str, writer: ProgramWriter) -> list[Json]:
        if dynamo.is_part_of_step():
            _require_no_total_budget(self.passes)
        if writer.spell.sizes and _has_total_budget(self.passes) and not guard_growth(writer.spell.names):
            _require_no_total_budget(self.passes, "a size depends on the data")
        passes, waiting = (
            f"simplify,{self.passes}".rstrip(","),
            f"planning a graph of {len(writer.ops):,} ops",
        )
        rewritten, report = rewrite_cached(text, passes, self.flags, waiting)
        before, after = report["before"], report["after"]
        _log.info(
            "peak %d -> %d bytes, modelled time %.4g -> %.4g s",
            before["peak_bytes"],
            after["peak_bytes"],
            before["seconds"],
            after["seconds"],
        )
        messages = [
            f"{entry['name']}: {warning}" for entry in report["passes"][1:] for warning in entry["warnings"]
        ]
        if writer.spell.sizes:
            messages.append(f"the plan is for the sizes {_describe_sizes(writer)}; it is correct at any")
        for message in messages:
            warnings.warn(message, GraphoptWarning, stacklevel=2)
        self.publish(text, rewritten, report)
        ops: list[Json] = json.loads(rewritten)["ops"]
        return ops

    def publish(self, text: str, rewritten: str, report: Report) -> None:
        if self.save is not None:
            folder = Path(self.save)
            folder.mkdir(parents=True, exist_ok=True)
            number = len(list(folder.glob("graph*.in.json")))
            (folder / f"graph{number}.in.json").write_text(rewrite_text(text, "")[0], encoding="utf-8")
            (folder / f"graph{number}.out.json").write_text(rewritten, encoding="utf-8")
        if self.report is not None:
            self.report(report)


def _has_total_budget(passes: str) -> bool:
    options = (stage["options"] for stage in parse_pipeline(passes))
    return any(
        type(each.get("budget")) is int or {"device_memory", "free_memory"} & set(each) for each in options
    )


def _require_no_total_budget(passes: str, cause: str = "a graph break or DDP has divided the step") -> None:
    if _has_total_budget(passes):
        raise GraphoptError(
            f'{cause}, so the budget of {passes} would not hold; give backend="graphopt" one '
            "fit{budget=...} with at most tile, host_memory and effort, or use graphopt.torch.fit"
        )


def backend(gm: fx.GraphModule, example_inputs: list[Any], options: Mapping[str, Any] | None = None) -> Any:
    """What `torch.compile(model, backend="graphopt", options=...)` calls. The options are `Partitioner`'s."""
    known = ("passes", "flags", "save", "report")
    if strays := set(options or {}).difference(known):
        raise GraphoptError(f"there is no option '{min(strays)}'; the options are {', '.join(known)}")
    partitioner, is_part = Partitioner(**(options or {})), dynamo.is_part_of_step(gm)
    dynamo.inline_regions(gm)
    restore_causal_attention(gm)
    state = shared_budget(partitioner.passes, tuple(partitioner.flags))
    if state is not None:
        state.planner.on_plan = partitioner.publish
        is_dynamic = any(isinstance(each, torch.SymInt) for each in example_inputs)
        if is_part or is_in_a_step(state) or (is_dynamic and state.budget.bytes is not None):
            return RecordedGraph(gm, state)
    if is_part:
        _require_no_total_budget(partitioner.passes)
    share_casts(gm, example_inputs)
    compiled = Guarded(aot.compile_joint(gm, example_inputs, partitioner, aot.run_as_traced), gm)
    return compiled if state is None else compiled_while_alone(compiled, gm, state)


def _describe_sizes(writer: ProgramWriter) -> str:
    shapes = shape_env()
    parts = []
    for expression, name in writer.spell.names.items():
        if expression.is_Symbol:
            sources = shapes.var_to_sources.get(expression)
            source = sources[0].name if sources else "a guess, as it depends on the data"
            parts.append(f"{name}={writer.spell.sizes[name]} ({source})")
    return ", ".join(parts)
