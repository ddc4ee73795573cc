"""Writes the first inputs of a fuzzing target to a folder, and its dictionary beside that."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from graphopt._core.executable import find_program

TESTDATA = Path(__file__).parents[2] / "testdata"


def write_graphopt(folder: Path) -> None:
    import runtime_cases

    for name, case in runtime_cases.KERNELS.items():
        if max(np.prod(shape) for shape in case.shapes) < 10_000:
            runtime_cases.write_case(folder, name)
    for path in [*folder.glob("*.inputs"), *folder.glob("*.expected")]:
        path.unlink()
    for path in (TESTDATA / "graphopt").iterdir():
        (folder / path.name).write_bytes(path.read_bytes())


def write_pir(folder: Path) -> None:
    import paddle
    from paddle import nn
    from paddle.static import InputSpec

    import graphopt.paddle

    image, tokens = InputSpec([2, 2, 6, 6], name="x"), InputSpec([2, 3], "int64", "x")
    cases = [
        (nn.Sequential(nn.Conv2D(2, 2, 3), nn.BatchNorm2D(2), nn.MaxPool2D(2)), image),
        (nn.Sequential(nn.Linear(6, 4), nn.Dropout(), nn.LayerNorm(4), nn.Softmax()), image),
        (nn.Sequential(nn.Embedding(5, 4), nn.GELU(), nn.Flatten()), tokens),
        (
            nn.Sequential(nn.Conv2DTranspose(2, 2, 2), nn.Upsample(scale_factor=2)),
            InputSpec([-1, 2, -1, 4], name="x"),
        ),
    ]
    for i, (layer, spec) in enumerate(cases):
        graphopt.paddle.save_forward(folder / f"forward{i}", layer, [spec])
        kind = paddle.optimizer.AdamW if i == 2 else paddle.optimizer.Momentum
        graphopt.paddle.save(
            folder / f"step{i}", layer, paddle.mean, kind(parameters=layer.parameters()), [spec]
        )
    for path in list(folder.glob("*.pd*")):
        path.unlink()


def write_tensors(folder: Path) -> None:
    np.save(folder / "a.npy", np.ones((2, 3), np.float32))
    np.save(folder / "b.npy", np.array(7))
    save_file({"a": np.ones((2, 3), np.float16), "b": np.zeros(0, np.int64)}, folder / "c", {"note": "text"})
    (folder / "profile").write_bytes((TESTDATA / "profiles" / "v1.json").read_bytes())


def write_pipeline(folder: Path) -> None:
    for each in json.loads(subprocess.check_output([find_program(), "--list-passes", "--json"])):
        for option in each["options"]:
            value = option["default"] or ("1,2" if option["value"][0] in "NX" else "op:*")
            (folder / f"{each['name']}-{option['name']}").write_text(
                f"{each['name']}{{{option['name']}={value}}},dce"
            )


def write_selector(folder: Path) -> None:
    for i, selector in enumerate(["name:*1", "%12", "op:aten.*", "scope:net.[0-5]", "/net", "mm"]):
        (folder / str(i)).write_text(selector)


if __name__ == "__main__":
    corpus = Path(sys.argv[2])
    corpus.mkdir(parents=True)
    globals()[f"write_{sys.argv[1]}"](corpus)
    words = {
        word for path in corpus.iterdir() for word in re.findall(rb"[A-Za-z][\w.]{2,40}", path.read_bytes())
    }
    words |= {b"-1", b"9223372036854775807", b"4294967296", b"1e308", b"null", b"[]"}
    corpus.with_suffix(".dict").write_bytes(b"".join(b'"' + word + b'"\n' for word in sorted(words)))
