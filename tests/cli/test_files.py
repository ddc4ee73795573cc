"""Files as people save them, limits, and writes that are cut off."""

import json
import os
import resource
import signal
import subprocess

import pytest

from graphopt._core.executable import find_program
from large_programs import write_step

SAVERS = {
    "a mark": lambda text: text.encode("utf-8-sig"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode() + b"\r\n",
    "tabs": lambda text: json.dumps(json.loads(text), indent="\t").encode(),
    "escapes": lambda text: json.dumps(json.loads(text)).replace('"ops"', '"\\u006fps"').encode(),
    "reversed keys": lambda text: json.dumps(
        json.loads(text, object_pairs_hook=lambda pairs: dict(reversed(pairs)))
    ).encode(),
    "PowerShell": lambda text: (text.replace("\n", "\r\n") + "\r\n").encode("utf-16"),
    "big-endian": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "UTF-16 without a mark": lambda text: text.encode("utf-16-le"),
}


@pytest.mark.parametrize("how", SAVERS)
@pytest.mark.parametrize(("sample", "word"), [("paddle/mlp.json", "Dense"), ("graphopt/v1.json", "net")])
def test_a_file_as_people_save_it_gives_the_same_result(tool, testdata, sample, word, how):
    text = (testdata / sample).read_text().replace(word, "层é𝛁")
    (tool.folder / "plain.json").write_text(text)
    (tool.folder / "模型 1.json").write_bytes(SAVERS[how](text))
    reports = [
        tool.json("--passes=recompute", name, f"{i}.json")
        for i, name in enumerate(["plain.json", "模型 1.json"])
    ]
    assert reports[0] == reports[1]
    assert json.loads((tool.folder / "0.json").read_text()) == json.loads(
        (tool.folder / "1.json").read_text()
    )
    assert "层é𝛁" in tool("print", "1.json").stdout


def test_a_named_pipe_is_a_file(tool, testdata):
    source = testdata / "paddle" / "mlp.json"
    script = '"$0" <(cat "$1") >(cat >out.json) && wait $!'
    subprocess.run(["bash", "-c", script, find_program(), source], cwd=tool.folder, check=True)
    assert (tool.folder / "out.json").read_bytes() == source.read_bytes()


@pytest.mark.parametrize(
    ("size", "want"),
    [
        ("8GiB", 8 << 30),
        ("8 GB", 8 * 10**9),
        ("8g", 8 << 30),
        ("40.5 mib", 81 << 19),
        ("20Mi", 20 << 20),
        ("2e7", 2 * 10**7),
        ("1.5E+1 Gi", 15 << 30),
        ("20_000_000", 2 * 10**7),
    ],
)
def test_sizes_as_people_type_them(tool, testdata, size, want):
    report = tool.rewrite(f"fit{{budget={size} effort=1}}", testdata / "paddle" / "mlp.json")
    assert report["counts"]["budget_bytes"] == want


def capped(mebibytes):
    return lambda: resource.setrlimit(resource.RLIMIT_AS, (mebibytes << 20, mebibytes << 20))


@pytest.mark.parametrize("size", ["-1e6", "1e", "e7", "2e7e7", "1e99", "20Mj", "nan", "1.5", "."])
def test_what_is_no_size_is_refused(tool, testdata, size):
    assert (
        f"'{size}' is not a"
        in tool("stats", testdata / "paddle" / "mlp.json", f"--max-peak={size}", status=2).stderr
    )


@pytest.mark.parametrize("threads", ["2", "64"])
def test_run_ends_under_any_limit_on_address_space(tool, testdata, threads):
    command = [find_program(), "run", testdata / "paddle" / "resnet.json", "--device=cpu"]
    statuses = set()
    for mebibytes in (*range(60, 500, 40), 700, 1500):
        options = {"preexec_fn": capped(mebibytes), "env": os.environ | {"OMP_NUM_THREADS": threads}}
        done = subprocess.run(command, capture_output=True, text=True, timeout=120, **options)
        assert done.returncode == 0 or (done.returncode == 4 and "memory" in done.stderr), done.stderr
        statuses.add(done.returncode)
    assert statuses == {0, 4}


def test_limits_give_a_quick_refusal_under_a_memory_cap(tool):
    with open(tool.folder / "huge.json", "wb") as file:
        file.truncate(3 << 30)
    (tool.folder / "deep.json").write_bytes(b'{"format": "graphopt", "version": 1, "ops": [' + b"[" * 10**7)
    (tool.folder / "many.json").write_bytes(b'{"format": "graphopt", "ops": [' + b"{}," * 10**7 + b"{}]}")
    for name, message in (
        ("huge", "limit of 2.00 GiB"),
        ("deep", "nested more than 512"),
        ("many", "limit of 10000000 ops"),
    ):
        assert message in tool("stats", f"{name}.json", status=2, preexec_fn=capped(700)).stderr
    write_step(tool.folder / "large.json", "chain", 100_000)
    assert "too little memory" in tool("stats", "large.json", status=4, preexec_fn=capped(100)).stderr


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ("4611686018427387904,4", "is larger than"),
        ("4294967296,4294967296", "is larger than"),
        ("n*n*n*n*n", "is too large at the given sizes"),
        ("99999999999999999999", "is not a number"),
    ],
)
def test_sizes_cannot_overflow(tool, shape, message):
    inputs = [{"name": "x", "type": f"f64[{shape}]"}]
    program = {
        "format": "graphopt",
        "version": 1,
        "dims": {"n": 2**20},
        "inputs": inputs,
        "ops": [],
        "outputs": [],
    }
    error = tool("stats", "-", input=json.dumps(program), status=2).stderr
    assert "error: standard input: " in error
    assert message in error


def test_a_closed_pipe_or_a_full_disk_is_an_error(tool, testdata):
    source = testdata / "paddle" / "mlp.json"
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([find_program(), source, "-"], stdout=writer, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, "Broken pipe" in done.stderr) == (2, True)
    assert "No space left" in tool(source, "/dev/full", status=2).stderr


@pytest.mark.parametrize("blow", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_write_leaves_the_old_file_and_nothing_else(tool, blow):
    """The draft is made a pipe that nobody drains, so the write is certain to be under way."""
    write_step(tool.folder / "in.json", "chain", 5000)
    (tool.folder / "out.json").write_text("old")
    words = [find_program(), "-", "out.json"]
    with subprocess.Popen(
        words, cwd=tool.folder, stdin=subprocess.PIPE, preexec_fn=lambda: signal.signal(blow, signal.SIG_DFL)
    ) as job:
        draft = tool.folder / f"out.json.{job.pid}.tmp"
        os.mkfifo(draft)
        job.stdin.write((tool.folder / "in.json").read_bytes())
        job.stdin.close()
        with open(draft, "rb") as pipe:
            assert pipe.read(9) == b'{"format"'
            job.send_signal(blow)
            assert job.wait(30) == -blow
    assert sorted(os.listdir(tool.folder)) == ["in.json", "out.json"]
    assert (tool.folder / "out.json").read_text() == "old"


@pytest.mark.parametrize("shape", ["chain", "diamonds", "wide"])
def test_no_command_needs_a_deep_stack(tool, shape):
    write_step(tool.folder / "in.json", shape, 15_000)
    small = {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_STACK, (192 << 10, 192 << 10))}
    tool("--passes=cse,dce,auto-recompute,offload,dgc{nranks=2}", "in.json", "out.json", **small)
    tool("diff", "in.json", "out.json", status=1, **small)
    tool("--passes=fit,split", "in.json", "out.json", **small)
