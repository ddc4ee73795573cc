"""Finds that steps on batches of different lengths are one program with dynamic dimensions.

Tapes with the same keys differ only in their numbers. A number that has been seen to vary becomes a multiple
of a symbol, or of a product of two. Every later tape is held to that, number by number, so a plan that is
proved for the program is right for the tape. A tape that disagrees becomes one more sample, and the symbols
are found anew.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from graphopt.torch._lazy.calls import Call, Number
from graphopt.torch._lazy.tape import Location, Tape

Bindings = dict[str, Any]
_MOST_FACTORS = 8  # products are looked for among the first symbols only, which are those of the batch


class Term(NamedTuple):
    """`coefficient` times the symbols. Lengths are named `n0`, `n1`..., and other scalars `x0`, `x1`..."""

    coefficient: Number
    symbols: tuple[str, ...] = ()

    def __str__(self) -> str:
        return "*".join(
            [str(self.coefficient)] * (self.coefficient != 1 or not self.symbols) + list(self.symbols)
        )

    def bind(self, number: Number, bindings: Bindings) -> bool:
        """Whether the term can have this value. If that takes a value for one symbol, it is bound."""
        if not self.symbols:
            return number == self.coefficient
        if self.symbols[0].startswith("x"):
            return bool(bindings.setdefault(self.symbols[0], number) == number)
        unbound = [symbol for symbol in self.symbols if symbol not in bindings]
        known = int(self.coefficient) * math.prod(bindings.get(symbol, 1) for symbol in self.symbols)
        if len(unbound) == 1 and known > 0 and int(number) >= 0 and int(number) % known == 0:
            bindings[unbound[0]] = int(number) // known
            return True
        return not unbound and known == number


@dataclass(eq=False)
class Column:
    """The calls that the sample tapes have at one place, and a term for each of their numbers."""

    calls: tuple[Call, ...]
    terms: tuple[Term, ...] = ()
    parts: tuple["Column", ...] = ()  # of a subgraph


@functools.lru_cache(maxsize=2**14)
def _equations(column: Column, call: Call) -> dict[tuple[Term, Number], None]:
    """What must hold for the call to be one of the column's."""
    pairs = zip(column.terms, call.numbers, strict=True)
    return dict.fromkeys((term, number) for term, number in pairs if term != (number, ()))


class InlinedCall(NamedTuple):
    column: Column
    operands: list[int]  # among the results of all inlined calls
    location: Location
    number: int  # on the tape: of its first result, or of that of the subgraph which it is in
    is_inner: bool


class Pattern:
    def __init__(self, tape: Tape) -> None:
        self.keys, self.locations = list(tape.keys), list(tape.locations)
        self.columns: list[Column] = []
        self.example: Bindings = {}  # of the last sample
        self.latest: Bindings = {}  # of the last tape
        self._samples: list[list[Call]] = []
        self.add_sample(tape)

    def follows(self, tape: Tape, start: int, bindings: Bindings) -> bool:
        """Whether the tape agrees from call `start` to its end. It adds to `bindings`."""
        end = len(tape.keys)
        if tape.keys[start:] != self.keys[start:end]:
            return False
        calls = dict.fromkeys(zip(self.columns[start:end], tape.calls[start:], strict=True))
        pairs = dict.fromkeys(pair for each in calls for pair in _equations(*each))
        return all(
            term.bind(number, bindings)
            for term, number in sorted(pairs, key=lambda pair: len(pair[0].symbols))
        )

    def add_sample(self, tape: Tape) -> None:
        self._samples.append(list(tape.calls))
        distinct: dict[tuple[Call, ...], Column] = {}

        def column_of(calls: tuple[Call, ...]) -> Column:
            if calls not in distinct:
                inner = zip(*(call.subgraph.calls for call in calls if call.subgraph), strict=True)
                distinct[calls] = Column(calls, parts=tuple(map(column_of, inner)))
            return distinct[calls]

        self.columns = list(map(column_of, zip(*self._samples, strict=True)))
        lengths: dict[tuple[Any, ...], None] = {}
        for calls in (calls for calls in distinct if not calls[0].subgraph):
            count = len(calls[0].numbers) - len(calls[0].scalars())
            lengths |= dict.fromkeys(zip(*(call.numbers[:count] for call in calls), strict=True))
        symbols = _Symbols([history for history in lengths if len(set(history)) > 1])
        for calls, column in distinct.items():  # a subgraph's column comes after those of its parts
            column.terms = (
                tuple(term for part in column.parts for term in part.terms)
                if column.parts
                else tuple(map(symbols.term_of, zip(*(call.numbers for call in calls), strict=True)))
            )
        self.example = self.latest = {name: history[-1] for name, history in symbols.histories.items()}

    def inlined(self) -> Iterator[InlinedCall]:
        """Its calls, with the ops of each subgraph in that subgraph's place."""
        values: list[int] = []  # by their numbers on the tape
        count = 0
        for column, (_, *numbers), location in zip(self.columns, self.keys, self.locations, strict=True):
            operands, call = [values[number] for number in numbers], column.calls[-1]
            if (subgraph := call.subgraph) is None:
                yield InlinedCall(column, operands, location, len(values), False)
                values += range(count, count := count + len(call.results))
                continue
            for part, inner, (scope, source) in zip(
                column.parts, subgraph.operands, subgraph.places, strict=True
            ):
                place = location._replace(scope=join_scopes(location.scope, scope), source=source)
                yield InlinedCall(part, [operands[number] for number in inner], place, len(values), True)
                operands += range(count, count := count + len(part.calls[-1].results))
            values += [operands[number] for number in subgraph.results]


def join_scopes(outer: str, inner: str) -> str:
    return ".".join(filter(None, (outer, inner)))


def _direction(history: tuple[int, ...]) -> tuple[int, ...]:
    divisor = math.gcd(*history) or 1
    return tuple(number // divisor for number in history)


class _Symbols:
    """A number's history is its value in each sample.

    Lengths whose histories are in proportion share a symbol.
    """

    def __init__(self, lengths: list[tuple[int, ...]]) -> None:
        self.histories: dict[str, tuple[Any, ...]] = {}
        # By direction: symbols, and their multiple of it.
        self._units: dict[tuple[int, ...], tuple[tuple[str, ...], int]] = {}
        self._scalars: dict[Any, str] = {}
        multiples: dict[tuple[int, ...], int] = {}
        for history in lengths:
            direction = _direction(history)
            multiples[direction] = math.gcd(multiples.get(direction, 0), *history)
        for direction, multiple in multiples.items():
            self._units[direction] = self._as_product(direction, multiple) or self._add(direction, multiple)

    def _as_product(self, direction: tuple[int, ...], multiple: int) -> tuple[tuple[str, ...], int] | None:
        for pair in itertools.combinations_with_replacement(list(self.histories)[:_MOST_FACTORS], 2):
            product = tuple(a * b for a, b in zip(*map(self.histories.__getitem__, pair), strict=True))
            if _direction(product) == direction and multiple % math.gcd(*product) == 0:
                return pair, math.gcd(*product)
        return None

    def _add(self, direction: tuple[int, ...], multiple: int) -> tuple[tuple[str, ...], int]:
        name = f"n{len(self.histories)}"
        self.histories[name] = tuple(multiple * number for number in direction)
        return (name,), multiple

    def term_of(self, history: tuple[Any, ...]) -> Term:
        if len(set(history)) == 1:
            return Term(history[0])
        if isinstance(history[0], int) and (unit := self._units.get(_direction(history))):
            coefficient, rest = divmod(math.gcd(*history), unit[1])
            if rest == 0:
                return Term(coefficient, unit[0])
        name = self._scalars.setdefault(history, f"x{len(self._scalars)}")
        self.histories[name] = history
        return Term(1, (name,))
