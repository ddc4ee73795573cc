"""Fuses scalings and sums into matrix products, whose kernels take a factor and can add to their result.

Each rewrite drops a tensor, or lets one of the same size live in its place, so the plan's peak still holds.
"""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

from graphopt.torch._ir.writer import Json
from graphopt.torch._run.layouts import find_owners

_MM, _ADDMM = "aten.mm.default", "aten.addmm.default"
_RESHAPES = ("aten.view.default", "aten._unsafe_view.default", "aten.reshape.default")
_PURE: Json = {"pure": True}
_VIEW = _PURE | {"views": [{"operand": 0, "result": 0}]}


def _add_product(total: Tensor, a: Tensor, b: Tensor, alpha: float) -> Tensor:
    """`reshape` copies where a kernel has given other strides than were traced."""
    return total.reshape(a.shape[0], b.shape[1]).addmm_(a, b, alpha=alpha).view(total.shape)


_library = torch.library.Library("graphopt", "FRAGMENT")
_library.define("add_product_(Tensor(a!) total, Tensor a, Tensor b, float alpha) -> Tensor(a!)")
_library.impl("add_product_", _add_product, "CompositeImplicitAutograd")


def fuse_products(ops: list[Json], outputs: Iterable[str]) -> list[Json]:
    outputs = list(outputs)
    return _Plan(_Plan(ops, outputs).without_scalings(), outputs).without_sums()


def _name(op: Json) -> str:
    return str(op["out"][0]["name"])


def _factor(op: Json) -> float | None:
    """Of an op that multiplies a tensor by a constant."""
    factor = op.get("attrs", {}).get("other")
    is_scaling = op["op"] in ("aten.mul.Tensor", "aten.mul.Scalar") and len(op["in"]) == 1
    return factor if is_scaling and type(factor) in (int, float) and factor != 0 else None


class _Plan:
    def __init__(self, ops: list[Json], outputs: list[str]) -> None:
        self._ops, self._owners = ops, find_owners(ops)
        self._makers = {
            result["name"]: position for position, op in enumerate(ops) for result in op.get("out", [])
        }
        self._types = {result["name"]: result["type"] for op in ops for result in op.get("out", [])}
        self._readers: dict[str, list[int]] = defaultdict(list)  # by storage: of all its views
        self._written = {
            self._owner(op["in"][slot]) for op in ops for slot in op.get("facts", {}).get("writes", [])
        }
        for position, op in enumerate([*ops, {"in": outputs}]):
            for name in () if "op" in op and self._is_view(op) else filter(None, op.get("in", [])):
                self._readers[self._owner(name)].append(position)

    def _owner(self, name: str) -> str:
        return self._owners.get(name, name)

    @staticmethod
    def _is_view(op: Json) -> bool:
        return op["op"] in (*_RESHAPES, "aten.t.default")

    def _whole(self, name: str) -> int | None:
        """The op that has allocated the value, if it is all of that memory, in row-major order."""
        while name in self._makers and (op := self._ops[self._makers[name]])["op"] in _RESHAPES:
            name = op["in"][0]
        if name not in self._makers or self._owner(name) != name:
            return None
        op = self._ops[self._makers[name]]
        return (
            self._makers[name]
            if op.get("facts", {}).get("pure") and "dim_orders" not in op["facts"]
            else None
        )

    def without_scalings(self) -> list[Json]:
        """`mm(x * s, w)` becomes a product with the factor `s`."""
        ops, dropped = list(self._ops), set()
        for position, op in enumerate(self._ops):
            if (factor := _factor(op)) is None or self._whole(source := op["in"][0]) is None:
                continue
            readers = self._readers[_name(op)]
            is_plain = self._types[source] == op["out"][0]["type"] and self._written.isdisjoint(
                [self._owner(source), _name(op)]
            )
            if (
                not is_plain
                or self._whole(source) in dropped
                or not readers
                or len(set(readers)) < len(readers)
            ):
                continue
            if all(
                each < len(ops) and ops[each]["op"] == _MM and "f" in self._types[source][:2]
                for each in readers
            ):
                ops[position] = op | {"op": "aten.alias.default", "attrs": {}, "facts": _VIEW}
                dropped.add(position)
                for each in readers:
                    ops[each] = ops[each] | {
                        "op": _ADDMM,
                        "attrs": {"beta": 0, "alpha": factor},
                        "unread": True,
                    }
        return [part for op in ops for part in (_with_unread_addend(op) if op.get("unread") else [op])]

    def without_sums(self) -> list[Json]:
        """`c + s * mm(a, b)`, in ops that follow one another, is added to `c` if nothing else reads that."""
        ops: list[list[Json]] = [[op] for op in self._ops]
        for position, op in enumerate(self._ops):
            if (
                op["op"] != "aten.add.Tensor"
                or op.get("attrs")
                or len(op["in"]) != 2
                or self._whole(_name(op)) is None
            ):
                continue
            for addend, term in (op["in"], op["in"][::-1]):
                first, is_alike = (
                    self._whole(addend),
                    self._types.get(addend) == self._types.get(term) == self._types[_name(op)],
                )
                if first is None or not is_alike or self._readers[self._owner(addend)] != [position]:
                    continue
                if (found := self._product_before(term, position)) and first < found[0] and ops[found[0]]:
                    start, factor = found
                    kept = [
                        each
                        for each in self._ops[start + 1 : position]
                        if not self._is_between(each, start, term)
                    ]
                    ops[start : position + 1] = [[] for _ in range(start, position)] + [
                        [*kept, *_added_to(addend, self._ops[start], factor, op)]
                    ]
                    break
        return [op for part in ops for op in part]

    def _is_between(self, op: Json, product: int, term: str) -> bool:
        """Whether it is one of the ops from the product to the term."""
        return self._owner(_name(op)) in (_name(self._ops[product]), self._owner(term))

    def _product_before(self, term: str, reader: int) -> tuple[int, float] | None:
        """The product that the term is a multiple of, if only views lie between those ops and the reader."""
        factor = 1.0
        for _ in range(2):
            maker = self._whole(term)
            if maker is None or self._readers[self._owner(term)] != [reader]:
                return None
            if not all(map(self._is_view, self._ops[maker + 1 : reader])):
                return None
            if (op := self._ops[maker])["op"] == _MM and "f" in op["out"][0]["type"][:2]:
                return maker, factor
            if (scale := _factor(op)) is None or self._types.get(op["in"][0]) != op["out"][0]["type"]:
                return None
            factor, term, reader = scale, op["in"][0], maker
        return None


def _with_unread_addend(op: Json) -> list[Json]:
    result = op["out"][0]
    addend = result | {"name": f"{result['name']}.addend", "type": result["type"].partition("[")[0] + "[]"}
    empty = {
        "op": "aten.new_empty.default",
        "in": op["in"][:1],
        "out": [addend],
        "attrs": {"size": []},
        "facts": _PURE,
    }
    return [empty, op | {"in": [addend["name"], *op["in"]]}]


def _added_to(addend: str, product: Json, factor: float, total: Json) -> list[Json]:
    accumulate = {"op": "graphopt.add_product_.default", "in": [addend, *product["in"]], "out": total["out"]}
    return [product | accumulate | {"attrs": {"alpha": factor}, "facts": _VIEW | {"writes": [0]}}]
