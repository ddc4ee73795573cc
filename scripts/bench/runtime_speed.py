"""The time of a training step on the bundled CPU runtime, beside PyTorch's eager mode on the same cores.

The two take turns, and each figure is the median over the rounds of a round's median step.
"""

import json
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import diffusers
import timm
import torch
import transformers as hf
from torch.nn import functional as fn

import graphopt.torch
from architectures import Step
from graphopt._core.executable import find_program
from torch_models import Loss, Recipe, llama

ROUNDS, STEPS = 5, 4


def transformer() -> Recipe:
    config = hf.GPT2Config(
        n_layer=4,
        n_embd=384,
        n_head=6,
        vocab_size=4096,
        n_positions=256,
        use_cache=False,
        bos_token_id=0,
        eos_token_id=0,
    )
    net = hf.GPT2LMHeadModel(config)
    net.loss_type = "ForCausalLM"
    return Loss(net).train(), lambda: {key: torch.randint(4096, (4, 256)) for key in ("input_ids", "labels")}


def resnet() -> Recipe:
    net = hf.ResNetForImageClassification(hf.ResNetConfig(num_labels=1000))
    return Loss(net).train(), lambda: {
        "pixel_values": torch.randn(4, 3, 224, 224),
        "labels": torch.randint(1000, (4,)),
    }


def mobilenet() -> Recipe:
    net = timm.create_model("mobilenetv2_100")
    return Step(net, lambda net, x, y: fn.cross_entropy(net(x), y)), lambda: {
        "x": torch.randn(8, 3, 224, 224),
        "y": torch.randint(1000, (8,)),
    }


def unet() -> Recipe:
    """The denoiser of DDPM, at half its width."""
    net = diffusers.UNet2DModel(
        block_out_channels=(64, 128, 128),
        down_block_types=("DownBlock2D", "AttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "AttnUpBlock2D", "UpBlock2D"),
        attention_head_dim=64,
    )
    return Step(net, lambda net, x, t, noise: fn.mse_loss(net(x, t).sample, noise)), lambda: {
        "x": torch.randn(8, 3, 32, 32),
        "t": torch.randint(1000, (8,)),
        "noise": torch.randn(8, 3, 32, 32),
    }


def compare(name: str, recipe: Recipe, folder: Path) -> None:
    model, make_batch = recipe
    batch = make_batch()
    optimizer = torch.optim.SGD(model.parameters(), 1e-4, 0.9)
    program, inputs = folder / f"{name}.json", folder / f"{name}.inputs"
    graphopt.torch.export(program, model, kwargs=batch, optimizer=optimizer)
    graphopt.torch.load(program, model, optimizer).save_inputs(inputs, **batch)

    def eager_step() -> float:
        start = time.perf_counter()
        optimizer.zero_grad()
        model(**batch).backward()
        optimizer.step()
        return time.perf_counter() - start

    command = [
        find_program(),
        "run",
        str(program),
        f"--inputs={inputs}",
        f"--steps={STEPS}",
        "--device=cpu",
        "--json",
    ]
    ours, theirs = [], []
    for _ in range(ROUNDS):  # the first step of each round is a warm-up
        theirs.append(statistics.median([eager_step() for _ in range(STEPS)][1:]))
        report = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
        ours.append(statistics.median(report["step_seconds"][1:]))
    runtime, eager = statistics.median(ours), statistics.median(theirs)
    print(f"| {name} | {eager:.2f} s | {runtime:.2f} s | {runtime / eager:.2f} |", flush=True)


def main() -> None:
    print("| Step | PyTorch eager | graphopt run | Ratio |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        compare("GPT-2", transformer(), Path(folder))
        compare("Llama", llama(4, 384, 1024, 6, 4096, 4, 256, 0.0), Path(folder))
        compare("ResNet-50", resnet(), Path(folder))
        compare("MobileNetV2", mobilenet(), Path(folder))
        compare("U-Net", unet(), Path(folder))


if __name__ == "__main__":
    main()
