"""This reads the terminal's stream: our scripts' notices, and a command's output as plain text."""

import re

from terminalbench.sandbox.commands import BoundedOutput

_MAX_OUTPUT = 2**20
NOTICE = re.compile(rb"\x1b\]7770;(\w{1,32})(?:;(\d{1,3}))?(?:;(\d{1,7}))?\x07")
"""Our scripts report by this escape sequence, which terminals ignore. See scripts/profile.sh."""
LONGEST_NOTICE = 53
_BEGIN = b"\x1b]7770;begin\x07"
_ESCAPE = re.compile(
    r"\x1b(?:\][^\x07\x1b]*(?:\x07|\x1b\\)|\[[0-?]*[ -/]*[@-~]|[ -/]*[0-~])|[\x00\x07]"
)


class CommandOutput:
    """This sink drops the echo of the command, and keeps a bounded amount of the rest."""

    def __init__(self, command: str) -> None:
        self._echoed_lines = command.count("\n") + 1
        """It is 0 once the shell has said that the command begins. A syntax error never does."""
        self._recent = b""
        self._kept = BoundedOutput(_MAX_OUTPUT)

    def __call__(self, data: bytes) -> None:
        if self._echoed_lines:
            self._recent = self._recent[-len(_BEGIN) :] + data
            if _BEGIN in self._recent:
                data = self._recent.partition(_BEGIN)[2]
                self._echoed_lines, self._kept = 0, BoundedOutput(_MAX_OUTPUT)
        self._kept(data)

    def text(self) -> str:
        """Of a line that was written over, as by a progress bar, it has the last version."""
        lines = plain_lines(self._kept.text())[self._echoed_lines :]
        return "\n".join(line.rpartition("\r")[2] for line in lines)


def with_notices_as_line_ends(stream: str) -> str:
    """A prompt may follow output that did not end its line, and its notice parts the two."""
    return re.sub(NOTICE.pattern.decode(), "\n", stream)


def plain_lines(stream: str) -> list[str]:
    """Without escape sequences. A carriage return is left only where a line was written over."""
    return [line.strip("\r") for line in _ESCAPE.sub("", stream).split("\n")]
