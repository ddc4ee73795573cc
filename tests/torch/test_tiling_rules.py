"""Each tiling rule, held to PyTorch: the op on whole tensors beside its tiles, in float64, with uneven tiles.

An op that docs/tiling.md lists needs a line in CASES, as in test_op_records.py.
"""

import itertools
import json

import pytest
import torch
from torch import fx
from torch.fx.experimental.proxy_tensor import make_fx

from graphopt.torch._ir.devices import HOST, Devices
from graphopt.torch._ir.writer import ProgramWriter
from graphopt.torch._run.reader import ProgramReader
from manual import DOCS, tileable_ops
from op_samples import rows_of_ops_without_rule

aten = torch.ops.aten
GENERATOR = torch.Generator().manual_seed(0)
F64 = torch.float64


def normal(*shape):
    return torch.randn(shape, generator=GENERATOR, dtype=F64)


def integers(limit, *shape):
    return torch.randint(limit, shape, generator=GENERATOR)


def each(names, *arguments):
    return [(name, arguments) for name in names.split()]


# Axes of one length let a rule that confuses them go through to the numbers.
A, B, ROW, COLUMN, CUBE, LONG = (
    normal(7, 7),
    normal(7, 7),
    normal(7),
    normal(7, 1),
    normal(7, 7, 7),
    normal(4, 29),
)
UNIT, I, J, LABELS = A.sigmoid(), integers(7, 7, 7), integers(7, 7, 7), integers(7, 7)  # noqa: E741
IMAGE, FILTER = normal(4, 4, 4, 4), normal(4, 4, 3, 3)
WINDOW = ([1, 1], [1, 1], [1, 1], False, [0, 0], 1)
POOLED, POSITIONS = aten.max_pool2d_with_indices(IMAGE, [2, 2])
NORMED = aten.native_layer_norm(CUBE, [7], ROW, ROW, 1e-5)
FLASH = "_scaled_dot_product_flash_attention_for_cpu"


def attention(heads, shared, mask):
    tensors = (normal(4, heads, 4, 4), normal(4, shared, 4, 4), normal(4, shared, 4, 4))
    attended = getattr(aten, FLASH)(*tensors, attn_mask=mask)
    return [
        (FLASH, (*tensors, {"attn_mask": mask})),
        (f"{FLASH}_backward", (normal(4, heads, 4, 4), *tensors, *attended, 0.0, False, {"attn_mask": mask})),
    ]


def losses(reduction):
    gradient, labels = normal() if reduction else B, integers(4, 4, 4, 4)
    settings = {"mse_loss": (), "soft_margin_loss": (), "huber_loss": (0.5,), "smooth_l1_loss": (0.5,)}
    for name, rest in settings.items():
        yield name, (A, UNIT, reduction, *rest)
        yield f"{name}_backward", (gradient, A, UNIT, reduction, *rest)
    yield "binary_cross_entropy", (UNIT, B.sigmoid(), ROW, reduction)
    yield "binary_cross_entropy_backward", (gradient, UNIT, B.sigmoid(), ROW, reduction)
    yield "binary_cross_entropy_with_logits", (A, UNIT, COLUMN, ROW.exp(), reduction)
    rest = labels, normal(4).exp(), reduction, 3
    yield "nll_loss2d_forward", (IMAGE, *rest)
    yield "nll_loss2d_backward", (normal() if reduction else normal(4, 4, 4), IMAGE, *rest, normal().exp())


def with_overloads(names, a, b, number):
    return [
        case
        for name in names.split()
        for case in (*each(f"{name}.Tensor", a, b), (f"{name}.Scalar", (a, number)))
    ]


CASES = [
    *each(
        "abs alias atan ceil clone cos cosh detach elu erf erfc exp exp2 expm1 floor gelu "
        "hardsigmoid hardswish",
        A,
    ),
    *each(
        "hardtanh isinf isnan leaky_relu lift_fresh_copy log_sigmoid_forward mish nan_to_num neg "
        "reciprocal relu",
        A,
    ),
    *each("round sgn sigmoid sign silu sin sinh softplus t tan tanh sum ones_like zeros_like", A),
    *each("acos asin log log10 log1p log2 rsqrt sqrt", UNIT),
    *each("bitwise_not logical_not", I),
    *each("logical_and logical_or logical_xor bitwise_xor.Tensor", I, J),
    *each(
        "atan2 logaddexp maximum minimum pow.Tensor_Tensor xlogy.Tensor clamp.Tensor copy", UNIT, COLUMN.exp()
    ),
    *each(
        "gelu_backward hardsigmoid_backward hardswish_backward mish_backward sigmoid_backward "
        "silu_backward tanh_backward",
        A,
        B,
    ),
    *each("clamp clamp_max clamp_min rsub.Scalar pow.Tensor_Scalar full_like fill.Scalar", A, 2.0),
    *with_overloads("add sub mul div", A, ROW, 2.5),
    *with_overloads("eq ne lt le gt ge bitwise_and bitwise_or", I, J, 3),
    *each("add.Tensor mul.Tensor", COLUMN, ROW),
    *each("_softmax _log_softmax", CUBE, 1, False),
    *each("_softmax_backward_data _log_softmax_backward_data", CUBE, CUBE.sin(), 1, F64),
    *each("_safe_softmax cumsum unbind.int argmax argmin max.dim min.dim unsqueeze", CUBE, 1),
    *each("sum.dim_IntList mean.dim amax amin logsumexp var.correction", CUBE, [1]),
    *each("sum.dim_IntList mean.dim", CUBE, [0, -1], True),
    *each("view _unsafe_view reshape", CUBE, [49, -1]),
    *each("view", normal(49, 7), [7, 7, 7]),
    *each("new_ones new_zeros", A, [7, 7]),
    *each("ones zeros", [7, 7], {"dtype": F64}),
    *each("slice.Tensor", LONG, 1, 1, -2),
    *each("slice.Tensor", LONG, 1, 1, -2, 2),
    *each("slice_backward", LONG, [4, 32], 1, 2, -1, 1),
    *attention(4, 4, None),
    *attention(8, 4, normal(4, 1, 4, 4)),
    *(("nll_loss_forward", (A, LABELS, ROW.exp(), reduction, 3)) for reduction in (0, 1, 2)),
    *(
        ("nll_loss_backward", (gradient, A, LABELS, ROW.exp(), reduction, 3, normal().exp()))
        for reduction, gradient in enumerate((ROW, normal(), normal()))
    ),
    *(("addmm", (bias, A, B, {"beta": 0.5, "alpha": 2})) for bias in (ROW, COLUMN, B)),
    *each(
        "asinh celu erfinv atanh frac hardshrink i0 isneginf isposinf logit signbit sinc softshrink trunc",
        UNIT,
    ),
    *each("acosh digamma lgamma", 1 + UNIT),
    *each("copysign.Tensor fmax fmin fmod.Tensor hypot logaddexp2 logit_backward remainder.Tensor", A, UNIT),
    *each("fmod.Scalar remainder.Scalar", A, 0.3),
    *each("addcdiv addcmul", A, ROW, COLUMN),
    *each("hardshrink_backward softshrink_backward", A, B, 0.5),
    *each("all.dim any.dim", CUBE > 0, 1),
    *each("cummax cummin cumprod logcumsumexp prod.dim_int sort", CUBE, 1),
    *each("flip nansum std.correction std_mean.correction var_mean.correction", CUBE, [1]),
    *each("sort tril triu", CUBE),
    ("polygamma", (1, 1 + UNIT)),
    ("threshold", (A, 0.5, 2.0)),
    ("topk", (CUBE, 3)),
    ("topk", (CUBE, 7, 0)),
    *(case for reduction in (0, 1, 2) for case in losses(reduction)),
    ("_to_copy", (A * 9, {"dtype": torch.int64})),
    ("bmm", (CUBE, CUBE.sin())),
    ("cat", ([CUBE, CUBE.sin()], 1)),
    ("constant_pad_nd", (CUBE, [0, 0, 1, -1], 0.5)),
    ("constant_pad_nd", (CUBE, [1, 0])),
    ("convert_element_type", (A * 9, torch.int64)),
    ("convolution", (IMAGE, FILTER, normal(4), *WINDOW)),
    ("convolution_backward", (IMAGE.sin(), IMAGE, FILTER, [4], *WINDOW, [True] * 3)),
    ("elu_backward", (A, 1.0, 1.0, 1.0, False, B)),
    ("embedding", (A, I)),
    ("embedding_dense_backward", (CUBE, I, 7, 2, False)),
    ("expand", (COLUMN, [7, 7, 7])),
    ("full", ([7, 7], 1.5, {"dtype": F64})),
    ("gather", (A, 0, I)),
    ("hardtanh_backward", (A, B, -1.0, 1.0)),
    ("index_select", (CUBE, 1, LABELS)),
    ("leaky_relu_backward", (A, B, 0.1, False)),
    ("lerp.Scalar", (A, ROW, 0.3)),
    ("lerp.Tensor", (A, ROW, COLUMN)),
    ("linalg_vector_norm", (CUBE, 2, [1])),
    ("log_sigmoid_backward", (A, B, aten.log_sigmoid_forward(B)[1])),
    ("masked_fill.Scalar", (A, ROW > 0, 0.0)),
    ("masked_fill.Scalar", (A, B > 0, 2.0)),
    ("masked_fill.Tensor", (A, B > 0, normal())),
    ("max_pool2d_with_indices", (IMAGE, [2, 2])),
    ("max_pool2d_with_indices_backward", (POOLED, IMAGE, [2, 2], [2, 2], [0, 0], [1, 1], False, POSITIONS)),
    ("mean", (A,)),
    ("mm", (A, B)),
    ("native_dropout_backward", (A, B > 0, 2.0)),
    ("native_layer_norm", (CUBE, [7], ROW, ROW.sin(), 1e-5)),
    ("native_layer_norm_backward", (CUBE.sin(), CUBE, [7], *NORMED[1:], ROW, ROW, [True] * 3)),
    ("new_full", (A, [7, 7], 1.5)),
    ("permute", (CUBE, [2, 0, 1])),
    ("pow.Scalar", (2.0, A)),
    ("scalar_tensor", (1.5, {"dtype": F64})),
    ("scatter.src", (A, 1, I.argsort(1), B)),
    ("scatter.value", (A, 1, I, 2.0)),
    ("scatter_add", (A, 0, I, B)),
    ("select.int", (CUBE, 1, -2)),
    ("select_backward", (A, [7, 7, 7], 1, 2)),
    ("softplus_backward", (A, B, 1.0, 20.0)),
    ("split.Tensor", (CUBE, 3, 1)),
    ("split_with_sizes", (CUBE, [1, 6])),
    ("squeeze.dim", (normal(4, 1, 4), 1)),
    ("squeeze.dims", (normal(4, 1, 4), [1])),
    ("stack", ([A, B], 1)),
    ("tensor_split.sections", (CUBE, 2, 1)),
    ("threshold_backward", (A, B, 0.5)),
    ("transpose.int", (CUBE, 0, -1)),
    ("where.self", (COLUMN > 0, A, ROW)),
]


def packet_of(name):
    return getattr(aten, name, None) or getattr(torch.ops.prims, name)


class Step:
    """The op between two ops that can always be cut, so that any region around it takes it in."""

    def __init__(self, name, arguments, reads_inputs=False):
        self.reads_inputs = reads_inputs
        packet, _, overload = name.partition(".")
        self.op = getattr(packet_of(packet), overload or "default")
        self.keywords = arguments[-1] if isinstance(arguments[-1], dict) else {}
        self.arguments = arguments[:-1] if self.keywords else arguments
        self.tensors = [
            leaf for leaf in torch.utils._pytree.tree_leaves(arguments) if isinstance(leaf, torch.Tensor)
        ]

    def call(self, tensors):
        rest = iter(tensors)
        args, kwargs = torch.utils._pytree.tree_map_only(
            torch.Tensor, lambda _: next(rest), (self.arguments, self.keywords)
        )
        results = self.op(*args, **kwargs)
        results = [results] if isinstance(results, torch.Tensor) else list(results)
        return (
            results[:1]
            if self.op in (aten.nll_loss_forward.default, aten.nll_loss2d_forward.default) and args[3] == 0
            else results
        )

    def __call__(self, *tensors):
        results = self.call(tensors[:-1] if self.reads_inputs else list(map(copy_of, tensors[:-1])))
        return [
            copy_of(result * tensors[-1] if result.shape == A.shape and result.dtype == F64 else result)
            for result in results
        ]


def copy_of(tensor):
    return aten.add.Scalar(tensor, False if tensor.dtype == torch.bool else 0)


def write(function, tensors, path):
    graph = make_fx(function, tracing_mode="fake")(*tensors).graph
    writer = ProgramWriter(Devices(HOST), for_file=True)
    for number, node in enumerate(graph.find_nodes(op="placeholder")):
        writer.add_input(writer.value(f"x{number}", node.meta["val"], node), "data")
    writer.add_calls([node for node in graph.nodes if node.op == "call_function"], "forward")
    path.write_text(writer.text([writer.names[node] for node in graph.output_node().args[0]]))
    return writer


def execute(path, tensors, context):
    document = json.loads(path.read_text())
    graph = fx.Graph()
    nodes = {value["name"]: graph.placeholder(value["name"]) for value in document["inputs"]}
    ProgramReader(graph, nodes, context).add_ops(document["ops"])
    graph.output([nodes[name] for name in document["outputs"]])
    return fx.Interpreter(torch.nn.Module(), graph=graph).run(*tensors), document["ops"]


def assert_equal(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-12, rtol=1e-12)


@pytest.mark.parametrize(("name", "arguments"), CASES, ids=[name for name, _ in CASES])
@pytest.mark.parametrize("reads_inputs", [False, True], ids=["dense", "strided"])
def test_tiles_join_to_what_pytorch_gives_for_the_whole(tool, name, arguments, reads_inputs):
    step = Step(name, arguments, reads_inputs)
    position = 0 if reads_inputs else len(step.tensors)
    tensors, source, target = [*step.tensors, B.cos()], tool.folder / "in.json", tool.folder / "out.json"
    writer, expected = write(step, tensors, source), step(*tensors)
    whole, is_cut = (str(step.op), writer.ops[position]["out"]), False
    # Cuts start from the results of the op, from those of the ops before it, and from the op after it.
    for value in (value for op in writer.ops[: position + 2] for value in op["out"]):
        for axis in range(value["type"].count(",") + ("[]" not in value["type"])):
            done = tool(
                f"--passes=tile{{values={value['name']} axis={axis} count=3}}", source, target, status=(0, 2)
            )
            if done.returncode == 2:
                assert "cannot be tiled" in done.stderr
                continue
            found, ops = execute(target, tensors, writer.context)
            assert_equal(found, expected)
            is_cut |= not any((op["op"], op["out"]) == whole for op in ops)
    assert is_cut or name == "scalar_tensor" or reads_inputs


@pytest.mark.parametrize(("name", "arguments"), CASES, ids=[name for name, _ in CASES])
def test_a_scalar_moves_through_an_op_only_where_that_is_linear(tool, name, arguments):
    step = Step(name, arguments)
    floats = [number for number, tensor in enumerate(step.tensors) if tensor.dtype == F64]
    if not all(result.dtype == F64 for result in step.call(step.tensors)):
        floats = []
    tensors = [*step.tensors, torch.tensor(-1.75, dtype=F64)]
    for chosen in {*itertools.combinations(floats, 1), *itertools.combinations(floats, 2)}:

        def early(*given, chosen=chosen):
            return step.call(
                [
                    tensor * given[-1] if number in chosen else tensor
                    for number, tensor in enumerate(given[:-1])
                ]
            )

        def late(*given, early=early):
            return [result * given[-1] for result in early(*given[:-1], torch.full((), 1.0, dtype=F64))]

        write(early, tensors, tool.folder / "a.json")
        write(late, tensors, tool.folder / "b.json")
        if tool("verify", "a.json", "b.json", "--rounding-may-differ", status=(0, 1)).returncode == 0:
            assert_equal(late(*tensors), early(*tensors))
        else:
            assert name not in ("mm", "neg") or len(chosen) == 2


def test_the_manual_says_which_ops_lack_a_rule():
    assert "\n".join(rows_of_ops_without_rule()) in (DOCS / "coverage.md").read_text()


def test_every_op_with_a_rule_has_a_case():
    on_cards = {
        f"_scaled_dot_product_{kind}_attention{half}"
        for kind in ("flash", "efficient", "cudnn")
        for half in ("", "_backward")
    }
    assert set(tileable_ops("PyTorch")) == {name.partition(".")[0] for name, _ in CASES} | on_cards | {
        "gemm_4bit"
    }  # test_quantized.py
