"""Models that are larger than their GPU: whole steps with clipping and AdamW, beside FSDP2's offloading."""

import copy
import gc
import os
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.utils.checkpoint import checkpoint

import graphopt.torch
from gpu_check.decoder import VOCABULARY, Decoder
from gpu_check.devices import GIB, MIB, expect_same_bits, fill_gpu, half_precision, need_gpu, seconds_of
from gpu_check.findings import expect, expect_of_numbers, figure, skip
from gpu_check.llama import LARGE, SMALL, stock_llama

_CHUNK = 1024  # tokens in a chunk of the loss


def trainer(model: nn.Module, loss: Callable[[], Tensor], batches: int = 1) -> Callable[[], float]:
    trained = [each for each in model.parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(trained, 1e-4, fused=True)

    def step() -> float:
        for _ in range(batches):
            (last := loss()).backward()
        nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return float(last.item())

    return step


def bits_of_streaming(device: str) -> None:
    torch.use_deterministic_algorithms(True)
    torch.manual_seed(0)
    on_host, x = (
        Decoder(8, 512 if device == "cuda" else 64, 0.1),
        torch.randint(VOCABULARY, (2, 64)).to(device),
    )

    def weights_after_training(model: nn.Module) -> list[Tensor]:
        torch.manual_seed(1)
        step = trainer(model, lambda: model(x), batches=2)
        for _ in range(3):
            step()
        return [each.detach().cpu() for each in model.parameters()]

    expected = weights_after_training(copy.deepcopy(on_host).to(device))
    gc.collect()
    total = 3 * sum(each.nbytes for each in on_host.parameters())
    if device == "cuda":
        _ballast = fill_gpu(leaving=total + 256 * MIB)
    place: Any = {"device": device} if device == "cuda" else {"device_memory": total, "disk": "."}
    model = graphopt.torch.fit(on_host, exact=True, effort=0.1, **place)
    expect_same_bits("as in eager mode", weights_after_training(model), expected)
    expect("streamed weights", graphopt.torch.report(model).placement)


def under_fsdp2(model: Any, tokens: Tensor) -> Callable[[], Tensor]:
    """With gradient checkpointing and a chunked loss, without which it does not fit."""
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("cpu:gloo,cuda:nccl", store=dist.HashStore(), rank=0, world_size=1)

    def piece(hidden: Tensor, labels: Tensor) -> Tensor:
        return nn.functional.cross_entropy(model.lm_head(hidden).float(), labels, reduction="sum")

    def forward(tokens: Tensor) -> Any:
        hidden = model.model(input_ids=tokens).last_hidden_state[:, :-1].flatten(0, 1)
        pairs = zip(hidden.split(_CHUNK), tokens[:, 1:].flatten().split(_CHUNK), strict=True)
        return sum(checkpoint(piece, *pair, use_reentrant=False) for pair in pairs) / len(hidden)

    model.gradient_checkpointing_enable({"use_reentrant": False})
    model.forward = forward
    for module in (*model.model.layers, model):
        fully_shard(module, offload_policy=CPUOffloadPolicy())
    model.model.rotary_emb.cuda()
    return lambda: model(tokens)


def larger_than_the_gpu(device: str, way: str) -> None:
    """`way` is fit or fsdp2. The GPU keeps free three quarters of what weights, gradients and state take."""
    need_gpu(device)
    if half_precision(device) != torch.bfloat16:
        skip("needs bfloat16, since AdamW's state underflows in float16")
    size = LARGE if torch.cuda.mem_get_info()[1] >= 75 * GIB else SMALL
    model, tokens = stock_llama(size, device)
    on_host = copy.deepcopy(model).cpu()
    step = trainer(model, lambda: model(input_ids=tokens, labels=tokens).loss)
    expected = [step() for _ in range(3)]
    unlimited = seconds_of(step, runs=3)

    model = on_host
    del step
    free = max(3 * sum(each.nbytes for each in model.parameters()), GIB)
    _ballast = fill_gpu(leaving=free)
    if way == "fit":
        graphopt.torch.fit(model, device=device, host_memory=8 * free)
        step = trainer(model, lambda: model(input_ids=tokens, labels=tokens).loss)
    else:
        step = trainer(model, under_fsdp2(model, tokens))
    losses = [step() for _ in range(3)]
    seconds = seconds_of(step, runs=3)
    predicted = f", predicted {1 + graphopt.torch.report(model).added_time:.2f}" if way == "fit" else ""
    figure(
        f"{size.name} in {free / GIB:.1f} GiB: step {seconds:.2f} s, {seconds / unlimited:.2f} times that "
        f"on the whole GPU{predicted}"
    )
    is_close = all(abs(own - other) <= 0.02 * other for own, other in zip(losses, expected, strict=True))
    expect_of_numbers(f"eager mode's losses {expected}, not {losses}", is_close)
