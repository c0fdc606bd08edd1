"""This takes the URLs out of a Dockerfile's ADD lines: the daemon fetches under no policy.

Each becomes a COPY from an image that holds the downloads. Any other source that is not a plain
path gets `./` in front, so that it is no URL even if the daemon reads it otherwise than we do.
"""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from terminalbench.sandbox.image_identity import Config
from terminalbench.tasks.dockerfile import Dockerfile, Instruction
from terminalbench.tasks.dockerfile_words import UnreadableWord, assignments, expand_if_readable

_PLAIN_PATHS = re.compile(r"[\w./*][\w./*?+ \t-]*", re.ASCII)
_PLAIN_FLAG = re.compile(r"""--[a-z-]+(?:=(?:[^"'\\]*|"[^"\\]*"))?""")
_REPOSITORY = re.compile(r"git@|git://|ssh://|https?://.*\.git(?:#|$)")


class DaemonFetches(Exception):
    """The daemon might fetch something itself, because of this line."""


class Download(NamedTuple):
    """This is one URL of an ADD."""

    url: str
    checksum: str | None


def without_downloads(
    dockerfile: Dockerfile, args: Mapping[str, str], configs: Mapping[str, Config], image: str
) -> tuple[Dockerfile, list[Download]]:
    """`configs` are the base images'. `image` must have each download in a folder of its number."""
    downloads: list[Download] = []

    def rewritten(step: Instruction, variables: Mapping[str, str]) -> Iterator[Instruction]:
        *sources, destination = step.words
        if not sources or not all(map(_PLAIN_FLAG.fullmatch, step.flags)):
            raise DaemonFetches(step.line)
        for source in sources:
            meant = expand_if_readable(source, variables)
            if _REPOSITORY.match(meant) or "${" in meant:
                raise DaemonFetches(step.line)
            if meant.startswith(("http://", "https://")):
                copy = step.with_flag("checksum", None).with_flag("from", image)
                paths = json.dumps([f"/{len(downloads)}/*", destination])
                checksum = expand_if_readable(step.flag("checksum") or "", variables)
                downloads.append(Download(meant, checksum or None))
                yield replace(copy, keyword="COPY", rest=paths)
            else:
                yield replace(step, rest=json.dumps([f"./{source}", destination]))

    for trigger in (one for config in configs.values() for one in config.get("OnBuild") or ()):
        _refuse_unseen(Instruction("ONBUILD", (), trigger))
    stages = []
    last_variables: list[dict[str, str]] = []
    known = dockerfile.global_arguments(args)
    for stage, base in zip(dockerfile.stages, dockerfile.bases(args), strict=True):
        if isinstance(base, int):
            variables = dict(last_variables[base])
        else:
            pairs = configs.get(base, {}).get("Env") or ()
            variables = dict(pair.partition("=")[::2] for pair in pairs)
        steps: list[Instruction] = []
        for step in stage.steps:
            _refuse_unseen(step)
            variables |= _set_by(step, variables, args, known)
            steps += rewritten(step, variables) if _may_fetch(step) else (step,)
        stages.append(replace(stage, steps=tuple(steps)))
        last_variables.append(variables)
    # An older daemon may miss the directive, and so end a line where we did not.
    written = {} if "escape" in dockerfile.directives.lower() else dockerfile.written
    return replace(dockerfile, stages=tuple(stages), written=written), downloads


def _may_fetch(step: Instruction) -> bool:
    return step.keyword == "ADD" and not _PLAIN_PATHS.fullmatch(step.rest)


def _refuse_unseen(step: Instruction) -> None:
    """Refuse a line that could hide an ADD from us, or that has one which we cannot rewrite."""
    if step.documents or not re.fullmatch("[A-Z]+", step.keyword):
        raise DaemonFetches(step.line)
    if step.keyword == "ONBUILD":
        for trigger in Dockerfile.parse(step.rest).opening or (step,):
            if trigger.keyword == "ONBUILD" or _may_fetch(trigger) or "\\" in trigger.keyword:
                raise DaemonFetches(step.line)


def _set_by(
    step: Instruction,
    variables: Mapping[str, str],
    args: Mapping[str, str],
    known: Mapping[str, str],
) -> Mapping[str, str]:
    if step.keyword == "ARG":
        return step.declared(variables, args, known)
    with suppress(UnreadableWord):  # The builder names the mistake.
        pairs = assignments(step.rest) if step.keyword == "ENV" else ()
        return {name: expand_if_readable(value, variables) for name, value in pairs}
    return {}
