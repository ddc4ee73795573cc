"""Runs the ops of a plan, or those of a tape as they were recorded, and frees each value after its last reader."""

import ast
import functools
import itertools
import json
import math
import operator
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from graphopt.torch import _names, _transfers  # noqa: F401 (the import registers the operators)
from graphopt.torch._arguments import Context, decode, decode_call, signature_of
from graphopt.torch._deferred import draws
from graphopt.torch._deferred.calls import Hole, Meta, Template, laid_out, leaves
from graphopt.torch._deferred.ops import OnCopies
from graphopt.torch._deferred.patterns import Bindings
from graphopt.torch._deferred.programs import ON_COPIES, STOP, WALL, Json, Program
from graphopt.torch._deferred.tape import Tape
from graphopt.torch._layouts import find_owners, find_stride_readers, reads_strides, view_to_reshape
from graphopt.torch._private import OpOverload
from graphopt.torch._types import parse_type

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
    frees: list[Name] = field(default_factory=list)


class Schedule:
    """The instructions up to each stop are a segment. `numbers` has the values that come from the tape."""

    def __init__(self, instructions: list[Instruction], numbers: dict[Any, int], symbols: Sequence[str] = ()) -> None:
        self._symbols = symbols
        self.segments: list[tuple[dict[Name, int], list[Instruction]]] = [({}, [])]
        last_use: dict[Name, int] = {}
        owners: dict[Name, Name] = {}
        allocations: dict[Name, tuple[int, Size]] = {}
        ends: dict[Name, int] = {}
        made: set[Name] = set()  # in this segment
        for at, instruction in enumerate(instructions):
            loads, segment = self.segments[-1]
            segment.append(instruction)
            loads |= {name: numbers[name] for name in instruction.operands if name in numbers and name not in made}
            made.update(instruction.results)
            for name, size, base in zip(instruction.results, instruction.sizes, instruction.bases, strict=True):
                if base is not None:
                    owners[name] = owners.get(base, base)
                elif size:
                    allocations[name] = (at, size)
            for name in (*instruction.operands, *instruction.results):
                last_use[name] = ends[owners.get(name, name)] = at
            if instruction.template is None:
                self.segments.append(({}, []))
                made.clear()
        for name, at in last_use.items():
            instructions[at].frees.append(name)
        events = [(2 * at, size, 1) for at, size in allocations.values()]
        events += [(2 * ends[name] + 1, size, -1) for name, (_, size) in allocations.items()]
        self._events = [event[1:] for event in sorted(events, key=operator.itemgetter(0))]
        self.fixed_bytes = sum(size for name, (_, size) in allocations.items() if ends[name] == len(instructions) - 1 and isinstance(size, int))
        self._peaks: dict[Any, int] = {}

    def peak(self, bindings: Bindings) -> int:
        lengths = {name: size for name, size in bindings.items() if name.startswith("n")}
        if (key := frozenset(lengths.items())) not in self._peaks:
            sizes = {size: _bytes_of(size, lengths) for size in {size for size, _ in self._events}}
            if len(self._peaks) > 2**12:
                self._peaks.clear()
            self._peaks[key] = max(itertools.accumulate(sign * sizes[size] for size, sign in self._events), default=0)
        return self._peaks[key]

    def load(self, segment: int, tape: Tape, bindings: Bindings, registers: dict[Name, Any]) -> None:
        """Inputs are taken afresh for each segment, since one that is overwritten gets a copy in between."""
        for name, number in self.segments[segment][0].items():
            registers[name] = tape.values[number].checked_data()
        for name in self._symbols:
            if name in bindings and name not in registers:
                number = bindings[name]
                is_length = name.startswith("n")
                registers[name] = torch.empty(number, device="meta") if is_length else float.fromhex(number) if isinstance(number, str) else number

    def run(self, segment: int, registers: dict[Name, Any]) -> list[Tensor]:
        """Returns the operands of the segment's stop."""
        operands: list[Any] = []
        for instruction in self.segments[segment][1]:
            operands = [registers[name] for name in instruction.operands]
            if (template := instruction.template) is not None:
                device, results = instruction.generator, instruction.results
                returned = template(operands) if device is None else draws.redraw(template, device, operands)
                if isinstance(returned, list | tuple):
                    registers.update(zip(results, leaves(returned), strict=True))
                elif results:
                    registers[results[0]] = returned
                returned, operands = None, []
                for name, order in instruction.orders.items() if instruction.orders else ():
                    registers[name] = laid_out(registers[name], order)
            for name in instruction.frees:
                del registers[name]
        return operands


_ARITHMETIC = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.floordiv}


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
        if call.template is None and call.results:
            numbers[node.first] = node.first
            continue
        results = range(node.first, node.first + len(call.results))
        metas = {name: meta for name, meta, viewed in zip(results, call.results, call.views, strict=True) if type(meta) is Meta and viewed is None}
        instructions.append(
            Instruction(
                call.template and _reshaping(call.template),
                operands,
                results,
                [metas[name].nbytes if name in metas and metas[name].device.type == device.type else 0 for name in results],
                [None if viewed is None else operands[viewed] for viewed in call.views],
                draws.device_of(call) if call.role == "draw" else None,
                {name: meta.order for name, meta in metas.items()} if is_strict else None,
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
            instructions += [Instruction(None, op["in"])] if op["op"] == STOP else []
            continue
        facts, operands, results = op.get("facts", {}), op.get("in", []), op.get("out", [])
        is_on_host = bool(results) and bool(results[0].get("on_host"))
        absent = tuple(name is None for name in operands[: facts.get("generator")])
        key = (op["op"], json.dumps(op.get("attrs")), absent, is_on_host)
        if key not in templates:
            templates[key] = _template_of(op["op"], op.get("attrs", {}), absent, is_on_host, program.context)
        bases = {view["result"]: operands[view["operand"]] for view in facts.get("views", [])}
        orders = {
            result["name"]: (facts["dim_orders"][slot] if "dim_orders" in facts else []) or range(len(parse_type(result["type"])[1]))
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
                devices.find(op.get("generator", devices.name(devices.own))) if "generator" in facts else None,
                orders or None,
            )
        )
    symbols = [each["name"] for each in program.inputs if each["name"] not in program.numbers]
    return Schedule([*instructions, Instruction(None, outputs)], program.numbers, symbols)


def _template_of(name: str, attributes: Json, absent: tuple[bool, ...], is_on_host: bool, context: Context) -> Template:
    slots = itertools.count()
    holes: list[Any] = [None if is_absent else Hole(next(slots)) for is_absent in absent]
    op = _names.resolve(name.removeprefix(ON_COPIES))
    if not isinstance(op, OpOverload):
        return Template(op, decode(attributes["args"], iter(holes), context), {})
    if signature_of(op).needs_device:
        attributes = {"device": {"device": "cpu" if is_on_host else context.devices.name(context.devices.own)}} | attributes
    return Template(OnCopies(op) if name.startswith(ON_COPIES) else view_to_reshape(op), *decode_call(op, holes, attributes, context))
