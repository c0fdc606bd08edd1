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
    if not python.exists() or not any(directory.glob("requirements*.txt")):
        venv.create(directory, with_pip=own_pip, symlinks=True, clear=True)
    if own_pip:
        pip = [python, "-m", "pip"]
    elif importlib.util.find_spec("pip"):
        pip = [sys.executable, "-m", "pip", "--python", python]
    else:
        pip = [python, *borrow_pip(directory / "borrowed")]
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


def borrow_pip(folder: Path) -> list[object]:
    """Debian's own, unpacked here. That needs no root, and installs nothing on the machine."""
    if not any(folder.rglob("pip-*.whl")):
        (folder / "lists/partial").mkdir(parents=True, exist_ok=True)
        places = (
            f"Dir::State::Lists={folder}/lists",
            f"Dir::Cache={folder}",
            "APT::Sandbox::User=",
        )
        apt = ["apt-get", "-qq", *(f"--option={place}" for place in places)]
        try:
            for words in (["update"], ["download", "python3-pip-whl", "ca-certificates"]):
                subprocess.run([*apt, *words], cwd=folder, check=True, stderr=subprocess.DEVNULL)
            for package in folder.glob("*.deb"):
                subprocess.run(["dpkg-deb", "--extract", package, folder], check=True)
        except (OSError, subprocess.CalledProcessError):
            sys.exit(
                f"error: {sys.executable} has no pip, so it cannot install packages.\n"
                "fix: install it (on Debian and Ubuntu: apt install python3-venv), and try again."
            )
        shutil.rmtree(folder / "lists")
    pip = [next(folder.rglob("pip-*.whl")) / "pip"]
    if os.path.exists("/etc/ssl/certs/ca-certificates.crt") or "PIP_CERT" in os.environ:
        return [*pip]
    trusted = folder / "authorities.pem"
    trusted.write_bytes(b"\n".join(path.read_bytes() for path in folder.rglob("*.crt")))
    return [*pip, f"--cert={trusted}"]


if __name__ == "__main__":
    target = Path(sys.argv[1])
    target.parent.mkdir(parents=True, exist_ok=True)
    fcntl.flock(os.open(target.parent, os.O_RDONLY), fcntl.LOCK_EX)
    prepare(target, Path(sys.argv[2]))
