"""DGC in stock Paddle under its own launcher, on loopback. The ranks run this file."""

import os
import sys
import time
from pathlib import Path

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from paddle import _C_ops

import dgc_reference as reference
import graphopt
import graphopt.paddle
from dgc_reference import CLIP, DECAY, MOMENTUM, OPTIONS, RATE, SHAPES, STEPS
from stock_paddle import launch_ranks


def each_in_place(gradients, ranks):
    return [_C_ops.scale_(_C_ops.all_reduce_(g, 0, 0), 1 / ranks, 0.0, True) for g in gradients]


def concatenated(gradients, ranks):
    fused = _C_ops.all_reduce(paddle.concat([g.flatten() / ranks for g in gradients]), 0, 0)
    parts = paddle.split(fused, [int(np.prod(g.shape)) for g in gradients])
    return [part.reshape(g.shape) for part, g in zip(parts, gradients, strict=True)]


def coalesced(gradients, ranks):
    shares = [g / ranks for g in gradients]
    parts, fused = _C_ops.coalesce_tensor(
        shares, paddle.float32, True, False, False, 0.0, False, -1, -1, [], []
    )
    _C_ops.all_reduce_(fused, 0, 0)
    return parts


def save(prefix, ranks, average=None, nesterov=False, clip=None):
    """Returns the program's path."""
    paddle.enable_static()
    main, startup = paddle.static.Program(), paddle.static.Program()
    with paddle.static.program_guard(main, startup), paddle.utils.unique_name.guard():
        loss = 0
        for name, start in reference.draw(0).items():
            initializer = paddle.nn.initializer.Assign(start)
            w = paddle.create_parameter(start.shape, "float32", name, default_initializer=initializer)
            loss += (paddle.static.data(f"x_{name}", start.shape) * (w + w * w / 128)).sum()
        optimizer = paddle.optimizer.Momentum(RATE, MOMENTUM, use_nesterov=nesterov, weight_decay=DECAY)
        weights, gradients = zip(*optimizer.backward(loss), strict=True)
        gradients = average(gradients, ranks) if average else gradients
        if clip:
            gradients = [_C_ops.clip_by_norm(g, clip) if np.prod(g.shape) > 1000 else g for g in gradients]
        optimizer._apply_optimize(loss, startup, list(zip(weights, gradients, strict=True)))
        scope = paddle.static.Scope()
        paddle.static.Executor().run(startup, scope=scope)
    paddle.disable_static()
    return graphopt.paddle.save_program(prefix, main, {"loss": loss}, scope)


VARIANTS = {
    "single_card": (None, {}),
    "each_in_place": (each_in_place, {"nesterov": True}),
    "concatenated": (concatenated, {"clip": CLIP}),
    "coalesced": (coalesced, {}),
}


def feed(rank, step):
    return {f"x_{name}": x for name, x in reference.batch(rank, step).items()}


def train(rank, _):
    for name in (*VARIANTS, "any"):
        trainer = graphopt.paddle.load(f"{name}.out.json", name)
        for step in range(STEPS):
            if step == 11:
                trainer.save_state(f"half{rank}")
                trainer = graphopt.paddle.load(f"{name}.out.json", f"half{rank}")
            trainer.step(feed(rank, step))
        np.savez(f"{name}{rank}", **trainer.state())


def go_wrong(rank, _):
    with pytest.raises(graphopt.GraphoptError, match=r"for 1 rank, but runs on 2; .* dgc\{nranks=2\}"):
        graphopt.paddle.load("one.json", "model")
    with pytest.raises(graphopt.GraphoptError, match="the program is for 3 ranks, but runs on 2"):
        graphopt.paddle.load("three.json", "model")
    with pytest.raises(graphopt.GraphoptError, match="disagree on the program"):
        graphopt.paddle.load(f"two{rank}.json", "model")
    trainer = graphopt.paddle.load("two0.json", "model", timeout=4)
    if rank == 1:
        while not Path("timed_out").exists():
            time.sleep(0.1)
        os._exit(0)
    with pytest.raises(graphopt.GraphoptError, match="did not answer within 4 s"):
        trainer.step(feed(rank, 0))
    Path("timed_out").touch()
    os._exit(0)


@pytest.mark.parametrize("ranks", [2, 4])
def test_paddle_follows_the_paper(tool, ranks):
    for name, (average, variant) in VARIANTS.items():
        path = save(tool.folder / name, ranks, average, **variant)
        counts = tool.rewrite(f"dgc{{nranks={ranks} {OPTIONS}}}", path, f"{name}.out.json")["counts"]
        assert counts["replaced_all_reduces"] == {None: 0, each_in_place: len(SHAPES)}.get(average, 1)
        assert counts["collectives"] == 4
        assert sum("all_reduce" in op["op"] for op in tool.ops(f"{name}.out.json")) == 2
        assert tool.json("verify", path, f"{name}.out.json", "--updates-may-differ")["accepted"]
    tool.rewrite(f"dgc{{{OPTIONS}}}", save(tool.folder / "any", ranks), "any.out.json")
    launch_ranks(tool.folder, ranks, __file__, "train")
    for name, (_, variant) in (VARIANTS | {"any": (None, {})}).items():
        reference.assert_trained(
            [np.load(tool.folder / f"{name}{rank}.npz") for rank in range(ranks)], **variant
        )


def test_paddle_never_hangs(tool):
    path = save(tool.folder / "model", 2)
    for name, options in (
        ("one", "nranks=1"),
        ("three", "nranks=3"),
        ("two0", "nranks=2"),
        ("two1", "nranks=2 sparsity=0.9"),
    ):
        tool.rewrite(f"dgc{{min_elements=1000 {options}}}", path, f"{name}.json")
    launch_ranks(tool.folder, 2, __file__, "go_wrong")
    assert (tool.folder / "timed_out").exists()


def test_a_program_that_all_reduces_needs_its_rank_count(tool):
    path = save(tool.folder / "model", 2, concatenated)
    assert (
        "all-reduces gradients; give the number of ranks" in tool("--passes=dgc", path, "-", status=2).stderr
    )


def test_an_all_reduce_that_is_fetched_too_stays(tool):
    def fetched(gradients, ranks):
        averaged = each_in_place(gradients, ranks)
        _C_ops.fetch(averaged[0], "gradient", 0).persistable = True
        return averaged

    report = tool.rewrite(f"dgc{{nranks=2 {OPTIONS}}}", save(tool.folder / "model", 2, fetched))
    assert report["counts"]["replaced_all_reduces"] == len(SHAPES) - 1
    assert report["decisions"][0]["detail"] == "more than the update uses its gradient's all-reduce"


if __name__ == "__main__":
    dist.init_parallel_env()
    globals()[sys.argv[1]](dist.get_rank(), dist.get_world_size())
