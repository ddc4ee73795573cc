"""Writes a pattern as a program in graphopt JSON.

A stop, where the caller needs data, becomes a `graphopt.stop` op between two walls. Nothing is known of a
wall, so no op passes it, and a plan never runs an op that the caller has not reached yet.
"""

import json
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from graphopt.torch._deferred.calls import Call, Meta, Template, fake_of, fill
from graphopt.torch._deferred.draws import device_of
from graphopt.torch._deferred.patterns import Column, Pattern, Term
from graphopt.torch._ir.arguments import Context, encode_call
from graphopt.torch._ir.devices import Devices
from graphopt.torch._ir.facts import describe
from graphopt.torch._ir.types import element_name
from graphopt.torch._private import real_tensors

Json = dict[str, Any]
STOP, WALL, ON_COPIES = "graphopt.stop", "graphopt.wall", "on_copies."


@dataclass
class Program:
    inputs: list[Json]
    ops: list[Json]
    outputs: list[str]
    numbers: dict[str, int]  # on the tape, of the values that have their data from outside: inputs and writes
    context: Context
    dims: dict[str, int]

    def text(self) -> str:
        header: Json = {"format": "graphopt", "version": 1} | ({"dims": self.dims} if self.dims else {})
        header |= {"card": card} if (card := self.context.devices.card()) else {}
        body = {"inputs": self.inputs, "ops": self.ops, "outputs": self.outputs}
        return json.dumps(header | body, separators=(",", ":"))


@dataclass
class _Spelling:
    """What the ops of one column have in common."""

    keys: Json
    operands: list[int | Term | None]  # a slot of the call, a number that varies, or an absent operand
    results: list[Json]
    stem: str


def number_in(name: str) -> int:
    """A value is named `STEM_NUMBER`, and passes add suffixes after a dot.

    -1 for one that is not from the tape.
    """
    stem, _, number = name.partition(".")[0].rpartition("_")
    return int(number) if stem and number.isdigit() else -1


def write_program(pattern: Pattern, device: torch.device) -> Program:
    return _Writer(pattern, device).write()


class _Writer:
    def __init__(self, pattern: Pattern, device: torch.device) -> None:
        self._pattern = pattern
        dims = {name: size for name, size in pattern.example.items() if name.startswith("n")}
        # A tensor of each length, from which the program can ask for it.
        inputs = [
            {
                "name": name,
                "type": f"u8[{name}]" if name in dims else "opaque",
                "on_host": True,
                "kind": "parameter",
            }
            for name in pattern.example
        ]
        self._program = Program(inputs, [], [], {}, Context(Devices(device)), dims)
        self._spellings: dict[Column, _Spelling] = {}
        self._computed: dict[Term, str] = {}
        self._phase: Json = {}

    def write(self) -> Program:
        pattern, program = self._pattern, self._program
        calls = [column.calls[-1] for column in pattern.columns]
        producers = [(at, slot) for at, call in enumerate(calls) for slot in range(len(call.results))]
        held = self._find_held(calls)
        is_needed = [call.role in ("write", "stop", "end", "data") for call in calls]
        for at in reversed(range(len(calls))):
            for number in pattern.forms[at][1:] if is_needed[at] else ():
                is_needed[producers[number][0]] = True
        kept = {
            self._allocator_of(number, calls, producers) for numbers in held.values() for number in numbers
        }

        names: list[str] = []
        for at, (column, call) in enumerate(zip(pattern.columns, calls, strict=True)):
            if not is_needed[at]:
                names += [""] * len(call.results)
                continue
            scope, is_backward = pattern.marks[at]
            self._phase = {"phase": "backward" if is_backward else "forward"}
            operands = [names[number] for number in pattern.forms[at][1:]]
            if at in held:
                self._add_stop(call, [names[number] for number in held[at]])
                continue
            spelling = self._spellings.get(column) or self._spellings.setdefault(column, self._spell(column))
            results = [
                {"name": f"{spelling.stem}_{len(names) + slot}"} | each
                for slot, each in enumerate(spelling.results)
            ]
            if call.role != "op" and call.role != "draw":
                program.numbers[results[0]["name"]] = len(names)
            names += [result["name"] for result in results]
            if call.template is None:
                program.inputs.append(results[0] | {"kind": call.role})
                continue
            used = [
                operands[each] if type(each) is int else each and self._name_of(each)
                for each in spelling.operands
            ]
            marks = self._phase | ({"scope": scope} if scope else {}) | ({"keep": True} if at in kept else {})
            program.ops.append(spelling.keys | {"in": used, "out": results} | marks)
        return program

    def _find_held(self, calls: list[Call]) -> dict[int, list[int]]:
        """By stop: the values that it delivers, and then the earlier ones that the caller still holds."""
        held: dict[int, list[int]] = {}
        last: dict[int, int] = {}  # by value: the latest stop at which it is held
        previous = 0
        for at, call in enumerate(calls):
            if call.role in ("stop", "end"):
                operands, count = self._pattern.forms[at][1:], call.given + call.lent
                for number in operands[count:]:
                    if last.pop(number, previous) != previous:
                        held[previous].append(number)
                held[at] = list(operands[:count])
                last |= dict.fromkeys(held[at], at)
                previous = at
        held[previous] += [number for number, at in last.items() if at != previous]
        return held

    def _allocator_of(self, number: int, calls: list[Call], producers: list[tuple[int, int]]) -> int:
        at, slot = producers[number]
        while (viewed := calls[at].views[slot]) is not None:
            at, slot = producers[self._pattern.forms[at][1 + viewed]]
        return at

    def _add_stop(self, call: Call, operands: list[str]) -> None:
        if call.role == "end":
            self._program.outputs = operands
            return
        facts = {"pure": False, "bytes": 0} | ({"writes": list(range(call.given))} if call.given else {})
        wall = {"op": WALL, "in": [], "out": []} | self._phase
        self._program.ops += [wall, wall | {"op": STOP, "in": operands, "facts": facts}, wall]

    def _name_of(self, term: Any) -> str:
        """The value of a number that varies. The ops that compute it come before its first reader."""
        if term.symbols[0].startswith("x"):
            return str(term.symbols[0])
        if term not in self._computed:
            if term.coefficient != 1:
                op: Json = {
                    "op": "sym.mul",
                    "in": [self._name_of(Term(1, term.symbols))],
                    "attrs": {"args": [{}, term.coefficient]},
                }
            elif len(term.symbols) > 1:
                factors = [self._name_of(Term(1, (symbol,))) for symbol in term.symbols]
                op = {"op": "sym.mul", "in": factors, "attrs": {"args": [{}, {}]}}
            else:
                op = {"op": "aten.sym_size.int", "in": list(term.symbols), "attrs": {"dim": 0}}
            name = self._computed[term] = f"length{len(self._computed)}"
            result = {"out": [{"name": name, "type": "opaque"}], "facts": {"pure": True, "bytes": 0}}
            self._program.ops.append(op | result | self._phase)
        return self._computed[term]

    def _spell(self, column: Column) -> _Spelling:
        call, terms, devices = column.calls[-1], iter(column.terms), self._program.context.devices
        results: list[Json] = []
        for meta in call.results:
            if type(meta) is not Meta:
                results.append({"type": "none" if meta is None else "opaque"})
                continue
            dims = ",".join(str(next(terms)) for _ in meta.shape)
            place = {"on_host": True} if devices.is_host_of_a_card(meta.device) else {}
            results.append({"type": f"{element_name(meta.dtype)}[{dims}]"} | place)
        if call.template is None:
            return _Spelling({}, [], results, call.role)

        op = call.template.op
        graph = fx.Graph()
        tensors = [graph.placeholder(f"operand{slot}") for slot in range(len(call.operands))]
        meanings: dict[fx.Node | None, Any] = {None: None} | {node: slot for slot, node in enumerate(tensors)}

        def number_or_node(number: Any) -> Any:
            if not (term := next(terms)).symbols:
                return number
            meanings[node := graph.placeholder(f"number{len(meanings)}")] = term
            return node

        def node_of(template: Template) -> fx.Node:
            kwargs = {name: fill(item, tensors) for name, item in template.kwargs.items()}
            return graph.call_function(op, tuple(fill(template.args, tensors)), kwargs)

        operands, attributes = encode_call(
            node_of(call.template.with_numbers(number_or_node)), self._program.context
        )
        example = node_of(call.template)
        name = str(op) if op is call.template.function else ON_COPIES + str(op)
        facts = {} if name.startswith(ON_COPIES) else _facts_of(call, example, tensors, operands)
        slots = [meanings[operand] for operand in operands]
        if call.role == "draw":
            facts |= {"random": True, "replayable": True, "generator": len(slots)}
            slots.append(len(tensors))
        else:
            facts["pure"] = True
        orders = [
            list(meta.order) if type(meta) is Meta and viewed is None else []
            for meta, viewed in zip(call.results, call.views, strict=True)
        ]
        facts |= {"dim_orders": orders} if any(order != sorted(order) for order in orders) else {}
        keys = {"op": name} | ({"attrs": attributes} if attributes else {}) | {"facts": facts}
        if call.role == "draw" and device_of(call) != devices.own:
            keys["generator"] = devices.name(device_of(call))
        return _Spelling(keys, slots, results, op.overloadpacket.__name__.strip("_"))


def _facts_of(call: Call, node: fx.Node, tensors: list[fx.Node], operands: list[fx.Node | None]) -> Json:
    """All but its effect and its layouts, which recording has found out."""
    with real_tensors():
        for tensor, meta in zip(tensors, call.operands, strict=True):
            tensor.meta["val"] = fake_of(meta)
        results = [
            tensors[viewed].meta["val"]
            if viewed is not None
            else fake_of(meta)
            if type(meta) is Meta
            else meta
            for meta, viewed in zip(call.results, call.views, strict=True)
        ]
    node.meta["val"] = fill(call.nesting, results)
    facts = describe(node, operands, results)
    return {
        key: fact
        for key, fact in facts.items()
        if key not in ("pure", "random", "replayable", "generator_bytes", "dim_orders")
    }
