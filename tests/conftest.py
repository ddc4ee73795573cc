import functools
import gc
import json
import os
import subprocess
from pathlib import Path

import pytest

from graphopt._core.executable import find_program

os.environ.setdefault("GLOG_minloglevel", "2")
# Paddle's copy of MKL multiplies a third as fast on AMD processors unless it is told that they have AVX2.
os.environ.setdefault("MKL_DEBUG_CPU_TYPE", "5")
os.environ.setdefault("GRAPHOPT_CACHE", str(Path(__file__).parents[1] / "build" / "plans"))


def pytest_collection_finish():
    """Spares the collector walking the frameworks' objects again and again while models are traced."""
    gc.freeze()
    gc.set_threshold(20_000)


class Tool:
    """The graphopt program, run in a scratch folder."""

    def __init__(self, folder):
        self.folder = folder

    def __call__(self, *words, status=0, **options):
        done = subprocess.run(
            [find_program(), *map(str, words)], cwd=self.folder, capture_output=True, text=True, **options
        )
        assert done.returncode in (status if isinstance(status, tuple) else (status,)), (
            done.stdout + done.stderr
        )
        return done

    def json(self, *words, status=0):
        return json.loads(self(*words, "--json", status=status).stdout)

    def rewrite(self, passes, source, target="out.json", *flags):
        """The report of the last pass."""
        return self.json(f"--passes={passes}", source, target, *flags)["passes"][-1]

    def ops(self, path="out.json"):
        return self.json("print", path)["ops"]

    def clones(self, path="out.json"):
        return [op for op in self.ops(path) if op["recomputed"]]


@pytest.fixture
def tool(tmp_path):
    return Tool(tmp_path)


@functools.cache
def why_cuda_fails():
    empty = '{"format": "graphopt", "version": 1, "inputs": [], "ops": [], "outputs": []}'
    done = subprocess.run(
        [find_program(), "run", "-", "--device=cuda"], input=empty, capture_output=True, text=True
    )
    return done.stderr.strip() if done.returncode == 4 else None


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    """The runtime's flag for each device."""
    if request.param == "cuda" and why_cuda_fails():
        pytest.skip(f"needs a GPU: {why_cuda_fails()}")
    return f"--device={request.param}"


@pytest.fixture(scope="session")
def testdata():
    return Path(__file__).parents[1] / "testdata"
