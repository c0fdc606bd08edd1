"""Our regular expressions mean the same on each Python that we support."""

import re
from pathlib import Path

SOURCE = Path(__file__).parents[1] / "src"


def test_no_group_is_repeated_possessively():
    """Debian 12's Python 3.11.2 ends `(?:X)*+` within a failed X. `(?>(?:X)*)` is right there."""
    files = [*SOURCE.rglob("*.py")]
    assert files
    assert [path for path in files if re.search(r"\)[*+?]\+", path.read_text())] == []
