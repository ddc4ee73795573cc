import re
import subprocess
import sys


def test_the_example_runs_as_printed(testdata, tmp_path):
    (example,) = re.findall(
        r"```python\n(.*?)```", (testdata.parent / "docs" / "paddle.md").read_text(), re.S
    )
    done = subprocess.run([sys.executable, "-c", example], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert [float(loss) > 0 for loss in done.stdout.split()] == [True, True]
    assert (tmp_path / "checkpoint.pdparams").exists()
