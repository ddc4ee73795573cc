"""The tutorials that use PyTorch run as they are printed."""

import re

import torch
import transformers as hf
import yaml

import stacks
from manual import DOCS
from manual_commands import follow_page, run_as_printed


def test_a_language_model_is_fine_tuned_in_three_ways(tmp_path):
    torch.manual_seed(0)
    sizes = {"num_hidden_layers": 6, "hidden_size": 256, "intermediate_size": 1024, "num_attention_heads": 4}
    original = hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=stacks.VOCABULARY, **sizes))
    original.save_pretrained(tmp_path / "model")
    stacks.tokenizer().save_pretrained(tmp_path / "model")
    (tmp_path / "text.txt").write_text(stacks.words(16 * 256, seed=0))
    full, qlora, large = follow_page(DOCS / "tutorial-pytorch.md", tmp_path, MODEL=str(tmp_path / "model"))
    for printed in (full, qlora):
        before, after = map(float, re.search(r"peak ([\d.]+) MiB -> ([\d.]+) MiB", printed).groups())
        assert after <= 0.3 * before
    assert re.search(r"disk.* of optimizer state", large)
    tuned = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "tuned/checkpoint-2")
    assert not original.lm_head.weight.equal(tuned.lm_head.weight)


def test_the_gate_passes_and_its_workflow_fails_a_step_that_has_grown(tmp_path):
    follow_page(DOCS / "ci.md", tmp_path)
    assert "proved" in (tmp_path / "comment.md").read_text()
    steps = yaml.safe_load((DOCS / "examples/memory-gate.yml").read_text())["jobs"]["gate"]["steps"]
    _, gate = (step["run"] for step in steps if "run" in step)
    assert gate.replace('>>"$GITHUB_STEP_SUMMARY"', ">comment.md") in (DOCS / "ci.md").read_text()
    script = tmp_path / "export.py"
    script.write_text(script.read_text().replace("randn(8, 128", "randn(8, 512"))
    assert run_as_printed(f"trap 'echo status $?; exit 0' ERR\n{gate}", tmp_path).endswith("status 3\n")
