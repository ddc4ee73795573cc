"""Programs whose course or shapes are decided as they run, on the runtime and in stock Paddle."""

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.nn import functional as fn
from paddle.static import InputSpec
from paddle.static.nn import cond, while_loop
from safetensors.numpy import load_file, save_file

import graphopt.paddle


def branches(x, w):
    return cond(x.sum() > 0, lambda: paddle.tanh(x @ w).sum(1), lambda: (x * x).mean(1) + w.sum())


def loop(x, w):
    """It turns until the values have grown, and swaps two of its variables."""
    step = lambda i, a, b: (i + 1, b * 1.5 + paddle.tanh(a @ w), a)  # noqa: E731
    i, a, b = while_loop(lambda i, a, b: a.abs().sum() < 40, step, [paddle.zeros([], "int64"), x, x * 2])
    return a - b * i.astype("float32")


def nested(x, w):
    def step(i, total):
        return i + 1, cond(x[i].sum() > 0, lambda: total + x[i] @ w, lambda: total * 0.5)

    return while_loop(lambda i, _: i < 3, step, [paddle.zeros([], "int64"), x[0] * 1])[1]


def reading(x, w):
    step = lambda i, total: (i + 1, paddle.tanh(total @ w + x[i]))  # noqa: E731
    return while_loop(lambda i, _: i < 3, step, [paddle.zeros([], "int64"), x[0] * 1])[1]


def overwriting(x, w):
    """It changes a constant in place, and a tensor by itself."""
    factor, y = paddle.full([1], 1.0), x @ w
    paddle.assign(x.sum().reshape([1]), factor)
    return paddle.scale(paddle.static.setitem(y, slice(None, None, -1), y), factor) + x.sum(
        dtype="int32"
    ).astype("float32")


def write(path, function, differentiates):
    """Returns a function that runs the program in Paddle."""
    program = paddle.static.Program()
    paddle.enable_static()
    try:
        with paddle.static.program_guard(program):
            x, w = paddle.static.data("x", [3, 4]), paddle.static.data("w", [4, 4])
            x.stop_gradient = w.stop_gradient = not differentiates
            results = [function(x, w)]
            if differentiates:
                results += paddle.static.gradients(results[0].sum(), [x, w])
    finally:
        paddle.disable_static()
    graphopt.paddle.save_program(
        path.with_suffix(""), program, {f"y{i}": result for i, result in enumerate(results)}
    )

    return graphopt.paddle.load(path, path.with_suffix("")).step


@pytest.mark.parametrize(
    ("function", "differentiates"),
    [
        (branches, False),
        (branches, True),
        (loop, False),
        (loop, True),
        (nested, False),
        (reading, True),
        (overwriting, False),
    ],
)
def test_if_and_while_agree_with_paddle(tool, device, function, differentiates):
    in_paddle = write(tool.folder / "in.json", function, differentiates)
    random = np.random.default_rng(0)
    x, w = (random.normal(size=shape).astype(np.float32) for shape in ((3, 4), (4, 4)))
    for factor in (1, -1, 100):  # each branch, and a loop that never turns
        inputs = {"x": x * factor, "w": w / max(factor, 1)}
        save_file(inputs, tool.folder / "inputs")
        tool("run", "in.json", device, "--inputs=inputs", "--save=results", "--poison", "--steps=2")
        results = load_file(tool.folder / "results")
        for name, want in in_paddle(inputs).items():
            np.testing.assert_allclose(results[f"output:{name}"], want, rtol=1e-4, atol=1e-5)


def test_a_loop_that_never_ends_is_reported(tool):
    write(
        tool.folder / "in.json",
        lambda x, _: while_loop(lambda a: a.sum() == a.sum(), lambda a: [a * -1], [x])[0],
        False,
    )
    assert "have not ended after 100000 turns" in tool("run", "in.json", "--device=cpu", status=4).stderr


def test_a_loop_of_unknown_length_has_a_bound_only_if_it_keeps_nothing(tool):
    write(tool.folder / "forward.json", loop, False)
    write(tool.folder / "whole.json", loop, True)
    tool("stats", "forward.json", "--max-peak=1MiB")
    assert "(pd_op.while)" in tool("stats", "whole.json", "--max-peak=1MiB", status=4).stderr


def test_a_variable_that_grows_is_followed_turn_by_turn(tool):
    def growing(x, _):
        rows = x[: paddle.shape(x)[0]]
        step = lambda i, rows: (i + 1, paddle.concat([rows, rows]))  # noqa: E731
        return while_loop(lambda i, _: i < 5, step, [paddle.zeros([], "int64"), rows])[1]

    wanted = write(tool.folder / "in.json", growing, False)(x=np.ones((3, 4)), w=np.ones((4, 4)))["y0"]
    (found,) = [op["out"][1] for op in tool.ops("in.json") if op["op"] == "pd_op.while"]
    assert found["bytes"] == wanted.nbytes == 32 * 3 * 4 * 4


def python_loop(condition, step, variables):
    while condition(*variables):
        variables = step(*variables)
    return variables


def loops_in_a_loop(x, w):
    start = paddle.zeros([], "int64")
    inner = lambda h: while_loop(lambda j, _: j < 2, lambda j, h: (j + 1, (h @ w).sin()), [start * 1, h])[1]  # noqa: E731
    return while_loop(lambda i, _: i < 3, lambda i, h: (i + 1, inner(h) + x), [start, x * 1])[1]


def passing_through(x, w):
    """One branch ignores a weight, and gives a value from outside as it is."""
    hidden = x.sin()
    return cond(x.sum() > 0, lambda: hidden, lambda: hidden @ w) * x


def swapping(x, w):
    """The gradient reads what the loop starts from."""
    step = lambda i, p, q: [i + 1, q, p.tanh() * q]  # noqa: E731
    return while_loop(lambda i, *_: i < 3, step, [paddle.zeros([], "int64"), x, x @ w])[2]


@pytest.mark.parametrize(
    "function", [branches, loop, nested, reading, loops_in_a_loop, passing_through, swapping]
)
def test_backward_goes_through_if_and_while(tool, device, function, monkeypatch):
    """Eager mode is the judge, with Python's own loop: Paddle's works in place there, and has no gradient."""
    write(tool.folder / "in.json", lambda x, w: function(x, w).square().sum(), False)
    tool.rewrite("backward{loss=y0 parameters=x,w undetach},recompute", "in.json")
    monkeypatch.setitem(globals(), "while_loop", python_loop)
    trainer = graphopt.paddle.TrainingProgram(tool.folder / "out.json", {})
    random = np.random.default_rng(0)
    x, w = (random.normal(size=shape).astype(np.float32) / 2 for shape in ((3, 4), (4, 4)))
    for factor in (1, -1, 100):
        inputs = {"x": x * factor, "w": w / max(factor, 1)}
        tensors = [paddle.to_tensor(each, stop_gradient=False) for each in inputs.values()]
        gradients = paddle.grad(function(*tensors).square().sum(), tensors, allow_unused=True)
        save_file(inputs, tool.folder / "inputs")
        tool("run", "out.json", device, "--inputs=inputs", "--save=results", "--poison")
        on_runtime, in_paddle = load_file(tool.folder / "results"), trainer.step(inputs)
        for name, want in zip(inputs, gradients, strict=True):
            want = 0 * inputs[name] if want is None else want.numpy()
            for found in (in_paddle[f"{name}@GRAD"], on_runtime[f"output:{name}@GRAD"]):
                np.testing.assert_allclose(found, want, rtol=1e-3, atol=1e-5 * np.abs(want).max())


def accumulating(h, x):
    total = paddle.zeros([])
    for row in range(paddle.shape(x)[0]):
        if x[row, 0] > 0:
            total = total + (h[row] ** 2).sum() + (h[row].detach() * h[0]).sum()
    return 2 * total + h.sum()


class Exported(nn.Linear):
    def forward(self, x):
        return accumulating(nn.functional.linear(x, self.weight, self.bias), x)


def test_backward_of_an_exported_loop_gives_eager_modes_gradients(tool):
    layer, x, prefix = Exported(4, 4), paddle.rand([3, 4]) + 0.1, tool.folder / "model"
    layer(x).backward()
    paddle.jit.save(layer, str(prefix), [paddle.static.InputSpec([None, 4], name="x")])
    tool.rewrite("backward{loss=fetch_name_0}", f"{prefix}.json", "out.json", "--dim=batch=3")
    found = graphopt.paddle.load(tool.folder / "out.json", prefix).step(x=x.numpy())
    np.testing.assert_allclose(found[f"{layer.bias.name}@GRAD"], layer.bias.grad.numpy(), rtol=1e-5)


def test_a_block_that_draws_has_no_gradient(tool):
    write(
        tool.folder / "in.json",
        lambda x, w: cond(x.sum() > 0, lambda: fn.dropout(x @ w), lambda: x).sum(),
        False,
    )
    message = tool("--passes=backward{loss=y0 parameters=w undetach}", "in.json", "out.json", status=2).stderr
    assert "pd_op.dropout) draws" in message


class Reader(nn.Layer):
    """It makes its positions and its mask from the shape of its input, as ERNIE and GPT do."""

    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(50, 16), nn.Embedding(40, 16)
        self.layer = nn.TransformerEncoderLayer(16, 2, 24, 0.0)

    def forward(self, x):
        rows, length = paddle.shape(x)[0], paddle.shape(x)[1]
        places = paddle.arange(length).unsqueeze(0).expand([rows, length])
        mask = paddle.triu(paddle.full([length, length], -1e4), 1).unsqueeze([0, 1])
        hidden = self.layer(self.words(x) + self.places(places), mask.tile([rows, 1, 1, 1]))
        return hidden[:, : length // 2].reshape([-1, 16])


class Segmenter(nn.Layer):
    def __init__(self):
        super().__init__()
        self.down, self.up = nn.Conv2D(3, 4, 3, 2, 1), nn.Conv2D(7, 2, 3)

    def forward(self, x):
        large = fn.interpolate(fn.max_pool2d(self.down(x), 2), paddle.shape(x)[2:], mode="bilinear")
        return self.up(fn.pad(paddle.concat([x, large], 1), [1, 1, 2, 0], "reflect")).argmax(1)


@pytest.mark.parametrize(
    ("kind", "spec", "shape"),
    [
        (Reader, InputSpec([None, None], "int64", "x"), (3, 11)),
        (Segmenter, InputSpec([None, 3, None, None], name="x"), (2, 3, 13, 18)),
    ],
)
def test_an_export_with_dynamic_shapes_runs_at_the_bound_sizes(tool, device, kind, spec, shape):
    paddle.seed(0)
    layer, x = kind(), (paddle.rand(shape) * 50).astype(spec.dtype)
    layer.eval()
    expected = layer(x).numpy()
    paddle.jit.save(layer, str(tool.folder / "model"), [spec])
    save_file({"x": x.numpy()} | {p.name: p.numpy() for p in layer.parameters()}, tool.folder / "inputs")
    dims = [f"--dim=x.{axis}={size}" for axis, size in enumerate(shape) if spec.shape[axis] == -1]
    assert (
        "made up" not in tool("run", "model.json", device, *dims, "--inputs=inputs", "--save=results").stderr
    )
    np.testing.assert_allclose(
        load_file(tool.folder / "results")["output:fetch_name_0"], expected, rtol=1e-4, atol=1e-5
    )
