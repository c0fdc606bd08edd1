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
_FROM = re.compile(r"(?im)^[ \t]*FROM[ \t]+(?:--\S+[ \t]+)*(\S+)(?:[ \t]+AS[ \t]+(\S+))?[ \t]*$")
_HERE_DOCUMENT = re.compile(r"""(?ms)<<-?["']?(\w+)\b.*?^\t*\1$""")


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


def base_images(build: Build) -> list[str]:
    """The full names in its FROM lines. One that a build argument chooses is left out."""
    lines = _FROM.findall(_HERE_DOCUMENT.sub("", build.dockerfile))
    stages = {"scratch", *(stage.lower() for _, stage in lines)}
    named = (base for base, _ in lines if base.lower() not in stages)
    return list(dict.fromkeys(full_name(base) for base in named if _REFERENCE.fullmatch(base)))
