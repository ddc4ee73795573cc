"""Tiling on the command line, and wrong tilings, each of which the proof has to reject."""

import json

import pytest

VIEW = {"pure": True, "views": [{"result": 0, "operand": 0}]}


def op(name, operands, result, type_, attrs=None, facts=None, scope="net.head"):
    entry = {"op": f"aten.{name}", "in": operands, "out": [{"name": result, "type": type_}]}
    return entry | {"attrs": attrs or {}, "facts": facts or {"pure": True}, "scope": scope}


def write(tool, name, ops, outputs=("loss",)):
    inputs = [{"name": "x", "type": "f32[60,8]"}, {"name": "w", "type": "f32[8,600]", "kind": "parameter"}]
    document = {"format": "graphopt", "version": 1, "inputs": inputs, "ops": ops, "outputs": list(outputs)}
    (tool.folder / name).write_text(json.dumps(document))
    return name


def softmax(source, result, type_):
    return op("_softmax.default", [source], result, type_, {"dim": 1, "half_to_float": False})


WHOLE = [
    op("mm.default", ["x", "w"], "logits", "f32[60,600]"),
    softmax("logits", "p", "f32[60,600]"),
    op("sin.default", ["p"], "q", "f32[60,600]"),
    op("sum.default", ["q"], "loss", "f32[]"),
]


def by_rows(bounds, reduce="sum", start_at=None):
    ops, total = [], None
    if start_at is not None:
        ops.append(op("full.default", [], total := "start", "f32[]", {"size": [], "fill_value": start_at}))
    for i, (start, end) in enumerate(bounds):
        rows, wide = end - start, f"f32[{end - start},600]"
        ops += [
            op(
                "slice.Tensor", ["x"], f"x{i}", f"f32[{rows},8]", {"dim": 0, "start": start, "end": end}, VIEW
            ),
            op("mm.default", [f"x{i}", "w"], f"logits{i}", wide),
            softmax(f"logits{i}", f"p{i}", wide),
            op("sin.default", [f"p{i}"], f"q{i}", wide),
            op(f"{reduce}.default", [f"q{i}"], f"part{i}", "f32[]"),
        ]
        if total:
            ops.append(op("add.Tensor", [total, f"part{i}"], f"total{i}", "f32[]"))
        total = f"total{i}" if total else f"part{i}"
    ops[-1]["out"][0]["name"] = "loss"
    return ops


def by_columns():
    ops = []
    for i in range(2):
        ops += [
            op(
                "slice.Tensor",
                ["w"],
                f"w{i}",
                "f32[8,300]",
                {"dim": 1, "start": 300 * i, "end": 300 * i + 300},
                VIEW,
            ),
            op("mm.default", ["x", f"w{i}"], f"logits{i}", "f32[60,300]"),
            softmax(f"logits{i}", f"p{i}", "f32[60,300]"),
        ]
    return [
        *ops,
        op("cat.default", ["p0", "p1"], "p", "f32[60,600]", {"tensors": [{}, {}], "dim": 1}),
        *WHOLE[2:],
    ]


@pytest.fixture
def whole(tool):
    return write(tool, "whole.json", WHOLE)


def test_a_tiling_by_hand_is_equal_up_to_rounding(tool, whole):
    tiled = write(tool, "tiled.json", by_rows([(0, 7), (7, 40), (40, 60)]))
    proof = tool.json("verify", whole, tiled, status=1)
    assert (proof["verdict"], proof["accepted"], proof["tiled_ops"]) == ("rounding", False, 4)
    assert tool("verify", whole, tiled, "--rounding-may-differ").stdout.startswith("equal up to rounding")
    assert tool.json("verify", whole, tiled, "--run", "--device=cpu", "--rounding-may-differ")["accepted"]


WRONG = {
    "dropped": by_rows([(0, 20), (40, 60)]),
    "last dropped": by_rows([(0, 20), (20, 40)]),
    "doubled": by_rows([(0, 20), (20, 40), (20, 40), (40, 60)]),
    "shifted": by_rows([(0, 20), (19, 39), (40, 60)]),
    "a start that is not 0": by_rows([(0, 30), (30, 60)], start_at=1.0),
    "softmax cut along its axis": by_columns(),
}


@pytest.mark.parametrize("fault", WRONG)
def test_a_wrong_tiling_is_different(tool, whole, fault):
    proof = tool.json(
        "verify", whole, write(tool, "tiled.json", WRONG[fault]), "--rounding-may-differ", status=1
    )
    assert proof["verdict"] == "different"


def transposed_then(reader, copies):
    ops = [op("t.default", ["x"], "t", "f32[8,60]", facts=VIEW)]
    ops += [
        op(
            "clone.default",
            ["t"],
            "c",
            "f32[8,60]",
            {"memory_format": {"memory_format": "contiguous_format"}},
        )
    ] * copies
    return [*ops, reader | {"in": ["c" if copies else "t"]}, op("sum.default", ["y"], "loss", "f32[]")]


def angle_from(zero, is_tiled):
    def angle(x, y, rows):
        fill = op("full.default", [], f"{y}0", f"f32[{rows},8]", {"size": [rows, 8], "fill_value": zero})
        return [fill, op("atan2.default", [f"{y}0", x], y, f"f32[{rows},8]")]

    if not is_tiled:
        return angle("x", "loss", 60)
    ops = []
    for name, start in (("a", 0), ("b", 30)):
        ops.append(
            op(
                "slice.Tensor",
                ["x"],
                f"x{name}",
                "f32[30,8]",
                {"dim": 0, "start": start, "end": start + 30},
                VIEW,
            )
        )
        ops += angle(f"x{name}", name, 30)
    return [*ops, op("cat.default", ["a", "b"], "loss", "f32[60,8]", {"tensors": [{}, {}], "dim": 0})]


STRIDED = op("as_strided.default", [], "y", "f32[7]", {"size": [7], "stride": [1]}, VIEW)
DRAWN = op("bernoulli.default", [], "y", "f32[8,60]", facts={"random": True})
TOTAL = op("sum.default", ["x"], "s", "f32[]")
LOOKALIKES = {
    "strides": (transposed_then(STRIDED, 0), transposed_then(STRIDED, 1)),
    "order of draws": (transposed_then(DRAWN, 0), transposed_then(DRAWN, 1)),
    "sign of zero": (angle_from(0.0, False), angle_from(-0.0, True)),
    "a divisor is not linear": (
        [TOTAL, op("div.Tensor", ["s"], "loss", "f32[]", {"self": 2.0})],
        [
            TOTAL,
            op("full.default", [], "one", "f32[]", {"size": [], "fill_value": 1.0}),
            op("div.Tensor", ["one"], "two", "f32[]", {"self": 2.0}),
            op("mul.Tensor", ["two", "s"], "loss", "f32[]"),
        ],
    ),
}


@pytest.mark.parametrize("name", LOOKALIKES)
def test_the_same_numbers_in_another_form_are_not_enough(tool, name):
    a, b = (write(tool, f"{i}.json", ops) for i, ops in enumerate(LOOKALIKES[name]))
    assert tool.json("verify", a, b, status=1)["verdict"] == "different"


@pytest.mark.parametrize(
    "odd",
    [
        op("cat.default", ["q", "none"], "y", "f32[60,600]", {"tensors": [{}, {}], "dim": 1}),
        op("index_select.default", ["q", "no_index"], "y", "f32[0,600]", {"dim": 0}),
        op("index_select.default", ["q", "no_index"], "y", "opaque", {"dim": 0}),
        op("cat.default", [], "y", "f32[60,600]", {"dim": 0}),
        op("tensor_split.sections", [], "y", "f32[60,600]", {"dim": 0, "sections": 1}),
    ],
)
def test_an_op_on_empty_or_missing_tensors_stays_whole(tool, whole, odd):
    empties = [
        op("empty.memory_format", [], "none", "f32[60,0]"),
        op("empty.memory_format", [], "no_index", "i64[0]"),
    ]
    source = write(tool, "odd.json", [*empties, *WHOLE, odd], ["loss", "y"])
    tool("verify", whole, source, status=1)
    tool.rewrite("tile{count=2}", source)
    assert [entry["op"] for entry in tool.ops() if entry["out"][0]["name"].startswith("y")] == [odd["op"]]


def test_a_mean_of_means_is_different(tool):
    mean = write(tool, "mean.json", [*WHOLE[:3], op("mean.default", ["q"], "loss", "f32[]")])
    ops = [*by_rows([(0, 7), (7, 60)], "mean"), op("div.Scalar", ["loss"], "half", "f32[]", {"other": 2})]
    assert (
        tool.json("verify", mean, write(tool, "tiled.json", ops, ["half"]), status=1)["verdict"]
        == "different"
    )
    assert tool.rewrite("tile{count=7}", mean)["proof"]["verdict"] == "rounding"


def test_plain_fit_keeps_every_bit_and_says_whether_tiles_would_help(tool, whole):
    message = tool("--passes=fit{budget=20%}", whole, "out.json", status=3).stderr
    assert "Try adding tile to fit's options: the step then fits" in message
    assert "which is not enough" in tool("--passes=fit{budget=8}", whole, "out.json", status=3).stderr
    report = tool.rewrite("fit{budget=20% tile}", whole)
    assert report["peak_bytes"] <= 0.2 * tool.json("stats", whole)["peak_bytes"]
    assert {decision["action"] for decision in report["decisions"]} == {"tiled"}


def test_the_lowest_tiled_peak_can_be_asked_for(tool, whole):
    lowest = tool.rewrite("fit{budget=min tile}", whole)["peak_bytes"]
    assert f"({lowest} bytes)" in tool("--passes=fit{budget=8 tile}", whole, "out.json", status=3).stderr
    assert tool.rewrite(f"fit{{budget={lowest} tile}}", whole)["peak_bytes"] <= lowest


def test_nothing_is_tiled_unless_it_pays(tool, testdata):
    source = testdata / "paddle" / "resnet.json"
    assert tool.rewrite("fit{budget=70% tile}", source, "tiled.json")["proof"]["verdict"] == "proved"
    tool.rewrite("fit{budget=70%}", source)
    assert (tool.folder / "tiled.json").read_bytes() == (tool.folder / "out.json").read_bytes()


def test_returned_logits_are_named_as_the_floor(tool):
    source = write(tool, "in.json", WHOLE, ["loss", "logits"])
    message = tool("--passes=fit{budget=10% tile}", source, "out.json", status=3).stderr
    assert "logits (141 KiB" in message
    assert "is not tiled: the program returns the value" in message
    report = tool.json("--passes=fit{budget=55% tile}", "--explain=logits", "--explain=p", source, "out.json")
    logits, p = report["passes"][0]["explanations"]
    assert logits["detail"].endswith("the value is not tiled: the program returns the value")
    assert p["action"] == "tiled"
    assert "along axis 0 of f32[60,600]" in p["detail"]


def test_a_pinned_value_stays_whole(tool, whole):
    tool.rewrite("fit{budget=60% tile keep=logits}", whole)
    assert {"name": "logits", "type": "f32[60,600]", "bytes": 144000} in [
        out for op in tool.ops() for out in op["out"]
    ]


def test_diff_and_the_page_say_what_was_tiled(tool, whole):
    tool("--passes=tile{count=5}", whole, "out.json", "--report=page.html")
    lines = tool("diff", whole, "out.json", status=1).stdout.splitlines()
    assert lines[0] == "tiled: 4 ops"
    assert lines[1].endswith("  net.head: _softmax, mm, sin and 1 more: in 5 tiles")
    assert lines[-1].endswith("proved to be equal up to rounding")
    assert '"change":"tiled"' in (tool.folder / "page.html").read_text()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("count=1", "count: the value must be at least 2"),
        ("axis=0", "axis: this option goes with values"),
        ("values=p batch", "give only one of batch and values"),
        ("values=p axis=2", "p is f32[60,600], which has no axis 2"),
        ("values=p axis=1", "p (f32[60,600]) cannot be tiled along axis 1"),
    ],
)
def test_bad_options_are_named(tool, whole, options, message):
    assert message in tool(f"--passes=tile{{{options}}}", whole, "out.json", status=2).stderr
    assert not (tool.folder / "out.json").exists()


def test_a_count_beyond_the_axis_gives_a_tile_for_each_row(tool, whole):
    assert "the axis allows at most 60 tiles" in tool.rewrite("tile{count=1000000000}", whole)["notes"]


def test_tiles_and_then_dgc_differ_only_in_their_updates(tool, testdata):
    source = testdata / "paddle" / "mlp.json"
    tool.rewrite("tile{count=3},dgc{nranks=2}", source)
    tool("verify", source, "out.json", "--rounding-may-differ", "--updates-may-differ")
