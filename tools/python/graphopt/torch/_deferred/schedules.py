"""Runs the ops of a plan, or those of a tape as they were recorded, and frees each value after its last
reader.
"""

import ast
import functools
import itertools
import json
import math
import operator
from collections.abc import Container, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from graphopt.torch._deferred import draws
from graphopt.torch._deferred.calls import Hole, Meta, Template, laid_out, leaves
from graphopt.torch._deferred.ops import OnCopies
from graphopt.torch._deferred.patterns import Bindings
from graphopt.torch._deferred.programs import ON_COPIES, STOP, WALL, Json, Program, number_in
from graphopt.torch._deferred.tape import Tape
from graphopt.torch._deferred.writes import WITH_PART, with_part_in_place
from graphopt.torch._ir import names as _names
from graphopt.torch._ir.arguments import Context, decode, decode_call, signature_of
from graphopt.torch._ir.types import parse_type
from graphopt.torch._private import OpOverload
from graphopt.torch._run import offload  # noqa: F401 (the import registers the operators)
from graphopt.torch._run.layouts import find_owners, find_stride_readers, reads_strides, view_to_reshape

Name = Hashable
Size = int | str  # bytes, or a type with dynamic dimensions


@dataclass(slots=True)
class Instruction:
    template: Template | None  # a stop has none
    operands: Sequence[Name]
    results: Sequence[Name] = ()
    sizes: Sequence[Size] = ()  # by result: what it allocates on the device
    bases: Sequence[Name | None] = ()  # by result: the operand whose storage it shares
    generator: torch.device | None = None
    orders: dict[Name, Sequence[int]] | None = None  # of results whose strides another op reads
    origin: int = -1  # the number on the tape of the value that it computes, or computes a tile of
    loads: list[tuple[Name, int]] = field(
        default_factory=list
    )  # the operands that are on the tape, with their numbers
    symbols: Sequence[Any] = ()  # and those that are symbols
    is_write: bool = False
    frees: list[Name] = field(default_factory=list)


def _write_parts_in_place(instructions: list[Instruction], numbers: Container[Name]) -> None:
    """A buffer that is filled slice by slice is not copied, unless its earlier contents are read later."""
    parts = [
        at for at, each in enumerate(instructions) if each.template and each.template.function is WITH_PART
    ]
    owners: dict[Name, Name] = {}
    ends: dict[Name, float] = {}
    own: set[Name] = set()  # allocated on the device by this schedule
    for at, instruction in enumerate(instructions if parts else ()):
        for name, size, base in zip(instruction.results, instruction.sizes, instruction.bases, strict=True):
            owners[name] = name if base is None else owners.get(base, base)
            own.update([name] if size and base is None and name not in numbers else ())
        for name in instruction.operands:
            owner = owners.get(name, name)
            # The caller may keep what a stop delivers.
            ends[owner] = max(ends.get(owner, 0), at if instruction.template else math.inf)
    for at in parts:
        instruction = instructions[at]
        whole, part = instruction.operands[:2]
        if whole in own and ends[whole] == at and owners.get(part) != whole:
            assert instruction.template is not None
            instruction.template = Template(
                with_part_in_place, instruction.template.args, instruction.template.kwargs
            )
            instruction.bases = [whole]


class Schedule:
    """`numbers` has the values whose data is on the tape: its inputs, and the results of its writes."""

    def __init__(
        self, instructions: list[Instruction], numbers: dict[Any, int], symbols: Container[Name] = ()
    ) -> None:
        self.instructions = instructions
        _write_parts_in_place(instructions, numbers)
        last_use: dict[Name, int] = {}
        owners: dict[Name, Name] = {}
        allocations: dict[Name, tuple[int, Size]] = {}
        ends: dict[Name, int] = {}
        for at, instruction in enumerate(instructions):
            instruction.loads = [(name, numbers[name]) for name in instruction.operands if name in numbers]
            instruction.symbols = [name for name in instruction.operands if name in symbols]
            instruction.is_write = any(name in numbers for name in instruction.results)
            for name, size, base in zip(
                instruction.results, instruction.sizes, instruction.bases, strict=True
            ):
                if base is not None:
                    owners[name] = owners.get(base, base)
                elif size:
                    allocations[name] = (at, size)
            for name in (*instruction.operands, *instruction.results):
                last_use[name] = ends[owners.get(name, name)] = at
        for name, at in last_use.items():
            instructions[at].frees.append(name)
        events = [(2 * at, size, 1) for at, size in allocations.values()]
        events += [(2 * ends[name] + 1, size, -1) for name, (_, size) in allocations.items()]
        self._events = [event[1:] for event in sorted(events, key=operator.itemgetter(0))]
        self.fixed_bytes = sum(
            size
            for name, (_, size) in allocations.items()
            if ends[name] == len(instructions) - 1 and isinstance(size, int)
        )
        self._peaks: dict[Any, int] = {}

    def peak(self, bindings: Bindings) -> int:
        lengths = {name: size for name, size in bindings.items() if name.startswith("n")}
        if (key := frozenset(lengths.items())) not in self._peaks:
            sizes = {size: _bytes_of(size, lengths) for size in {size for size, _ in self._events}}
            if len(self._peaks) > 2**12:
                self._peaks.clear()
            self._peaks[key] = max(
                itertools.accumulate(sign * sizes[size] for size, sign in self._events), default=0
            )
        return self._peaks[key]


class Run:
    """A schedule at work on one tape, which may still be growing."""

    def __init__(self, schedule: Schedule, tape: Tape, bindings: Bindings) -> None:
        self._instructions, self._values, self._bindings = schedule.instructions, tape.values, bindings
        self._next = 0
        self._registers: dict[Name, Any] = {}

    def to_stop(self) -> list[Tensor]:
        """Returns that stop's operands."""
        while (instruction := self._instructions[self._next]).template is not None:
            self._execute(instruction)
        return self._execute(instruction)

    def ahead(self) -> None:
        """Goes on for as long as the ops have been recorded."""
        count = len(self._values)
        while (
            instruction := self._instructions[self._next]
        ).template is not None and instruction.origin < count:
            is_known = all(number < count for _, number in instruction.loads)
            if not is_known or not all(map(self._bindings.__contains__, instruction.symbols)):
                return
            self._execute(instruction)

    def _execute(self, instruction: Instruction) -> list[Any]:
        registers, template, results = self._registers, instruction.template, instruction.results
        for name, number in instruction.loads:  # afresh each time, since one that is overwritten gets a copy
            registers[name] = self._values[number].checked_data()
        for name in instruction.symbols:
            registers[name] = _symbol_value(name, self._bindings[name])
        operands = [registers[name] for name in instruction.operands]
        if template is not None:
            if instruction.is_write:  # which an abandoned plan may have done already
                value = self._values[instruction.origin]
                returned = value.data = template(operands) if value.data is None else value.data
            elif instruction.generator is None:
                returned = template(operands)
            else:
                returned = draws.redraw(template, instruction.generator, operands)
            if isinstance(returned, list | tuple):
                registers.update(zip(results, leaves(returned), strict=True))
            elif results:
                registers[results[0]] = returned
            returned, operands = None, []
            for name, order in instruction.orders.items() if instruction.orders else ():
                registers[name] = laid_out(registers[name], order)
        for name in instruction.frees:
            del registers[name]
        self._next += 1
        return operands


def _symbol_value(name: str, number: int | str) -> Any:
    if isinstance(number, str):
        return float.fromhex(number)
    return torch.empty(number, device="meta") if name.startswith("n") else number


_ARITHMETIC = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.floordiv,
}


@functools.lru_cache(maxsize=2**12)
def _parsed(type_text: str) -> tuple[int, list[ast.expr]]:
    dims = type_text.partition("[")[2].removesuffix("]").split(",")
    return parse_type(type_text)[0].itemsize, [ast.parse(dim, mode="eval").body for dim in dims if dim]


def _bytes_of(size: Size, lengths: Bindings) -> int:
    def evaluate(formula: Any) -> int:
        if isinstance(formula, ast.BinOp):
            return int(_ARITHMETIC[type(formula.op)](evaluate(formula.left), evaluate(formula.right)))
        return int(lengths[formula.id] if isinstance(formula, ast.Name) else formula.value)

    if isinstance(size, int):
        return size
    item, dims = _parsed(size)
    return item * math.prod(map(evaluate, dims))


@functools.lru_cache(maxsize=2**12)
def _size_of(type_text: str) -> Size:
    if "[" not in type_text:
        return 0
    return type_text if None in parse_type(type_text)[1] else _bytes_of(type_text, {})


@functools.lru_cache(maxsize=2**12)
def _reshaping(template: Template) -> Template:
    return Template(view_to_reshape(template.function), template.args, template.kwargs)


def schedule_tape(tape: Tape, device: torch.device) -> Schedule:
    """The tape must end with its only stop."""
    instructions, numbers = [], {}
    is_strict = any(node.call.template and reads_strides(str(node.call.template.op)) for node in tape.nodes)
    for node in tape.nodes:
        call, operands = node.call, [operand.number for operand in node.operands]
        if call.role in ("parameter", "data", "write"):
            numbers[node.first] = node.first
        if call.template is None and call.results:
            continue
        results = range(node.first, node.first + len(call.results))
        metas = {
            name: meta
            for name, meta, viewed in zip(results, call.results, call.views, strict=True)
            if type(meta) is Meta and viewed is None
        }
        instructions.append(
            Instruction(
                call.template and _reshaping(call.template),
                operands,
                results,
                [
                    metas[name].nbytes if name in metas and metas[name].device.type == device.type else 0
                    for name in results
                ],
                [None if viewed is None else operands[viewed] for viewed in call.views],
                draws.device_of(call) if call.role == "draw" else None,
                {name: meta.order for name, meta in metas.items()} if is_strict else None,
                node.first,
            )
        )
    return Schedule(instructions, numbers)


def schedule_program(program: Program, ops: list[Json], outputs: list[str]) -> Schedule:
    """`ops` and `outputs` are the program's own, or those of a rewrite of it."""
    instructions, templates = [], {}
    as_traced = find_stride_readers(ops, find_owners(ops))
    devices = program.context.devices
    for op in ops:
        if op["op"] in (WALL, STOP):
            instructions += [Instruction(None, op.get("in", []))] if op["op"] == STOP else []
            continue
        facts, operands, results = op.get("facts", {}), op.get("in", []), op.get("out", [])
        is_on_host = bool(results) and bool(results[0].get("on_host"))
        absent = tuple(name is None for name in operands[: facts.get("generator")])
        key = (op["op"], json.dumps(op.get("attrs")), absent, is_on_host)
        if key not in templates:
            templates[key] = _template_of(op["op"], op.get("attrs", {}), absent, is_on_host, program.context)
        bases = {view["result"]: operands[view["operand"]] for view in facts.get("views", [])}
        orders: dict[Name, Sequence[int]] = {
            result["name"]: (facts["dim_orders"][slot] if "dim_orders" in facts else [])
            or range(len(parse_type(result["type"])[1]))
            for slot, result in enumerate(results)
            if result["name"] in as_traced and "[" in result["type"] and slot not in bases
        }
        instructions.append(
            Instruction(
                templates[key],
                [name for name in operands if name is not None],
                [result["name"] for result in results],
                [0 if result.get("on_host") else _size_of(result["type"]) for result in results],
                [bases.get(slot) for slot in range(len(results))],
                devices.find(op.get("generator", devices.name(devices.own)))
                if "generator" in facts
                else None,
                orders or None,
                number_in(results[0]["name"]) if results else -1,
            )
        )
    symbols = {each["name"] for each in program.inputs} - program.numbers.keys()
    return Schedule([*instructions, Instruction(None, outputs)], program.numbers, symbols)


def _template_of(
    name: str, attributes: Json, absent: tuple[bool, ...], is_on_host: bool, context: Context
) -> Template:
    slots = itertools.count()
    holes: list[Any] = [None if is_absent else Hole(next(slots)) for is_absent in absent]
    op = _names.resolve(name.removeprefix(ON_COPIES))
    if not isinstance(op, OpOverload):
        return Template(op, decode(attributes["args"], iter(holes), context), {})
    if signature_of(op).needs_device:
        attributes = {
            "device": {"device": "cpu" if is_on_host else context.devices.name(context.devices.own)}
        } | attributes
    return Template(
        OnCopies(op) if name.startswith(ON_COPIES) else view_to_reshape(op),
        *decode_call(op, holes, attributes, context),
    )
