"""The shell examples of the manual run as they are printed."""

import os
import re
from pathlib import Path

import pytest

from dgc_reference import launch
from graphopt._core.executable import find_program

ROOT = Path(__file__).parents[2]
PAGES = [
    path for path in (ROOT / "README.md", *(ROOT / "docs").glob("*.md")) if "```sh\n" in path.read_text()
]


def run_as_printed(commands, folder):
    if not (folder / "testdata").exists():
        (folder / "testdata").symlink_to(ROOT / "testdata")
    as_root = {f"OMPI_ALLOW_RUN_AS_ROOT{suffix}": "1" for suffix in ("", "_CONFIRM")}
    path = f"{Path(find_program()).parent}:{os.environ['PATH']}"
    words = ["bash", "-euo", "pipefail", "-c", commands]
    return launch(words, folder, PATH=path, OMPI_MCA_rmaps_base_oversubscribe="1", **as_root).stdout


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_a_pages_commands_run(tmp_path, page):
    for commands, shown in re.findall(r"```sh\n(.*?)```(?:\n\n```text\n(.*?)```)?", page.read_text(), re.S):
        printed = run_as_printed(commands, tmp_path)
        assert [line for line in shown.splitlines() if line not in printed.splitlines()] == []


def test_git_shows_a_program_as_a_listing(tmp_path):
    (recipe,) = [
        block
        for block in re.findall(r"```sh\n(.*?)```", (ROOT / "docs" / "ci.md").read_text(), re.S)
        if "textconv" in block
    ]
    steps = "cp testdata/paddle/mlp.json a.pir.json; git add a.pir.json\n"
    steps += "graphopt --passes=recompute a.pir.json a.pir.json; git diff"
    assert re.search(
        r"^\+%\d+: f32\[2048,256\] = pd_op.gelu.*\[recomputed\]",
        run_as_printed(recipe + steps, tmp_path),
        re.M,
    )


def test_the_page_of_coverage_is_up_to_date(tool):
    listed = set(re.findall(r"`(\w+)`", (ROOT / "docs" / "coverage.md").read_text()))
    names = {name.split(".")[1] for name in tool.json("--list-ops") if name.startswith(("aten.", "pd_op."))}
    stems = {name: re.sub("_(grad|backward)$", "", name.rstrip("_")) for name in names}
    assert [name for name, stem in stems.items() if not listed & {name.rstrip("_"), stem}] == []


def test_links_lead_somewhere():
    def anchors(path):
        headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
        return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}

    for page in (*ROOT.glob("*.md"), *(ROOT / "docs").glob("*.md")):
        for name, anchor in re.findall(r"[^\[]\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / name if name else page
            assert target.exists(), (page, name)
            assert not anchor or anchor in anchors(target), (page, name, anchor)
