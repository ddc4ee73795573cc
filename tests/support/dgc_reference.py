"""DGC among several ranks, in NumPy and from the paper; and what the tests of each engine share."""

import os
import socket
import subprocess
from fractions import Fraction

import numpy as np

RATE, MOMENTUM, DECAY, CLIP = 0.1, 0.9, 0.05, 15.0
BEGIN, RAMP, SPARSITIES = 4, 16, ["0.4", "0.75", "0.9375", "0.99"]
STEPS = 30
SHAPES = {"a": (40, 50), "b": (1500,), "c": (30, 20, 3), "small": (7,), "tiny": (2, 3)}
LEAST = 1000
OPTIONS = f"min_elements={LEAST} rampup_begin_step={BEGIN} rampup_step={RAMP} sparsity={','.join(SPARSITIES)}"


def draw(*seed):
    """A tensor of each shape. A loss is the sum of x (w + w w / 128), so gradients depend on the weights."""
    random = np.random.default_rng(seed)
    return {name: random.standard_normal(shape, dtype=np.float32) for name, shape in SHAPES.items()}


def batch(rank, step):
    return {name: x * np.float32(0.3 + step % 3 / 4) for name, x in draw(1, rank, step).items()}


def sparsity_at(step):
    return Fraction(SPARSITIES[min((step - BEGIN) * len(SPARSITIES) // RAMP, len(SPARSITIES) - 1)])


def simulate(ranks, nesterov=False, clip=None, batch=batch):
    """The weights after all the steps."""
    weights = {}
    for name, w in draw(0).items():
        w = w.astype(np.float64)
        u, v = np.zeros((2, ranks, *w.shape))
        for step in range(STEPS):
            shares = np.stack([batch(rank, step)[name] * (1 + w / 64) / ranks for rank in range(ranks)])
            for share in shares if clip and w.size >= LEAST else []:
                share *= min(1, clip / np.sqrt(ranks) / np.linalg.norm(share))
            h = ranks * shares + DECAY * w
            if step < BEGIN or w.size < LEAST:
                u = MOMENTUM * u + h.mean(0)
                w = w - RATE * (h.mean(0) + MOMENTUM * u[0] if nesterov else u[0])
                continue
            u = MOMENTUM * (u + h) if nesterov else MOMENTUM * u + h
            v = v + (u + h if nesterov else u)
            k = int(w.size * (1 - sparsity_at(step)))
            sent = np.stack([np.abs(own) >= np.sort(np.abs(own), axis=None)[-k] for own in v])
            w = w - RATE * np.where(sent, v, 0).mean(0)
            u, v = np.where(sent, 0, u), np.where(sent, 0, v)
        weights[name] = w
    return weights


def bytes_sent(ranks, step):
    """The least that a step can hand to collectives."""
    sizes = [int(np.prod(shape)) for shape in SHAPES.values()]
    dense, large = 4 * sum(size for size in sizes if size < LEAST), [size for size in sizes if size >= LEAST]
    selected = sum(int(size * (1 - sparsity_at(step))) if step >= BEGIN else size for size in large)
    return dense + (8 * selected if ranks * selected < sum(large) else 4 * sum(large))


def assert_trained(results, **variant):
    """`results` has each rank's weights."""
    for name, want in simulate(len(results), **variant).items():
        np.testing.assert_allclose(results[0][name], want, atol=3e-5)
        assert len({result[name].tobytes() for result in results}) == 1


def assert_follows_ramp(ranks, sent):
    """Collectives that a stage does not use carry one element."""
    assert all(0 <= count - bytes_sent(ranks, step) <= 8 for step, count in enumerate(sent)), sent
    assert len(sent) == STEPS


LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
SETTINGS = "pml=ob1 btl=self,tcp btl_tcp_if_include=lo oob_tcp_if_include=lo mpi_yield_when_idle=1"
LOOPBACK |= dict(f"OMPI_MCA_{setting}".split("=") for setting in SETTINGS.split())
MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def launch(words, folder, succeeds=True, **environment):
    """What all the ranks print."""
    done = subprocess.run(
        list(map(str, words)),
        cwd=folder,
        env=os.environ | LOOPBACK | environment,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert (done.returncode == 0) == succeeds, done.stdout + done.stderr
    return done
