import re
import subprocess
import sys


def run_example(page, testdata, tmp_path, more=""):
    (example,) = re.findall(r"```python\n(.*?)```", (testdata.parent / "docs" / page).read_text(), re.S)
    done = subprocess.run(
        [sys.executable, "-c", example + more], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


def test_the_example_runs_as_printed(testdata, tmp_path):
    assert [float(loss) > 0 for loss in run_example("paddle.md", testdata, tmp_path)] == [True, True]
    assert (tmp_path / "checkpoint.pdparams").exists()


def test_the_eager_example_runs_as_printed(testdata, tmp_path):
    assert (
        float(*run_example("training.md", testdata, tmp_path, "print(net.conv1.weight.grad.norm().item())"))
        > 0
    )


def test_the_example_script_trains(testdata, tmp_path):
    script = testdata.parent / "docs/examples/finetune_paddle.py"
    done = subprocess.run([sys.executable, script, tmp_path], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    losses = [float(loss) for loss in re.findall(r"^loss (.*)", done.stdout, re.M)]
    assert losses[2] < losses[0]
    assert (tmp_path / "trained.pdparams").exists()
