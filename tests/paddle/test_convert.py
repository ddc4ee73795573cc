"""A ProgramDesc, converted, does in stock Paddle what it did in the older format."""

import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import paddle
import paddle.inference
import pytest
from paddle import nn
from paddle.nn import functional as F

import graphopt
import graphopt.paddle
from graphopt.convert import convert, main
from graphopt.paddle._modes import static_mode
from stock_paddle import launch_ranks

pytestmark = pytest.mark.filterwarnings("ignore:(?s).*is deprecated since")

RANDOM = np.random.default_rng(0)
BATCH = {"x": RANDOM.standard_normal((6, 3, 8, 8), dtype=np.float32), "y": RANDOM.integers(4, size=(6, 1))}


@contextmanager
def older_format():
    with paddle.pir_utils.OldIrGuard(), static_mode(), paddle.utils.unique_name.guard():
        program, startup = paddle.static.Program(), paddle.static.Program()
        with paddle.static.program_guard(program, startup), paddle.static.scope_guard(paddle.static.Scope()):
            paddle.seed(0)
            yield program, startup


def classifier():
    x, y = paddle.static.data("x", [None, 3, 8, 8]), paddle.static.data("y", [None, 1], "int64")
    nn.Linear(2, 2)  # weights that no op reads
    hidden = paddle.static.nn.batch_norm(paddle.static.nn.conv2d(x, 4, 3), act="relu")
    hidden = paddle.reshape(hidden, [0, 4, 36])
    for _ in range(3):
        hidden = paddle.static.nn.fc(hidden, 32, activation="tanh")
    scores = paddle.static.nn.fc(hidden, 4)
    return x, scores, F.cross_entropy(scores, y)


def as_paddle_2_saves(program):
    """Adam has no AMSGrad there, and a reshape's gradient op has `XShape` in place of `X`."""
    desc = paddle.base.core.ProgramDesc(program.desc)
    for op in map(desc.block(0).op, range(desc.block(0).op_size())):
        if op.type() == "adamw":
            op.remove_input("Moment2Max")
            op.remove_output("Moment2MaxOut")
            op.remove_attr("amsgrad")
        elif op.type() == "reshape2_grad":
            assert "XShape" in op.input_names()
            op.remove_input("X")
    return desc.serialize_to_string()


def save_training(prefix, make_optimizer):
    """After one step, so that the optimizer has state. Returns the next losses, and the scores' name."""
    with older_format() as (program, startup):
        _, scores, loss = classifier()
        make_optimizer().minimize(loss)
        average = paddle.static.create_global_var([32], 0.0, "float32", persistable=True)
        with program._optimized_guard([]):  # a moving average reads an updated parameter
            paddle.assign(average * 0.9 + program.global_block().var("fc_1.b_0") * 0.1, average)
        executor = paddle.static.Executor()
        executor.run(startup)
        executor.run(program, BATCH, [loss])
        paddle.static.save(program, str(prefix))
        prefix.with_suffix(".pdmodel").write_bytes(as_paddle_2_saves(program))
        return [executor.run(program, BATCH, [loss])[0].item() for _ in range(4)], scores.name


def train_without_the_bridge(path, prefix):
    scope, executor = paddle.static.Scope(), paddle.static.Executor()
    with static_mode(), paddle.static.scope_guard(scope):
        program = paddle.load(str(path))
        for suffix in (".pdparams", ".pdopt"):
            for name, array in paddle.load(f"{prefix}{suffix}", return_numpy=True).items():
                scope.var(name).get_tensor().set(array, paddle.CPUPlace())
        return [executor.run(program, dict(BATCH), ["loss"])[0].item() for _ in range(4)]


OPTIMIZERS = {
    "momentum": lambda: paddle.optimizer.Momentum(0.05, weight_decay=0.01),
    "adamw": lambda: paddle.optimizer.AdamW(0.01, grad_clip=nn.ClipGradByValue(0.01)),
    "adamax": lambda: paddle.optimizer.Adamax(0.01),
}


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_a_training_program_gives_the_same_losses(tool, kind):
    expected, _ = save_training(tool.folder / "old", OPTIMIZERS[kind])
    path, state = tool.folder / "new" / "model.json", tool.folder / "new" / "model"
    convert(tool.folder / "old.pdmodel", path)
    tool("--passes=recompute", "--dim=batch=64", path, "small.json")
    assert tool.clones("small.json")
    assert expected[-1] < expected[0]
    for file in (path, tool.folder / "small.json"):
        trainer = graphopt.paddle.load(file, state)
        assert [trainer.step(BATCH)["loss"].item() for _ in range(4)] == expected
        assert train_without_the_bridge(file, state) == expected
    if kind != "adamax":  # for which the runtime has no kernel
        tool("verify", "--run", "--dim=batch=6", path, "small.json")


def test_the_command_converts_beside_the_weights_and_dgc_finds_the_optimizer(tool):
    _, scores = save_training(tool.folder / "model", OPTIMIZERS["momentum"])
    weights = (tool.folder / "model.pdparams").stat()
    words = [sys.executable, "-Ximporttime", "-m", "graphopt.convert", "model.pdmodel", "model.json"]
    done = subprocess.run([*words, f"--fetch={scores}"], cwd=tool.folder, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "model.json\n"), done.stderr
    assert "| torch\n" not in done.stderr and " paddle\n" in done.stderr
    assert (tool.folder / "model.pdparams").stat().st_ino == weights.st_ino
    report = tool.rewrite("dgc{nranks=1 min_elements=1024 sparsity=0.9}", "model.json")
    assert report["counts"]["compressed_parameters"] == 3
    trainer = graphopt.paddle.load(tool.folder / "out.json", tool.folder / "model")
    steps = [trainer.step(BATCH) for _ in range(4)]
    assert steps[-1]["loss"] < steps[0]["loss"]
    assert steps[0][scores].shape == (6, 4)


def test_the_main_job_trains_two_ranks_in_stock_paddle(tool):
    """By the manual's script, which does not import graphopt."""
    with older_format() as (program, startup):
        x, y = paddle.static.data("x", [None, 128]), paddle.static.data("y", [None, 1], "int64")
        for _ in range(4):
            x = paddle.static.nn.fc(x, 128, activation="gelu")
        paddle.optimizer.Momentum(0.05).minimize(F.cross_entropy(paddle.static.nn.fc(x, 4), y))
        paddle.static.Executor().run(startup)
        paddle.static.save(program, str(tool.folder / "model"))
    convert(tool.folder / "model.pdmodel", tool.folder / "model.json")
    report = tool.json("--passes=recompute,dgc", "--dim=batch=512", "model.json", "out.json")
    assert report["passes"][1]["counts"]["compressed_parameters"] == 4 and tool.clones()
    tool("verify", "model.json", "out.json", "--dim=batch=512", "--run", "--updates-may-differ")
    script = Path(__file__).parents[2] / "docs" / "examples" / "train_ranks.py"
    assert "import graphopt" not in script.read_text()
    launch_ranks(tool.folder, 2, str(script))
    first, second = (np.load(tool.folder / f"rank{rank}.npz") for rank in range(2))
    assert first["losses"][0] != second["losses"][0]
    assert first["losses"][-5:].mean() < 0.8 * first["losses"][:5].mean()
    assert [name for name in first if not np.array_equal(first[name], second[name])] == ["losses"]


def save_inference_model(prefix):
    with older_format() as (program, startup):
        x, scores, _ = classifier()
        executor = paddle.static.Executor()
        executor.run(startup)
        paddle.static.save_inference_model(prefix, [x], [scores], executor)
        return executor.run(program.clone(for_test=True), BATCH, [scores])[0]


def jit_save(prefix):
    paddle.seed(0)
    with paddle.utils.unique_name.guard():
        layer = nn.Sequential(nn.Conv2D(3, 4, 3), nn.Dropout(0.01), nn.Flatten(), nn.Linear(144, 4)).eval()
    with paddle.pir_utils.OldIrGuard():
        paddle.jit.save(layer, prefix, [paddle.static.InputSpec([None, 3, 8, 8], name="x")])
    return layer(paddle.to_tensor(BATCH["x"])).numpy()


@pytest.mark.parametrize("save", [save_inference_model, jit_save])
def test_an_export_predicts_the_same_and_can_be_trained(tool, save):
    expected, new = save(str(tool.folder / "old")), str(tool.folder / "new")
    convert(tool.folder / "old.pdmodel", f"{new}.json")
    config = paddle.inference.Config(f"{new}.json", f"{new}.pdiparams")
    config.disable_glog_info()
    (predicted,) = paddle.inference.create_predictor(config).run([paddle.to_tensor(BATCH["x"])])
    (stepped,) = graphopt.paddle.load(f"{new}.json", new).step(x=BATCH["x"]).values()
    for result in (predicted.numpy(), stepped, paddle.jit.load(new)(paddle.to_tensor(BATCH["x"])).numpy()):
        np.testing.assert_allclose(result, expected, atol=1e-5)

    passes = "loss{kind=cross_entropy},backward{loss=loss train},optimizer{kind=sgd lr=0.05}"
    tool(f"--passes={passes}", "new.json", "step.json")
    trainer = graphopt.paddle.load(tool.folder / "step.json", new)
    before = trainer.state()["conv2d_0.w_0"]
    losses = [trainer.step(x=BATCH["x"], label=BATCH["y"][:, 0])["loss"] for _ in range(3)]
    assert losses[2] < losses[1] < losses[0]
    assert (trainer.state()["conv2d_0.w_0"] != before).any()


def test_bad_input_is_named_and_nothing_is_written(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    save_inference_model("good")
    with older_format() as (program, startup):
        classifier()
        paddle.static.Executor().run(startup)
        paddle.static.save(program, "forward")
    content, weights = (tmp_path / "good.pdmodel").read_bytes(), (tmp_path / "good.pdiparams").read_bytes()
    files = {
        "empty.pdmodel": b"",
        "cut.pdmodel": content[: len(content) // 2],
        "short.pdmodel": content,
        "short.pdiparams": weights[:100],
        "custom.pdmodel": content.replace(b"\x1a\x04relu", b"\x1a\x04acme"),
        "out.json": b"earlier",
    }
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    before = sorted(os.listdir())
    for words, message in [
        ("missing.pdmodel out.json", "missing.pdmodel: there is no such file"),
        ("good.pdiparams out.json", "good.pdiparams: the name must end in .pdmodel or .pt2"),
        ("good.pdmodel good.pdmodel", "ends in .json"),
        ("empty.pdmodel out.json", "empty.pdmodel: Paddle cannot read it"),
        ("cut.pdmodel out.json", "cut.pdmodel: Paddle cannot read it"),
        ("short.pdmodel out.json", "cannot load short.pdiparams"),
        ("custom.pdmodel out.json", "acme"),
        ("forward.pdmodel out.json", "no fetch and no loss; name its results, as in --fetch=mean_0.tmp_0"),
        ("good.pdmodel out.json --fetch=z", "no variable 'z'"),
    ]:
        assert main(words.split()) == 2
        assert message in capsys.readouterr().err
    assert (sorted(os.listdir()), (tmp_path / "out.json").read_bytes()) == (before, b"earlier")

    (tmp_path / "short.pdiparams").unlink()
    with pytest.warns(graphopt.GraphoptWarning, match=r"there is no short\.pdiparams"):
        assert main(["short.pdmodel", "out.json"]) == 0
