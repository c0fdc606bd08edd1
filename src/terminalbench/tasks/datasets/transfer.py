"""This module downloads over HTTP, within limits of size and time."""

import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from urllib.request import Request

SILENCE_TIMEOUT = 20


class TransferError(Exception):
    """A download failed. The text is the cause, and never repeats the address."""

    def __init__(self, cause: object, status: int | None = None, *, is_final: bool = False) -> None:
        super().__init__(str(cause))
        self.status = status
        self.is_final = is_final or (status is not None and status < 500 and status != 429)
        """Whether another try would fail in the same way."""


def download(
    request: "Request", *, limit: int, seconds: float, silence: float = SILENCE_TIMEOUT
) -> Iterator[bytes]:
    from http.client import HTTPException
    from urllib.error import HTTPError
    from urllib.request import urlopen

    deadline, size = time.monotonic() + seconds, 0
    try:
        with urlopen(request, timeout=silence) as response:
            while chunk := response.read1(1 << 20):
                size += len(chunk)
                if size + (response.length or 0) > limit:
                    too_large = f"it is larger than the limit of {limit >> 20} MB"
                    raise TransferError(too_large, is_final=True)
                if time.monotonic() > deadline:
                    raise TransferError(f"it took more than {seconds:g} s", is_final=True)
                yield chunk
            if response.length:
                raise TransferError("the connection ended early")
    except HTTPError as error:
        error.close()
        raise TransferError(error, error.code) from None
    except OSError as error:
        raise TransferError(getattr(error, "reason", error)) from None
    except (HTTPException, ValueError) as error:
        # Their texts may hold the address, with its credentials.
        raise TransferError(type(error).__name__) from None


def plain_line(value: object, limit: int | None = 300) -> str:
    """This makes what a server has sent fit to print, as one line of at most `limit` characters."""
    return "".join(filter(str.isprintable, " ".join(str(value).split())))[:limit]
