"""Finds that traces on batches of different shapes are one program with dynamic dimensions.

Python always sees real shapes, so a trace has them as numbers: in its types, and in its constants. Traces
that differ in nothing else have one pattern. Its program leaves the dimensions open that have been seen to
vary, and takes such constants as inputs. Every trace is held to it number by number, and one that disagrees
becomes one more sample.
"""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import paddle
from paddle import Tensor
from paddle.base import core, framework
from paddle.pir import Operation, Value

from graphopt.paddle._files.programs import parse_program, program_bytes

Json = Any
Number = int | float
Kind = Literal["dimension", "shape", "size", "scalar"]  # of a type; of a `full`; other constants


@dataclass(frozen=True)
class _Slot:
    """Where a program has a number."""

    op: int
    kind: Kind
    holder: Json
    key: int | str
    input: str = ""  # its name, if this is a dimension of one


def _ops(program: Json) -> list[Json]:
    return list(program["program"]["regions"][0]["blocks"][0]["ops"])


def _shapes(value_type: Json) -> list[list[int]]:
    if value_type["#"] == "0.t_vec":
        return [shape for member in value_type["D"] for shape in _shapes(member)]
    return [value_type["D"][1]] if value_type["#"] == "0.t_dtensor" else []


def _slots(program: Json) -> Iterator[_Slot]:
    ops = _ops(program)
    ranges = {operand["%"] for op in ops if op["#"] == "1.arange" for operand in op["I"]}
    for index, op in enumerate(ops):
        if op["#"] == "p" or "regions" in op:
            continue
        attributes = {each["N"]: each["AT"] for each in op["A"]}
        name = attributes["name"]["D"] if op["#"] == "1.data" else ""
        for result in op["O"]:
            for shape in _shapes(result["TT"]):
                yield from (_Slot(index, "dimension", shape, axis, name) for axis in range(len(shape)))
        if op["#"] in ("1.data", "1.full"):
            shape = attributes["shape"]["D"]
            yield from (_Slot(index, "dimension" if name else "shape", shape, i) for i in range(len(shape)))
        if op["#"] == "1.full_int_array":
            yield from (_Slot(index, "size", each, "D") for each in attributes["value"]["D"])
        if op["#"] == "1.full" and isinstance(value := attributes["value"].get("D"), float):
            is_count = attributes["dtype"]["D"].startswith("int") or op["O"][0]["%"] in ranges
            if value.is_integer() or not is_count:
                yield _Slot(index, "size" if is_count else "scalar", attributes["value"], "D")


def split_numbers(text: str) -> tuple[str, list[Number]]:
    """The program without its numbers, and those. A size leaves its sign, since 0 and -1 are no sizes."""
    program, numbers = json.loads(text), []
    for slot in list(_slots(program)):
        numbers.append(number := slot.holder[slot.key])
        slot.holder[slot.key] = None if slot.kind == "scalar" else (number > 0) - (number < 0)
    return json.dumps(program), numbers


@dataclass(frozen=True)
class Binding:
    """What makes a pattern's program one trace."""

    dims: dict[str, int] = field(default_factory=dict)  # for the executable's `--dim`
    tensors: dict[str, Tensor] = field(default_factory=dict)  # the inputs that stand for constants


class Pattern:
    """`text` is its program."""

    def __init__(self, text: str, numbers: Sequence[Number]) -> None:
        self._first, self.text = text, text
        self._samples = [numbers]
        self._fixed = dict(enumerate(numbers))
        self._leaders: dict[int, int] = {}  # for a number that varies, the first that has always equalled it
        self._dims: dict[str, int] = {}  # the positions of their numbers
        self._sizes: dict[str, int] = {}
        self._scalars: dict[str, tuple[int, Any]] = {}  # and their types

    def bind(self, numbers: Sequence[Number]) -> Binding:
        """If the numbers do not agree with the program, it is made anew."""
        agrees = all(numbers[position] == number for position, number in self._fixed.items()) and all(
            numbers[position] == numbers[leader] for position, leader in self._leaders.items()
        )
        if not agrees:
            self._samples.append(numbers)
            self._generalize()
        sizes = {name: abs(int(numbers[position])) for name, position in self._sizes.items()}
        return Binding(
            {name: abs(int(numbers[position])) for name, position in self._dims.items()},
            {name: paddle.empty([0, size], "float32") for name, size in sizes.items()}
            | {name: paddle.full([1], numbers[at], dtype) for name, (at, dtype) in self._scalars.items()},
        )

    def _generalize(self) -> None:
        program = json.loads(self._first)
        self._fixed, self._leaders, self._dims, self._sizes, self._scalars = {}, {}, {}, {}, {}
        leaders: dict[tuple[Any, ...], int] = {}
        constants: dict[int, list[tuple[int, Kind]]] = {}  # by the op
        for position, (slot, history) in enumerate(zip(_slots(program), zip(*self._samples))):  # noqa: B905
            if slot.kind != "dimension":
                constants.setdefault(slot.op, []).append((position, slot.kind))
            if len(set(history)) == 1:
                self._fixed[position] = history[0]
            elif slot.kind == "dimension":
                slot.holder[slot.key] = -1
                self._dims |= {f"{slot.input}.{slot.key}": position} if slot.input else {}
            else:
                self._leaders[position] = leaders.setdefault((slot.kind == "scalar", history), position)
        dynamic = parse_program(json.dumps(program).encode())
        self._made: dict[Any, Value] = {}
        with framework._dygraph_guard(None), paddle.static.program_guard(dynamic):
            for index, op in enumerate(dynamic.global_block().ops):
                if any(position in self._leaders for position, _ in constants.get(index, ())):
                    paddle.pir.set_insertion_point(op)
                    value = self._computed(op, constants[index])
                    value.set_type(op.result(0).type())
                    value.stop_gradient = op.result(0).stop_gradient
                    op.result(0).replace_all_uses_with(value)
                    dynamic.global_block().remove_op(op)
            paddle.pir.reset_insertion_point_to_end()
        self._made.clear()
        self.text = program_bytes(dynamic).decode()

    def _computed(self, op: Operation, slots: Sequence[tuple[int, Kind]]) -> Value:
        """What stands for a `full_int_array` or a `full`."""
        if op.name() == "pd_op.full_int_array":
            return self._array([position for position, _ in slots])
        shape, dtype = [position for position, kind in slots if kind == "shape"], op.result(0).dtype
        position, kind = slots[-1]
        if kind == "shape" or position in self._fixed:
            value = paddle.full([1], op.attrs()["value"], dtype)
        elif kind == "size":
            value = paddle._C_ops.cast(self._size(position), dtype)
        else:
            name = f"scalar_{position}"
            self._scalars[name] = position, dtype
            value = _input(name, [1], dtype)
        if op.result(0).shape == [1]:
            return value
        return paddle._C_ops.full_with_tensor(value, self._array(shape) if shape else [], dtype)

    def _array(self, positions: Sequence[int]) -> Value:
        return paddle._C_ops.concat([self._size(position) for position in positions], 0)

    def _size(self, position: int) -> Value:
        """One that varies is a dimension of an empty input, so that the executable can bind it."""
        key = (self._fixed[position],) if position in self._fixed else self._leaders[position]
        if key not in self._made:
            if position in self._fixed:
                value = paddle._C_ops.full_int_array(
                    [int(self._fixed[position])], paddle.int64, core.CPUPlace()
                )
            else:
                name = f"size_{len(self._sizes)}"
                self._sizes[name] = self._dims[f"{name}.1"] = position
                value = paddle.slice(paddle.shape(_input(name, [0, -1], paddle.float32)), [0], [1], [2])
                value = -value if self._samples[0][position] < 0 else value
            self._made[key] = value
        return self._made[key]


def _input(name: str, shape: list[int], dtype: Any) -> Value:
    here = paddle.pir.get_current_insertion_point()
    paddle.pir.reset_insertion_point_to_start()
    value = paddle._pir_ops.data(name, shape, dtype, core.Place())
    value.stop_gradient = True
    paddle.pir.set_insertion_point(here)
    return value
