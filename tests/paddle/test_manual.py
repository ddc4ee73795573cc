import re
import subprocess
import sys

import paddle
from paddle import nn
from paddle.static import InputSpec

from finetuning import GLYPHS, follow_manual
from manual import DOCS
from manual_commands import follow_page


def run_example(page, position, testdata, tmp_path, more=""):
    example = re.findall(r"```python\n(.*?)```", (testdata.parent / "docs" / page).read_text(), re.S)[
        position
    ]
    done = subprocess.run(
        [sys.executable, "-c", example + more], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


def test_the_one_line_runs_as_printed(testdata, tmp_path):
    assert "proved" in run_example("paddle.md", 0, testdata, tmp_path)


def test_a_recogniser_is_fine_tuned_as_printed(tmp_path, monkeypatch):
    class Recogniser(nn.Layer):
        def __init__(self):
            super().__init__()
            blocks = [(nn.Conv2D(16, 16, 1), nn.BatchNorm2D(16), nn.Hardswish()) for _ in range(4)]
            self.backbone = nn.Sequential(
                nn.Conv2D(3, 16, 8, 8), *(each for block in blocks for each in block)
            )
            self.head = nn.Conv2D(16, 1 + GLYPHS, (6, 8), (1, 4), (0, 2))

        def forward(self, x):
            features = self.backbone(x)
            features.stop_gradient = True  # as in PaddleOCR
            return nn.functional.softmax(self.head(features).squeeze(2).transpose([0, 2, 1]))

    monkeypatch.chdir(tmp_path)
    paddle.seed(0)
    paddle.jit.save(Recogniser().eval(), "model/inference", [InputSpec([None, 3, 48, None], name="x")])
    outcome = follow_manual(150)
    assert outcome.losses[-1] < outcome.losses[0] / 10
    assert outcome.read_lines == 1


def test_the_eager_example_runs_as_printed(testdata, tmp_path):
    assert (
        float(
            *run_example("training.md", 1, testdata, tmp_path, "print(net.conv1.weight.grad.norm().item())")
        )
        > 0
    )


def test_the_tutorial_trains_two_ranks(tmp_path):
    *_, training = follow_page(DOCS / "tutorial-paddle.md", tmp_path)
    losses = [float(loss) for loss in re.findall(r"^loss (.*)", training, re.M)]
    assert len(losses) == 100 and losses[-1] < losses[0] / 2
    start, *ranks = (
        paddle.load(str(tmp_path / f"{name}.pdparams"), return_numpy=True)
        for name in ("model", "rank0", "rank1")
    )
    for name, weight in start.items():
        assert (ranks[0][name] == ranks[1][name]).all() and (ranks[0][name] != weight).any()
