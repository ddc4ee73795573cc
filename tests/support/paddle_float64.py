"""How far a float32 training step is from the same step in float64, in stock Paddle and on the runtime.

ReLU and max pooling are not smooth. Among a ResNet's millions of activations a few are within rounding of
0, or of their neighbour, and each that falls the other way changes every earlier gradient by about 1e-3. So
the float64 step takes the same branches as the step that it judges, and what remains is rounding alone.
"""

import json
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import nn
from safetensors.numpy import load_file

import graphopt.paddle
import paddle_models
from graphopt._core.executable import find_program

Arrays = dict[str, NDArray[Any]]
TESTDATA = Path(__file__).parents[2] / "testdata" / "paddle"


@dataclass(frozen=True)
class Distances:
    """For one tensor: the norm of its float64 value, and each engine's L2 distance from that value."""

    norm: float
    paddle: float
    runtime: float

    @property
    def is_zero(self) -> bool:
        """True of the gradient of a key's bias, since softmax ignores what is added to a whole row."""
        return self.norm < 1e-15


def distances_from_float64(name: str, folder: Path, device: str = "--device=cpu") -> dict[str, Distances]:
    """For each tensor that one step of a model of testdata leaves, with dropout off.

    After one step, Momentum's velocity and AdamW's first moment stand for the gradients.
    """
    model = paddle_models.build(paddle_models.MODELS[name])
    for parameter in model.layer.parameters():
        if ".b_" in parameter.name:  # Paddle starts biases at zero, which would hide one that is left out
            size = parameter.shape[0]
            parameter.set_value(np.random.default_rng(size).normal(0, 0.2, size).astype(np.float32))
    model.save(folder / "model")
    path = _write_probed_step(name, folder)

    trainer = graphopt.paddle.load(path, folder / "model")
    start, batch = trainer.state(), model.batch(0)
    trainer.save_inputs(folder / "inputs", batch)
    theirs = {f"output:{key}": array for key, array in trainer.step(batch).items()} | trainer.state()
    words = ["run", str(path), device, "--inputs=inputs", "--save=results", "--poison"]
    subprocess.run([find_program(), *words], cwd=folder, check=True, stdout=subprocess.DEVNULL)
    ours = load_file(folder / "results")

    exact_for_theirs = _float64_step(name, start, batch, theirs)
    exact_for_ours = _float64_step(name, start, batch, ours) if "output:relu0" in ours else exact_for_theirs
    return {
        key: Distances(
            norm=float(np.linalg.norm(exact_for_ours[key])),
            paddle=float(np.linalg.norm(theirs[key] - exact_for_theirs[key])),
            runtime=float(np.linalg.norm(ours[key] - exact_for_ours[key])),
        )
        for key in theirs
    }


def _write_probed_step(name: str, folder: Path) -> Path:
    """testdata's program with every dropout rate set to 0, and the Nth ReLU's result fetched as reluN."""
    document = json.loads((TESTDATA / f"{name}.json").read_text())
    ops = document["program"]["regions"][0]["blocks"][0]["ops"]
    rates = {op["I"][2]["%"] for op in ops if op["#"] == "1.dropout"}
    for op in ops:
        if op["#"] == "1.full" and op["O"][0]["%"] in rates:
            next(attribute for attribute in op["A"] if attribute["N"] == "value")["AT"]["D"] = 0.0
    (folder / "in.json").write_text(json.dumps(document))

    step = graphopt.paddle.load(folder / "in.json", folder / "model")
    relus = [op.result(0) for op in step.program.global_block().ops if op.name() == "pd_op.relu"]
    fetch = {f"relu{number}": value for number, value in enumerate(relus)}
    return graphopt.paddle.save_program(folder / "probed", step.program, fetch, step.scope)


@contextmanager
def _float64_by_default() -> Iterator[None]:
    paddle.set_default_dtype("float64")
    try:
        with paddle.utils.unique_name.guard():  # so that the optimizer's state is named as in the program
            yield
    finally:
        paddle.set_default_dtype("float32")


def _float64_step(name: str, start: Arrays, batch: Arrays, judged: Arrays) -> Arrays:
    """What a step from `start` leaves in Paddle's eager mode, if it branches as the step `judged` did."""
    with _float64_by_default():
        model = paddle_models.build(paddle_models.MODELS[name])
        for parameter in model.layer.parameters():
            parameter.set_value(start[parameter.name].astype(np.float64))
        relus = _branch_like(judged, model.layer)
        x = batch["x"].astype(np.float64) if batch["x"].dtype == np.float32 else batch["x"]
        loss = nn.functional.cross_entropy(model.layer(paddle.to_tensor(x)), paddle.to_tensor(batch["y"]))
        loss.backward()
        model.optimizer.step()
    tensors = {parameter.name: parameter for parameter in model.layer.parameters()}
    tensors |= model.optimizer.state_dict() | relus | {"output:loss": loss}
    rates = {key: np.array(model.optimizer.get_lr()) for key in start if key.startswith("learning_rate")}
    return rates | {key: tensor.numpy() for key, tensor in tensors.items()}


def _branch_like(judged: Arrays, network: nn.Layer) -> dict[str, paddle.Tensor]:
    """Turns dropout off, and makes ReLUs and max pooling choose by `judged`. Collects the ReLUs' results."""
    relus: dict[str, paddle.Tensor] = {}

    def relu(_layer: nn.Layer, inputs: tuple[paddle.Tensor], result: paddle.Tensor) -> paddle.Tensor:
        key = f"output:relu{len(relus)}"
        relus[key] = result  # the true ReLU, so that a branch that is wrong by more than rounding shows
        return inputs[0] * paddle.to_tensor(judged[key] > 0).astype("float64")

    def max_pool(layer: nn.Layer, inputs: tuple[paddle.Tensor], result: paddle.Tensor) -> paddle.Tensor:
        judged_input = paddle.to_tensor(judged[f"output:relu{len(relus) - 1}"])
        _, chosen = nn.functional.max_pool2d(judged_input, layer.ksize, layer.stride, layer.padding, True)
        return inputs[0].flatten(2).take_along_axis(chosen.flatten(2), 2, False).reshape(result.shape)

    for layer in network.sublayers():
        if isinstance(layer, nn.ReLU):
            layer.register_forward_post_hook(relu)
        elif isinstance(layer, nn.MaxPool2D):
            layer.register_forward_post_hook(max_pool)
        elif isinstance(layer, nn.Dropout | nn.MultiHeadAttention):
            layer.training = False
    return relus
