"""This module writes a small task that works, for its author to edit."""

import json
import os
from pathlib import Path

from terminalbench.core.errors import UsageError
from terminalbench.sandbox.image_names import full_name
from terminalbench.tasks.formats.schema import schema_text
from terminalbench.tasks.task import HOST_IMAGE

DEFAULT_IMAGES = {"harbor": "debian:12-slim", "tb1": "python:3.13-slim"}

_TEMPLATES = Path(__file__).with_name("templates")


def write_starter(target: Path, format: str, image: str | None) -> Path:
    """Returns what to name as the task. Nothing that exists is written over."""
    if not target.absolute().name.isprintable():
        raise UsageError(f"{str(target)!r}: has a control character. Choose another name.")
    if format == "taskspec":
        if image is not None:
            raise UsageError("--image: a TaskSpec names none. Give it to `tbench eval`.")
        if target.name in ("", ".."):
            raise UsageError(f"{target}: is a folder, and a TaskSpec is one file. Name the file.")
        if target.suffix not in (".yaml", ".yml"):
            target = target.with_name(f"{target.name}.yaml")
        text = (_TEMPLATES / "taskspec.yaml").read_text().replace("@ID@", json.dumps(target.stem))
        files, taken = {target: text}, os.path.lexists(target)
        schema = target.with_name(".taskspec.schema.json")
    else:
        files = {target / name: text for name, text in _folder(format, image).items()}
        taken = os.path.lexists(target) and (not target.is_dir() or any(target.iterdir()))
        schema = target / ".task.schema.json"
    if taken:
        raise UsageError(f"{target}: exists. Choose another name, or remove it.")
    for path, text in (files | {schema: schema_text(format)}).items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
        if path.suffix == ".sh":
            path.chmod(path.stat().st_mode | 0o111)
    return target


def _folder(format: str, image: str | None) -> dict[str, str]:
    image = DEFAULT_IMAGES[format] if image is None else image
    try:
        full_name(image)
    except ValueError as error:
        raise UsageError(f"--image: {error}") from None
    if image == HOST_IMAGE and format != "harbor":
        raise UsageError(f"--image {image}: this format needs an image that a Dockerfile can use.")
    source = f'docker_image = "{image}"\n' if image == HOST_IMAGE else ""
    root = _TEMPLATES / format
    return {
        # A Python file has another ending here, so that it is not taken for a module of ours.
        str(path.relative_to(root)).replace(".py.txt", ".py"): (
            path.read_text().replace("@IMAGE@", image).replace("@SOURCE@", source)
        )
        for path in root.rglob("*")
        if path.is_file() and not (source and path.name == "Dockerfile")
    }
