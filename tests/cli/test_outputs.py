"""No file that a command writes spoils another, and a command that fails writes none."""

import json
import resource
import shutil

import pytest


@pytest.fixture
def files(tool, testdata):
    """Puts programs into the folder, and gives a function that reads all that is there."""
    for name in ("in.json", "in2.json", "old.backward.json", "00-input.json"):
        shutil.copy(testdata / "graphopt" / "v1-torch.json", tool.folder / name)
    (tool.folder / "link.json").symlink_to("in.json")
    return lambda: {path.name: path.read_bytes() for path in tool.folder.iterdir()}


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("in.json out.json --report=link.json", "both IN and --report"),
        ("in.json out.json --report=./out.json", "both OUT and --report"),
        ("in.json - --report=/dev/stdout", "standard output: the file is both OUT and --report"),
        ("00-input.json out.json --dump-dir=.", "both IN and a file of --dump-dir"),
        ("diff in.json in2.json --report=in2.json", "both B and --report"),
        ("run in.json --save=in.json", "both IN and --save"),
        ("run in.json --trace=a --write-profile=a", "both --write-profile and --trace"),
        ("run in.json --expect=in2.json --save=in2.json", "both --expect and --save"),
        ("--passes=split{backward=./out.json} in.json out.json", "both split's backward file and OUT"),
        ("--passes=split old.backward.json old.json", "both IN and split's backward file"),
        ("--passes=split{manifest=none/m.json} in.json out.json", "none/m.json: cannot write it"),
        ("in.json none/out.json --report=page.html", "none/out.json: cannot write it"),
        ("run in.json --steps=1000000000 --save=none/state", "none/state: cannot write it"),
        ("run in.json --steps=1000000000 --save=.", "Is a directory"),
        ("--passes=split{manifest=m.json} in.json /dev/stdout", "give the option backward=FILE"),
    ],
)
def test_it_is_refused_before_anything_is_written(tool, files, command, message):
    before = files()
    assert message in tool(*command.split(), status=2, timeout=60).stderr
    assert files() == before


def test_a_split_replaces_all_its_files_or_none(tool, files):
    before = files()
    tool("--passes=split{backward=old.backward.json manifest=m.json}", "in.json", "/dev/full", status=2)
    limit = {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (6000, 6000))}
    assert "too large" in tool("--passes=split", "in.json", "old.json", status=2, **limit).stderr
    assert files() == before


def test_state_is_saved_over_the_file_that_it_was_resumed_from(tool, files):
    tool("run", "in.json", "--save=state")
    first = files()["state"]
    tool("run", "in.json", "--inputs=state", "--save=state")
    assert files()["state"] != first


def test_the_report_makes_way_for_a_file_on_standard_output(tool, files):
    done = tool("run", "in.json", "--trace=-")
    assert json.loads(done.stdout)["traceEvents"]
    assert "arena" in done.stderr
    assert tool("in.json", "/dev/stdout").stdout.encode() == files()["in.json"]
    assert tool("diff", "in.json", "in2.json", "--report=-").stdout.rstrip().endswith("</html>")
