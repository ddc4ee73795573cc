"""From an inference export to a trained one. Paddle's losses, optimizers and predictor are the judges."""

import numpy as np
import paddle
import paddle.inference
import pytest
from paddle import nn
from paddle.nn import functional as F
from paddle.static import InputSpec

import graphopt
import graphopt.paddle

RANDOM = np.random.default_rng(0)
X = RANDOM.standard_normal((4, 7, 5), "float32")
CLASSES, TARGETS = RANDOM.integers(6, size=(4, 7)), RANDOM.random((4, 7, 6), "float32")
TEXT = {"label": RANDOM.integers(1, 6, (4, 3), "int32"), "label_length": np.array([3, 1, 2, 3])}


def export(layer, prefix, shape=(None, None, 5)):
    layer.eval()
    paddle.jit.save(layer, str(prefix), [InputSpec(list(shape), name="x")])
    layer.train()
    return prefix.with_suffix(".json")


def predict(prefix, x):
    config = paddle.inference.Config(f"{prefix}.json", f"{prefix}.pdiparams")
    config.disable_glog_info()
    config.disable_onednn()
    return paddle.inference.create_predictor(config).run([paddle.to_tensor(x)])[0].numpy()


def ctc(scores, label, length):
    return F.ctc_loss(scores.transpose([1, 0, 2]), label, paddle.full([4], 7, "int64"), length)


@pytest.mark.parametrize(
    ("options", "last", "labels", "judge"),
    [
        ("", nn.Softmax(), {"label": CLASSES}, F.cross_entropy),
        ("label=y keep_outputs", nn.Identity(), {"y": CLASSES}, F.cross_entropy),
        ("", nn.Softmax(1), {"label": CLASSES[:, :6]}, lambda y, label: F.cross_entropy(y, label, axis=1)),
        ("kind=bce", nn.Sigmoid(), {"label": TARGETS}, F.binary_cross_entropy_with_logits),
        ("kind=mse", nn.Sigmoid(), {"label": TARGETS}, lambda y, label: F.mse_loss(F.sigmoid(y), label)),
        ("kind=l1", nn.Identity(), {"label": TARGETS}, F.l1_loss),
        ("kind=ctc", nn.Softmax(), TEXT, ctc),
    ],
)
def test_a_loss_and_its_gradients_are_paddles(tool, options, last, labels, judge):
    linear = nn.Linear(5, 6)
    path = export(nn.Sequential(linear, last), tool.folder / "inference")
    passes = f"--passes=loss{{{options}}},backward{{loss=loss}},fit{{budget=100%}}"
    tool(passes, "--dim=batch=4,x.1=7", path, "step.json")
    found = graphopt.paddle.load(tool.folder / "step.json", path).step(x=X, **labels)
    loss = judge(linear(paddle.to_tensor(X)), *map(paddle.to_tensor, labels.values()))
    loss.backward()
    np.testing.assert_allclose(found["loss"], loss.numpy(), rtol=1e-6)
    np.testing.assert_allclose(found[f"{linear.weight.name}@GRAD"], linear.weight.grad.numpy(), atol=1e-6)
    assert len(found) == 3 + ("keep_outputs" in options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("output=logits", "'logits' is none of the outputs, which are"),
        ("axis=3", "the output has 3 axes"),
        ("kind=ctc blank=6", "the output has only 6 classes"),
        ("kind=mse blank=1", "this option is for kind=ctc"),
        ("label=x", "'x'"),
        ("},loss{", "an output named loss already"),
    ],
)
def test_a_loss_that_does_not_suit_is_refused(tool, options, message):
    path = export(nn.Linear(5, 6), tool.folder / "inference")
    assert message in tool(f"--passes=loss{{{options}}}", path, "-", status=2).stderr


class Ending(nn.Layer):
    def __init__(self, function):
        super().__init__()
        self.linear, self.function = nn.Linear(5, 6), function

    def forward(self, x):
        return self.function(self.linear(x))


def likelihood(axis):
    return lambda y, label: F.cross_entropy(y, label, axis=axis, use_softmax=False)


@pytest.mark.parametrize(
    ("options", "ending", "label", "judge"),
    [
        ("", lambda y: F.softmax(y).transpose([0, 2, 1]), CLASSES, likelihood(1)),
        ("", lambda y: F.softmax(y).reshape([-1, 6]), CLASSES.ravel(), likelihood(-1)),
        ("", lambda y: paddle.stack([F.softmax(y), F.softmax(2 * y)]).mean(0), CLASSES, likelihood(-1)),
        ("", lambda y: F.softmax(y).log().flip(1), CLASSES, F.cross_entropy),
        ("", lambda y: y * F.sigmoid(y), CLASSES, F.cross_entropy),
        ("takes=scores", F.softmax, CLASSES, F.cross_entropy),
        ("takes=probabilities", lambda y: y.exp() / y.exp().sum(-1, keepdim=True), CLASSES, likelihood(-1)),
        ("kind=bce", lambda y: F.sigmoid(y)[:, ::-1], TARGETS, F.binary_cross_entropy),
        ("kind=bce", F.softmax, TARGETS, F.binary_cross_entropy),
    ],
)
def test_probabilities_get_no_second_activation(tool, options, ending, label, judge):
    layer = Ending(ending)
    path = export(layer, tool.folder / "inference")
    tool(f"--passes=loss{{{options}}},backward", path, "step.json")
    found = graphopt.paddle.load(tool.folder / "step.json", path).step(x=X, label=label)
    loss = judge(layer(paddle.to_tensor(X)), paddle.to_tensor(label))
    loss.backward()
    np.testing.assert_allclose(found["loss"], loss.numpy(), rtol=1e-5)
    np.testing.assert_allclose(
        found[f"{layer.linear.weight.name}@GRAD"], layer.linear.weight.grad.numpy(), atol=1e-6
    )


@pytest.mark.parametrize("ending", [lambda y: 100 * F.softmax(y), F.sigmoid])
def test_an_output_that_may_be_either_is_refused(tool, ending):
    path = export(Ending(ending), tool.folder / "inference")
    assert "give takes=scores or takes=probabilities" in tool("--passes=loss", path, "a", status=2).stderr


def test_an_export_is_trained_with_a_python_loss_and_runs_in_the_predictor(tmp_path):
    layer = nn.Sequential(
        *(each for c in (3, 8, 8) for each in (nn.Conv2D(c, 8, 3, padding=1), nn.BatchNorm2D(8), nn.ReLU()))
    )
    path = export(layer, tmp_path / "model" / "inference", (None, 3, None, None))
    (tmp_path / "model" / "inference.yml").write_text("Global: {}")
    weights = paddle.linspace(1, 2, 8).reshape([8, 1, 1])

    def loss(y, target):
        return (F.smooth_l1_loss(y, target, reduction="none") * weights).mean()

    graphopt.paddle.add_loss(path, tmp_path / "loss.json", loss, [InputSpec([None, 8, None, None], name="y")])
    dims = {"batch": 16} | {f"{name}.{axis}": 16 for name in "xy" for axis in (2, 3)}
    passes = "backward{loss=loss train},optimizer{lr=0.1},fit{budget=80%}"
    graphopt.rewrite(tmp_path / "loss.json", tmp_path / "step.json", passes, dims=dims)
    trainer = graphopt.paddle.load(tmp_path / "step.json", tmp_path / "model")
    optimizer = paddle.optimizer.Momentum(0.1, parameters=layer.parameters())
    x, y = paddle.randn([16, 3, 16, 16]), paddle.rand([16, 8, 16, 16])
    for _ in range(3):
        expected = loss(layer(x), y)
        expected.backward()
        optimizer.step()
        optimizer.clear_grad()
        np.testing.assert_allclose(
            trainer.step(x=x.numpy(), y=y.numpy())["loss"], expected.numpy(), rtol=1e-5
        )

    trainer.save_export(tmp_path / "tuned" / "inference")
    layer.eval()
    np.testing.assert_allclose(predict(tmp_path / "tuned/inference", x.numpy()), layer(x).numpy(), atol=1e-5)
    assert sorted(file.suffix for file in (tmp_path / "tuned").iterdir()) == [".json", ".pdiparams", ".yml"]
    trainer.save_state(tmp_path / "checkpoint")
    resumed = graphopt.paddle.load(tmp_path / "step.json", tmp_path / "checkpoint")
    for like, message in ((None, "name one with like="), (tmp_path / "step.json", "it is a training step")):
        with pytest.raises(graphopt.GraphoptError, match=message):
            resumed.save_export(tmp_path / "again", like)
    resumed.save_export(tmp_path / "again", path)
    assert (tmp_path / "again.pdiparams").read_bytes() == (
        tmp_path / "tuned/inference.pdiparams"
    ).read_bytes()


class InHalf(nn.Layer):
    def __init__(self, dtype):
        super().__init__()
        self.weight = paddle.base.framework.EagerParamBase.from_tensor(paddle.ones([5]).astype(dtype))

    def forward(self, x):
        return (x * self.weight.astype("float32")).mean()


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("kind", ["sgd", "momentum", "adamw"])
def test_master_weights_keep_updates_that_half_precision_would_lose(tmp_path, kind, dtype):
    layer, x = InHalf(dtype), np.full((2, 5), 1.25, "float32")
    graphopt.paddle.save_forward(tmp_path / "half", layer, [InputSpec([2, 5], name="x")], lambda y: y)
    passes = f"backward{{loss=loss}},optimizer{{kind={kind} lr=1e-4}}"
    graphopt.rewrite(tmp_path / "half.json", tmp_path / "step.json", passes)
    trainer, full = graphopt.paddle.load(tmp_path / "step.json", tmp_path / "half"), InHalf("float32")
    make = {
        "sgd": paddle.optimizer.SGD,
        "momentum": paddle.optimizer.Momentum,
        "adamw": paddle.optimizer.AdamW,
    }
    optimizer = make[kind](1e-4, parameters=full.parameters())
    for _ in range(100):
        trainer.step(x=x)
        full(paddle.to_tensor(x)).backward()
        optimizer.step()
        optimizer.clear_grad()
    state, name = trainer.state(), layer.weight.name
    np.testing.assert_allclose(state[f"graphopt.master.{name}"], full.weight.numpy(), rtol=1e-6)
    np.testing.assert_array_equal(state[name], full.weight.astype(dtype).numpy())
    assert full.weight.astype(dtype).astype("float32").max() < 1


class Detaches(nn.Layer):
    def __init__(self, has_head):
        super().__init__()
        self.body, self.head = nn.Linear(5, 5), nn.Linear(5, 6) if has_head else nn.Tanh()

    def forward(self, x):
        features = self.body(x)
        features.stop_gradient = True
        return self.head(features)


def test_messages_name_the_pass_or_option_that_helps(tool):
    path = export(Detaches(True), tool.folder / "inference", (4, 5))
    for passes in ("recompute", "auto-recompute", "offload", "fit"):
        assert (
            "the passes loss and backward{loss=loss} add one" in tool(f"--passes={passes}", path, "a").stdout
        )
    assert "the passes backward and optimizer" in tool("--passes=dgc", path, "a").stdout
    assert "the pass loss adds one" in tool("--passes=backward{loss=loss}", path, "a", status=2).stderr
    assert "give it one" in tool("--passes=backward,optimizer", path, "a").stdout
    (warning,) = tool.rewrite("backward", path)["warnings"]
    assert "reaches 2 parameters; the model detaches the result of op" in warning
    assert "backward{undetach}" in warning
    assert tool.rewrite("backward{undetach}", path)["warnings"] == []
    headless = export(Detaches(False), tool.folder / "headless", (4, 5))
    assert "backward{undetach}" in tool("--passes=backward", headless, "a", status=2).stderr


def test_a_loss_is_found_in_a_dict_or_named_as_missing(tmp_path):
    layer, spec = nn.Linear(5, 6), [InputSpec([4, 7, 5], name="x")]
    optimizer = paddle.optimizer.SGD(parameters=layer.parameters())
    path = graphopt.paddle.save(tmp_path / "a", layer, lambda y: {"y": y, "loss": y.mean()}, optimizer, spec)
    found = graphopt.paddle.load(path, tmp_path / "a").step(x=X)["loss"]
    np.testing.assert_allclose(found, layer(paddle.to_tensor(X)).mean().numpy(), rtol=1e-6)
    with pytest.raises(graphopt.GraphoptError, match=r"a dict with the keys \['y'\]"):
        graphopt.paddle.save(tmp_path / "b", layer, lambda y: {"y": y}, optimizer, spec)


def test_a_loss_layer_with_class_weights_is_added(tmp_path):
    layer, loss = nn.Linear(5, 6), nn.CrossEntropyLoss(weight=paddle.linspace(1, 2, 6))
    path = export(layer, tmp_path / "inference", (None, 5))
    paddle.save(layer.state_dict(), str(tmp_path / "inference.pdparams"))  # as people keep it, by other names
    with pytest.raises(graphopt.GraphoptError, match=r"types float32\[-1, 6\], float32\[-1\]"):
        graphopt.paddle.add_loss(path, tmp_path / "loss.json", loss, [InputSpec([None], name="y")])
    graphopt.paddle.add_loss(path, tmp_path / "loss.json", loss, [InputSpec([None], "int64", "y")])
    graphopt.rewrite(tmp_path / "loss.json", tmp_path / "step.json", "backward{loss=loss}")
    trainer = graphopt.paddle.load(tmp_path / "step.json", tmp_path / "inference.pdiparams")
    expected = loss(layer(paddle.to_tensor(X[0])), paddle.to_tensor(CLASSES[0]))
    np.testing.assert_allclose(trainer.step(x=X[0], y=CLASSES[0])["loss"], expected.numpy(), rtol=1e-6)
    with pytest.warns(graphopt.GraphoptWarning, match="add the pass optimizer"):
        trainer.save_export(f"{tmp_path}/tuned/")
    assert (tmp_path / "tuned" / "inference.pdiparams").exists()


def test_a_recurrent_export_must_be_put_in_training_mode(tool):
    class Recurrent(nn.GRU):
        def forward(self, x):
            return super().forward(x)[0]

    path = export(Recurrent(5, 6), tool.folder / "inference", (4, 7, 5))
    assert "give backward{train}" in tool("--passes=backward", path, "-", status=2).stderr
    tool("--passes=backward{train}", path, "-")


def test_a_split_export_works_on_the_layer_that_paddle_loads(tmp_path):
    layer, x = nn.Sequential(nn.Linear(5, 6), nn.GELU()), paddle.to_tensor(X)
    graphopt.rewrite(export(layer, tmp_path / "inference", X.shape), tmp_path / "pair.json", "backward,split")
    loaded = paddle.jit.load(str(tmp_path / "inference"))
    graphopt.paddle.load_split(tmp_path / "pair.manifest.json", loaded)(x)[0].mean().backward()
    layer(x).mean().backward()
    (weight,) = [p for p in loaded.parameters() if p.ndim == 2]
    np.testing.assert_array_equal(weight.grad.numpy(), layer[0].weight.grad.numpy())
