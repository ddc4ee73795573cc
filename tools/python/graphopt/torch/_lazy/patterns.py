"""Finds that steps on batches of different lengths are one program with dynamic dimensions.

Tapes with the same keys differ only in their numbers. A number that has been seen to vary becomes a multiple
of a symbol, or of a product of two. Every later tape is held to that, number by number, so a plan that is
proved for the program is right for the tape. A tape that disagrees becomes one more sample, and the symbols
are found anew.
"""

import itertools
import math
from dataclasses import dataclass
from typing import Any

from graphopt.torch._lazy.calls import Call, Number
from graphopt.torch._lazy.tape import Tape

Bindings = dict[str, Any]
_MOST_FACTORS = 8  # products are looked for among the first symbols only, which are those of the batch


@dataclass(frozen=True)
class Term:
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
        pairs = dict.fromkeys(
            pair for column, call in calls for pair in zip(column.terms, call.numbers, strict=True)
        )
        return all(
            term.bind(number, bindings)
            for term, number in sorted(pairs, key=lambda pair: len(pair[0].symbols))
        )

    def add_sample(self, tape: Tape) -> None:
        self._samples.append(list(tape.calls))
        distinct: dict[tuple[Call, ...], Column] = {}
        self.columns = [
            distinct.setdefault(calls, Column(calls)) for calls in zip(*self._samples, strict=True)
        ]
        lengths: dict[tuple[Any, ...], None] = {}
        for calls in distinct:
            count = len(calls[0].numbers) - len(calls[0].scalars())
            lengths |= dict.fromkeys(zip(*(call.numbers[:count] for call in calls), strict=True))
        symbols = _Symbols([history for history in lengths if len(set(history)) > 1])
        for calls, column in distinct.items():
            column.terms = tuple(map(symbols.term_of, zip(*(call.numbers for call in calls), strict=True)))
        self.example = self.latest = {name: history[-1] for name, history in symbols.histories.items()}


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
