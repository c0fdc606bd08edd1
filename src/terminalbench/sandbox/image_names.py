"""These functions complete image names, and find the base images of a Dockerfile."""

import hashlib
import json
import re
from contextlib import suppress

from terminalbench.core.errors import Fault, Party, UsageError
from terminalbench.tasks.task import Build

BUILT = "localhost/terminalbench-build"
"""The repository of images built from tasks. The tag is the digest of what went in."""

_PART = r"[a-z0-9]+(?:(?:\.|__?|-+)[a-z0-9]+)*"
_REFERENCE = re.compile(
    # The first part is a host if it is `localhost`, or has a dot, a colon or a capital.
    r"(?:(?=localhost/|[^/]*[.:A-Z])(?P<registry>(?:[\w-]+(?:\.[\w-]+)*|\[[0-9a-fA-F:]+\])(?::\d+)?)/)?"
    rf"(?P<path>{_PART}(?:/{_PART})*)(?P<tag>:\w[\w.-]{{0,127}})?"
    r"(?P<digest>@sha256:[0-9a-f]{64}|@sha512:[0-9a-f]{128})?",
    re.ASCII,
)
_FROM = re.compile(r"(?im)^[ \t]*FROM[ \t]+(?:--\S+[ \t]+)*(\S+)(?:[ \t]+AS[ \t]+(\S+))?[ \t]*$")
_CONTINUATION = re.compile(r"\\[ \t]*\n")
_HERE_DOCUMENT = re.compile(r"""(?ms)<<-?["']?(\w+)\b.*?^\t*\1$""")


def full_name(image: str | Build) -> str:
    """Add the registry and tag, as Docker does. Raises ValueError for a bad name."""
    if isinstance(image, Build):
        inputs = [image.context.digest, image.dockerfile, sorted(image.args.items()), image.target]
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
    """The full names in its FROM lines. One that a build argument chooses is left out."""
    text = _HERE_DOCUMENT.sub("", build.dockerfile.replace("\r\n", "\n"))
    stages, bases = {"scratch"}, []
    for base, stage in _FROM.findall(_CONTINUATION.sub("", text)):
        if base.lower() not in stages:  # Only an earlier stage hides an image of its name.
            with suppress(ValueError):
                bases.append(full_name(base))
        stages.add(stage.lower())
    return list(dict.fromkeys(bases))
