"""The manual's commands run as they are printed, and its reference matches the program."""

import re

import pytest

from manual import DOCS, ROOT
from manual_commands import follow_page, run_as_printed

TUTORIALS = ("tutorial-paddle.md", "tutorial-pytorch.md", "ci.md")  # tested beside their frameworks
PAGES = [
    path
    for path in (ROOT / "README.md", *sorted(DOCS.glob("*.md")))
    if "```sh\n" in path.read_text() and path.name not in TUTORIALS
]


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_a_pages_commands_run(tmp_path, page):
    assert all(follow_page(page, tmp_path))


def test_the_reference_gives_each_flag_with_its_commands(tool):
    commands = ["rewrite", "stats", "print", "diff", "verify", "run"]
    listed = set()
    for flags, names in re.findall(r"^\| (`--.*?) \| (.*?) \|", section("Flags"), re.M):
        for name in {"all": commands, "alone": ["rewrite"]}.get(names, names.split(", ")):
            listed |= {(name, flag) for flag in re.findall(r"`(.*?)`", flags)}
    helps = {name: tool(*[name] * (name != "rewrite"), "--help").stdout for name in commands}
    assert listed == {
        (name, flag) for name in commands for flag in re.findall(r"^  (?:-h,)?(--[\w-]+)", helps[name], re.M)
    }


def section(title):
    return (DOCS / "reference.md").read_text().split(f"\n## {title}\n")[1].split("\n## ")[0]


def keys_of(value):
    """Leaves out the keys that are names from the program or the pipeline."""
    if isinstance(value, list):
        return set().union(*map(keys_of, value))
    if not isinstance(value, dict):
        return set()
    named = ("dims", "scalar_outputs", "peak_formulas", "text")
    return set(value).union(*(keys_of(inner) for key, inner in value.items() if key not in named))


def test_the_reference_gives_the_keys_of_every_report(tool, testdata):
    mlp, quick = testdata / "paddle/mlp.json", "effort=0.05"
    passes = [
        "recompute,offload,simplify,dgc{nranks=2}",
        f"fit{{budget=15% tile {quick}}}",
        f"fit{{curve {quick}}}",
        f"fit{{device_memory=48MiB margins {quick}}}",
        f"fit{{budget=min margins {quick}}}",
        "recompute,split",
    ]
    reports = [
        tool.json(f"--passes={each}", mlp, "out.json", "--explain", "--peak-formulas") for each in passes
    ]
    tool("--passes=recompute", mlp, "out.json")
    reports += [
        tool.json("stats", mlp),
        tool.json("print", mlp),
        tool.json("diff", mlp, "out.json", status=1),
        tool.json("verify", mlp, "out.json"),
        tool.json("verify", mlp, "out.json", "--run"),
        tool.json("--list-passes"),
        tool.json("--passes=cse", "--parse"),
        tool.json(f"--passes=fit{{budget=1% {quick}}}", mlp, "out.json", status=3),
    ]
    listed, printed = set(re.findall(r"`(\w+)`", section("JSON"))), keys_of(reports)
    assert printed - listed == set()
    # The rest are printed only in rarer cases, or are the names of commands and passes.
    source = "".join(path.read_text() for folder in ("lib", "passes", "tools") for path in cpp_in(folder))
    rest = listed - printed - {"allowance_bytes_1", "GraphoptError", "details"}
    assert {key for key in rest if f'"{key}"' not in source} == set()


def cpp_in(folder):
    return (ROOT / folder).rglob("*.cpp")


def test_troubleshooting_quotes_real_messages():
    files = [*cpp_in("lib"), *cpp_in("tools"), *(ROOT / "tools/python").rglob("*.py")]
    source = re.sub(r'"\s*\n\s*f?"', "", "".join(path.read_text() for path in files))
    rows = re.findall(r"^\| (.*?) \|", (DOCS / "troubleshooting.md").read_text(), re.M)
    quoted = re.findall(r'"(.*?)"', " ".join(rows))
    assert len(quoted) > 15
    assert [message for message in quoted if message not in source] == []


def test_git_shows_a_program_as_a_listing(tmp_path):
    (recipe,) = [
        block
        for block in re.findall(r"```sh\n(.*?)```", (DOCS / "ci.md").read_text(), re.S)
        if "textconv" in block
    ]
    steps = "cp testdata/paddle/mlp.json model.json; git add model.json\n"
    steps += "graphopt --passes=recompute model.json model.json; git diff"
    assert re.search(
        r"^\+%\d+: f32\[2048,256\] = pd_op.gelu.*\[recomputed\]",
        run_as_printed(recipe + steps, tmp_path),
        re.M,
    )


def test_the_page_of_coverage_is_up_to_date(tool):
    listed = set(re.findall(r"`(\w+)`", (DOCS / "coverage.md").read_text()))
    names = {name.split(".")[1] for name in tool.json("--list-ops") if name.startswith(("aten.", "pd_op."))}
    stems = {name: re.sub("_(grad|backward)$", "", name.rstrip("_")) for name in names}
    assert [name for name, stem in stems.items() if not listed & {name.rstrip("_"), stem}] == []


def test_links_lead_somewhere():
    def anchors(path):
        headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
        return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}

    for page in (*ROOT.glob("*.md"), *DOCS.glob("*.md")):
        for name, anchor in re.findall(r"[^\[]\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / name if name else page
            assert target.exists(), (page, name)
            assert not anchor or anchor in anchors(target), (page, name, anchor)
