"""Feeds a pattern to the program writer.

A sync point lies between two barriers. A barrier has unknown effects, so no op moves across it, and a plan
never runs an op that the caller has not reached yet. What the caller allocates and frees before the next
sync point lies between the same barriers, so that the plan leaves room for it.
"""

from typing import Any

import torch
from torch import fx

from graphopt.torch._compat.dispatch import active_fake_mode, plain_dispatch
from graphopt.torch._compat.settings import current_settings, under_settings
from graphopt.torch._compat.tensors import real_tensors
from graphopt.torch._ir.arguments import encode
from graphopt.torch._ir.devices import Devices
from graphopt.torch._ir.effects import arguments_by_name, is_custom, is_on_each_tensor, leaves, written_names
from graphopt.torch._ir.facts import cpu_kernel
from graphopt.torch._ir.names import WRAPPED
from graphopt.torch._ir.types import element_name
from graphopt.torch._ir.writer import Json, ProgramWriter, Spelling
from graphopt.torch._lazy.calls import Call, Meta, OperandRef, Role, Wrapped, fake_of, fill
from graphopt.torch._lazy.patterns import Column, Pattern, Term
from graphopt.torch._run.fusion import is_fusible
from graphopt.torch._run.regions import ALLOCATE, BARRIER, RELEASE, YIELD

_ORDERED = {"pure": False, "bytes": 0}
_FETCH, _STORE = "graphopt.fetch.default", "graphopt.store.default"
_FUSED_SHARE = 0.3  # of its traffic, that is left of an op in a fused kernel
_OF_THE_TRACE = ("pure", "random", "replayable", "generator_bytes")  # recording knows better


class Program:
    def __init__(
        self, pattern: Pattern, device: torch.device, *, will_run: bool = True, is_fused: bool = False
    ) -> None:
        self._is_fused = is_fused
        self._will_run = will_run and active_fake_mode() is None
        self.writer = writer = ProgramWriter(Devices(device), for_file=False)
        # By name: each value's number on the tape. One inside a subgraph has that of the first result.
        self.numbers: dict[str, int] = {}
        self.inputs = set(pattern.example)
        self.stored: set[str] = set()  # the inputs that it overwrites
        self.custom_calls: list[Call] = []
        self._names: list[str] = []  # by number
        self._lengths: dict[Term, str] = {}
        self._spellings: dict[Column, tuple[Spelling, list[Any], list[Json]]] = {}
        self._held: dict[str, None] = {}
        writer.spell.sizes |= {name: size for name, size in pattern.example.items() if name.startswith("n")}
        # Each length is given as a tensor, from which the program can ask for it.
        for name in pattern.example:
            kind = f"u8[{name}]" if name in writer.spell.sizes else "opaque"
            writer.add_input({"name": name, "type": kind, "on_host": True}, "parameter")
        self._add_calls(pattern)
        streamed = self.stored | {op["in"][0] for op in writer.ops if op["op"] == _FETCH}
        for entry in writer.inputs:  # also where the device is the CPU
            entry |= {"on_host": True} if entry["name"] in streamed else {}

    def text(self) -> str:
        return self.writer.text(list(self._held))

    def _add_calls(self, pattern: Pattern) -> None:
        inlined = list(pattern.inlined())
        calls = [each.column.calls[-1] for each in inlined]
        producers = [(at, slot) for at, call in enumerate(calls) for slot in range(len(call.results))]
        is_needed = [call.role not in (Role.OP, Role.DRAW, Role.PARAMETER) for call in calls]
        kept = set()
        for at in reversed(range(len(calls))):
            for position, number in enumerate(inlined[at].operands if is_needed[at] else ()):
                producer, slot = producers[number]
                is_needed[producer] = True
                while position < calls[at].held and (viewed := calls[producer].views[slot]) is not None:
                    producer, slot = producers[inlined[producer].operands[viewed]]
                kept.update([producer] * (position < calls[at].held))

        self.writer.ops.append({"op": BARRIER, "phase": "forward"})
        callers_turn = 0  # the position at which the caller last had control
        for at, (column, numbers, location, first, is_inner) in enumerate(inlined):
            call = calls[at]
            if not is_needed[at]:
                self._names += [""] * len(call.results)
                continue
            marks: Json = {"phase": "backward" if location.is_backward else "forward"}
            operands = [self._names[number] for number in numbers]
            if call.template is not None:
                marks |= {"scope": location.scope, "source": location.source, "keep": at in kept}
                self._add_op(column, operands, {key: mark for key, mark in marks.items() if mark})
            elif call.role in (Role.PARAMETER, Role.DATA):
                (value,) = self._name_results(call.role.value, self._types(column))
                self.inputs.add(self.writer.add_input(value, call.role.value))
            elif call.role is Role.STORE:
                self.writer.add_op(Spelling(_STORE, [], {}, {"pure": True}), [*operands], [], marks)
                self.stored.add(operands[1])
            elif call.role in (Role.ALLOCATION, Role.RELEASE):
                self._add_memory_event(column, operands, callers_turn)
                callers_turn += 1
            else:
                self._add_yield(call, operands, marks)
                callers_turn = len(self.writer.ops) - 2 if call.role is Role.SYNC else callers_turn
            for slot, name in enumerate(self._names[len(self._names) - len(call.results) :]):
                self.numbers[name] = first if is_inner else first + slot

    def _add_yield(self, call: Call, operands: list[str], marks: Json) -> None:
        is_sync, barrier = call.role is Role.SYNC, {"op": BARRIER} | marks
        facts = _ORDERED | ({"writes": list(range(call.written))} if call.written else {})
        spelling = Spelling(YIELD, [], {"count": len(operands) if is_sync else 1}, facts)
        still_held = [name for name in self._held if name not in operands and is_sync]
        self.writer.ops += [barrier] * is_sync
        self.writer.add_op(spelling, [*operands, *still_held], [], marks)
        self.writer.ops += [
            barrier | {"op": RELEASE, "in": operands[call.held :], "facts": _ORDERED},
            barrier,
        ] * is_sync
        self._held |= dict.fromkeys(operands[: call.held])

    def _add_memory_event(self, column: Column, operands: list[str], position: int) -> None:
        ops, results = self.writer.ops, self._name_results("allocated", self._types(column))
        name, phase = ALLOCATE if results else RELEASE, ops[position]["phase"]
        ops.insert(position, {"op": name, "in": operands, "out": results, "phase": phase, "facts": _ORDERED})
        self._held |= dict.fromkeys(result["name"] for result in results)
        for operand in operands:
            self._held.pop(operand, None)

    def _add_op(self, column: Column, operands: list[str], marks: Json) -> None:
        if column not in self._spellings:
            self._spellings[column] = (*self._spell(column), self._types(column))
        spelling, meanings, types = self._spellings[column]
        phase = {"phase": marks["phase"]}
        names = [
            operands[each] if type(each) is int else each and self._length(each, phase) for each in meanings
        ]
        if spelling.facts.get("copy") and operands[0] in self.inputs:  # it may start anywhere in its storage
            spelling = spelling._replace(facts=spelling.facts | {"copy": False})
        stem = spelling.name.split(".")[1].strip("_")
        self.writer.add_op(spelling, names, self._name_results(stem, types), marks)

    def _name_results(self, stem: str, types: list[Json]) -> list[Json]:
        results = [{"name": f"{stem}_{len(self._names) + slot}"} | each for slot, each in enumerate(types)]
        self._names += [result["name"] for result in results]
        return results

    def _length(self, term: Term, phase: Json) -> str:
        """The value of a number that varies. The ops that compute it come before its first reader."""
        if term.symbols[0].startswith("x"):
            return term.symbols[0]
        if term not in self._lengths:
            operands: list[str | None]
            attributes: Json
            if term.coefficient != 1:
                name, attributes = "sym.mul", {"args": [{}, term.coefficient]}
                operands = [self._length(Term(1, term.symbols), phase)]
            elif len(term.symbols) > 1:
                name, attributes = "sym.mul", {"args": [{}, {}]}
                operands = [self._length(Term(1, (symbol,)), phase) for symbol in term.symbols]
            else:
                name, attributes, operands = "aten.sym_size.int", {"dim": 0}, list(term.symbols)
            result = {"name": self._lengths.setdefault(term, f"length{len(self._lengths)}"), "type": "opaque"}
            self.writer.add_op(
                Spelling(name, [], attributes, {"pure": True, "bytes": 0}), operands, [result], phase
            )
        return self._lengths[term]

    def _types(self, column: Column) -> list[Json]:
        call, terms, types = column.calls[-1], iter(column.terms), []
        for meta in call.results:
            if type(meta) is Meta:
                dims = ",".join(str(next(terms)) for _ in meta.shape)
                place = self.writer.context.devices.placement(meta.device)
                types.append({"type": f"{element_name(meta.dtype)}[{dims}]", **place})
            else:
                types.append({"type": "none" if meta is None else "opaque"})
        paths = _paths(call.nesting) if call.template else []
        if any(len(path) > 1 for path in paths) or (
            call.template and isinstance(call.template.function, Wrapped)
        ):
            return [each | {"at": path} for each, path in zip(types, paths, strict=True)]
        return types

    def _spell(self, column: Column) -> tuple[Spelling, list[Any]]:
        """With it comes what each operand is: a slot of the call, the term of a number, or None."""
        call, graph = column.calls[-1], fx.Graph()
        assert call.template is not None
        terms = iter(column.terms[len(call.numbers) - len(call.scalars()) :])
        meanings: dict[fx.Node | None, Any] = {None: None}

        def placeholder(example: Any, meaning: Any) -> fx.Node:
            node = graph.placeholder(f"operand{len(meanings)}")
            node.meta["val"], meanings[node] = example, meaning
            return node

        def number_or_node(number: Any) -> Any:
            return placeholder(number, term) if (term := next(terms)).symbols else number

        with real_tensors(), plain_dispatch():
            tensors = [placeholder(fake_of(meta), slot) for slot, meta in enumerate(call.operands)]
            results = [
                tensors[viewed].meta["val"]
                if viewed is not None
                else fake_of(meta)
                if type(meta) is Meta
                else meta
                for meta, viewed in zip(call.results, call.views, strict=True)
            ]
            template = call.template.with_numbers(number_or_node)
            function, bare = template.function, template.function
            if isinstance(function, Wrapped) and not function.on_copies:  # it has its operator's facts
                bare = function.op
            node = graph.call_function(
                bare, tuple(fill(template.args, tensors)), fill(template.kwargs, tensors)
            )
            node.meta["val"] = fill(call.nesting, results)
            spelling = self.writer.spell_call(node, results)
            with under_settings(call.settings or current_settings()):
                given = fx.map_arg((node.args, node.kwargs), lambda each: each.meta["val"])
                kernel = (
                    cpu_kernel(template.op, arguments_by_name(template.op, *given)) if self._will_run else {}
                )
        if bare is not function:
            wrapper = {"wrapper": encode(function, [], self.writer.context)}
            spelling = spelling._replace(
                name=WRAPPED + spelling.name, attributes=spelling.attributes | wrapper
            )
        facts = kernel | {key: fact for key, fact in spelling.facts.items() if key not in _OF_THE_TRACE}
        slots = [meanings[operand] for operand in spelling.operands]
        orders = [list(meta.order) if type(meta) is Meta else [] for meta in call.results]
        if isinstance(bare, Wrapped) and any(order != sorted(order) for order in orders):
            facts["dim_orders"] = orders
        if isinstance(bare, Wrapped) and is_on_each_tensor(bare.op) and not self._is_fused:
            facts["reuses"] = _reuses(call, slots)
        if call.role is Role.DRAW:
            facts |= {"random": True, "replayable": True, "generator": len(slots)}
            slots.append(len(tensors))
        else:
            facts["pure"] = True
        metas = [meta for meta in (*call.operands, *call.results) if type(meta) is Meta]
        kinds = [{"type": element_name(meta.dtype)} for meta in call.results if type(meta) is Meta]
        if self._is_fused and is_fusible({"op": spelling.name, "facts": facts, "out": kinds}):
            facts["bytes"] = int(_FUSED_SHARE * sum(meta.nbytes for meta in metas))
        self.custom_calls += [call] * is_custom(template.op)
        return spelling._replace(facts=facts), slots


def _reuses(call: Call, slots: list[Any]) -> list[Json]:
    """Of an op on copies, whose last results are the tensors that it writes."""
    assert call.template is not None
    given = arguments_by_name(call.template.op, call.template.args, call.template.kwargs)
    written = list(leaves([given[name] for name in written_names(call.template.op, given)]))
    first = len(call.results) - len(written)
    return [{"result": first + at, "operand": slots.index(each.slot)} for at, each in enumerate(written)]


def _paths(nesting: Any) -> list[list[int]]:
    if type(nesting) is OperandRef:
        return [[]]
    return [[index, *path] for index, item in enumerate(nesting) for path in _paths(item)]
