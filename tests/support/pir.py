"""Editing PIR JSON by hand, to plant faults and marks."""

import json
from pathlib import Path


class Pir:
    def __init__(self, path):
        self.document = json.loads(Path(path).read_text())
        self.ops = self.document["program"]["regions"][0]["blocks"][0]["ops"]

    def find(self, name, clone=False):
        def is_clone(op):
            return any(attribute["N"] == "is_recompute_bw_op" for attribute in op["A"])

        return [op for op in self.ops if op["#"] == f"1.{name}" and is_clone(op) == clone]

    def write(self, path):
        Path(path).write_text(json.dumps(self.document, separators=(",", ":"), sort_keys=True))
        return path


class NewPir(Pir):
    """An empty program, to which ops are added."""

    def __init__(self):
        self.ops, self.count = [], 0
        block = {"#": "block_0", "args": [], "ops": self.ops}
        self.document = {
            "base_code": {"magic": "pir", "trainable": True, "version": 3},
            "program": {"regions": [{"#": "region_0", "blocks": [block]}]},
        }

    def add(self, name, operands, types, attributes):
        """A type is an element and a shape, or None. Returns the results' ids."""
        ids = range(self.count + 1, self.count + len(types) + 1)
        self.count += len(types)
        spelt = [
            {"#": "0.t_dtensor", "D": [{"#": f"0.t_{each[0]}"}, list(each[1]), "NCHW", [], 0]}
            if each
            else {"#": "NULL"}
            for each in types
        ]
        op = {"#": f"1.{name}", "A": [], "I": [{"%": each or 0} for each in operands]}
        self.ops.append(
            op | {"O": [{"%": number, "TT": each} for number, each in zip(ids, spelt, strict=True)]}
        )
        kinds = {bool: "0.a_bool", int: "0.a_i32", float: "0.a_f32", str: "0.a_str", list: "1.a_intarray"}
        for key, value in attributes.items():
            set_attribute(self.ops[-1], key, kinds[type(value)], value)
        return list(ids)

    def data(self, name, shape):
        return self.add("data", [], [("f32", shape)], {"name": name})[0]


def attribute(op, name):
    return next((item["AT"]["D"] for item in op["A"] if isinstance(item, dict) and item["N"] == name), None)


def set_attribute(op, name, kind, value):
    op["A"] = [item for item in op["A"] if item["N"] != name] + [{"AT": {"#": kind, "D": value}, "N": name}]
