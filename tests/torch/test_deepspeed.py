"""`fit` under DeepSpeed on two ranks, whose judge is DeepSpeed without it."""

import os
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import graphopt.torch
from fitting import Net, fit, rows
from gloo_ranks import process_group, run_two_ranks


def train(stage, prepare, **zero):
    import deepspeed

    model = prepare(Net(depth=6))
    config = {
        "train_micro_batch_size_per_gpu": 1024,
        "gradient_accumulation_steps": 2,
        "gradient_clipping": 0.5,
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 5000, **zero},
    }
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config, dist_init_required=False)[
        0
    ]
    for step in range(4):
        engine.backward(engine(rows(seed=2 * step + dist.get_rank())))
        engine.step()
    return model


@process_group()
def run_rank():
    for stage, zero in ((1, {}), (2, {}), (2, {"contiguous_gradients": False})):
        expected = train(stage, lambda model: model, **zero)
        found = train(stage, lambda model: fit(model, "60%", exact=True), **zero)
        assert all(map(torch.equal, found.parameters(), expected.parameters()))
        assert not any(map(torch.equal, found.parameters(), Net(depth=6).parameters()))
        assert graphopt.torch.report(found).verdict == "proved"
    with pytest.raises(graphopt.GraphoptError, match="does not support DeepSpeed ZeRO-3"):
        train(3, fit)


def test_zero_1_and_2_give_the_same_updates_and_zero_3_is_refused(tmp_path):
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"  # DeepSpeed builds an extension with ninja
    run_two_ranks(tmp_path, __file__, DS_ACCELERATOR="cpu", MASTER_ADDR="127.0.0.1", PATH=path)


if __name__ == "__main__":
    run_rank()
