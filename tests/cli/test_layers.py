"""The source keeps to the layers of docs/architecture.md."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
LAYERS = re.findall(r"^add_layer\((?:lib/)?(\w+)", (ROOT / "CMakeLists.txt").read_text(), re.M)


def sources(layer):
    folder = ROOT / layer if layer == "passes" else ROOT / "lib" / layer
    return [path for path in folder.rglob("*") if path.suffix in (".cpp", ".hpp", ".cu")]


def includes(path):
    return re.findall(r'^#include ["<](.*)[">]', path.read_text(), re.M)


def test_a_folder_includes_only_earlier_ones():
    assert sorted(LAYERS) == sorted([*(path.name for path in (ROOT / "lib").iterdir()), "passes"])
    assert (
        re.findall(r"^\| `(?:lib/|(?=passes))(\w+)` \|", (ROOT / "docs/architecture.md").read_text(), re.M)
        == LAYERS
    )
    for position, layer in enumerate(LAYERS):
        for path in sources(layer):
            assert not {name.split("/")[0] for name in includes(path)} & set(LAYERS[position + 1 :]), path


def test_the_checker_emits_no_ops_itself_and_the_planner_knows_no_dialect():
    """The checker does apply the tiler's decompositions, and its verdict lists them."""
    for path in sources("check"):
        assert not {"frameworks/framework.hpp", "frameworks/tile_emitters.hpp"} & set(includes(path)), path
    for path in sources("plan"):
        assert {name.split("/")[0] for name in includes(path)} & set(LAYERS) <= {"support", "ir", "plan"}, (
            path
        )


def test_only_the_dialects_and_the_formats_name_ops():
    naming = {
        path.relative_to(ROOT).as_posix()
        for layer in LAYERS
        if layer not in ("formats", "frameworks")
        for path in sources(layer)
        if re.search(r'"(aten|pd_op)\.', path.read_text())
    }
    assert naming == set()


def test_no_two_types_have_one_name():
    """The linker would merge their inline functions without a word. Anonymous namespaces are safe."""
    places = {}
    for path in [
        *(path for layer in LAYERS for path in sources(layer)),
        *(ROOT / "tools/graphopt").iterdir(),
    ]:
        namespaces = []
        for line in path.read_text().splitlines():
            if opened := re.fullmatch(r"namespace ([\w:]*) ?\{", line):
                namespaces.append(opened[1])
            elif line.startswith("}  // namespace"):
                namespaces.pop()
            elif (
                found := re.match(r"(?:struct|class|union|enum(?: class)?) (\w+)(?![\w<;]|::)", line)
            ) and all(namespaces):
                places.setdefault("::".join([*namespaces, found[1]]), []).append(path.name)
    assert {"graphopt::Program", "graphopt::plan::Graph", "graphopt::cli::Arguments"} <= places.keys()
    assert {name: paths for name, paths in places.items() if len(paths) > 1} == {}
