"""Each package imports only from those above it in the table of docs/architecture.md."""

import ast
import re
from graphlib import TopologicalSorter
from pathlib import Path

ROOT = Path(__file__).parents[1]
SOURCE = ROOT / "src/terminalbench"
TREES = {
    ".".join(path.relative_to(SOURCE).with_suffix("").parts).removesuffix(".__init__"): ast.parse(
        path.read_text()
    )
    for path in SOURCE.glob("*/**/*.py")
    if (path.parent / "__init__.py").exists()
}


def imports_of(module):
    """Those within functions, and those for type checking, count too."""
    for node in ast.walk(TREES[module]):
        if isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module} has a relative import"
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        for name in (n.removeprefix("terminalbench.") for n in names if n.startswith("terminalb")):
            yield from [one for one in (name, name.rpartition(".")[0]) if one in TREES][:1]


def test_imports_go_only_upward():
    order = re.findall(r"(?m)^\| `(\w+)` \|", (ROOT / "docs/architecture.md").read_text())
    assert set(order) == {module for module in TREES if "." not in module}

    def rank(module):
        return order.index(module.partition(".")[0])

    assert [(m, other) for m in TREES for other in imports_of(m) if rank(other) > rank(m)] == []


def test_no_imports_form_a_circle():
    def needs(module):
        """To import a module is to import its packages first."""
        imported = set(imports_of(module))
        packages = {one.rsplit(".", n)[0] for one in imported for n in range(1, one.count(".") + 1)}
        return imported | {one for one in packages if not f"{module}.".startswith(f"{one}.")}

    assert len([*TopologicalSorter({m: needs(m) for m in TREES}).static_order()]) == len(TREES)
