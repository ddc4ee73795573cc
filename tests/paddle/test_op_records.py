"""The lowerings of Paddle's ops, held to stock Paddle.

An op with a lowering needs a case that calls it. A gradient op is reached through its forward op's case, and
an op that works in place shares the record of the one that does not.
"""

import numpy as np
import paddle
import pytest
from paddle.base.core import serialize_pir_program
from paddle.nn import functional as fn
from paddle.static import InputSpec
from safetensors.numpy import load_file, save_file

import graphopt.paddle
from paddle_op_cases import CASES, RANDOM, WITH_GRADIENTS, program_of
from pir import NewPir


def build(name, path):
    function, *shapes = CASES.get(name) or [RANDOM[name]]
    program = program_of(function, shapes, name in WITH_GRADIENTS, fetches=True)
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


class Parts(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.weight = self.create_parameter([5, 7])

    def forward(self, x):
        return sum(
            CASES[name][0](x * self.weight).sin().sum()
            for name in ("split in parts", "unstack", "flip and roll")
        )


def test_the_gradients_that_only_the_backward_pass_writes_agree_with_paddles(tool, device):
    layer, x = Parts(), paddle.randn([5, 7])
    path = graphopt.paddle.save_forward(
        tool.folder / "model", layer, [InputSpec([5, 7], name="x")], lambda y: y
    )
    tool.rewrite("backward{loss=loss}", path)
    assert "pd_op.split_grad" in [op["op"] for op in tool.ops()]
    save_file({"x": x.numpy(), layer.weight.name: layer.weight.numpy()}, tool.folder / "inputs")
    tool("run", "out.json", device, "--inputs=inputs", "--save=results", "--poison")
    layer(x).backward()
    found = load_file(tool.folder / "results")[f"output:{layer.weight.name}@GRAD"]
    np.testing.assert_allclose(found, layer.weight.grad.numpy(), rtol=1e-4, atol=1e-5)


def attention(q, k, v):
    q, k, v = (
        each.transpose([0, 2, 1, 3]) for each in (q, k.repeat_interleave(2, 2), v.repeat_interleave(2, 2))
    )
    scores = q @ k.transpose([0, 1, 3, 2]) / 8**0.5 + paddle.triu(paddle.full([6, 6], -1e9), 1)
    return (fn.softmax(scores) @ v).transpose([0, 2, 1, 3])


# Paddle builds these only where it has a GPU's kernel. Each has its formula, its attributes, and the types of
# its operands and of its other results. Then come the operands of the op and of its gradient, as positions in
# a list of its operands, its results, and the gradient of its first result.
WRITTEN_OUT = {
    "flash_attn": (
        attention,
        {"causal": True, "dropout": 0.0},
        [(2, 6, 4, 8), (2, 6, 2, 8), (2, 6, 2, 8)],
        [None, ("f32", [2, 4, 128]), ("i64", [2])],
        ([0, 1, 2, None, None], [0, 1, 2, 3, 5, 6, None, 7]),
    ),
    "rms_norm": (
        lambda x, w: x * paddle.rsqrt(x.square().mean(-1, keepdim=True) + 0.1) * w,
        {"normalized_shape": [7], "epsilon": 0.1},
        [(5, 7), (7,)],
        [("f32", [5])],
        ([0, 1], [0, 1, 3, 4]),
    ),
}


@pytest.mark.parametrize("name", WRITTEN_OUT)
def test_a_gpus_op_agrees_with_its_formula(tool, device, name):
    formula, attributes, shapes, others, (forward, backward) = WRITTEN_OUT[name]
    paddle.seed(0)
    arguments = [paddle.to_tensor(paddle.randn(shape), stop_gradient=False) for shape in shapes]
    result = formula(*arguments)
    gradient = paddle.randn(result.shape)
    program = NewPir()
    values = [program.data(f"x{i}", shape) for i, shape in enumerate(shapes)]
    values += program.add(
        name, [i if i is None else values[i] for i in forward], [("f32", result.shape), *others], attributes
    )
    values.append(program.data("gradient", result.shape))
    types = [("f32", shape) for shape in shapes]
    found = program.add(f"{name}_grad", [i if i is None else values[i] for i in backward], types, attributes)
    for i, value in enumerate([values[len(shapes)], *found]):
        program.add("fetch", [value], [[("f32", result.shape), *types][i]], {"name": f"y{i}", "col": i})
    program.write(tool.folder / "in.json")
    save_file(
        {f"x{i}": x.numpy() for i, x in enumerate(arguments)} | {"gradient": gradient.numpy()},
        tool.folder / "inputs",
    )
    tool("run", "in.json", device, "--inputs=inputs", "--save=results", "--poison")
    results = load_file(tool.folder / "results")
    for i, want in enumerate([result, *paddle.grad(result, arguments, gradient)]):
        np.testing.assert_allclose(results[f"output:y{i}"], want.numpy(), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", RANDOM)
def test_draws_have_paddles_distribution(tool, device, name):
    build(name, tool.folder / "in.json")
    tool("run", "in.json", device, "--save=results")
    paddle.seed(0)
    own, want = (
        np.sort(each, None)
        for each in (load_file(tool.folder / "results")["output:y0"], RANDOM[name]().numpy())
    )
    gaps = np.searchsorted(own, want, "right") - np.searchsorted(want, want, "right")
    assert np.abs(gaps).max() <= 3.81 * own.size**0.5  # Kolmogorov and Smirnov's bound, at odds of 1e-6


def test_every_op_with_a_lowering_has_a_case(tool):
    """Control flow is judged in test_control_flow.py, and copies and collectives with the passes."""
    judged = {
        "if",
        "while",
        "feed",
        "memcpy",
        "memcpy_d2h",
        "memcpy_h2d",
        "all_gather",
        "all_reduce",
        "c_allreduce_sum",
    }
    judged |= {"data", "fetch", "split_grad", *WRITTEN_OUT, *(f"{name}_grad" for name in WRITTEN_OUT)}
    for name in CASES | RANDOM:
        build(name, tool.folder / "in.json")
        judged |= {op["op"].removeprefix("pd_op.").rstrip("_") for op in tool.ops("in.json")}
    lowered = {
        name.removeprefix("pd_op.").rstrip("_")
        for name in tool.json("--list-ops")
        if name.startswith("pd_op.")
    }
    assert "matmul_grad" in lowered
    assert lowered - judged == set()
