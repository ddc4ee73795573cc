"""The cost model: rates by precision, launches, presets, and Paddle's fused ops."""

import json
import re

import pytest

from pir import Pir, set_attribute


def product(tool, element, header=None, **facts):
    """A product of 1e12 FLOPs, after a float32 bias, and a view of it."""
    inputs = [{"name": "bias", "type": "f32[2]"}, {"name": "x", "type": f"{element}[2,2]"}]
    ops = [
        {
            "op": "mm",
            "in": ["bias", "x"],
            "out": [{"name": "y", "type": "f32[2,2]"}],
            "facts": {"pure": True, "flops": 1e12} | facts,
        },
        {
            "op": "view",
            "in": ["y"],
            "out": [{"name": "z", "type": "f32[4]"}],
            "facts": {"pure": True, "views": [{"result": 0, "operand": 0}]},
        },
    ]
    program = {"format": "graphopt", "version": 1, "inputs": inputs, "ops": ops, "outputs": ["z"]}
    (tool.folder / "in.json").write_text(json.dumps(program | (header or {})))
    return "in.json"


@pytest.mark.parametrize(
    ("element", "facts", "flag", "teraflops"),
    [
        ("f64", {}, "f64", 1.29),
        ("f32", {}, "f32", 82.6),
        ("f32", {"tf32": True}, "tf32", 82.6),
        ("f16", {}, "f16", 165.2),
        ("bf16", {}, "bf16", 165.2),
        ("f8e4m3fn", {}, "f8", 330.3),
    ],
)
def test_each_precision_has_its_rate_and_each_kernel_a_launch(tool, element, facts, flag, teraflops):
    def seconds(*flags):
        return tool.json("stats", product(tool, element, **facts), *flags)["seconds"]

    assert seconds() == 1 / 400
    assert seconds("--hardware=rtx4090") == pytest.approx(1 / teraflops + 5e-6, rel=1e-9)
    assert seconds("--hardware=rtx4090", "--flops=1e12", "--launch-seconds=2") == 3
    assert seconds(f"--flops-{flag}=2e12", "--flops=1e12") == 0.5


@pytest.mark.parametrize(
    ("card", "preset"),
    [
        ("Tesla T4", "t4"),
        ("Tesla V100-SXM2-32GB", "v100"),
        ("NVIDIA A10", "a10"),
        ("NVIDIA A100-SXM4-80GB", "a100"),
        ("NVIDIA A100-PCIE-40GB", "a100-40gb"),
        ("NVIDIA L4", "l4"),
        ("NVIDIA L40S", "l40s"),
        ("NVIDIA H100 80GB HBM3", "h100"),
        ("NVIDIA H100 PCIe", "h100-pcie"),
        ("NVIDIA B200", "b200"),
        ("NVIDIA GeForce RTX 4090", "rtx4090"),
        ("NVIDIA T400", None),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", None),
    ],
)
def test_the_card_that_a_file_names_chooses_the_preset(tool, card, preset):
    done = tool("stats", product(tool, "f16", {"card": card}), "--json")
    assert json.loads(done.stdout)["hardware"] == preset
    assert ("there is no preset" in done.stderr) == (preset is None)


def test_the_manual_gives_each_presets_rates(tool, testdata):
    rows = re.findall(
        r"^\| `([\w-]+)` \| ([\d. |]+) \|$", (testdata.parent / "docs" / "hardware.md").read_text(), re.M
    )
    assert (
        ", ".join(name for name, _ in rows)
        in tool("--hardware=none", "a", "b", status=2).stderr.partition("one of ")[2]
    )
    assert len(rows) == 14
    precisions = [
        ("f64", {}),
        ("f32", {}),
        ("f32", {"tf32": True}),
        ("f16", {}),
        ("bf16", {}),
        ("f8e4m3fn", {}),
    ]
    copy = ("f32", {"flops": 0, "bytes": 10**9})
    for name, figures in rows:
        rates = [
            1
            / tool.json("stats", product(tool, element, **facts), f"--hardware={name}", "--launch-seconds=0")[
                "seconds"
            ]
            for element, facts in (*precisions, copy)
        ]
        assert rates == pytest.approx([float(figure) for figure in figures.split("|")[:7]]), name


def test_a_float32_plan_is_made_for_float32s_rate(tool, testdata):
    source, slow = testdata / "paddle" / "resnet.json", ["--hardware=a100", "--launch-seconds=0"]
    tool("--passes=fit{budget=70%}", source, "aware.json", *slow)
    tool("--passes=fit{budget=70%}", source, "blind.json", *slow, "--flops=312e12")
    assert (
        tool.json("stats", "aware.json", *slow)["seconds"]
        < tool.json("stats", "blind.json", *slow)["seconds"]
    )


def attention(tool, testdata, name="flash_attn", **attributes):
    """The op and its gradient, with Paddle's types, for 2 sequences of 1024 with 4 heads of 64."""

    def value(number, dims, element="f16"):
        return {"%": number, "TT": {"#": "0.t_dtensor", "D": [{"#": f"0.t_{element}"}, dims, "NCHW", [], 0]}}

    def op(kind, operands, results, **named):
        made = {"#": f"1.{kind}", "A": [], "I": [{"%": each} for each in operands], "O": results, "OA": []}
        for key, content in named.items():
            set_attribute(
                made, key, {bool: "0.a_bool", float: "0.a_f32", str: "0.a_str"}[type(content)], content
            )
        return made

    heads, program = [2, 1024, 4, 64], Pir(testdata / "paddle" / "mlp.json")
    results = [value(2, heads), value(3, [2, 4, 1024, 1024]), value(4, [2, 4, 1024]), value(5, [2], "i64")]
    program.ops[:] = [
        op("data", [], [value(1, heads)], name="x"),
        op(name, [1, 1, 1, 0, 0], results, **{"dropout": 0.0, "return_softmax": False} | attributes),
        op("tanh", [2], [value(6, heads)]),
        op("flash_attn_grad", [1, 1, 1, 2, 4, 5, 0, 6], [value(n, heads) for n in (7, 8, 9)], **attributes),
        op("fetch", [7], [value(10, heads)], name="gradient"),
    ]
    return program.write(tool.folder / "in.json")


@pytest.mark.parametrize("name", ["flash_attn", "flashmask_attention"])
def test_flash_attention_allocates_its_matrix_only_if_asked(tool, testdata, name):
    heads, sums, matrix = 2**20, 2**14, 2**24
    assert tool.json("stats", attention(tool, testdata, name))["peak_bytes"] == 5 * heads + sums
    assert tool.json("stats", "in.json")["flops"] == 3 * 4 * 2 * 4 * 1024 * 1024 * 64
    assert (
        tool.json("stats", attention(tool, testdata, name, return_softmax=True))["peak_bytes"]
        == heads + sums + matrix
    )


def test_causal_attention_counts_half_of_its_flops(tool, testdata):
    whole, causal = (tool.json("stats", attention(tool, testdata, causal=c))["flops"] for c in (False, True))
    assert whole == 2 * causal == 3 * 4 * 2 * 4 * 1024 * 1024 * 64


@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_flash_attention_is_recomputed_unless_it_drops(tool, testdata, dropout):
    report = tool.rewrite("recompute{checkpoints=op:tanh}", attention(tool, testdata, dropout=dropout))
    assert [op["op"] for op in tool.clones()] == ([] if dropout else ["pd_op.flash_attn"])
    assert ("the op is random" in " ".join(report["notes"])) == bool(dropout)
