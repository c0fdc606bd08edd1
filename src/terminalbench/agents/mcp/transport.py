"""Every transport carries JSON-RPC messages in this way."""

from collections.abc import Awaitable, Callable

from terminalbench.core.json_type import Json

MAX_MESSAGE = 16 * 2**20
START_TIMEOUT = 120

Send = Callable[[Json], Awaitable[None]]
Receive = Callable[[bytes | str], None]
"""Takes one message from the server."""
Close = Callable[["McpError"], None]
"""Says why no more will come."""


class McpError(Exception):
    """A server gave no result. The message is a clause, such as `it ended with exit code 1`."""


class Unreachable(McpError):
    """No connection could be made, so the server may still be starting."""


class Declined(McpError):
    """The server works, and answered with an error."""
