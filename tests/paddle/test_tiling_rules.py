"""Each tiling rule, held to Paddle: an op and its gradient op, whole beside tiled, in float64.

An op that docs/tiling.md lists needs a line in CASES: a function, and its tensors.
"""

import numpy as np
import paddle
import pytest
from paddle import _C_ops as ops
from paddle.nn import functional as F

import graphopt.paddle
from graphopt.paddle._modes import static_mode
from manual import tileable_ops

RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.standard_normal(shape)


def each(names, *tensors):
    return [(name, getattr(ops, name), tensors) for name in names.split()]


def case(name, function, *tensors):
    return name, function, tensors


# Axes of one length let a rule that confuses them go through to the numbers.
A, B, ROW, COLUMN, CUBE, IMAGE = (
    normal(7, 7),
    normal(7, 7),
    normal(7),
    normal(7, 1),
    normal(7, 7, 7),
    normal(4, 4, 4, 4),
)
I, J = RANDOM.integers(7, size=(2, 7, 7))  # noqa: E741
CASES = [
    *each("abs assign cos erf exp hardswish relu sigmoid sign silu sin square swish tanh", A),
    *each("log log1p rsqrt sqrt", np.abs(A)),
    *each("add subtract multiply divide maximum minimum", CUBE, COLUMN),
    *each("add multiply", ROW, COLUMN),
    case("elementwise_pow", lambda x, y: ops.elementwise_pow(x + 2, y), CUBE, COLUMN),
    *each(
        "equal not_equal greater_equal greater_than less_equal less_than bitwise_and bitwise_or bitwise_xor",
        I,
        J,
    ),
    *each("logical_and logical_or logical_xor", I > 3, J > 3),
    *each("logical_not", I > 3),
    *each("where", I > 3, A, B),
    *(case("matmul", lambda x, y, t=t: paddle.matmul(x, y, t, not t), CUBE, A) for t in (False, True)),
    *(case("linear_v2", lambda x, w, b, t=t: ops.linear_v2(x, w, b, t), CUBE, A, ROW) for t in (False, True)),
    *(case(name, lambda x, name=name: getattr(F, name)(x), A) for name in ("gelu", "leaky_relu", "softplus")),
    *(case(name, lambda x, name=name: getattr(F, name)(x, 1), CUBE) for name in ("softmax", "log_softmax")),
    *(
        case(name, lambda x, name=name, keeps=keeps: getattr(paddle, name)(x, 1, keepdim=keeps), CUBE)
        for name in ("sum", "mean", "max", "logsumexp")
        for keeps in (False, True)
    ),
    case("add_n", lambda x, y: paddle.add_n([x, y]), A, B),
    case("cast", lambda x: (9 * x).astype("int64"), A),
    case("clip", lambda x: x.clip(-0.5, 0.5), A),
    case("concat", lambda x, y: paddle.concat([x, y], 1), CUBE, np.sin(CUBE)),
    case("conv2d", lambda x, w: F.conv2d(x, w, padding=1), IMAGE, normal(4, 4, 3, 3)),
    case(
        "cross_entropy_with_softmax",
        lambda x, y: ops.cross_entropy_with_softmax(x, y, False, True, True, 3, -1)[1],
        CUBE,
        I[..., None],
    ),
    case(
        "depthwise_conv2d",
        lambda x, w: ops.depthwise_conv2d(x, w, [1, 1], [1, 1], "EXPLICIT", 4, [1, 1], "NCHW"),
        IMAGE,
        normal(4, 1, 3, 3),
    ),
    case("embedding", F.embedding, I, A),
    case("flatten", lambda x: x.flatten(0, 1), CUBE),
    case("full", lambda x: x * paddle.full([7, 7], 1.5, "float64"), A),
    case("full_like", lambda x: x * paddle.full_like(x, 1.5), A),
    case("full_with_tensor", lambda x: x * paddle.full([paddle.shape(x)[0], 7], 1.5, "float64"), A),
    case("layer_norm", lambda x, w, b: F.layer_norm(x, [7], w, b), CUBE, ROW, np.sin(ROW)),
    case("matmul", paddle.matmul, A, CUBE),
    case("pool2d", lambda x: F.max_pool2d(x, 2), IMAGE),
    case("pow", lambda x: ops.pow(x, 3.0), A),
    case("reshape", lambda x: x.reshape([0, -1]), CUBE),
    case("reshape", lambda x: x.reshape([7, 7, 7]), normal(49, 7)),
    case("scale", lambda x: 2 * x + 1, A),
    case("slice", lambda x: x[:, 1:-2], normal(4, 29)),
    case("slice", lambda x: x[:, 2], CUBE),
    case("squeeze", lambda x: x.squeeze(1), normal(4, 1, 4)),
    case("take_along_axis", lambda x, i: ops.take_along_axis(x, i, 0), A, I),
    case("transpose", lambda x: x.transpose([2, 0, 1]), CUBE),
    case("unsqueeze", lambda x: x.unsqueeze(1), A),
]


def save(prefix, function, tensors, shapes=None, first_trained=0):
    """The op between ops that can always be cut, with its gradients."""
    main = paddle.static.Program()
    with static_mode(), paddle.static.program_guard(main, paddle.static.Program()):
        shapes = shapes or [tensor.shape for tensor in tensors]
        fed = [paddle.static.data(f"x{i}", shapes[i], tensor.dtype) for i, tensor in enumerate(tensors)]
        floats = [value for value in fed[first_trained:] if value.dtype == paddle.float64]
        for value in floats:
            value.stop_gradient = False
        result = function(
            *(value.sin() if value.dtype == paddle.float64 else ops.assign(value) for value in fed)
        )
        results = [result.astype("float64").sin()]
        if result.dtype == paddle.float64 and floats:
            results += [g for g in paddle.static.gradients(results[0].sum(), floats) if g is not None]
    return graphopt.paddle.save_program(prefix, main, {f"y{i}": value for i, value in enumerate(results)})


@pytest.mark.parametrize(("name", "function", "tensors"), CASES, ids=[name for name, _, _ in CASES])
def test_tiles_join_to_what_paddle_gives_for_the_whole(tool, name, function, tensors):
    source = save(tool.folder / "step", function, tensors)
    feed = {f"x{i}": tensor for i, tensor in enumerate(tensors)}
    expected = graphopt.paddle.load(source, {}).step(feed)
    whole = tool.ops(source)
    uncut = {
        (op["op"], str(op["out"])) for op in whole if op["op"] in (f"pd_op.{name}", f"pd_op.{name}_grad")
    }
    assert uncut
    seen = set()
    for value in (value for op in whole if op["phase"] == "forward" and op["in"] for value in op["out"]):
        for axis in range(value["type"].count(",") + 1 if "[]" not in value["type"] else 0):
            done = tool(
                f"--passes=tile{{values={value['name']} axis={axis} count=3}}",
                source,
                "out.json",
                status=(0, 2),
            )
            assert done.returncode == 0 or "cannot be tiled" in done.stderr or "no tensor" in done.stderr
            if done.returncode == 2 or (text := (tool.folder / "out.json").read_text()) in seen:
                continue
            seen.add(text)
            found = graphopt.paddle.load(tool.folder / "out.json", {}).step(feed)
            for key, array in expected.items():
                np.testing.assert_allclose(found[key], array, rtol=1e-12, atol=1e-12)
            uncut &= {(op["op"], str(op["out"])) for op in tool.ops()}
    # These gradient ops return a tuple, or read no tile: the gradient of a sum of everything is a constant.
    assert {op for op, _ in uncut} <= {
        "pd_op.concat_grad",
        "pd_op.sum",
        "pd_op.sum_grad",
        "pd_op.full",
        "pd_op.full_like",
        "pd_op.full_with_tensor",
    }
    assert not any(op == f"pd_op.{name}" and "," in results for op, results in uncut if "f64[7,7" in results)


# The operands whose first axis is the batch, where that is not the first alone.
BATCHED = {"add_n": 2, "concat": 2, "cross_entropy_with_softmax": 2, "where": 3}
WITH_BATCH = [
    (name, function, tensors)
    for name, function, tensors in CASES
    if name not in ("full", "take_along_axis")
    and tensors[0].shape not in ((7,), (49, 7))
    and function is not paddle.matmul
]


@pytest.mark.parametrize(("name", "function", "tensors"), WITH_BATCH, ids=[each[0] for each in WITH_BATCH])
@pytest.mark.parametrize("first_trained", [0, 1])
def test_an_open_batch_is_cut_at_any_size_even_into_empty_tiles(tool, name, function, tensors, first_trained):
    count = (
        2 if all(each.shape == (7, 7) and each.dtype != float for each in tensors) else BATCHED.get(name, 1)
    )
    shapes = [(-1, *each.shape[1:]) if i < count else each.shape for i, each in enumerate(tensors)]
    source = save(tool.folder / "step", function, tensors, shapes, first_trained)
    sines = [op["out"][0]["name"] for op in tool.ops(source) if op["op"] == "pd_op.sin"]
    (own, *_) = (op["out"][0]["name"] for op in tool.ops(source) if op["op"] == f"pd_op.{name}" and op["in"])
    value = {"full_like": sines[-1], "full_with_tensor": sines[-1], "flatten": sines[0]}.get(name, own)
    axis = 1 if name == "transpose" else 0
    tool.rewrite(f"tile{{values={value} axis={axis} count=3}}", source, "out.json", "--dim=batch=4")
    assert "pd_op.split" in [op["op"] for op in tool.ops()]
    whole, tiled = (graphopt.paddle.load(path, {}) for path in (source, tool.folder / "out.json"))
    for rows in (4, 2, 1):
        feed = {f"x{i}": each[:rows] if i < count else each for i, each in enumerate(tensors)}
        found = tiled.step(feed)
        for key, array in whole.step(feed).items():
            np.testing.assert_allclose(found[key], array, rtol=1e-12, atol=1e-12, strict=True)


def test_every_op_with_a_rule_has_a_case():
    assert set(tileable_ops("Paddle")) == {name for name, _, _ in CASES}
