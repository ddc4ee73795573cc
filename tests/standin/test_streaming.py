"""Models that are larger than their GPU. No number is computed here, and nothing is timed."""

import io
import subprocess
import sys

import pytest
import torch
from torch import nn

import graphopt.torch

MIB = 2**20


def layers(count=96, width=2048):
    """Of 16 MiB each."""
    with torch.device("meta"):
        model = nn.Sequential(*(nn.Sequential(nn.Linear(width, width), nn.GELU()) for _ in range(count)))
    return model.to_empty(device="cpu")


def fitted(model, **options):
    return graphopt.torch.fit(model, device="cuda", effort=0.05, quiet=True, **options)


def train(model, **options):
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], **options)
    for _ in range(2):
        model.to("cuda")(torch.zeros(512, 2048, device="cuda")).sum().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
    return optimizer


@pytest.mark.parametrize("options", [{}, {"fused": True}], ids=str)
def test_a_full_fine_tune_fits_a_gpu_and_pins_no_second_copy(card, options):
    card.capacity = 1024 * MIB
    model = fitted(layers(32), host_memory=2048 * MIB)
    train(model, **options)
    assert {each.device.type for each in model.parameters()} == {"cuda"}
    assert 1024 * MIB < card.pinned_bytes <= 2048 * MIB
    report = graphopt.torch.report(model)
    assert "on the host: 512 MiB of weights, 512 MiB of gradients, 1.00 GiB of optimizer" in str(report)
    assert report.placement["device"]["gradients"] > 256 * MIB


@pytest.mark.parametrize(("kind", "is_streamed"), [(torch.optim.AdamW, True), (torch.optim.SGD, False)])
def test_a_model_on_its_gpu_is_streamed_unasked_only_if_nothing_else_fits(card, kind, is_streamed):
    card.capacity = 1024 * MIB
    model = graphopt.torch.fit(layers(16).cuda(), effort=0.05, quiet=True)
    optimizer = kind(model.parameters())
    for _ in range(2):
        model(torch.zeros(512, 2048, device="cuda")).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    assert (card.pinned_bytes > 0) == is_streamed


def test_device_memory_is_a_smaller_total():
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_reserved()
    model = layers()
    model[:-1].requires_grad_(False)
    train(fitted(model, device_memory=before + 1024 * MIB))
    assert torch.cuda.max_memory_reserved() <= before + 1024 * MIB


def test_a_checkpoint_waits_for_a_kernel_that_has_a_weights_address(card):
    card.capacity = 512 * MIB
    weight, syncs = fitted(layers(8))[0][0].weight, []
    for _ in range(2):
        before = card.syncs
        torch.save(weight, io.BytesIO())
        syncs.append(card.syncs - before)
        weight.data_ptr()
    assert syncs[0] == 0 < syncs[1]


def test_a_model_that_fits_is_only_moved(card):
    assert {type(each) for each in fitted(layers(2)).parameters()} == {nn.Parameter}
    assert card.pinned_bytes == 0


def test_a_host_that_is_too_small_is_refused_before_anything_is_moved(card):
    card.capacity = 1024 * MIB
    with pytest.raises(torch.OutOfMemoryError, match=r"weights take 512 MiB and their gradients 512 MiB"):
        fitted(model := layers(32), host_memory=600 * MIB)
    assert card.pinned_bytes == 0 and all(each.is_cpu for each in model.parameters())


def test_the_disk_takes_what_the_host_cannot(card, tmp_path):
    card.capacity = 512 * MIB
    optimizer = train(model := fitted(layers(8), host_memory=200 * MIB, disk=tmp_path))
    assert optimizer.state and 0 < card.pinned_bytes <= 200 * MIB
    assert graphopt.torch.report(model).placement["disk"]["optimizer state"] > 0


@pytest.mark.parametrize("keeps_waits", [True, False])
def test_pytorchs_stream_sanitizer_finds_a_race_only_without_the_waits(keeps_waits):
    code = f"""
import torch, graphopt.torch
from torch import nn
from torch.cuda import _sanitizer
from graphopt.torch import _placement
_placement._MOST_WITHOUT_STREAMING = _placement._RESIDENT_SHARE = _placement._SMALL_SHARE = 0
if not {keeps_waits}:
    torch.cuda.Stream.wait_event = lambda *_: None
_sanitizer.enable_cuda_sanitizer()
model = nn.Sequential(*(nn.Sequential(nn.Linear(64, 64), nn.GELU()) for _ in range(3)))
optimizer = torch.optim.AdamW(graphopt.torch.fit(model, device="cuda", effort=0.05).parameters())
for step in range(3):
    if step == 1:
        model[0][0].weight.streamed_storage.tiers.resident_limit = 40_000
    for _ in range(2):
        model(torch.zeros(512, 64, device="cuda")).sum().backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1)
    optimizer.step()
    optimizer.zero_grad()
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert ("possible data race" in done.stderr, done.returncode == 0) == (not keeps_waits, keeps_waits), (
        done.stderr
    )
