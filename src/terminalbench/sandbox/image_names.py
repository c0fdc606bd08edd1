"""These functions complete image names, and find the base images of a Dockerfile."""

import hashlib
import json
import re
from collections.abc import Mapping
from contextlib import suppress

from terminalbench.core.errors import Fault, Party, UsageError
from terminalbench.tasks.dockerfile import Dockerfile
from terminalbench.tasks.task import Build

OURS = "localhost/terminalbench-"
"""The names that we give to images start with this."""
BUILT = f"{OURS}build"
"""The repository of images built from tasks. The tag is the digest of what went in."""
BUILD_RULES = 2
"""It rises when the same Dockerfile would give another image, so that older ones are not used."""

_PART = r"[a-z0-9]+(?:(?:\.|__?|-+)[a-z0-9]+)*"
_REFERENCE = re.compile(
    # The first part is a host if it is `localhost`, or has a dot, a colon or a capital.
    r"(?:(?=localhost/|[^/]*[.:A-Z])(?P<registry>(?:[\w-]+(?:\.[\w-]+)*|\[[0-9a-fA-F:]+\])(?::\d+)?)/)?"
    rf"(?P<path>{_PART}(?:/{_PART})*)(?P<tag>:\w[\w.-]{{0,127}})?"
    r"(?P<digest>@sha256:[0-9a-f]{64}|@sha512:[0-9a-f]{128})?",
    re.ASCII,
)


def full_name(image: str | Build) -> str:
    """Add the registry and tag, as Docker does. Raises ValueError for a bad name."""
    if isinstance(image, Build):
        recipe = [image.dockerfile, sorted(image.args.items()), image.target]
        inputs = [BUILD_RULES, image.context.digest, *recipe]
        return f"{BUILT}:{hashlib.sha256(json.dumps(inputs).encode()).hexdigest()[:32]}"
    parts = _REFERENCE.fullmatch(image) if len(image) < 512 else None
    if not parts:
        raise ValueError(
            f"{image!r} is not an image name. Write [registry/]name[:tag], in lower case."
        )
    registry, path = parts["registry"], parts["path"]
    if registry in (None, "index.docker.io"):
        registry = "docker.io"
    if registry == "docker.io" and "/" not in path:
        path = f"library/{path}"
    return f"{registry}/{path}{parts['digest'] or parts['tag'] or ':latest'}"


def name_from_task(image: str | Build) -> str:
    """The full name of a task's image. A bad name is the task's fault."""
    try:
        return full_name(image)
    except ValueError as error:
        raise Fault(Party.TASK, str(error)) from None


def name_from_user(name: str) -> str:
    """The full form of a name that the user typed. A bad name is a usage error."""
    try:
        return full_name(name)
    except ValueError as error:
        raise UsageError(str(error)) from None


def base_images(build: Build) -> list[str]:
    """The full names in its FROM lines, as far as they can be told."""
    return [*dict.fromkeys(named_bases(Dockerfile.parse(build.dockerfile), build.args).values())]


def named_bases(dockerfile: Dockerfile, args: Mapping[str, str]) -> dict[str, str]:
    """The same, by the name that the Dockerfile has for each."""
    names = {}
    for base in dockerfile.bases(args):
        if isinstance(base, str) and base != "scratch":
            with suppress(ValueError):
                names[base] = full_name(base)
    return names
