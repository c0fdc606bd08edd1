"""This picks one command's output from the terminal's stream, as plain text."""

import re

from terminalbench.sandbox.commands import BoundedOutput

_MAX_OUTPUT = 2**20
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


def plain_lines(stream: str) -> list[str]:
    """Without escape sequences. A carriage return is left only where a line was written over."""
    return [line.strip("\r") for line in _ESCAPE.sub("", stream).split("\n")]
