"""What the bridge asks of Paddle for a GPU. No GPU runs here: the requests are checked, not their effect."""

import json

import paddle
from paddle import nn
from paddle.static import InputSpec

import graphopt.paddle
from graphopt.paddle._run.halves import Half
from graphopt.paddle._run.memory import free_memory


def test_free_memory_leaves_out_other_processes_and_counts_paddles_cache(monkeypatch):
    monkeypatch.setattr(paddle, "get_device", lambda: "gpu:0")
    monkeypatch.setattr(paddle.cuda, "mem_get_info", lambda: (3000, 10_000))
    monkeypatch.setattr(paddle.device.cuda, "memory_reserved", lambda: 500)
    monkeypatch.setattr(paddle.device.cuda, "memory_allocated", lambda: 200)
    assert free_memory() == 3300


def test_only_offloaded_values_are_spared_the_copy_at_the_start_of_the_backward_program(tool):
    layer = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.GELU()) for _ in range(4)))
    graphopt.paddle.save_forward(tool.folder / "model", layer, [InputSpec([64, 8], name="x")])
    tool("--passes=backward,offload{min_size=1},split", "model.json", "pair.json")
    ops = tool.ops("pair.backward.json")
    offloaded = {op["in"][0] for op in ops if op["op"] == "pd_op.memcpy"}
    saved = {each["name"] for each in json.loads((tool.folder / "pair.manifest.json").read_text())["saved"]}
    half = Half((tool.folder / "pair.backward.json").read_bytes(), saved)
    arguments = half._program.global_block().kwargs()
    placed = {name for name, value in arguments.items() if value.place_attr.is_cpu_place()}  # the executor's
    assert set() < placed == offloaded < arguments.keys()
