"""Create the checkout's virtual environment: `prepare.py VENV PINS`. Standard library only."""

import fcntl
import importlib.util
import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path


def prepare(directory: Path, pins: Path) -> None:
    python = directory / "bin" / "python"
    stamp = directory / pins.name
    if python.exists() and stamp.exists() and stamp.stat().st_mtime >= pins.stat().st_mtime:
        return  # Another first use finished while this one waited for the lock.
    print(f"Preparing {directory} from {pins.name}; this happens once.", flush=True)

    # Debian ships ensurepip and pip apart from Python, and either one will do.
    own_pip = importlib.util.find_spec("ensurepip") is not None
    if not own_pip and importlib.util.find_spec("pip") is None:
        sys.exit(
            f"error: {sys.executable} has no pip, so it cannot install packages.\n"
            "fix: install it (on Debian and Ubuntu: apt install python3-venv) and run this again."
        )
    if not python.exists() or not any(directory.glob("requirements*.txt")):
        venv.create(directory, with_pip=own_pip, symlinks=True, clear=True)
    pip = [python, "-m", "pip"] if own_pip else [sys.executable, "-m", "pip", "--python", python]
    # Most modules are never imported, and compiling them all takes longer than installing.
    options = ["-qq", "--disable-pip-version-check", "--no-deps", "--no-compile"]
    if subprocess.run([*pip, "install", *options, "--requirement", pins]).returncode:
        sys.exit(
            f"error: the packages in {pins} could not be installed.\n"
            "fix: see pip's message above, check the network, and run this again."
        )

    # A relative path keeps working when the checkout is moved.
    [packages] = directory.glob("lib/python*/site-packages")
    source = os.path.relpath(pins.parent / "src", packages.resolve())
    (packages / "terminalbench.pth").write_text(source + "\n")
    shutil.copyfile(pins, stamp)


if __name__ == "__main__":
    target = Path(sys.argv[1])
    target.parent.mkdir(parents=True, exist_ok=True)
    fcntl.flock(os.open(target.parent, os.O_RDONLY), fcntl.LOCK_EX)
    prepare(target, Path(sys.argv[2]))
