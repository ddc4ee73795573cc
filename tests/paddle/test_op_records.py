"""The lowerings of Paddle's ops, held to stock Paddle.

An op with a lowering needs a case that calls it. A gradient op is reached through its forward op's case, and
an op that works in place shares the record of the one that does not.
"""

import json
import re
from pathlib import Path

import numpy as np
import paddle
import pytest
from paddle.base.core import serialize_pir_program
from paddle.nn import functional as fn
from safetensors.numpy import load_file, save_file

M, IMAGE = (5, 7), (2, 4, 6, 5)
ops = paddle._C_ops


def positions(x, limit):
    x = x * 1
    x.stop_gradient = True
    return paddle.clip(paddle.abs(x) * limit / 2, 0, limit - 1).astype("int64")


def batch_norm(x, weight, bias):
    norm = ops.batch_norm if paddle.in_dynamic_mode() else ops.batch_norm_
    return norm(x, paddle.zeros([4]), paddle.ones([4]), weight, bias, False, 0.9, 1e-5, "NCHW", False, False)[
        0
    ]


def optimizer_step(name):
    def step(w, g):
        rate, first, second = paddle.full([1], 0.1), g * 0.5, g * g
        if name == "sgd":
            return ops.sgd_(w * 1, rate, g, None, False)[0]
        if name == "momentum":
            return ops.momentum_(w * 1, g, first, rate, None, 0.9, True, "l2_decay", 0.1, False, 1.0)[0]
        state = (
            w * 1,
            g,
            rate,
            first,
            second,
            None,
            paddle.full([1], 0.81),
            paddle.full([1], 0.98),
            None,
            None,
        )
        decay = (1.0, 0.1, True) if name == "adamw" else ()
        return getattr(ops, f"{name}_")(*state, 0.9, 0.99, 1e-3, *decay, False, 1000, False, False, False)[0]

    return step


# Each is a function, and the shapes of its random arguments. These are also differentiated.
WITH_GRADIENTS = {
    "arithmetic": (lambda a, b: (a + b) * b - b, M, (7,)),
    "activations": (lambda a: fn.relu(a) + paddle.tanh(a) + fn.sigmoid(a) + fn.gelu(a) + fn.gelu(a, True), M),
    "scale": (lambda a: paddle.scale(a, 2.5, 1, bias_after_scale=False), M),
    "shapes": (lambda a: a.reshape([7, 1, 5]).squeeze(1).unsqueeze(0).transpose([2, 0, 1]).flatten(1), M),
    "reductions": (lambda a: a.sum(1) + a.mean([1, 3], keepdim=True).sum() / 9, IMAGE),
    "matmul": (lambda a, b: paddle.matmul(a, b, transpose_y=True), (3, *M), (4, 7)),
    "conv": (lambda a, w: fn.conv2d(a, w, stride=2, padding=1), IMAGE, (3, 4, 3, 2)),
    "depthwise": (
        lambda a, w: ops.depthwise_conv2d(a, w, [1, 1], [1, 1], "EXPLICIT", 4, [1, 1], "NCHW"),
        IMAGE,
        (4, 1, 3, 3),
    ),
    "pool": (lambda a: fn.max_pool2d(a, 2) + fn.avg_pool2d(a, 2), IMAGE),
    "batch_norm": (batch_norm, IMAGE, (4,), (4,)),
    "layer_norm": (lambda a, w, b: fn.layer_norm(a, 7, w, b), M, (7,), (7,)),
    "softmax": (lambda a: fn.softmax(a, 0), M),
    "cross_entropy": (lambda a: fn.cross_entropy(a, positions(a.sum(1), 7), reduction="none"), M),
    "dropout": (lambda a: fn.dropout(a, 0.25, training=False, mode="downscale_in_infer"), M),
    "embedding": (lambda w: fn.embedding(positions(w, 5), w, padding_idx=2), M),
}
FORWARD_ONLY = {
    "unary": (
        lambda a: paddle.sqrt(paddle.abs(a)) * paddle.sign(a) + paddle.exp(a) + paddle.clip(a, -0.5, 0.2),
        M,
    ),
    "binary": (lambda a, b: paddle.where(a >= b, paddle.maximum(a, -b), a / b), M, M),
    "add_n": (lambda a, b: paddle.add_n([a, b, paddle.full_like(a, 3)]), M, M),
    "in_place": (lambda a, b: ops.relu_(ops.add_(a * 1, b)), M, M),
    "assign": (lambda a, b: ops.assign_out_(a, b * 1), M, M),
    "shape": (lambda a: paddle.shape(a).astype("float32") + paddle.randint(3, 4, [2]).astype("float32"), M),
    "slice": (lambda a: paddle.concat([paddle.slice(a, [1], [1], [-2]), a], 1), M),
    "split": (lambda a: paddle.split(a, [1, 3], 1)[1] + paddle.split(a, 4, 1)[2], IMAGE),
    "gather": (lambda a, b: paddle.gather(a, positions(b, 7), 1), M, (9,)),
    "scatter": (lambda a, b: paddle.scatter(a, paddle.topk(a, 3)[1], b), (9,), (3,)),
    "norms": (lambda a: ops.clip_by_norm(a, 0.5) * ops.squared_l2_norm(a), M),
    **{name: (optimizer_step(name), M, M) for name in ("sgd", "momentum", "adam", "adamw")},
}
CASES = WITH_GRADIENTS | FORWARD_ONLY


def build(name, path):
    function, *shapes = CASES[name]
    program = paddle.static.Program()
    paddle.enable_static()
    try:
        with paddle.static.program_guard(program):
            arguments = [paddle.static.data(f"x{i}", shape) for i, shape in enumerate(shapes)]
            for argument in arguments:
                argument.stop_gradient = name not in WITH_GRADIENTS
            results = [function(*arguments)]
            if name in WITH_GRADIENTS:
                results += paddle.static.gradients(fn.sigmoid(results[0]), arguments)
            for i, result in enumerate(results):
                ops.fetch(result, f"y{i}", i)
    finally:
        paddle.disable_static()
    serialize_pir_program(program, str(path))


@pytest.mark.parametrize("name", CASES)
def test_a_lowering_agrees_with_paddle(tool, device, name):
    function, *shapes = CASES[name]
    build(name, tool.folder / "in.json")
    random = np.random.default_rng(0)
    inputs = {f"x{i}": random.normal(size=shape).astype(np.float32) for i, shape in enumerate(shapes)}
    save_file(inputs, tool.folder / "inputs")
    arguments = [
        paddle.to_tensor(array, stop_gradient=name not in WITH_GRADIENTS) for array in inputs.values()
    ]
    expected = [function(*arguments)]
    if name in WITH_GRADIENTS:
        expected += paddle.grad(fn.sigmoid(expected[0]), arguments)
    tool("run", "in.json", device, "--inputs=inputs", "--save=results", "--poison")
    results = load_file(tool.folder / "results")
    for i, want in enumerate(expected):
        np.testing.assert_allclose(
            results[f"output:y{i}"], want.numpy(), rtol=1e-4, atol=1e-5 * want.abs().max().item()
        )


def test_every_op_with_a_lowering_has_a_case(tool):
    path = tool.folder / "in.json"
    judged = set()
    for name in CASES:
        build(name, path)
        judged |= {op["op"].rstrip("_") for op in tool.ops(path)}
    table = Path(__file__).parents[2] / "lib/frameworks/paddle/op_table.inc"
    names = re.findall(r'^\{"(\w+)", Effect::(?!Input|Output)', table.read_text(), re.MULTILINE)
    # A refusal lists each op that has no lowering by its name alone. The first op ensures a refusal.
    document = json.loads(path.read_text())
    document["program"]["regions"][0]["blocks"][0]["ops"] = [
        {"#": f"1.{name}"} for name in ["unknown", *names]
    ]
    path.write_text(json.dumps(document))
    refusal = tool("run", path, "--device=cpu", status=4).stderr
    lowered = {f"pd_op.{name}" for name in names} - {line.strip() for line in refusal.splitlines()}
    assert "pd_op.matmul_grad" in lowered
    assert {name.rstrip("_") for name in lowered} - judged == set()
