"""These workloads need a feature that a terminal may lack, so each first checks that it works.

A terminal that skips what it does not know would otherwise be the fastest.
"""

from collections.abc import Callable
from typing import NamedTuple

from terminalbench.emulator import payloads
from terminalbench.emulator.errors import Skip
from terminalbench.emulator.payloads import PAYLOADS, Payload
from terminalbench.emulator.tty import ALTERNATE_SCREEN, Size, Tty

# The cursor passes an image only if the terminal has decoded and kept it. It is then deleted, so
# that the next mark needs an image of its own.
_PLACE_IMAGE = (
    f"\x1b_Ga=p,i={payloads.IMAGE_ID},c=1,r=1,q=2\x1b\\"
    f"\x1b_Ga=d,d=I,i={payloads.IMAGE_ID},q=2\x1b\\"
)
_PAST_LONG_ESCAPE = payloads.long_escape("z" * payloads.ESCAPE_BYTES) + "x"


class TerminalFeature(NamedTuple):
    """A feature has a payload, and a check that raises `Skip` in a terminal that lacks it."""

    payload: Payload
    check: Callable[[Tty, Size], None]
    mark: str = "x"
    """Moves the cursor by one column, if the terminal has done the work."""
    on_main_screen: bool = False


def _cursor_after(tty: Tty, text: str) -> tuple[int, int]:
    tty.write(ALTERNATE_SCREEN + text.encode())
    return tty.reply(tty.ask()).cursor


def _check_images(tty: Tty, _: Size) -> None:
    image = payloads.image(bytes(16), 2)
    # The second placement must fail, or the terminal moves the cursor without looking.
    if _cursor_after(tty, image + _PLACE_IMAGE * 2) != (1, 2):
        raise Skip("the terminal does not show images by kitty's graphics protocol")


def _check_long_escapes(tty: Tty, _: Size) -> None:
    if _cursor_after(tty, _PAST_LONG_ESCAPE) != (1, 2):
        raise Skip(
            f"the terminal does not read an escape sequence of {payloads.ESCAPE_BYTES:,} bytes "
            "to its end"
        )


def _check_scrolling(tty: Tty, size: Size) -> None:
    """No query reads the history itself, so this is as near as a program can see."""
    if _cursor_after(tty, "\r\n" * size.rows + "x" * (size.columns + 1)) != (size.rows, 2):
        raise Skip("the terminal does not wrap and scroll at the bottom of its window")


def _check_synchronized(tty: Tty, _: Size) -> None:
    tty.write(ALTERNATE_SCREEN)
    if tty.probe_synchronized_output() != "supported":
        raise Skip("the terminal does not have synchronized output")
    if not tty.holds_frames():
        raise Skip("the terminal reports synchronized output, but ignores the start of a frame")


FEATURES = {
    "images": TerminalFeature(
        Payload(payloads.images, "Images, by kitty's graphics protocol"),
        _check_images,
        _PLACE_IMAGE,
    ),
    "long-escapes": TerminalFeature(
        Payload(payloads.long_escapes, "Escape sequences of 8,000 bytes"),
        _check_long_escapes,
        _PAST_LONG_ESCAPE,
    ),
    "scrollback": TerminalFeature(
        Payload(PAYLOADS["ascii"].pieces, "Lines that scroll into the history, which they replace"),
        _check_scrolling,
        on_main_screen=True,
    ),
    "synchronized": TerminalFeature(
        Payload(payloads.frames, "Whole frames, each as a synchronized update"),
        _check_synchronized,
    ),
}
