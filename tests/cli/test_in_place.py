"""`fit` writes a part into its buffer where nothing can tell, and the proof holds it to that."""

import pytest

from graphs import Graph

WHOLE, PART = "f32[64,1024]", "f32[1024]"


def filling(flaw=None):
    """The last op but one writes a part into `base`."""
    graph = Graph()
    part, given = graph.input("part", PART), graph.input("given", WHOLE)
    base = given if flaw == "input" else graph.add("acme.make", [given], WHOLE)
    row = graph.add("acme.row", [base], PART, views=[{"result": 0, "operand": 0}])
    if flaw == "held":
        graph.add("acme.show", [row], PART, pure=False)
    whole = graph.add("graphopt.with_part.default", [base, row if flaw == "overlap" else part], WHOLE)
    later = [row] * (flaw == "read")
    graph.outputs = [graph.add("acme.use", [whole, *later], PART), *[base] * (flaw == "output")]
    return graph


def names(tool):
    return [op["op"] for op in tool.ops() if "with_part" in op["op"]]


@pytest.mark.parametrize("budget", ["100%", "60%", "min"])
def test_a_buffer_is_filled_in_place(tool, budget):
    graph = filling()
    whole = graph.add("graphopt.with_part.default", [graph.ops[-2]["out"][0]["name"], "part"], WHOLE)
    graph.add("acme.deliver", [whole], PART, pure=False, writes=[0])
    graph.outputs.append(whole)
    report = tool.rewrite(f"simplify,fit{{budget={budget}}}", graph.write(tool.folder / "in.json"))
    assert names(tool) == ["graphopt.with_part_.default"] * 2
    assert report["proof"]["verdict"] == "proved" and report["peak_bytes"] < 1.1 * 4 * 64 * 1024
    tool("verify", "in.json", "out.json")


@pytest.mark.parametrize("flaw", ["input", "held", "overlap", "read", "output"])
def test_a_buffer_that_is_seen_otherwise_is_copied(tool, flaw):
    graph = filling(flaw)
    tool.rewrite("fit{budget=100%}", graph.write(tool.folder / "in.json"))
    assert names(tool) == ["graphopt.with_part.default"]
    graph.ops[-2]["op"] = "graphopt.with_part_.default"
    tool("verify", "in.json", graph.write(tool.folder / "wrong.json"), status=1)
