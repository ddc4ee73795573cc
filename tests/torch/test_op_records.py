"""The records of ATen ops, held to PyTorch's schemas and kernels.

An op with a lowering needs a line in CASES: its arguments, with any keywords last as a dict.
"""

import json
import operator

import pytest
import torch
from safetensors.torch import load_file, save_file

from graphopt.torch._names import _SCALAR

aten = torch.ops.aten
ELEMENTS = {torch.float32: "f32", torch.int64: "i64", torch.bool: "bool"}
GENERATOR = torch.Generator().manual_seed(0)


def normal(*shape):
    return torch.randn(shape, generator=GENERATOR)


def integers(limit, *shape):
    return torch.randint(limit, shape, generator=GENERATOR)


A, B, ROW, IMAGE, FILTER = normal(5, 7), normal(5, 7), normal(7), normal(2, 4, 6, 5), normal(3, 4, 3, 2)
I, J, LABELS = integers(5, 5, 7), integers(5, 5, 7), integers(7, 5)  # noqa: E741
CHANNELS = (normal(4), normal(4), normal(4), normal(4).abs())  # weight, bias, mean and variance
WINDOW = ([2, 1], [1, 0], [1, 1], False, [0, 0], 1)
POOLED, POSITIONS = aten.max_pool2d_with_indices(IMAGE, [2, 2])
HEADS = (normal(2, 3, 6, 4), normal(2, 3, 6, 4), normal(2, 3, 6, 4))
ATTENDED = aten._scaled_dot_product_flash_attention_for_cpu(*HEADS)
NORMED = aten.native_layer_norm(A, [7], ROW, ROW, 1e-5)
BATCH = aten._native_batch_norm_legit_functional(IMAGE, *CHANNELS, True, 0.1, 1e-5)


def each(names, *arguments):
    return dict.fromkeys(names.split(), arguments)


def overloads(names, a, b, number):
    tensors = {f"{name}{end}.Tensor": (a, b) for name in names.split() for end in ("", "_")}
    return tensors | {name.replace(".Tensor", ".Scalar"): (a, number) for name in tensors}


CASES = {
    **each("abs exp erf sin cos neg reciprocal relu tanh sigmoid silu gelu clone lift_fresh_copy", A),
    **each("sqrt log rsqrt", A.abs()),
    **each("maximum minimum copy copy_ tanh_backward sigmoid_backward silu_backward gelu_backward", A, B),
    **overloads("add sub mul div", A, B, 2.5),
    **overloads("eq ne lt le gt ge bitwise_and bitwise_or", I, J, 3),
    **each("rsub.Scalar pow.Tensor_Scalar full_like fill.Scalar", A, 3.0),
    **each("ones_like zeros_like empty_like rand_like", normal(100, 100)),
    **each("ones zeros empty.memory_format rand", [100, 100]),
    **each("new_ones new_zeros new_empty view _unsafe_view reshape", A, [7, 5]),
    **each("alias detach t squeeze sum mean linalg_vector_norm unbind.int", A),
    **each("unsqueeze squeeze.dim cumsum sym_size.int", normal(5, 1, 7), 1),
    **each("squeeze.dims sum.dim_IntList mean.dim", normal(5, 1, 7), [1, 2]),
    **each("_softmax _log_softmax", A, 0, False),
    **each("_softmax_backward_data _log_softmax_backward_data", A, B, 1, torch.float32),
    **each("index.Tensor _unsafe_index.Tensor", A, [None, LABELS]),
    "logical_not": (I,),
    "_to_copy": (A * 9, {"dtype": torch.int64}),
    "threshold_backward": (A, B, 0.5),
    "where.self": (A > 0, A, B),
    "masked_fill.Scalar": (A, B > 0, -torch.inf),
    "full": ([2, 3], 1.5),
    "new_full": (A, [2, 3], 1.5),
    "new_empty_strided": (A, [2, 3], [3, 1]),
    "scalar_tensor": (1.5,),
    "fill.Tensor": (A, normal()),
    "arange": (9,),
    "arange.start": (2, 9),
    "arange.start_step": (2, 9, 3),
    "native_dropout": (A, 0.5, False),
    "native_dropout_backward": (A, B > 0, 2.0),
    "expand": (ROW, [3, 7]),
    "transpose.int": (IMAGE, 1, -1),
    "permute": (IMAGE, [2, 0, 3, 1]),
    "slice.Tensor": (A, 1, 1, -1, 2),
    "select.int": (A, 1, -2),
    "split.Tensor": (A, 3, 1),
    "tensor_split.sections": (A, 3, 1),
    "empty_permuted": ([2, 3], [1, 0]),
    "split_with_sizes": (A, [1, 4]),
    "_local_scalar_dense": (normal(),),
    "_assert_tensor_metadata": (A, [5, 7]),
    "embedding": (A, I),
    "embedding_dense_backward": (A.T.contiguous(), I[0], 5, 2, False),
    "gather": (A, 0, I),
    "index_select": (A, 1, LABELS),
    "scatter.src": (A, 1, LABELS[:, None].contiguous(), B),
    "scatter_add": (A, 0, I, B),
    "topk": (ROW, 3),
    "constant_pad_nd": (A, [1, -2], 0.5),
    "nll_loss_forward": (A, LABELS, None, 1, -100),
    "nll_loss_backward": (normal(), A, LABELS, None, 1, -100, torch.tensor(5.0)),
    "cat": ([A, B], 1),
    "slice_scatter": (A, normal(5, 3), 1, 1, 7, 2),
    "slice_backward": (normal(5, 3), [5, 7], 1, 1, 7, 2),
    "select_scatter": (A, ROW, 0, -1),
    "select_backward": (ROW, [5, 7], 0, 2),
    "mm": (A, normal(7, 3)),
    "bmm": (normal(2, 5, 7), normal(2, 7, 3)),
    "addmm": (normal(3), A, normal(7, 3), {"beta": 0.5, "alpha": 2}),
    "addmm.out": (normal(3), A, normal(7, 3), {"beta": 0.5, "alpha": 2, "out": normal(5, 3)}),
    "convolution": (IMAGE, FILTER, normal(3), *WINDOW),
    "convolution_backward": (normal(2, 3, 3, 4), IMAGE, FILTER, [3], *WINDOW, [True] * 3),
    "max_pool2d_with_indices": (IMAGE, [2, 2]),
    "max_pool2d_with_indices_backward": (POOLED, IMAGE, [2, 2], [2, 2], [0, 0], [1, 1], False, POSITIONS),
    "_scaled_dot_product_flash_attention_for_cpu": HEADS,
    "_scaled_dot_product_flash_attention_for_cpu_backward": (
        normal(2, 3, 6, 4),
        *HEADS,
        *ATTENDED,
        0.0,
        False,
    ),
    "_safe_softmax": (A, 1),
    "native_layer_norm": (A, [7], ROW, ROW, 1e-5),
    "native_layer_norm_backward": (B, A, [7], *NORMED[1:], ROW, ROW, [True] * 3),
    "_native_batch_norm_legit_functional": (IMAGE, *CHANNELS, True, 0.1, 1e-5),
    "_native_batch_norm_legit_no_training": (IMAGE, *CHANNELS, 0.1, 1e-5),
    "native_batch_norm_backward": (
        IMAGE.sin(),
        IMAGE,
        CHANNELS[0],
        *CHANNELS[2:],
        *BATCH[1:3],
        True,
        1e-5,
        [True] * 3,
    ),
    "_c10d_functional::wait_tensor": (A,),
}
SIZE_FUNCTIONS = {
    name: getattr(operator, name)
    for name in ["add", "sub", "mul", "truediv", "floordiv", "mod", "eq", "ne", "ge", "gt", "le", "lt"]
}
SIZE_FUNCTIONS |= {"sym_max": torch.sym_max, "sym_min": torch.sym_min}


def find_op(name):
    namespace, _, name = name.rpartition("::")
    packet, _, overload = name.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace or "aten"), packet), overload or "default")


def all_ops():
    names = torch._C._dispatch_get_all_op_names()
    return [find_op(name) for name in sorted(names) if name.startswith(("aten::", "_c10d_functional::"))]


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


@pytest.mark.parametrize("name", CASES)
def test_a_lowering_agrees_with_pytorch(tool, device, name):
    op, arguments = find_op(name), list(CASES[name])
    keywords = arguments.pop() if isinstance(arguments[-1], dict) else {}
    given = (
        dict(zip((argument.name for argument in op._schema.arguments), arguments, strict=False)) | keywords
    )
    inputs, operands, attrs = {}, [], {}

    def encode(item):
        if isinstance(item, torch.Tensor):
            operands.append(f"x{len(inputs)}")
            inputs[operands[-1]] = item.contiguous().clone()
            return {}
        if isinstance(item, torch.dtype) or item == -torch.inf:
            return {"float" if item == -torch.inf else "dtype": str(item).removeprefix("torch.")}
        return list(map(encode, item)) if isinstance(item, list) else item

    for key, item in given.items():
        is_tensor = str(next(a.type for a in op._schema.arguments if a.name == key)) in (
            "Tensor",
            "Optional[Tensor]",
        )
        if is_tensor and item is None:
            operands.append(None)
        elif is_tensor:
            encode(item)
        else:
            attrs[key] = encode(item)

    result = op(
        **{key: item.clone() if isinstance(item, torch.Tensor) else item for key, item in given.items()}
    )
    if isinstance(result, int | float):
        ops = [entry(op, operands, [{"name": "n", "type": "opaque"}], attrs), *number_as_tensor("n")]
        assert run(tool, inputs, ops, ["out"], device)[0].item() == result
        return
    expected = [] if result is None else [result] if isinstance(result, torch.Tensor) else list(result)
    results = [value(f"y{i}", tensor) for i, tensor in enumerate(expected)]
    found = run(
        tool, inputs, [entry(op, operands, results, attrs)], [item["name"] for item in results], device
    )
    for own, want in zip(found, expected, strict=True):
        if "empty" in name:  # whose contents are unspecified
            assert (own.shape, own.dtype) == (want.shape, want.dtype)
        elif "rand" in name:  # another generator, so the distributions are compared
            torch.testing.assert_close(
                own.flatten().sort().values, want.flatten().sort().values, atol=0.05, rtol=0
            )
        else:
            torch.testing.assert_close(own, want, atol=1e-5, rtol=1e-5)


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


def test_every_op_with_a_lowering_has_a_case(tool):
    """graphopt's own ops are judged by the optimizers' and DGC's tests in test_runtime.py."""
    names = {str(op) for op in all_ops()} | _SCALAR.keys()
    # A refusal lists each op that has no lowering by its name alone. The first op ensures a refusal.
    ops = [{"op": name} for name in ["acme.unknown", *sorted(names)]]
    refusal = tool("run", write(tool.folder / "in.json", [], ops, []), "--device=cpu", status=4).stderr
    lowered = names - {line.strip() for line in refusal.splitlines()}
    judged = {str(find_op(name)) for name in CASES} | {f"sym.{name}" for name in SIZE_FUNCTIONS}
    assert lowered ^ judged == {"aten._assert_scalar.default"}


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
