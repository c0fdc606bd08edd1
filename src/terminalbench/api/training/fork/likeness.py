"""This compares a replay with its original. Only times and process ids may differ."""

import hashlib
import io
import tarfile
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from terminalbench.api.training.rollout import RecordedAction
from terminalbench.core.likeness import blurred, is_process_row, was_written_over
from terminalbench.trial.terminal.command_output import plain_lines, with_notices_as_line_ends
from terminalbench.trial.trial import Trial

_MAX_TEXT = 2**22
_MAX_LINE = 2000
_PYC_HEADER = 16


class FileState(NamedTuple):
    """This is what is compared of one changed file."""

    kind: tuple[object, ...]
    digest: bytes
    text: str | None


def first_difference(
    theirs: Iterable[str], ours: Iterable[str], pids: tuple[Collection[int], Collection[int]]
) -> str | None:
    """A text that only one side has. `pids` has those of each side."""
    one, other = ({blurred(text): text for text in side} for side in (theirs, ours))
    one, other = (
        {blurred(side[key], its): side[key] for key in side.keys() - rest}
        for side, rest, its in ((one, other, pids[0]), (other, one, pids[1]))
    )
    only = [side[key] for side, rest in ((one, other), (other, one)) for key in side.keys() - rest]
    return only[0][:200] if only else None


def telling_lines(trial: Trial, actions: Sequence[RecordedAction]) -> frozenset[str]:
    """What the terminal printed since these actions began, less what depends on timing alone.

    That is the echo of typing, a line that was written over, and a listing of processes.
    """
    if not actions:
        return frozenset()
    typed = [line.strip() for one in actions for keys in one.keys for line in keys.text.split("\n")]
    echoes = tuple({line[-20:] for line in typed if line})
    lines = plain_lines(with_notices_as_line_ends(trial.cast.output_since(actions[0].cast_event)))
    prompts = ("#", "$", ">")
    return frozenset(
        line[:_MAX_LINE]
        for line in map(str.rstrip, lines)
        if line and not line.endswith((*echoes, *prompts)) and "]7770;" not in line
        if not (was_written_over(line) or is_process_row(line))
    )


def file_states(archive: bytes) -> dict[str, FileState]:
    states = {}
    with _opened(archive) as tar:
        for member in tar:
            content = tar.extractfile(member).read() if member.isreg() else b""  # type: ignore[union-attr]
            if member.name.endswith(".pyc"):  # It begins with the time of its source.
                content = content[_PYC_HEADER:]
            is_text = member.isreg() and len(content) <= _MAX_TEXT and b"\0" not in content
            states[_path(member)] = FileState(
                (member.type, member.mode, member.uid, member.gid, member.linkname),
                hashlib.sha256(content).digest(),
                content.decode(errors="surrogateescape") if is_text else None,
            )
    return states


def part_of(archive: bytes, paths: Collection[str]) -> bytes:
    part = io.BytesIO()
    with _opened(archive) as tar, tarfile.TarFile(fileobj=part, mode="w") as kept:
        for member in tar:
            if _path(member) in paths:
                kept.addfile(member, tar.extractfile(member) if member.isreg() else None)
    return part.getvalue() if paths else b""


def _opened(archive: bytes) -> tarfile.TarFile:
    return tarfile.TarFile(fileobj=io.BytesIO(archive or bytes(tarfile.RECORDSIZE)))


def _path(member: tarfile.TarInfo) -> str:
    return "/" + member.name.removeprefix("./").lstrip("/")
