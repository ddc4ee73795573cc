"""Split programs in stock Paddle, and the passes that remove ops."""

import json

import numpy as np
import paddle
import paddle.nn.functional as fn
import pytest
from paddle import nn
from paddle.static import InputSpec

import graphopt
import graphopt.paddle
import paddle_models
from stock_paddle import assert_same_bits, train

SMALL = {
    "mlp": paddle_models.mlp,
    "resnet": paddle_models.resnet,
    "transformer": lambda: paddle_models.transformer(depth=2),
}


def step_in_halves(folder, state, batch):
    """The outputs and the state."""
    manifest = json.loads((folder / "out.manifest.json").read_text())
    known, state = dict(batch), dict(state)
    for half in ("forward", "backward"):
        trainer = graphopt.paddle.load(folder / manifest[half], state)
        known |= trainer.step({name: known[name] for name in trainer.fed})
        state |= trainer.state()
    return {
        entry["name"]: known[entry["name"]] for entry in manifest["outputs"] + manifest["gradients"]
    } | state


@pytest.mark.parametrize("plan", ["", "recompute,", "fit{budget=60%},"])
@pytest.mark.parametrize("name", SMALL)
def test_the_halves_in_turn_equal_the_whole(tool, name, plan):
    model = paddle_models.build(SMALL[name])
    path = model.save(tool.folder / "model")
    report = tool.json(f"--passes={plan}split", path, "out.json")
    assert all(entry["changed"] for entry in report["passes"])
    assert (
        report["after"]["peak_bytes"]
        <= 1.02 * (report["passes"][0] if plan else report["before"])["peak_bytes"]
    )
    whole = graphopt.paddle.load(path, tool.folder / "model")
    state = whole.state()
    paddle.seed(1)
    expected = whole.step(model.batch(0)) | whole.state()
    paddle.seed(1)
    assert_same_bits(step_in_halves(tool.folder, state, model.batch(0)), expected)


class Tree(nn.Layer):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(
            nn.Linear(6, 32), nn.BatchNorm1D(32), nn.GELU(), nn.Dropout(0.2), nn.Linear(32, 6)
        )

    def forward(self, inputs, *, scale=1.0):
        y = self.body(inputs["x"] + inputs["more"][0]) * scale
        return {"y": y.tanh(), "rest": (y.argmax(1), [y * inputs["more"][1], "note"])}


def results_of(function, layer, scale):
    paddle.seed(2)
    x, shift = paddle.randn([9, 6]), paddle.randn([9, 6])
    x.stop_gradient = False
    layer.clear_gradients()
    # It is called twice before one backward pass, between eager ops.
    outputs = [function({"x": x * 2, "more": [shift, x]}, scale=scale) for _ in range(2)]
    assert outputs[0]["rest"][1][1] == "note"
    (outputs[0]["y"].sum() + outputs[1]["rest"][1][0].square().sum()).backward()
    tensors = [outputs[1]["y"], outputs[1]["rest"][0], x.grad, layer.body[1]._mean]
    return [
        tensor.numpy() for tensor in tensors + [p.grad for p in layer.parameters() if not p.stop_gradient]
    ]


@pytest.mark.parametrize("passes", ["", "fit{budget=min}"])
def test_a_split_layer_takes_part_in_eager_autograd(passes):
    layers = Tree(), Tree()
    layers[1].set_state_dict(layers[0].state_dict())
    split = graphopt.paddle.split(layers[1], passes)
    for scale in (1.0, 3.0, 1.0):
        for got, want in zip(
            results_of(split, layers[1], scale), results_of(layers[0], layers[0], scale), strict=True
        ):
            np.testing.assert_allclose(got, want, rtol=1e-4, atol=2e-5)
    assert len(split.reports) == 2
    inputs = {"x": paddle.randn([3, 6]), "more": [paddle.randn([3, 6])] * 2}
    split.eval()
    layers[0].eval()
    with paddle.no_grad():
        np.testing.assert_allclose(split(inputs)["y"], layers[0](inputs)["y"], atol=1e-6)


def test_a_pair_from_files_runs_at_any_batch_size(tool):
    layer = Tree().body
    layer[3].p = 0.0
    path = graphopt.paddle.save_forward(tool.folder / "model", layer, [InputSpec([-1, 6], name="x")])
    tool.rewrite("backward,split", path)
    manifest = json.loads((tool.folder / "out.manifest.json").read_text())
    assert manifest["output_gradients"] == [{"name": "grad_input_0", "type": "f32[?,6]", "of": "output_0"}]
    saved = {entry["name"] for entry in manifest["saved"]}
    assert manifest["shape_only"]
    assert all(
        entry["name"] not in saved and f"{entry['name']}.shape" in saved for entry in manifest["shape_only"]
    )
    pair = graphopt.paddle.load_split(tool.folder / "out.manifest.json", layer)
    for rows in (4, 7):
        x = paddle.randn([rows, 6])
        gradients = []
        for y in (layer(x), pair(x)[0]):
            y.sin().sum().backward()
            gradients.append(layer[0].weight.grad.numpy())
            layer.clear_gradients()
        np.testing.assert_allclose(*gradients, rtol=1e-5, atol=1e-6)
    with pytest.raises(graphopt.GraphoptError, match=r"'x' must be a tensor of type f32\[\?,6\]"):
        pair(paddle.randn([4, 5]))
    (y,) = pair(x=x)
    x.add_(x)
    with pytest.raises(Exception, match="changed in place"):
        y.sum().backward()


@pytest.mark.parametrize("name", ["resnet", "transformer"])
def test_inference_is_the_layer_in_eval_mode(tool, name):
    model = paddle_models.build(SMALL[name])
    tool.rewrite("split{inference}", model.save(tool.folder / "model"))
    assert {op["phase"] for op in tool.ops()} == {"forward"}
    assert json.loads((tool.folder / "out.manifest.json").read_text())["state"] == []
    model.layer.eval()
    x, y = map(paddle.to_tensor, model.batch(0).values())
    loss = graphopt.paddle.load(tool.folder / "out.json", tool.folder / "model").step(model.batch(0))["loss"]
    assert loss == pytest.approx(fn.cross_entropy(model.layer(x), y).item(), rel=1e-5)


class Wasteful(nn.Layer):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(6, 6)

    def forward(self, x):
        h = self.linear(x)
        paddle.static.nn.control_flow.Assert(x.abs().max() < 100, [x])
        _ = h.cumsum(0).erf(), paddle.rand([3])
        return fn.dropout(h).sin() + fn.dropout(h).sin() + (h * x).exp() + (x * h).exp() + (h - x) * (x - h)


def test_cse_dce_and_assert_removal_keep_the_bits(tool):
    layer = Wasteful()
    optimizer = paddle.optimizer.SGD(0.01, layer.parameters())
    path = graphopt.paddle.save(
        tool.folder / "model", layer, paddle.mean, optimizer, [InputSpec([4, 6], name="x")]
    )

    def after(passes):
        tool.rewrite(passes, path)
        return [op["op"].removeprefix("pd_op.") for op in tool.ops()]

    assert [after("cse").count(op) for op in ("exp", "multiply", "subtract", "dropout", "sin")] == [
        1,
        2,
        2,
        2,
        2,
    ]
    assert {"assert", "abs", "uniform", "erf"} - set(after("dce")) == {"erf"}
    assert {"assert", "abs"} - set(after("remove-asserts")) == {"assert"}
    assert "abs" not in after("remove-asserts,cse,dce")
    assert "unless one of 1 assertion" in tool("verify", path, "out.json").stdout
    assert "assert" in tool("verify", "out.json", path, status=1).stdout
    batches = [{"x": np.random.default_rng(step).standard_normal((4, 6))} for step in range(3)]
    assert_same_bits(
        *(train(each, tool.folder / "model", batches) for each in (tool.folder / "out.json", path))
    )


@pytest.mark.parametrize("name", SMALL)
def test_cse_keeps_clones_that_paddle_has_saved_without_their_marks(tool, name):
    model = paddle_models.build(SMALL[name])
    path = model.save(tool.folder / "model")
    peak = tool.rewrite("recompute", path, "planned.json")["peak_bytes"]
    assert peak < 0.9 * graphopt.stats(path)["peak_bytes"]
    assert tool.rewrite("recompute,cse,dce", path)["peak_bytes"] <= peak
    program = graphopt.paddle.load(tool.folder / "planned.json", tool.folder / "model").program
    paddle.base.core.serialize_pir_program(program, str(tool.folder / "resaved.json"))
    assert tool.rewrite("cse", "resaved.json")["peak_bytes"] <= peak * 1.001
    batches = [model.batch(0)]
    assert_same_bits(
        *(train(each, tool.folder / "model", batches) for each in (tool.folder / "out.json", path))
    )
