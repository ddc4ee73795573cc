"""Stock models under `fit(model)`, by the checks of `scripts/gpu-check`."""

import pytest
import torch

from gpu_check import files, llama, one_line, streaming
from gpu_check.findings import WRONG


@pytest.mark.parametrize("name", ["bert", "gpt2", "t5"])
def test_a_stock_model_with_dropout_keeps_its_budget_and_eager_modes_generator(name, capsys):
    one_line.stock_model_with_dropout("cuda", name)
    assert WRONG not in capsys.readouterr().out


def test_a_llama_that_runs_out_of_memory_trains(capsys):
    llama.llama_fit_out_of_memory("cuda")
    output = capsys.readouterr().out
    assert WRONG not in output and "planned peak 50" in output


@pytest.mark.parametrize("check", [files.attention_by_heads, streaming.bits_of_streaming])
def test_a_check_passes(check, capsys, monkeypatch, request, tmp_path):
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    monkeypatch.chdir(tmp_path)
    check("cuda")
    assert WRONG not in capsys.readouterr().out
