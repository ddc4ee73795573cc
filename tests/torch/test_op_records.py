"""The records of ATen ops, held to PyTorch's schemas and kernels.

PyTorch's OpInfo samples call most ops. One with a lowering that they do not call needs a line in CASES.
`scripts/generate/op_coverage.py` tries all the samples, and this tries some of each.
"""

import json
import operator

import pytest
import torch
from safetensors.torch import load_file, save_file

from aten_calls import Call, faults
from op_samples import all_ops, core_ops, find_op, has_lowering, sampled_calls

aten = torch.ops.aten
ELEMENTS = {torch.float32: "f32", torch.int64: "i64", torch.bool: "bool"}
GENERATOR = torch.Generator().manual_seed(0)


def normal(*shape):
    return torch.randn(shape, generator=GENERATOR)


A, ROW, IMAGE, MANY = normal(5, 7), normal(7), normal(2, 4, 6, 5), normal(100, 100)
I, J = (torch.randint(5, (5, 7), generator=GENERATOR) for _ in range(2))  # noqa: E741
CHANNELS = (normal(4), normal(4), normal(4), normal(4).abs())  # weight, bias, mean and variance
HEADS = (normal(2, 4, 70, 8), normal(2, 2, 90, 8), normal(2, 2, 90, 8), 0.0, True)
ATTENDED = aten._scaled_dot_product_flash_attention_for_cpu(*HEADS)
LEFT, RIGHT, ENDS = normal(8, 12), normal(12, 16), torch.tensor([4, 4, 8], dtype=torch.int32)

# An op, and then its arguments.
CASES = [
    *((f"{name}_.Tensor", I, J) for name in ("eq", "ne", "lt", "le", "gt", "ge")),
    *((f"{name}_.Scalar", I, 3) for name in ("eq", "ne", "lt", "le", "gt", "ge")),
    ("clamp_max", A, 0.5),
    ("eq.Scalar", torch.tensor([0.1, 0.2]).bfloat16(), 0.1),
    ("add.Tensor", I, 2**53 + 1),
    ("pow.Tensor_Scalar", I - 1, 39),
    ("lerp.Scalar", A * 1e10, A, 1.0),
    ("scatter_add", torch.zeros(2).bfloat16(), 0, torch.zeros(1000).long(), torch.ones(1000).bfloat16()),
    ("index_put", A, [torch.tensor([True, False, True, False, False])], normal(2, 1)),
    ("index_put", A, [torch.tensor([True, False, True, False, False])], normal(1, 7)),
    ("upsample_bilinear2d", IMAGE, [6, 5], False, 1.1, 1.1),
    ("upsample_nearest2d", IMAGE, [6, 10], 1.1, 2.1),
    ("lift_fresh_copy", A),
    ("fill.Tensor", A, normal()),
    ("unsafe_split_with_sizes", A, [1, 4]),
    ("_unsafe_index.Tensor", A, [None, I]),
    ("_unsafe_index_put", A, [I, J], A, True),
    ("rand_like", MANY),
    ("randperm", 100),
    ("normal_functional", MANY, 1.0, 2.0),
    ("bernoulli.p", MANY, 0.3),
    ("bernoulli.Tensor", MANY, MANY.sigmoid() / 2),
    ("_batch_norm_no_update", IMAGE, *CHANNELS, 0.1, 1e-5),
    ("_batch_norm_with_update_functional", IMAGE, *CHANNELS, 0.1, 1e-5),
    ("_native_batch_norm_legit.no_stats", IMAGE, *CHANNELS[:2], True, 0.1, 1e-5),
    ("_weight_norm_interface_backward", IMAGE.sin(), IMAGE, normal(1, 1, 1, 5), normal(1, 1, 1, 5).abs(), 3),
    ("_scaled_dot_product_flash_attention_for_cpu", *HEADS),
    (
        "_scaled_dot_product_flash_attention_for_cpu_backward",
        HEADS[0].sin(),
        *HEADS[:3],
        *ATTENDED,
        *HEADS[3:],
    ),
    ("_grouped_mm", LEFT, normal(3, 12, 16), ENDS),
    ("_grouped_mm", normal(3, 4, 12), RIGHT, ENDS * 2),
    ("_grouped_mm", LEFT, RIGHT, ENDS + 4),
    ("_assert_async", torch.tensor(True)),
    ("_assert_async.msg", torch.tensor([2]), "it holds"),
    ("_assert_tensor_metadata", A, [5, 7]),
    ("_c10d_functional::wait_tensor", A),
]
SIZE_FUNCTIONS = {
    name: getattr(operator, name)
    for name in ["add", "sub", "mul", "truediv", "floordiv", "mod", "eq", "ne", "ge", "gt", "le", "lt"]
}
SIZE_FUNCTIONS |= {"sym_max": torch.sym_max, "sym_min": torch.sym_min}


def value(name, tensor):
    return {"name": name, "type": f"{ELEMENTS[tensor.dtype]}[{','.join(map(str, tensor.shape))}]"}


def entry(name, operands, results, attrs=None):
    return {"op": str(name), "in": operands, "out": results, "attrs": attrs or {}, "facts": {"pure": True}}


def write(path, inputs, ops, outputs):
    path.write_text(
        json.dumps({"format": "graphopt", "version": 1, "inputs": inputs, "ops": ops, "outputs": outputs})
    )
    return path


def run(tool, inputs, ops, outputs, device="--device=cpu"):
    path = write(tool.folder / "in.json", [value(*item) for item in inputs.items()], ops, outputs)
    save_file(inputs, tool.folder / "inputs")
    tool("run", path, device, "--inputs=inputs", "--save=results", "--poison")
    results = load_file(tool.folder / "results")
    return [results[f"output:{name}"] for name in outputs]


def number_as_tensor(name):
    """The ops that turn the number `name` into the output `out`."""
    return [entry("aten.scalar_tensor.default", [name], [value("out", normal())], {"s": {}})]


@pytest.fixture(scope="module")
def calls():
    by_op = sampled_calls(most_samples=6, most_calls=30)
    for name, *arguments in CASES:
        by_op.setdefault(find_op(name), []).append(Call.make(find_op(name), *arguments))
    scaled = Call.make(aten.scatter.value_reduce, A, 0, I, 2.0, reduce="multiply")
    by_op.setdefault(scaled.op, []).append(scaled)
    return by_op


def test_lowerings_agree_with_pytorch(tool, device, calls):
    """A form of an op may be refused, but no result may be wrong."""
    failing = {}
    for op in filter(has_lowering, calls):
        failing[op] = [fault for fault in faults(calls[op], tool.folder, device) if fault]
        assert len(failing[op]) < len(calls[op]), failing[op]
    assert {
        op: found for op in failing if (found := [f for f in failing[op] if "has no kernel" not in f])
    } == {}
    passing = [op for op in core_ops() if failing.get(op) == []]
    assert len(passing) >= 0.95 * len(core_ops())


def test_draws_stay_below_their_bound_and_use_all_their_digits(tool, device):
    halves = entry(aten.rand.default, [], [{"name": "halves", "type": "bf16[10000]"}])
    wholes = entry(aten.randint.default, [], [{"name": "wholes", "type": "i64[100]"}], {"high": 2**40})
    halves, wholes = run(tool, {}, [halves, wholes], ["halves", "wholes"], device)
    assert 0.99 < halves.max() < 1
    assert 30 < (wholes % 2).sum() < 70


def test_a_wrong_result_is_noticed(tool):
    call = Call.make(aten.cumsum.default, I.T, 1)
    skewed = Call(aten.rand.default, {"size": [100, 100]}, [MANY.sigmoid()])
    wrong = Call(call.op, call.given, [call.expected[0] + 1])
    assert [fault is None for fault in faults([call, wrong, skewed], tool.folder)] == [True, False, False]


def test_an_assertion_on_data_ends_the_step(tool):
    (fault,) = faults([Call(aten._assert_async.default, {"self": torch.tensor(False)}, [])], tool.folder)
    assert "aten._assert_async.default" in fault


def test_log_softmax_loses_no_digits_to_large_scores(tool, device):
    scores = A + 4096
    op = entry(aten._log_softmax.default, ["x"], [value("y", A)], {"dim": 1, "half_to_float": False})
    found = run(tool, {"x": scores}, [op], ["y"], device)[0]
    torch.testing.assert_close(found, scores.log_softmax(1), atol=1e-6, rtol=0)


@pytest.mark.parametrize("name", SIZE_FUNCTIONS)
def test_arithmetic_on_sizes_agrees_with_python(tool, name):
    for arguments in ([-7, 2], [2, 2], [9, 4]):
        ops = [
            entry(f"sym.{name}", [], [{"name": "n", "type": "opaque"}], {"args": arguments}),
            *number_as_tensor("n"),
        ]
        assert run(tool, {}, ops, ["out"])[0].item() == SIZE_FUNCTIONS[name](*arguments)


def test_an_assertion_on_sizes_fails_as_in_pytorch(tool):
    def program(size):
        holds = entry("sym.gt", [], [{"name": "holds", "type": "opaque"}], {"args": [size, 4]})
        check = entry(aten._assert_scalar.default, ["holds"], [], {"self": {}, "assert_msg": "too short"})
        return write(tool.folder / "in.json", [], [holds, check], [])

    aten._assert_scalar(True, "too short")
    tool("run", program(5), "--device=cpu")
    with pytest.raises(RuntimeError, match="too short"):
        aten._assert_scalar(False, "too short")
    assert "too short" in tool("run", program(4), "--device=cpu", status=2).stderr


def test_every_op_with_a_lowering_has_a_case(tool, calls):
    """The fused ops of cards are judged in tests/standin, and collectives and graphopt's own ops with DGC."""
    unjudged = {
        str(op) for op in all_ops() if has_lowering(op) and op not in calls and op.namespace == "aten"
    }
    attention = [f"_scaled_dot_product_{kind}_attention" for kind in ("flash", "efficient", "cudnn")]
    elsewhere = [
        *attention,
        *(f"{name}_backward" for name in [*attention, "_fused_rms_norm"]),
        "_assert_scalar",
    ]
    assert unjudged == {f"aten.{name}.default" for name in elsewhere}
    assert {name for name in tool.json("--list-ops") if name.startswith("sym.")} == {
        f"sym.{name}" for name in SIZE_FUNCTIONS
    }


def test_a_result_aliases_an_operand_exactly_where_its_schema_says(tool):
    """Each op declares only that it is pure. A result that aliases an input takes no memory."""
    # These return an operand's storage without saying so in their schemas.
    undeclared = ("aten._unsafe_view.", "aten.unsafe_split", "aten.unsafe_chunk.", "aten.fbgemm_linear_fp16")
    aliasing, fresh = [], []
    for op in all_ops():
        operands = [
            f"x{i}" for i, argument in enumerate(op._schema.arguments) if "Tensor" in str(argument.type)
        ]
        returns = op._schema.returns
        if op.namespace != "aten" or "._test_" in str(op) or str(op).startswith(undeclared):
            continue
        if operands and returns and all(str(item.type) in ("Tensor", "List[Tensor]") for item in returns):
            call = entry(op, operands, [value(f"{op}/{i}", ROW) for i in range(len(returns))])
            if all(item.alias_info for item in returns):
                aliasing.append(call)
            elif len(returns) == 1:
                fresh.append(call)

    def wrong(calls, bytes_each):
        """Bisects for the ops whose results do not take that much."""
        outputs = [result["name"] for call in calls for result in call["out"]]
        path = write(tool.folder / "in.json", [value(f"x{i}", ROW) for i in range(40)], calls, outputs)
        if tool.json("stats", path)["peak_bytes"] == bytes_each * len(calls):
            return []
        half = len(calls) // 2
        return wrong(calls[:half], bytes_each) + wrong(calls[half:], bytes_each) if half else [calls[0]["op"]]

    assert min(len(aliasing), len(fresh)) > 1000
    assert wrong(aliasing, 0) == []
    assert wrong(fresh, ROW.nbytes) == []
