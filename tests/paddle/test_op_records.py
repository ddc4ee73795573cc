"""The lowerings of Paddle's ops, held to stock Paddle.

An op with a lowering needs a case that calls it. A gradient op is reached through its forward op's case, and
an op that works in place shares the record of the one that does not.
"""

import numpy as np
import paddle
import pytest
from paddle.base.core import serialize_pir_program
from paddle.nn import functional as fn
from safetensors.numpy import load_file, save_file

from paddle_op_cases import CASES, RANDOM, WITH_GRADIENTS, ops


def build(name, path):
    function, *shapes = CASES.get(name) or [RANDOM[name]]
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
    """Control flow is judged in test_runtime.py, and transfers and collectives by the passes that add them."""
    judged = {
        "if",
        "while",
        "data",
        "feed",
        "memcpy",
        "memcpy_d2h",
        "memcpy_h2d",
        "all_gather",
        "all_reduce",
        "c_allreduce_sum",
    }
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
