"""The terminal is a shell in a tmux pane. It needs only `spawn`, so it serves every back end."""

import asyncio
import math
import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from terminalbench.core import timers
from terminalbench.core.errors import Fault, Party
from terminalbench.sandbox.clock import time_limit
from terminalbench.sandbox.commands import stop_processes
from terminalbench.sandbox.protocol import SCRATCH_PREFIX, Command, Process, Sandbox
from terminalbench.tasks.task import Keys
from terminalbench.trial.terminal.cast import Cast
from terminalbench.trial.terminal.command_output import LONGEST_NOTICE, NOTICE, CommandOutput
from terminalbench.trial.terminal.control import (
    Channel,
    ChannelClosed,
    CommandReply,
    byte_commands,
    send_commands,
)

CUT_MARKER = "[... earlier output left out ...]"

_PASTE, _END_OF_PASTE = "\x1b[200~", "\x1b[201~"
_NO_HISTORY_EXPANSION = b"\x1b[7772~"
_WRAPPER = re.compile(
    r"\{ printf '\\033]7770;begin\\007'\n(?:> )?"
    r"""|\n(?:> )?\}; printf '\\033]7770;\w{8};%s\\007' "\$\?\""""
)
_INCOMPLETE = "[The command was incomplete, and was cancelled.]\n"
_FULL_HISTORY = 9000  # tmux drops a tenth of its history-limit when that is reached.
_PROMPT_TIMEOUT = 30
_CATCH_UP_TIMEOUT = 5
_DRAWING_TIMEOUT = 0.05
_RETURN_TIMEOUT = 0.25
_DROPPED_TIMEOUT = 2
_MAX_STATE = 2**20


@dataclass(frozen=True)
class Observation:
    """An observation is what an agent sees when it looks at the terminal."""

    screen: str
    new_output: str | None
    """Since the last look, scrolled-off lines too. None if there is none, or after a redraw."""
    shell_exited: bool
    exit_code: int | None = None
    """Of the command that was run, if one was and it has ended."""
    output: str | None = None
    """What that command printed, without its echo, the prompt or escape sequences."""


class CommandResult(NamedTuple):
    """This is what came of a command line. The exit code is None if it has not ended."""

    exit_code: int | None
    output: str


class Contents(NamedTuple):
    """These are a terminal's lines, with those that have scrolled off since the last look."""

    lines: tuple[str, ...]
    row: int
    """The cursor's, on the screen."""
    height: int

    @property
    def cursor_line(self) -> str:
        return "".join(self.lines[-self.height :][self.row : self.row + 1])


class Terminal:
    """This types into a shell in the sandbox, and reads its screen."""

    def __init__(self, sandbox: Sandbox, cast: Cast, size: tuple[int, int]) -> None:
        self._sandbox, self._cast, self._size = sandbox, cast, size
        self._channel = Channel(self._receive)
        self.scratch = f"{sandbox.facts.tools.scratch}/{SCRATCH_PREFIX}{os.urandom(4).hex()}"
        """The names of its files in the sandbox begin with this."""
        self._watcher: asyncio.Task[None] | None = None
        self._lost: Fault | None = None
        self._leader = 0
        self.screen = ""
        """As it was at the last look."""
        self.last_status = 0
        self.last_pid: int | None = None
        """The latest process id that was given out before the last prompt."""
        self._recent = b""
        self._news = asyncio.Event()
        self._awaited = b""
        """The notice that ends the command that `run_line` typed."""
        self._output: CommandOutput | None = None
        self._exit_code: int | None = None
        self._takes_pastes = self._wants_more = self.shows_wrapper = False
        self._at_prompt = False
        self._prompt_drawn = False
        self.exited = False
        self.on_notice: Callable[[str], None] = lambda _: None

    async def open(
        self,
        user: str | None,
        variables: Mapping[str, str] = {},
        *,
        keep_state: bool = False,
        for_person: bool = False,
    ) -> None:
        """Start the shell and wait for its prompt. `keep_state` is for `variables`."""
        facts, (width, height) = self._sandbox.facts, map(str, self._size)
        tools = facts.tools
        env = {**variables, "TBENCH_TERMINAL": self.scratch}
        for name in ("LC_ALL", "LOCPATH"):
            env[f"TBENCH_{name}"] = env.get(name, facts.env.get(name, ""))
        socket: tuple[str, ...] = ("-S", self.scratch)
        if tools.loader:  # tmux picks its UTF-8 locale itself, but must be able to find one.
            env |= {"LC_ALL": "C", "LOCPATH": f"{tools.root}/locale"}
            env["TMUX"], socket = self.scratch, ()  # Out of the sight of `pkill -f dev`.
        if keep_state:
            env["TBENCH_STATE"] = "1"
        if for_person:
            env["TBENCH_PERSON"] = "1"
        argv = tools.program(
            *("tmux", "-u", "-C", *socket, "-f", tools.file("tmux")),
            *("new", "-x", width, "-y", height, "--"),
            *tools.script("pane", *tools.program("bash")),
        )
        process = await self._sandbox.spawn(
            Command(argv, user=user, env=env), self._channel.parser.feed
        )
        self._channel.write = process.write
        self._watcher = asyncio.create_task(self._watch(process))
        await self._until(lambda: self._at_prompt, _PROMPT_TIMEOUT)
        await self._until(lambda: self._prompt_drawn, 1)
        try:
            [reply] = await self._channel.ask("display-message -p '#{pane_pid}'")
            self._leader = int(reply.lines[0])
        except (ChannelClosed, ValueError, IndexError):
            said = self._channel.parser.stray.decode(errors="replace")
            raise self._lost or Fault(
                Party.SANDBOX, f"The terminal did not start: {said}"
            ) from None

    @property
    def at_prompt(self) -> bool:
        """Our shell waits for a command, and nothing of one has been typed."""
        return self._at_prompt and not self.exited

    @property
    def can_save_state(self) -> bool:
        return self._takes_pastes and self.at_prompt

    async def until_prompt(self, timeout: float | None = _RETURN_TIMEOUT) -> bool:
        if await self._until(lambda: self._at_prompt, timeout):
            await self._until(lambda: self._prompt_drawn, _DRAWING_TIMEOUT)
        return self.at_prompt

    async def type(self, text: str) -> None:
        if text and not self.exited:
            self._cast.input(text)
            for command in send_commands(text):
                self._at_prompt = self._prompt_drawn = self._wants_more = False
                await self._ask(command)

    async def press(self, keys: Keys) -> None:
        """Type and pause. The shell's exit always ends the pause."""
        # With nothing to type at a prompt, the agent is waiting for something else.
        may_end = keys.until_idle and (bool(keys.text) or not self._at_prompt)
        await self.type(keys.text)
        if await self._until(lambda: may_end and self._at_prompt, keys.pause):
            await self._until(lambda: self._prompt_drawn, _DRAWING_TIMEOUT)

    async def send(self, data: bytes) -> None:
        """Bytes from a keyboard, which are not recorded."""
        for command in byte_commands(data):
            await self._ask(command)

    async def send_unrecorded(self, text: str, timeout: float) -> bool:
        """Type something of our own, and say whether the shell then came back to its prompt."""
        self._at_prompt = self._prompt_drawn = False
        with self._cast.aside():
            await self.send(text.encode())
            return await self.until_prompt(timeout)

    async def contents(self) -> Contents | None:
        """Unlike a look, this changes nothing. None if the terminal has ended."""
        replies = await self._ask("capture-pane -p -S -", "display-message -p '#{cursor_y}'")
        if replies is None or replies[0].cut or not (row := b"".join(replies[1].lines)).isdigit():
            return None
        lines = _lines(replies[0])
        return Contents(tuple(lines), min(int(row), self._size[1] - 1), self._size[1])

    async def enter(self, line: str) -> None:
        """Type a line as a person would, and wait until the shell asks for another."""
        await self.press(Keys(f"{line}\n", math.inf, until_idle=True))

    async def resize(self, width: int, height: int) -> None:
        await self._ask(f"resize-window -x {width} -y {height}")

    async def until_exit(self) -> None:
        await self._until(lambda: False, None)

    async def run_line(self, line: str, timeout: float | None) -> CommandResult:
        """Type a command line, and wait until it ends or `timeout` passes."""
        is_bare = self._takes_pastes and await self.until_prompt()
        if is_bare:  # Pasted, it is read whole before it runs, and its tabs complete nothing.
            self._awaited = b"prompt"
            if "!" in line or line.startswith("^"):  # A failed expansion reports no prompt.
                await self.send(_NO_HISTORY_EXPANSION)
            text = line.removesuffix("\n").replace(_END_OF_PASTE, "")
            text = text if text.isprintable() else f"{_PASTE}{text}{_END_OF_PASTE}"
        else:  # Another shell may read it. In braces it cannot swallow our part as its input.
            name, self.shows_wrapper = os.urandom(4).hex(), True
            self._awaited = name.encode()
            text = f"{{ printf '\\033]7770;begin\\007'\n{line}\n"
            text += f"}}; printf '\\033]7770;{name};%s\\007' \"$?\""
        self._output = output = CommandOutput(text)
        self._exit_code = None
        try:
            await self.type(f"{text}\n")
            with suppress(TimeoutError):
                async with time_limit(self._sandbox, timeout):
                    await self._until_line_ends(is_bare=is_bare)
            if self._output and is_bare and self._wants_more:
                await self.press(Keys("C-c", _CATCH_UP_TIMEOUT, until_idle=True))
                return CommandResult(self._exit_code, _INCOMPLETE)
        finally:
            self._output = None
        if self._at_prompt:
            await self.until_prompt()
        return CommandResult(self._exit_code, output.text())

    async def observe(self) -> Observation:
        # With the history cleared at each look, a look costs the same on turn 300 as on turn 1.
        replies = await self._ask("capture-pane -p -S -", "clear-history")
        self._cast.flush()
        if replies is None:
            return Observation(self.screen, None, shell_exited=True)
        previous, height = self.screen, self._size[1]
        lines = _lines(replies[0])
        self.screen = self._unwrapped(lines[-height:])
        whole = self._unwrapped(lines)
        new_output = None
        if replies[0].cut or len(lines) >= _FULL_HISTORY:
            new_output = f"{CUT_MARKER}\n{whole}"
        elif whole.startswith(previous) and whole != previous:
            new_output = whole[previous.rfind("\n") + 1 :]
        return Observation(self.screen, new_output, self.exited)

    async def stop_foreground(self) -> bool:
        """Kill the shell and its foreground job, and say whether that worked."""
        self.exited = True
        self._news.set()
        return await stop_processes(self._sandbox, "foreground", self._leader)

    async def variables(self) -> dict[str, str]:
        """What the shell exported at its last prompt, `PWD` included."""
        with suppress(TimeoutError):  # The agent may have stopped tmux.
            async with timers.timeout(_PROMPT_TIMEOUT):
                if not self._at_prompt:
                    await self.run_line(":", _CATCH_UP_TIMEOUT)  # After whatever was typed ahead.
                    await self._until(lambda: self._at_prompt, _RETURN_TIMEOUT)
        state = await self._sandbox.download(f"{self.scratch}.env", _MAX_STATE)
        pairs = (pair.partition("=") for pair in (state.text() if state else "").split("\0"))
        return {name: value for name, equals, value in pairs if name and equals}

    def close(self) -> None:
        """Stop listening. The processes end with the sandbox."""
        if self._watcher:
            self._watcher.cancel()
        self._channel.close()

    async def _until_line_ends(self, *, is_bare: bool) -> None:
        def has_ended() -> bool:
            return not self._output or (is_bare and self._wants_more)

        # After half a line or a C-c, the shell drops our wrapper and only shows its prompt.
        while await self._until(lambda: has_ended() or self._at_prompt, None) and not has_ended():
            if not await self._until(lambda: has_ended() or not self._at_prompt, _DROPPED_TIMEOUT):
                self._exit_code = self.last_status
                return

    def _unwrapped(self, lines: list[str]) -> str:
        text = "\n".join(lines).rstrip()
        return _WRAPPER.sub("", text) if self.shows_wrapper else text

    async def _ask(self, *commands: str) -> list[CommandReply] | None:
        try:
            return await self._channel.ask(*commands)
        except ChannelClosed:
            self.exited = True
            if self._lost:
                raise self._lost from None
            return None

    async def _until(self, condition: Callable[[], bool], timeout: float | None) -> bool:
        if timeout is None or timeout > 0:
            with suppress(TimeoutError):
                async with time_limit(self._sandbox, timeout):
                    while not (condition() or self.exited):
                        self._news.clear()
                        await self._news.wait()
        return condition()

    async def _watch(self, process: Process) -> None:
        try:
            await process.wait()
        except Fault as fault:
            self._lost = fault
        self.exited = True
        self._channel.close()
        self._news.set()

    def _receive(self, data: bytes) -> None:
        self._cast.output(data)
        stream = self._recent + data  # A notice may straddle two pieces.
        end, taken = 0, len(self._recent)
        for notice in NOTICE.finditer(stream):
            end = notice.end()
            self._at_prompt = notice[1] == b"prompt"
            self.on_notice(notice[1].decode())
            self.exited |= notice[1] == b"exit"
            self._takes_pastes |= notice[1] == b"pastes"
            self._wants_more = notice[1] == b"more"
            if notice[3]:
                self.last_status, self.last_pid = int(notice[2]), int(notice[3]) or None
            if self._output and notice[1] in (self._awaited, b"exit"):
                self._output(stream[taken:end])
                self._output, self._exit_code = None, int(notice[2]) if notice[2] else None
            self._news.set()
        if self._output:
            self._output(data)
        self._recent = stream[end:][-LONGEST_NOTICE:]
        if self._at_prompt and not self._prompt_drawn and self._recent.endswith(b" "):
            self._prompt_drawn = True
            self._news.set()


def _lines(reply: CommandReply) -> list[str]:
    return b"\n".join(reply.lines).decode(errors="replace").split("\n")
