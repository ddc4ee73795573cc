"""`graphopt.torch.fit` on CUDA devices. No number is computed here, and nothing is timed."""

import pytest
import torch
from torch import nn

import graphopt.torch
from gpu_check.decoder import Decoder
from graphopt.torch._compat.allocator import allocator_settings, reserving_at_most

GIB = 2**30


def decoder(dropout=0.0, layers=6):
    with torch.device("cuda"):
        return Decoder(layers, 1024, dropout).to(torch.bfloat16)


def batch(length, rows=8):
    return torch.zeros(rows, length, dtype=torch.long, device="cuda")


def train(model, lengths):
    optimizer = torch.optim.AdamW(model.parameters())
    for length in lengths:
        optimizer.zero_grad()
        model(batch(length)).backward()
        optimizer.step()


def test_a_model_that_runs_out_of_memory_trains_with_no_budget(card):
    card.capacity = 3 * GIB
    model = decoder(0.1)
    with pytest.raises(torch.OutOfMemoryError):
        train(model, [2048])
    train(graphopt.torch.fit(model, quiet=True), [2048, 2048, 256, 3000, 256, 2048])
    assert graphopt.torch.report(model).peak_before > card.capacity


def test_what_largest_answers_on_the_host_trains_on_the_card(card):
    with torch.device("meta"):
        length = graphopt.torch.largest(
            Decoder(2, 1024, 0.0).to(torch.bfloat16),
            lambda n: torch.zeros(8, n, dtype=torch.long),
            3 * GIB,
            exact=True,
        )
    card.capacity = 3 * GIB - 3 * GIB // 8  # the stand-in has no context
    model = graphopt.torch.fit(decoder(layers=2), exact=True, quiet=True)
    train(model, [length] * 2)
    with pytest.raises(graphopt.GraphoptError, match="CUDA out of memory"):
        train(model, [2 * length])


def test_limiting_the_cache_frees_no_segment_that_holds_a_tensor():
    device, settings = torch.device("cuda", 0), allocator_settings()
    torch.empty(GIB, dtype=torch.uint8, device=device)
    in_its_segment = torch.empty(GIB // 2, dtype=torch.uint8, device=device)
    reserved = torch.cuda.memory_reserved()
    with reserving_at_most(device, reserved + GIB // 2, GIB // 8), pytest.raises(torch.OutOfMemoryError):
        torch.empty(3 * GIB // 4, dtype=torch.uint8, device=device)
    assert torch.cuda.memory_reserved() >= GIB + torch.cuda.memory_allocated() - in_its_segment.nbytes
    assert allocator_settings() == settings


def test_the_generator_moves_as_in_eager_mode_and_the_host_never_waits(card):
    offsets = []
    for model in (decoder(0.1), graphopt.torch.fit(decoder(0.1), "40%", quiet=True)):
        torch.manual_seed(0)
        syncs = card.syncs
        train(model, [512, 512])
        offsets.append(torch.cuda.default_generators[0].get_offset())
        assert card.syncs == syncs
    assert offsets[0] == offsets[1] > 0


def test_the_card_has_work_while_a_known_step_is_being_recorded(card):
    model = graphopt.torch.fit(decoder(), "50%", exact=True, quiet=True)
    shares = []
    for _ in range(2):
        model.zero_grad()
        tokens, start = batch(512), card.launches
        loss = model(tokens)
        forward = card.launches - start
        loss.backward()
        shares.append(forward / (card.launches - start))
    assert shares[0] == 0 and shares[1] > 0.1


def test_it_offloads_if_it_is_given_host_memory(card):
    model = graphopt.torch.fit(
        decoder(), "30%", host_memory="1GiB", flags=["--link-bandwidth=1e12"], quiet=True
    )
    resident = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    model(batch(2048)).backward()
    assert 0 < card.pinned_bytes <= GIB
    assert torch.cuda.max_memory_allocated() - resident <= 1.15 * graphopt.torch.report(model).budget


class Split(nn.Module):
    """As `device_map` splits a model."""

    def __init__(self, first, second):
        super().__init__()
        self.first, self.second = first.to("cuda:0"), second.to("cuda:1")

    def forward(self, x):
        return self.second(self.first(x).to("cuda:1")).square().mean()


def mlp():
    return nn.Sequential(nn.Linear(256, 2048), nn.GELU(), nn.Linear(2048, 256))


def test_a_model_on_two_gpus_is_tiled_on_each():
    model = graphopt.torch.fit(Split(mlp(), mlp()), "30%", quiet=True)
    model(torch.zeros(16384, 256, device="cuda")).backward()
    assert graphopt.torch.report(model).verdict == "rounding"


def test_each_gpu_has_its_own_free_memory(card):
    card.capacity = 2 * GIB
    model = Split(nn.Linear(256, 256), nn.Sequential(*(mlp() for _ in range(8))))
    ballast = torch.empty(3 * GIB // 2, dtype=torch.uint8, device="cuda:0")
    x = torch.zeros(32768, 256, device="cuda")
    with pytest.raises(torch.OutOfMemoryError):
        model(x).backward()
    graphopt.torch.fit(model, quiet=True, exact=True)
    for _ in range(3):
        model.zero_grad()
        model(x).backward()
    assert graphopt.torch.report(model).plans_made == 1 and ballast.is_cuda


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_cudnns_recurrent_layers_run(kind):
    model = graphopt.torch.fit(kind(16, 32, 2, dropout=0.1).cuda(), quiet=True)
    model(torch.zeros(50, 4, 16, device="cuda"))[0].sum().backward()
    assert all(type(each.grad) is torch.Tensor for each in model.parameters())


def test_ctc_takes_lengths_on_the_host():
    model = graphopt.torch.fit(nn.Linear(8, 6).cuda(), quiet=True)
    scores, targets = model(torch.zeros(20, 2, 8, device="cuda")).log_softmax(2), batch(5, 2)
    nn.functional.ctc_loss(scores, targets, torch.full((2,), 20), torch.full((2,), 5)).backward()
    assert model.weight.grad.is_cuda


def test_data_parallel_is_refused_by_name_before_or_after_fit(monkeypatch):
    def broadcast(tensors, devices, *_):  # the stand-in has no NCCL
        return [[each.to(device) for each in tensors] for device in devices]

    monkeypatch.setattr(nn.parallel.comm, "broadcast_coalesced", broadcast)
    with pytest.raises(graphopt.GraphoptError, match=r"nn\.DataParallel"):
        graphopt.torch.fit(nn.DataParallel(mlp().cuda()))
    with pytest.raises(graphopt.GraphoptError, match=r"nn\.DataParallel"):
        nn.DataParallel(graphopt.torch.fit(mlp().cuda()))(torch.zeros(8, 256, device="cuda"))


@pytest.mark.parametrize("use_orig_params", [False, True])
def test_fsdp_1_is_refused_by_name_before_or_after_fit(use_orig_params, monkeypatch):
    from torch.distributed.fsdp import FullyShardedDataParallel

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        with pytest.raises(graphopt.GraphoptError, match="FSDP 1"):
            graphopt.torch.fit(FullyShardedDataParallel(mlp().cuda(), use_orig_params=use_orig_params))
        sharded = FullyShardedDataParallel(graphopt.torch.fit(mlp().cuda()), use_orig_params=use_orig_params)
        with pytest.raises(graphopt.GraphoptError, match="FSDP 1"):
            sharded(torch.zeros(8, 256, device="cuda"))
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize("uses_cudnn", [False, True])
def test_batch_norm_trains(uses_cudnn):
    model = graphopt.torch.fit(nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64)).cuda(), quiet=True)
    with torch.backends.cudnn.flags(enabled=uses_cudnn):
        model(torch.zeros(32, 64, 64, device="cuda")).sum().backward()
    assert all(each.grad.is_cuda for each in model.parameters())
