"""`fit` under DeepSpeed on two ranks, whose judge is DeepSpeed without it."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import graphopt.torch
from fitting import Net, fit, rows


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


def run_rank():
    dist.init_process_group("gloo", f"file://{sys.argv[1]}", rank=int(os.environ["RANK"]), world_size=2)
    for stage, zero in ((1, {}), (2, {}), (2, {"contiguous_gradients": False})):
        expected = train(stage, lambda model: model, **zero)
        found = train(stage, lambda model: fit(model, "60%", exact=True), **zero)
        assert all(map(torch.equal, found.parameters(), expected.parameters()))
        assert not any(map(torch.equal, found.parameters(), Net(depth=6).parameters()))
        assert graphopt.torch.report(found).verdict == "proved"
    with pytest.raises(graphopt.GraphoptError, match="does not support DeepSpeed ZeRO-3"):
        train(3, fit)


def test_zero_1_and_2_give_the_same_updates_and_zero_3_is_refused(tmp_path):
    environment = os.environ | {
        "DS_ACCELERATOR": "cpu",
        "GLOO_SOCKET_IFNAME": "lo",
        "MASTER_ADDR": "127.0.0.1",
        "OMP_NUM_THREADS": "1",
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",  # it builds an extension with ninja
        "PYTHONPATH": str(Path(__file__).parents[1] / "support"),
        "WORLD_SIZE": "2",
    }
    ranks = [
        subprocess.Popen(
            [sys.executable, __file__, tmp_path / "store"],
            env=environment | {"RANK": rank, "LOCAL_RANK": rank},
        )
        for rank in "01"
    ]
    try:
        assert [rank.wait(600) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


if __name__ == "__main__":
    run_rank()
