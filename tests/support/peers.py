"""For benchmarks beside other tools."""

import asyncio
import subprocess
from pathlib import Path

from terminalbench.core import programs
from terminalbench.core.paths import cache_dir


def install_beside(requirement):
    """The `bin` of an environment that has it and this checkout."""
    home = cache_dir() / "peers" / f"{requirement.replace('==', '-')}-with-ours"
    if not (home / "bin/tbench").exists():
        tools = asyncio.run(programs.fetch(["python=3.13", "uv"])) / "bin"
        subprocess.run([tools / "uv", "venv", "--clear", "-p", tools / "python", home], check=True)
        installing = ("pip", "install", "--quiet", "--compile-bytecode", "-p", home, "pytest")
        subprocess.run(
            [tools / "uv", *installing, requirement, "-e", Path(__file__).parents[2]], check=True
        )
    return home / "bin"
