"""These exceptions end a measurement or a command early. Signals are turned into one of them."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

_ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)


class Skip(Exception):
    """Something cannot be measured here. The message gives the cause and what to try."""


class SuiteError(Exception):
    """The command cannot go on. The message gives the cause and what to try."""

    def __init__(self, message: str, exit_code: int = 1) -> None:
        super().__init__(message)
        self.exit_code = exit_code


class Interrupted(BaseException):
    """A signal asked the process to end."""

    def __init__(self, number: int) -> None:
        self.exit_code = 128 + number


@dataclass
class _SignalState:
    """The signal handler and the code that defers it share this state."""

    received: int = 0
    is_held: bool = False
    waiting: int | None = None


_signals = _SignalState()


@contextmanager
def interruptible() -> Iterator[None]:
    """Turn the signals that would end this process into an exception, so that it cleans up."""

    def interrupt(number: int, _: object) -> None:
        _signals.received += 1
        if _signals.is_held and not interrupted_twice():
            _signals.waiting = number
        else:
            raise Interrupted(number)

    _signals.received = 0
    handled = [number for number in _ENDING_SIGNALS if signal.getsignal(number) != signal.SIG_IGN]
    before = {number: signal.signal(number, interrupt) for number in handled}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


@contextmanager
def first_interrupt_held() -> Iterator[None]:
    """A first signal takes effect after the block. A second one does so at once."""
    was_held, _signals.is_held = _signals.is_held, True
    try:
        yield
    finally:
        _signals.is_held = was_held
        if not was_held and (number := _signals.waiting):
            _signals.waiting = None
            raise Interrupted(number)


def interrupted_twice() -> bool:
    return _signals.received > 1
