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


def attribute(op, name):
    return next((item["AT"]["D"] for item in op["A"] if isinstance(item, dict) and item["N"] == name), None)


def set_attribute(op, name, kind, value):
    op["A"] = [item for item in op["A"] if item["N"] != name] + [{"AT": {"#": kind, "D": value}, "N": name}]
