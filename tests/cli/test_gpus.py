"""Programs on several GPUs, and the keys `gpu` and `origin` of the values that passes add."""

import json

import pytest

from graphs import chain, wide_blocks

MIB = 2**20
LAYERS = (20, f"u8[{64 * MIB}]")


def read(path):
    document = json.loads(path.read_text())
    values = [*document["inputs"], *(result for op in document["ops"] for result in op.get("out", []))]
    return document["ops"], {value["name"]: value for value in values}


def peaks(report):
    return [
        max(sum(term[0] for term in terms) for terms in report["after"]["peak_formulas"][gpu]) for gpu in "01"
    ]


@pytest.mark.parametrize(
    ("graph", "passes"),
    [
        (chain(LAYERS, LAYERS), "fit{budget=50%},fit{budget=50%}"),
        (chain(LAYERS, LAYERS), "offload"),
        (wide_blocks(2), "simplify,fit{budget=20% tile}"),
        (wide_blocks(2, "n", n=1024), "simplify,fit{budget=20% tile}"),
    ],
)
def test_added_values_have_their_gpu_and_their_origin(tool, graph, passes):
    source = graph.write(tool.folder / "in.json")
    tool(f"--passes={passes}", source, "out.json")
    (_, own), (ops, values) = read(source), read(tool.folder / "out.json")
    added = [value for name, value in values.items() if name not in own]
    assert {value.get("gpu", 0) for value in added} == {0, 1}
    for value in added:
        if "origin" in value:
            assert value.get("gpu", 0) == own[value["origin"]].get("gpu", 0)
        else:  # a length, or what measures one
            assert value["type"].startswith(("opaque", "bool["))
    for op in ops:
        tensors = [values[name] for name in op["in"]] + op.get("out", [])
        if op["op"].startswith("aten.") and op["op"] != "aten._to_copy.default":
            assert len({each.get("gpu", 0) for each in tensors if each["type"] != "opaque"}) <= 1, op
    tool("verify", "--rounding-may-differ", source, "out.json")


def test_an_origin_outlasts_a_second_rewrite(tool):
    source = wide_blocks(1).write(tool.folder / "in.json")
    tool("--passes=tile{count=2}", source, "half.json")
    tool("--passes=tile{count=2}", "half.json", "out.json")
    values = read(tool.folder / "out.json")[1]
    origins = {value["origin"] for name, value in values.items() if name.count(".tile") == 2}
    assert origins and origins <= read(source)[1].keys()


def test_the_proof_tells_gpus_apart(tool):
    graph = chain(LAYERS, LAYERS)
    graph.write(tool.folder / "a.json")
    graph.ops[0]["out"][0]["gpu"] = 1
    tool("verify", "a.json", graph.write(tool.folder / "b.json"), status=1)
    graph.ops[0]["out"][0]["gpu"] = 64
    assert "from 0 to 63" in tool("stats", graph.write(tool.folder / "b.json"), status=2).stderr


@pytest.mark.parametrize("free", [(700, 9000), (9000, 700), (700, 900), (400, 1200)])
def test_each_gpu_has_its_own_room(tool, free):
    source = chain(LAYERS, LAYERS).write(tool.folder / "in.json")
    passes = f"--passes=fit{{free_memory={free[0]}MiB,{free[1]}MiB}}"
    report = tool.json(passes, "--peak-formulas", source, "out.json")
    counts = report["passes"][0]["counts"]
    allowances = [counts[f"allowance_bytes_{gpu}"] for gpu in "01"]
    assert counts["allowance_bytes"] == max(allowances)
    for peak, allowance, size in zip(peaks(report), allowances, free, strict=True):
        assert peak + allowance <= size * MIB
    ops = read(tool.folder / "out.json")[0]
    cloned = {op["out"][0].get("gpu", 0) for op in ops if op.get("recomputed")}
    assert cloned == {gpu for gpu in (0, 1) if free[gpu] < 9000}


def test_a_full_gpu_on_which_little_is_allocated_costs_nothing(tool):
    graph = chain((1, "u8[4096]"), LAYERS)
    graph.gpu = 0
    graph.input("ballast", f"u8[{2**36}]", "parameter")
    source = graph.write(tool.folder / "in.json")
    assert not tool.rewrite("fit{free_memory=1MiB,9GiB margins}", source)["changed"]
    tight, roomy = (tool.rewrite(f"fit{{free_memory={size},900MiB}}", source) for size in ("1MiB", "9GiB"))
    assert tight["seconds"] == roomy["seconds"]
    error = tool.json("--passes=fit{free_memory=1KiB,9GiB}", source, "out.json", status=3)["error"]
    assert "for GPU 0" in error["reason"]
    assert "each GPU" in tool("--passes=fit{free_memory=9GiB}", source, "out.json", status=2).stderr
