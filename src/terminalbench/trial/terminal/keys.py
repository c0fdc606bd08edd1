"""This module turns what an agent wants to type into tmux commands."""

import re

_NAMES = (
    "F[1-9]|F1[0-2]|IC|Insert|DC|Delete|Home|End|NPage|PageDown|PgDn|PPage|PageUp|PgUp|Tab|BTab|"
    r"Space|BSpace|Enter|Escape|Up|Down|Left|Right|KP[-/*+.0-9]|KPEnter"
)
_KEY = re.compile(
    rf"\^?(?:[CMS]-)*(?:{_NAMES})|\^?(?:[CMS]-)+[ -~]|\^[?-_]", re.IGNORECASE | re.ASCII
)
# tmux sends these as `screen` does, but our TERM is xterm's, and programs go by that.
_AS_XTERM = {"home": b"\x1bOH", "end": b"\x1bOF"}
_BYTES_AT_ONCE = 1024  # tmux's parser overflows at some thousands of arguments.


def send_commands(text: str) -> list[str]:
    """Text goes as hexadecimal bytes, so that nothing in it can be read as tmux's syntax."""
    if len(text) < 32 and _KEY.fullmatch(text):
        if sequence := _AS_XTERM.get(text.lower()):
            return byte_commands(sequence)
        octal = "".join(f"\\{byte:03o}" for byte in text.encode())
        return [f'send-keys -- "{octal}"']
    return byte_commands(text.encode(errors="replace"))


def byte_commands(data: bytes) -> list[str]:
    """tmux's manual promises this only for ASCII. A test holds it to every byte."""
    starts = range(0, len(data), _BYTES_AT_ONCE)
    return [f"send-keys -H {data[start : start + _BYTES_AT_ONCE].hex(' ')}" for start in starts]
