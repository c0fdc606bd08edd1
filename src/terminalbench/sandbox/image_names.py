"""Names of images."""

import hashlib
import json
import re

from terminalbench.tasks.task import Build

BUILT = "localhost/terminalbench-build"
"""The repository of images built from tasks. The tag is the digest of what went in."""

_PART = r"[a-z0-9]+(?:(?:\.|__?|-+)[a-z0-9]+)*"
_REFERENCE = re.compile(
    rf"(?:(?P<registry>localhost(?::\d+)?|[\w-]+(?:\.[\w-]+)+(?::\d+)?|[\w-]+:\d+)/)?"
    rf"(?P<path>{_PART}(?:/{_PART})*)(?P<tag>:\w[\w.-]{{0,127}})?(?P<digest>@sha256:[0-9a-f]{{64}})?",
    re.ASCII,
)


def full_name(image: str | Build) -> str:
    """With its registry and tag, as Docker completes them. Raises ValueError for a bad name."""
    if isinstance(image, Build):
        inputs = [image.context.digest, image.dockerfile, sorted(image.args.items()), image.target]
        return f"{BUILT}:{hashlib.sha256(json.dumps(inputs).encode()).hexdigest()[:32]}"
    parts = _REFERENCE.fullmatch(image) if len(image) < 512 else None
    if not parts:
        raise ValueError(
            f"{image!r} is not an image name. Write [registry/]name[:tag], in lower case."
        )
    registry, path = parts["registry"] or "docker.io", parts["path"]
    if registry == "docker.io" and "/" not in path:
        path = f"library/{path}"
    return f"{registry}/{path}{parts['digest'] or parts['tag'] or ':latest'}"
