"""Starts ranks on loopback, and joins them in a process group over gloo."""

import contextlib
import gc
import os
import signal
import subprocess
import sys

import torch.distributed as dist


@contextlib.contextmanager
def process_group():
    """Joins the group of `run_two_ranks` or of torchrun, or else makes a group of one.

    DDP's wrapper must be freed before the group is destroyed, so keep the wrapper in a function inside.
    PyTorch 2.13 can deadlock if the wrapper is the group's last owner: its reducer holds the GIL while it
    joins gloo's threads, which need the GIL to free the tensors of the last collective.
    """
    if dist.is_initialized():
        yield
        return
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    if "RANK" in os.environ:
        rank, count = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        dist.init_process_group("gloo", os.environ.get("STORE"), rank=rank, world_size=count)
    else:
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        yield
    finally:
        gc.collect()
        dist.destroy_process_group()


def run_two_ranks(folder, script, *arguments, **environment):
    """Both must succeed. A rank that hangs prints the stacks of its threads."""
    environment |= {
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "PYTHONFAULTHANDLER": "1",
        "PYTHONPATH": os.pathsep.join(sys.path),
        "STORE": f"file://{folder}/store",  # in place of torchrun's port
        "WORLD_SIZE": "2",
    }
    ranks = [
        subprocess.Popen(
            [sys.executable, script, *arguments],
            env=os.environ | environment | {"RANK": rank, "LOCAL_RANK": rank},
        )
        for rank in "01"
    ]
    try:
        assert [rank.wait(600) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.send_signal(signal.SIGABRT)
            rank.wait()
