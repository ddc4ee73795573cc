"""The saved program trains as the Layer and optimizer would have in Paddle's dynamic mode."""

import subprocess
import sys

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.base import core
from paddle.static import InputSpec

import graphopt
import graphopt.paddle
from graphopt.paddle._modes import static_mode
from pir import Pir, attribute

INPUTS, LABELS = [InputSpec([16, 8], name="x")], [InputSpec([16], "int64", "y")]
LOSS = nn.CrossEntropyLoss()


def network():
    paddle.seed(0)
    special = paddle.ParamAttr(
        learning_rate=0.5, regularizer=paddle.regularizer.L1Decay(0.01), need_clip=False
    )
    return nn.Sequential(nn.Linear(8, 32, special, False), nn.BatchNorm1D(32), nn.Tanh(), nn.Linear(32, 4))


def batch(step):
    random = np.random.default_rng(step)
    return {"x": random.standard_normal((16, 8), dtype=np.float32), "y": random.integers(4, size=16)}


def eager_step(layer, optimizer, step):
    loss = LOSS(layer(paddle.to_tensor(batch(step)["x"])), paddle.to_tensor(batch(step)["y"]))
    loss.backward()
    optimizer.step()
    optimizer.clear_grad()
    return float(loss)


def save(tmp_path, layer, optimizer=None, **options):
    optimizer = optimizer or paddle.optimizer.Momentum(0.1, parameters=layer.parameters())
    return graphopt.paddle.save(tmp_path / "model", layer, LOSS, optimizer, INPUTS, LABELS, **options)


def groups(layer):
    return [
        {"params": layer[0].parameters(), "weight_decay": 0.3},
        {"params": layer[3].parameters(), "learning_rate": 0.1},
    ]


OPTIMIZERS = {
    "sgd": lambda layer: paddle.optimizer.SGD(0.1, layer.parameters()),
    "momentum": lambda layer: paddle.optimizer.Momentum(
        0.1, 0.8, layer.parameters(), True, 0.01, nn.ClipGradByGlobalNorm(0.1)
    ),
    "momentum groups": lambda layer: paddle.optimizer.Momentum(
        0.1, parameters=groups(layer), weight_decay=0.01
    ),
    "adam": lambda layer: paddle.optimizer.Adam(0.01, parameters=layer.parameters()),
    "adamw": lambda layer: paddle.optimizer.AdamW(
        0.01,
        parameters=layer.parameters(),
        weight_decay=0.5,
        apply_decay_param_fun=lambda name: ".w_" in name,
    ),
    "adamw groups": lambda layer: paddle.optimizer.AdamW(0.01, parameters=groups(layer)),
    "rmsprop": lambda layer: paddle.optimizer.RMSProp(0.01, parameters=layer.parameters()),
}


@pytest.mark.parametrize("steps_before_saving", [0, 2])
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_it_follows_dynamic_mode(tmp_path, kind, steps_before_saving):
    layer = network()
    optimizer = OPTIMIZERS[kind](layer)
    for step in range(steps_before_saving):
        eager_step(layer, optimizer, step)
    trainer = graphopt.paddle.load(save(tmp_path, layer, optimizer), tmp_path / "model")
    for step in range(4):
        assert trainer.step(batch(step))["loss"] == pytest.approx(
            eager_step(layer, optimizer, step), rel=1e-5
        )
    for tensor in layer.parameters():
        np.testing.assert_allclose(trainer.state()[tensor.name], tensor.numpy(), atol=1e-5)


def test_a_restored_optimizer_is_saved_with_its_state(tmp_path):
    with paddle.utils.unique_name.guard():
        layer = network()
        first = OPTIMIZERS["adam"](layer)
        eager_step(layer, first, 0)
    with paddle.utils.unique_name.guard():
        restored = OPTIMIZERS["adam"](layer)
        restored.set_state_dict(first.state_dict())
        trainer = graphopt.paddle.load(save(tmp_path, layer, restored), tmp_path / "model")
        for step in range(1, 4):
            assert trainer.step(batch(step))["loss"] == pytest.approx(
                eager_step(layer, restored, step), rel=1e-5
            )


def test_a_scheduler_drives_the_learning_rate(tmp_path):
    layer, scheduler = network(), paddle.optimizer.lr.ExponentialDecay(0.5, 0.3)
    optimizer = paddle.optimizer.SGD(scheduler, layer.parameters())
    trainer = graphopt.paddle.load(save(tmp_path, layer, optimizer), tmp_path / "model")
    for step in range(4):
        trainer.set_learning_rate(scheduler())
        assert trainer.step(batch(step))["loss"] == pytest.approx(
            eager_step(layer, optimizer, step), rel=1e-5
        )
        scheduler.step()


def warming_up(layer):
    return paddle.optimizer.SGD(paddle.optimizer.lr.LinearWarmup(0.1, 10, 0.0, 0.1), layer.parameters())


def test_a_schedulers_rate_must_be_passed_on_after_every_load(tmp_path):
    layer = network()
    graphopt.rewrite(save(tmp_path, layer, warming_up(layer)), tmp_path / "out.json", "recompute")
    for state in ("model", "checkpoint"):
        trainer = graphopt.paddle.load(tmp_path / "out.json", tmp_path / state)
        with pytest.raises(graphopt.GraphoptError, match=r"from LinearWarmup.*set_learning_rate"):
            trainer.step(batch(0))
        trainer.set_learning_rate(0.1)
        assert trainer.step(batch(0))["loss"] > trainer.step(batch(0))["loss"]
        trainer.save_state(tmp_path / "checkpoint")


@pytest.mark.parametrize(
    ("rate", "message"),
    [(paddle.optimizer.lr.StepDecay(0.1, 2), "is the rate of a scheduler"), (0.0, "is 0, as at the start")],
)
def test_a_scheduler_is_noticed_in_a_program_from_static_mode(tmp_path, rate, message):
    main, startup, scope = paddle.static.Program(), paddle.static.Program(), paddle.static.Scope()
    with static_mode(), paddle.static.program_guard(main, startup):
        loss = nn.Linear(8, 1)(paddle.static.data("x", [16, 8])).square().mean()
        paddle.optimizer.SGD(rate).minimize(loss)
        paddle.static.Executor().run(startup, scope=scope)
    path = graphopt.paddle.save_program(tmp_path / "model", main, {"loss": loss}, scope)
    trainer, x = graphopt.paddle.load(path, tmp_path / "model"), batch(0)["x"]
    with pytest.raises(graphopt.GraphoptError, match=message):
        trainer.step(x=x)
    trainer.set_learning_rate(0.01)
    assert trainer.step(x=x)["loss"] > trainer.step(x=x)["loss"]


@pytest.mark.parametrize("kind", ["masks", "watches", "built in"])
def test_a_gradient_hook_is_refused_until_it_is_removed(tmp_path, kind):
    layer, calls = network(), []
    hooks = {"masks": lambda g: g * 0, "watches": lambda g: calls.append(g), "built in": paddle._C_ops.sign}
    LOSS(layer(paddle.ones([16, 8]).cumsum(0)), paddle.to_tensor(batch(0)["y"])).backward()
    gradient = layer[3].weight.grad.numpy()
    handle = layer[3].weight.register_hook(hooks[kind])
    with pytest.raises(graphopt.GraphoptError, match=r"'3\.weight' has a gradient hook"):
        save(tmp_path, layer)
    assert list(tmp_path.iterdir()) == calls == []
    handle.remove()
    assert save(tmp_path, layer).exists()
    np.testing.assert_array_equal(layer[3].weight.grad.numpy(), gradient)
    layer(paddle.ones([16, 8])).sum().backward()  # the search has left no hook of its own


def linears(order=(0, 1, 2), last=4, earlier=0):
    """Paddle's automatic names follow the order in which they are built, after `earlier` others."""
    with paddle.utils.unique_name.guard():
        for _ in range(earlier):
            nn.Linear(1, 1)
        built = {place: nn.Linear(8, last if place == 2 else 8) for place in order}
    return nn.Sequential(*(built[place] for place in sorted(built)))


def arrays_of(layer):
    return {key: tensor.numpy().tolist() for key, tensor in layer.state_dict().items()}


@pytest.mark.parametrize("built", [{"earlier": 1}, {"order": (1, 0, 2)}])
def test_a_rebuilt_layer_is_matched_by_structured_names(tmp_path, built):
    saved, rebuilt = linears(), linears(**built)
    graphopt.rewrite(save(tmp_path, saved), tmp_path / "out.json", "recompute")
    graphopt.paddle.load(tmp_path / "out.json", tmp_path / "model").copy_to(rebuilt)
    assert arrays_of(rebuilt) == arrays_of(saved)

    rebuilt, x = linears(**built), paddle.to_tensor(batch(0)["x"])
    path = graphopt.paddle.save_forward(tmp_path / "forward", saved, INPUTS)
    graphopt.rewrite(path, tmp_path / "pair.json", "backward,split")
    (result,) = graphopt.paddle.load_split(tmp_path / "pair.manifest.json", rebuilt)(x)
    np.testing.assert_allclose(result.numpy(), rebuilt(x).numpy(), atol=1e-6)


def test_nothing_is_copied_to_a_layer_that_does_not_match(tmp_path):
    trainer, tied = graphopt.paddle.load(save(tmp_path, linears()), tmp_path / "model"), linears()
    tied[1].weight = tied[0].weight
    for layer, message in [
        (linears(last=5), r"'2\.bias' is float32\[5\], but was saved as float32\[4\]"),
        (linears(order=(0, 1)), r"the saved layer had '2\.bias'"),
        (linears(order=range(4)), r"this layer has '3\.weight'"),
        (tied, r"'0\.weight' and '1\.weight' are one tensor"),
    ]:
        before = arrays_of(layer)
        with pytest.raises(graphopt.GraphoptError, match=message):
            trainer.copy_to(layer)
        assert arrays_of(layer) == before


def test_automatic_names_must_all_match_if_a_file_has_no_others(tmp_path):
    saved = linears()
    paddle.jit.save(saved, str(tmp_path / "export"), INPUTS)
    trainer = graphopt.paddle.load(tmp_path / "export.json", tmp_path / "export")
    with pytest.raises(graphopt.GraphoptError, match=r"only one of .* has 'linear_3\.w_0'"):
        trainer.copy_to(linears(earlier=1))
    loaded, x = paddle.jit.load(str(tmp_path / "export")), paddle.to_tensor(batch(0)["x"])
    for layer in (linears(), loaded):
        layer.parameters()[0].set_value(layer.parameters()[0] + 1)
        trainer.copy_to(layer)
        np.testing.assert_allclose(layer(x).numpy(), saved(x).numpy(), atol=1e-6)


def test_the_executables_warnings_reach_the_caller_once(tmp_path, tool):
    layer = nn.Sequential(nn.Linear(8, 4), nn.Dropout()).eval()
    path = graphopt.paddle.save_forward(tmp_path / "model", layer, INPUTS)
    with pytest.warns(graphopt.GraphoptWarning) as caught:
        graphopt.rewrite(path, tmp_path / "out.json", "backward", flags=["--explain=op:matmul"])
    printed = tool("--passes=backward", "--explain=op:matmul", path, "out.json").stderr
    assert [f"graphopt: warning: {each.message}" for each in caught] == [
        line for line in printed.splitlines() if "warning" in line
    ]
    assert [each.filename for each in caught] == [__file__] * 2

    (tmp_path / "card.json").write_text(
        '{"format": "graphopt", "version": 1, "card": "Acme 1", "inputs": [], "ops": [], "outputs": []}'
    )
    with pytest.warns(graphopt.GraphoptWarning, match="no preset for the GPU 'Acme 1'"):
        graphopt.stats(tmp_path / "card.json")


def test_trained_weights_go_back_into_the_layer(tmp_path):
    layer = network()
    trainer = graphopt.paddle.load(save(tmp_path, layer), tmp_path / "model")
    before = layer[1]._mean.numpy()
    trainer.step(**batch(0))
    trainer.copy_to(layer)
    assert not np.array_equal(before, layer[1]._mean.numpy())
    assert all(np.array_equal(tensor.numpy(), trainer.state()[tensor.name]) for tensor in layer.parameters())
    assert paddle.in_dynamic_mode()


def test_marked_segments_reach_the_pass(tmp_path):
    layer = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.GELU()) for _ in range(4)))
    path = save(tmp_path, layer, segments=[layer[0], layer[2]])
    report = graphopt.rewrite(path, tmp_path / "out.json", "recompute")["passes"][0]
    assert report["notes"] == ["2 segments as marked in the program; 4 ops recomputed"]
    clones = Pir(tmp_path / "out.json").find("matmul", clone=True)
    assert [(attribute(op, "bwd_recompute_id"), attribute(op, "fwd_recompute_id")) for op in clones] == [
        (1, None),
        (0, None),
    ]
    losses = [
        graphopt.paddle.load(file, tmp_path / "model").step(batch(0))["loss"]
        for file in (path, tmp_path / "out.json")
    ]
    assert losses[0] == losses[1]


def test_mistakes_are_named(tmp_path):
    path = save(tmp_path, network())
    trainer = graphopt.paddle.load(path, tmp_path / "model")
    with pytest.raises(graphopt.GraphoptError, match=r"is fed \['x', 'y'\], not \['x'\]"):
        trainer.step(x=batch(0)["x"])
    with pytest.raises(graphopt.GraphoptError, match=r"'x' has shape \[16, 7\]"):
        trainer.step(batch(0), x=np.zeros((16, 7)))
    with pytest.raises(graphopt.GraphoptError, match="has no value for"):
        graphopt.paddle.load(path, {})
    with pytest.raises(graphopt.GraphoptError, match=r"other\.pdparams: there is no such file"):
        graphopt.paddle.load(path, tmp_path / "other")
    with pytest.raises(graphopt.GraphoptError, match="there is no pass 'recomput'") as caught:
        graphopt.rewrite(path, path, "recomput")
    assert caught.value.status == 2
    graphopt.rewrite(path, path, "offload{min_size=1}")
    with pytest.raises(graphopt.GraphoptError, match="target=cpu"):
        graphopt.paddle.load(path, tmp_path / "model")


@pytest.mark.parametrize("readable", [False, True])
@pytest.mark.parametrize("trainable", [False, True])
def test_what_paddle_writes_comes_back_byte_for_byte(tmp_path, readable, trainable):
    program = paddle.static.Program()
    with static_mode(), paddle.static.program_guard(program, paddle.static.Program()):
        x = paddle.static.data('entrée "x"', [None, 4])
        for special in (np.inf, -np.inf, np.nan, -0.0, 1e-45, 1 / 3):
            x = paddle.scale(x, bias=special) + paddle.full([4], special)
        count = paddle.zeros([1], "int64")
        paddle.static.nn.while_loop(
            lambda i, y: i < 3, lambda i, y: [i + 1, y * x], [count, nn.Linear(4, 4)(x)]
        )
        mesh = paddle.distributed.ProcessMesh([0, 1], dim_names=["data"])
        paddle.tanh(
            paddle.distributed.shard_tensor(
                paddle.static.data("z", [8, 4]), mesh, [paddle.distributed.Shard(0)]
            )
        )
    core.serialize_pir_program(program, str(tmp_path / "in.json"), readable=readable, trainable=trainable)
    graphopt.rewrite(tmp_path / "in.json", tmp_path / "out.json", "")
    assert (tmp_path / "out.json").read_bytes() == (tmp_path / "in.json").read_bytes()


def test_non_finite_attributes_survive_a_rewrite_and_a_reload(tmp_path):
    class Odd(nn.Layer):
        def forward(self, x):
            low = paddle.maximum(x, paddle.scale(x, bias=-np.inf))
            return paddle.fmin(
                paddle.minimum(low, paddle.scale(x, bias=np.inf)), paddle.scale(x, bias=np.nan)
            )

    path = save(tmp_path, nn.Sequential(nn.Linear(8, 4), Odd(), nn.Tanh()))
    graphopt.rewrite(path, tmp_path / "out.json", "recompute{segments=Sequential}")
    biases = [
        next(a["AT"] for a in op["A"] if a["N"] == "bias")
        for op in Pir(tmp_path / "out.json").find("scale", clone=True)
    ]
    assert sorted(bias["VD"] for bias in biases) == ["-INF", "INF", "NAN"]
    core.deserialize_pir_program(str(tmp_path / "out.json"), paddle.static.Program())
    assert graphopt.verify(path, tmp_path / "out.json")["verdict"] == "proved"
    losses = [
        graphopt.paddle.load(file, tmp_path / "model").step(batch(0))["loss"]
        for file in (path, tmp_path / "out.json")
    ]
    assert losses[0] == losses[1]


def test_a_rewrite_that_paddle_saves_again_is_still_proved(tmp_path, testdata):
    """Paddle renumbers the values and drops the marks."""
    original = testdata / "paddle" / "resnet.json"
    graphopt.rewrite(original, tmp_path / "out.json", "recompute{every=1}")
    program = paddle.static.Program()
    core.deserialize_pir_program(str(tmp_path / "out.json"), program)
    core.serialize_pir_program(program, str(tmp_path / "again.json"))
    assert (tmp_path / "again.json").read_bytes() != (tmp_path / "out.json").read_bytes()
    assert graphopt.verify(original, tmp_path / "again.json")["verdict"] == "proved"


def test_the_op_table_is_what_this_paddle_defines(testdata, tmp_path):
    root = testdata.parent
    subprocess.run([sys.executable, root / "scripts/generate/paddle_op_table.py", tmp_path], check=True)
    assert (tmp_path / "op_table.inc").read_text() == (
        root / "lib/frameworks/paddle/op_table.inc"
    ).read_text()
