"""The attention mask that transformers builds only when traced."""

import json

import graphopt.torch
from torch_models import bert


def test_berts_mask_is_removed_with_nothing_assumed(tmp_path):
    model, make_batch = bert()
    report = graphopt.torch.export(tmp_path / "step.json", model, kwargs=make_batch())
    ops = json.loads((tmp_path / "step.json").read_text())["ops"]
    producers = {result["name"]: op["op"] for op in ops for result in op["out"]}
    scores = [producers[op["in"][0]] for op in ops if op["op"] == "aten._safe_softmax.default"]
    assert len(scores) == 2
    assert "aten.add.Tensor" not in scores
    proof = report["passes"][0]["proof"]
    assert (proof["verdict"], proof["assumed"]) == ("proved", [])
