"""Gradients and updates that graphopt adds to a forward-only program, held to Paddle's own."""

import json

import numpy as np
import paddle
import paddle.nn.functional as fn
import pytest
from paddle import nn
from paddle.base.core import serialize_pir_program
from paddle.static import InputSpec

import graphopt
import graphopt.paddle
import paddle_models
from graphopt.paddle._files.programs import parse_program
from graphopt.paddle._modes import static_mode


def relative_error(got, want):
    assert np.isfinite(got).all() and np.isfinite(want).all()  # `max` would pass over a NaN
    return np.linalg.norm(got.astype(float) - want) / max(np.linalg.norm(want.astype(float)), 1e-30)


class WithLoss(nn.Layer):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x, y):
        return fn.cross_entropy(self.layer(x), y)


@pytest.mark.parametrize("name", paddle_models.MODELS)
def test_an_inference_export_gets_paddles_gradients(tool, name):
    """Paddle's own are the velocity after one step of its static program."""
    model = paddle_models.build(paddle_models.MODELS[name])
    model.optimizer = paddle.optimizer.Momentum(parameters=model.layer.parameters())
    theirs = graphopt.paddle.load(model.save(tool.folder / "own"), tool.folder / "own")
    paddle.jit.save(WithLoss(model.layer), str(tool.folder / "export"), [model.x, model.y])
    tool.rewrite("backward{loss=fetch_name_0 train}", "export.json")
    ours = graphopt.paddle.load(tool.folder / "out.json", tool.folder / "export")
    results = []
    for trainer in (theirs, ours):
        paddle.seed(1)
        results.append(trainer.step(model.batch(0)))
    assert results[1].pop("fetch_name_0") == results[0]["loss"]
    wanted = {
        key.replace("_velocity_0", "@GRAD"): g for key, g in theirs.state().items() if "velocity" in key
    }
    assert results[1].keys() == wanted.keys()
    assert max(relative_error(results[1][key], want) for key, want in wanted.items()) < 1e-6


class Function(nn.Layer):
    def __init__(self, function, shapes):
        super().__init__()
        self.function = function
        self.weights = nn.ParameterList(
            self.create_parameter(shape, default_initializer=nn.initializer.Normal()) for shape in shapes
        )

    def forward(self, x):
        return self.function(x, *self.weights)


IMAGE = [2, 4, 6, 6]
ROW = [6]
FUNCTIONS = {
    "fan_out": (lambda x, w: (x * w + w) * x - w / (x * x + 1), [ROW]),
    "tied": (lambda x, w: x @ w @ w.T, [[6, 6]]),
    "activations": (
        lambda x: fn.hardswish(x) + fn.silu(x) * fn.leaky_relu(x) + fn.softplus(x) - fn.elu(x),
        [],
    ),
    "scale_cast_assign": (lambda x: paddle.assign(3 * x + 1).astype("float64").exp().astype("float32"), []),
    "reductions": (lambda x: [x.sum([1, 3]), x.mean(), x.max(2), x.logsumexp(1), x.cumsum(1), x.prod(3)], []),
    "unused_part": (lambda x: [paddle.split(x, 3, 2)[1], paddle.split(x, [1, 5], 3)[0], x.unbind(1)[2]], []),
    "joined": (
        lambda x, w: [paddle.concat([x, w, x], 1), paddle.stack([w, x]), paddle.add_n([x, w, x])],
        [IMAGE],
    ),
    "shapes": (
        lambda x: x.transpose([0, 2, 1, 3]).flatten(2).unsqueeze(0).tile([2, 1, 1, 1]).flip([2])[:, 1],
        [],
    ),
    "selected": (
        lambda x, w: [x.topk(2)[0], paddle.where(x > 0, x, w), w.gather(x.argmax(-1).flatten() % 2)],
        [IMAGE],
    ),
    "stopped": (lambda x, w: (x * w).detach() * x + paddle.zeros_like(x) + paddle.sign(x) * w, [ROW]),
    "convolutions": (
        lambda x, a, b: fn.conv2d_transpose(fn.conv2d(x, a, groups=4), b, stride=2),
        [[4, 1, 3, 3], [4, 2, 2, 2]],
    ),
    "pools": (
        lambda x: [
            fn.avg_pool2d(x, 2),
            fn.max_pool2d(x, 3, 2),
            fn.interpolate(x, scale_factor=2, mode="bilinear"),
        ],
        [],
    ),
    "norms": (
        lambda x, w: [fn.group_norm(x, 2, weight=w, bias=w), fn.layer_norm(x, 6), fn.normalize(x)],
        [[4]],
    ),
    "einsum": (lambda x, w: paddle.einsum("nchw,cw->nh", x, w), [[4, 6]]),
    "an_input_and_a_repeat": (lambda x: [x, x.sin(), x > 0] * 2, []),
}


@pytest.mark.parametrize("batch", [2, -1])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_gradients_of_outputs_become_inputs(tool, name, batch):
    paddle.seed(0)
    layer = Function(*FUNCTIONS[name])
    path = graphopt.paddle.save_forward(
        tool.folder / "model", layer, [InputSpec([batch, *IMAGE[1:]], name="x")]
    )
    x = paddle.randn(IMAGE)
    x.stop_gradient = False
    outputs = dict(enumerate(paddle.utils.flatten([layer(x)])))
    seeds = {i: paddle.randn(y.shape) for i, y in outputs.items() if not y.stop_gradient}
    sum((outputs[i] * seed).sum() for i, seed in seeds.items()).backward()
    wanted = {"x@GRAD": x.grad} | {f"{w.name}@GRAD": w.grad for w in layer.parameters()}

    tool.rewrite("backward", path)
    feed = {"x": x.numpy()} | {f"grad_input_{i}": seed.numpy() for i, seed in seeds.items()}
    results = graphopt.paddle.load(tool.folder / "out.json", tool.folder / "model").step(feed)
    assert max(relative_error(results[key], want.numpy()) for key, want in wanted.items()) < 1e-6


@pytest.fixture
def small(tool):
    """A forward-only program with a loss, its layer, and a batch for each step."""
    paddle.seed(0)
    with paddle.utils.unique_name.guard():
        layer = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1D(8), nn.Tanh(), nn.Dropout(0.0), nn.Linear(8, 3))
    specs = [InputSpec([-1, 6], name="x")], fn.cross_entropy, [InputSpec([-1], "int64", "y")]
    random = np.random.default_rng(0)
    batches = [
        {"x": random.standard_normal((9, 6), np.float32), "y": random.integers(3, size=9)} for _ in range(5)
    ]
    return lambda: graphopt.paddle.save_forward(tool.folder / "model", layer, *specs), layer, batches


def gradients_of(tool, path, options):
    tool.rewrite(f"backward{{loss=loss {options}}}", path)
    return {output["name"].removesuffix("@GRAD") for output in tool.json("print", "out.json")["outputs"][1:]}


def test_which_gradients_are_found(tool, small):
    save, layer, _ = small
    names = [p.name for p in layer.parameters() if not p.stop_gradient]
    assert gradients_of(tool, save(), "") == set(names)
    assert gradients_of(tool, save(), "parameters=x,linear_1.*") == {"x", *names[-2:]}
    assert gradients_of(tool, save(), "parameters=scope:BatchNorm1D") == set(names[2:4])
    assert gradients_of(tool, save(), "no_grad=op:tanh,linear_1.b_0") == {"linear_1.w_0"}
    assert not any(op["op"] == "pd_op.batch_norm_grad" for op in tool.ops())
    layer[0].weight.stop_gradient = layer[1].bias.stop_gradient = True
    assert gradients_of(tool, save(), "") == set(names) - {layer[0].weight.name, layer[1].bias.name}


def test_test_mode_is_kept_with_a_warning(tool, small):
    save, layer, batches = small
    layer[3].p = 0.5
    layer.eval()
    assert "test mode" in tool.rewrite("backward{loss=loss}", save())["warnings"][0]
    results = graphopt.paddle.load(tool.folder / "out.json", tool.folder / "model").step(batches[0])
    fn.cross_entropy(layer(paddle.to_tensor(batches[0]["x"])), paddle.to_tensor(batches[0]["y"])).backward()
    assert relative_error(results["linear_0.w_0@GRAD"], layer[0].weight.grad.numpy()) < 1e-6


def test_what_cannot_be_differentiated_is_named(tool, testdata, small):
    def error(function, options=""):
        layer = Function(function, [ROW])
        path = graphopt.paddle.save_forward(tool.folder / "bad", layer, [InputSpec(ROW, name="x")])
        return tool(f"--passes=backward{{{options}}}", path, "out.json", status=2).stderr

    listed = error(
        lambda x, w: paddle.nextafter(x, w) + paddle.mode(x * w)[0] + paddle.bernoulli(w.sigmoid())
    )
    assert "no gradient rule" in listed
    assert ("pd_op.nextafter" in listed, "pd_op.mode" in listed) == (True, False)
    assert "changes in place" in error(lambda x, w: paddle._C_ops.scale_((x * w).exp(), 2.0, 0.0, True))
    assert "is f32[6], not one real number" in error(lambda x, w: x * w, "loss=output_0")
    assert "none of the outputs, which are output_0" in error(lambda x, w: x * w, "loss=cost")
    assert "no gradient reaches" in error(lambda x, w: (x * w).detach())
    tool("--passes=backward{undetach}", "bad.json", "out.json")
    for path, message in (
        ("paddle/mlp.json", "backward pass already"),
        ("graphopt/v1-torch.json", "comes with its"),
    ):
        assert message in tool("--passes=backward", testdata / path, "out.json", status=2).stderr
    assert "run `backward` first" in tool("--passes=optimizer", small[0](), "out.json", status=2).stderr


OPTIMIZERS = {
    "kind=sgd weight_decay=0.1 clip_value=0.05": lambda **common: paddle.optimizer.SGD(
        weight_decay=0.1, grad_clip=nn.ClipGradByValue(0.05), **common
    ),
    "": paddle.optimizer.Momentum,
    "momentum=0.8 nesterov weight_decay=0.1 clip_norm=0.1": lambda **common: paddle.optimizer.Momentum(
        momentum=0.8, use_nesterov=True, weight_decay=0.1, grad_clip=nn.ClipGradByNorm(0.1), **common
    ),
    "kind=adamw epsilon=1e-3": lambda **common: paddle.optimizer.AdamW(epsilon=1e-3, **common),
    "kind=adamw beta1=0.8 beta2=0.9 epsilon=1e-3 weight_decay=0.3 "
    "no_decay=*.b_0 clip_global_norm=0.2": lambda **common: paddle.optimizer.AdamW(
        beta1=0.8,
        beta2=0.9,
        epsilon=1e-3,
        weight_decay=0.3,
        apply_decay_param_fun=lambda name: ".b_" not in name,
        grad_clip=nn.ClipGradByGlobalNorm(0.2),
        **common,
    ),
}


@pytest.mark.parametrize("options", OPTIMIZERS)
def test_an_optimizer_follows_paddles(tool, small, options):
    save, layer, batches = small
    tool.rewrite(f"backward{{loss=loss}},optimizer{{lr=0.1 {options}}}", save())
    trainer = graphopt.paddle.load(tool.folder / "out.json", tool.folder / "model")
    optimizer = OPTIMIZERS[options](learning_rate=0.1, parameters=layer.parameters())
    for step, batch in enumerate(batches):
        if step == 3:
            trainer.save_state(tool.folder / "half")
            trainer = graphopt.paddle.load(tool.folder / "out.json", tool.folder / "half")
            trainer.set_learning_rate(0.03)
            optimizer.set_lr(0.03)
        assert list(trainer.step(batch)) == ["loss"]
        fn.cross_entropy(layer(paddle.to_tensor(batch["x"])), paddle.to_tensor(batch["y"])).backward()
        optimizer.step()
        optimizer.clear_grad()
    for parameter in layer.parameters():
        np.testing.assert_allclose(trainer.state()[parameter.name], parameter.numpy(), rtol=1e-5, atol=2e-6)


@pytest.mark.parametrize("name", paddle_models.MODELS)
def test_a_model_trains_as_with_paddles_optimizer(tool, name):
    make = (
        (lambda: paddle_models.transformer(depth=2)) if name == "transformer" else paddle_models.MODELS[name]
    )
    model = paddle_models.build(make)
    options = "kind=adamw" if name == "transformer" else "lr=0.02 weight_decay=1e-4"
    path = graphopt.paddle.save_forward(
        tool.folder / "forward", model.layer, [model.x], fn.cross_entropy, [model.y]
    )
    tool.rewrite(f"backward{{loss=loss}},optimizer{{{options}}}", path)
    states = []
    for program in (model.save(tool.folder / "own"), tool.folder / "out.json"):
        trainer = graphopt.paddle.load(program, tool.folder / "own")
        paddle.seed(1)
        for step in range(5):
            trainer.step(model.batch(step))
        states.append(trainer.state())
    assert max(relative_error(states[1][p.name], states[0][p.name]) for p in model.layer.parameters()) < 1e-6


def test_backward_fit_and_dgc_chain_from_a_forward_only_file(tool):
    model = paddle_models.build(paddle_models.mlp)
    path = graphopt.paddle.save_forward(
        tool.folder / "model", model.layer, [model.x], fn.cross_entropy, [model.y]
    )
    tool.rewrite("backward{loss=loss},optimizer{kind=adamw},fit{budget=50%},dgc{sparsity=0.9}", path)
    trainer = graphopt.paddle.load(tool.folder / "out.json", tool.folder / "model")
    trainer.save_inputs(tool.folder / "inputs", model.batch(0))
    losses = [float(trainer.step(model.batch(0))["loss"]) for _ in range(3)]
    assert losses[2] < losses[1] < losses[0]
    report = tool.json("run", "out.json", "--inputs=inputs", "--steps=3")
    assert report["scalar_outputs"]["loss"] == pytest.approx(losses, rel=1e-5)


def test_an_image_that_is_sampled_need_have_no_gradient(tool):
    layer = Function(lambda x, grid: fn.grid_sample(x, grid).sum(), [[2, 3, 3, 2]])
    x = paddle.randn(IMAGE)
    path = graphopt.paddle.save_forward(
        tool.folder / "model", layer, [InputSpec(IMAGE, name="x")], lambda y: y
    )
    tool.rewrite("backward{loss=loss}", path)
    found = graphopt.paddle.load(tool.folder / "out.json", tool.folder / "model").step(x=x.numpy())
    x.stop_gradient = False
    layer(x).backward()
    np.testing.assert_allclose(
        found[f"{layer.weights[0].name}@GRAD"], layer.weights[0].grad.numpy(), rtol=1e-5
    )


def test_a_synchronized_batch_norm_gets_its_gradient_op(tool):
    """It has no kernel for a CPU, so Paddle can only load it. It is a batch norm in all but name."""
    layer = nn.Sequential(nn.Conv2D(4, 4, 1), nn.BatchNorm2D(4))
    path = graphopt.paddle.save_forward(
        tool.folder / "model", layer, [InputSpec(IMAGE, name="x")], paddle.sum
    )
    (tool.folder / "sync.json").write_text(
        path.read_text().replace('"1.batch_norm_"', '"1.sync_batch_norm_"')
    )
    found = []
    for source in (path, "sync.json"):
        tool.rewrite("backward{loss=loss}", source)
        program = parse_program((tool.folder / "out.json").read_bytes())
        (op,) = [op for op in program.global_block().ops if op.name().endswith("batch_norm_grad")]
        found.append((op.name(), op.attrs()))
    assert found[1] == ("pd_op.sync_batch_norm_grad", *found[0][1:])


def test_fused_linear_gets_the_gradient_op_that_paddle_gives_it(tool):
    """It has no kernel for a CPU."""
    program = paddle.static.Program()
    with static_mode(), paddle.static.program_guard(program):
        inputs = [
            paddle.static.data(name, shape) for name, shape in (("x", [4, 8]), ("w", [8, 8]), ("b", [8]))
        ]
        for each in inputs:
            each.stop_gradient = False
        loss = paddle._C_ops.fused_gemm_epilogue(*inputs, False, True, "none")[0].sum()
        paddle._C_ops.fetch(loss, "loss", 0)
        serialize_pir_program(program, str(tool.folder / "forward.json"))
        paddle.static.gradients(loss, inputs)
    tool.rewrite("backward{loss=loss parameters=x,w,b}", "forward.json")

    def outline(whole):
        (op,) = [op for op in whole.global_block().ops if op.name().endswith("epilogue_grad")]
        sources = [
            each.get_defining_op().name()
            for each in op.operands_source()
            if each.initialized() and each.get_defining_op()
        ]
        notes = ("op_callstack", "op_role", "stop_gradient", "struct_name", "origin_id")
        return op.name(), sources, {name: each for name, each in op.attrs().items() if name not in notes}

    assert outline(parse_program((tool.folder / "out.json").read_bytes())) == outline(program)
    (tool.folder / "gelu.json").write_text(
        (tool.folder / "forward.json").read_text().replace('"none"', '"gelu"')
    )
    done = tool("--passes=backward{loss=loss parameters=w}", "gelu.json", "out.json", status=2)
    assert "no gradient with an activation" in done.stderr


def test_dynamic_image_sizes_are_worked_out(tool):
    def function(x, a, b):
        small = fn.max_pool2d(fn.conv2d(x, a, stride=2, padding=1), 3, 2, ceil_mode=True)
        large = fn.interpolate(fn.conv2d_transpose(small, b, stride=2), scale_factor=2)
        return paddle.concat([large, large], 3).transpose([0, 3, 2, 1]) @ a[:, :, 0, 0]

    layer = Function(function, [[4, 4, 3, 3], [4, 4, 2, 2]])
    peaks = []
    for shape, dims in (([3, 4, 50, 38], []), ([-1, 4, -1, -1], ["--dim=batch=3,x.2=50,x.3=38"])):
        path = graphopt.paddle.save_forward(tool.folder / "model", layer, [InputSpec(shape, name="x")])
        tool("--passes=backward", path, "out.json")
        peaks.append(
            [[value["bytes"] for value in op["out"]] for op in tool.json("print", "out.json", *dims)["ops"]]
        )
    assert peaks[0] == peaks[1]


def test_a_file_of_version_1_keeps_its_version_and_trains(tool):
    layer = Function(lambda x, w: fn.avg_pool2d(x * w, 2), [ROW])
    path = graphopt.paddle.save_forward(tool.folder / "model", layer, [InputSpec(IMAGE, name="x")])
    old = json.loads(path.read_text())
    old["base_code"]["version"] = 1
    ops = old["program"]["regions"][0]["blocks"][0]["ops"]
    (pool,) = [op for op in ops if op["#"] == "1.pool2d"]
    pool["A"] = json.loads(json.dumps(pool["A"]).replace("a_i64", "a_i32"))
    path.write_text(json.dumps(old))
    tool.rewrite("backward", path)
    new = json.loads((tool.folder / "out.json").read_text())
    assert new["base_code"]["version"] == 1
    assert pool in new["program"]["regions"][0]["blocks"][0]["ops"]
    trainer = graphopt.paddle.load(tool.folder / "out.json", tool.folder / "model")
    results = trainer.step(x=np.ones(IMAGE), grad_input_0=np.ones([2, 4, 3, 3]))
    assert results[f"{layer.weights[0].name}@GRAD"].tolist() == [2 * 4 * 6 / 4] * 6
