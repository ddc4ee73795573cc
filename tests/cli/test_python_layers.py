"""No Python module imports itself through others, even for types alone or within a function."""

import ast
import graphlib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2] / "tools" / "python"


def imports_of(root: Path) -> dict[str, set[str]]:
    """By module. Importing one does not count as importing the packages around it."""
    paths = {
        ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__"): path
        for path in root.rglob("*.py")
    }
    imports: dict[str, set[str]] = {name: set() for name in paths}
    for name, path in paths.items():
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                imports[name] |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                package = path.relative_to(root).parts[: -node.level] if node.level else ()
                source = ".".join([*package, *filter(None, [node.module])])
                members = {f"{source}.{alias.name}" for alias in node.names}
                imports[name] |= {member if member in paths else source for member in members}
    return {name: imported & paths.keys() for name, imported in imports.items()}


def find_cycle(root: Path) -> list[str]:
    try:
        graphlib.TopologicalSorter(imports_of(root)).prepare()
    except graphlib.CycleError as error:
        return list(error.args[1])
    return []


def test_there_is_no_import_cycle() -> None:
    assert "graphopt._core.executable" in imports_of(ROOT)["graphopt._core.budgets"]
    assert find_cycle(ROOT) == []


@pytest.mark.parametrize(
    "text", ["if TYPE_CHECKING:\n    from p.a import A", "def f():\n    import p.a", "from . import a"]
)
def test_a_cycle_is_found_however_it_is_spelt(tmp_path: Path, text: str) -> None:
    (tmp_path / "p").mkdir()
    (tmp_path / "p" / "a.py").write_text("from p import b")
    (tmp_path / "p" / "b.py").write_text(text)
    assert set(find_cycle(tmp_path)) == {"p.a", "p.b"}
