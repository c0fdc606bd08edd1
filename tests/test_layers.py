"""Each package imports only from those above it in the table of docs/architecture.md."""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
SOURCE = ROOT / "src/terminalbench"


def imported_packages(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        yield from (name.split(".")[1] for name in names if name.startswith("terminalbench."))


def test_imports_go_only_upward():
    order = re.findall(r"(?m)^\| `(\w+)` \|", (ROOT / "docs/architecture.md").read_text())
    assert set(order) == {path.parent.name for path in SOURCE.glob("*/__init__.py")}
    helpers = [path for path in SOURCE.glob("*.py") if not path.name.startswith("__")]
    layers = [helpers, *((SOURCE / name).rglob("*.py") for name in order)]
    downward = [
        (str(path.relative_to(SOURCE)), package)
        for rank, paths in enumerate(layers)
        for path in paths
        for package in imported_packages(path)
        if package in order[rank:]
    ]
    assert downward == []
