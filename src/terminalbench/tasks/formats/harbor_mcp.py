"""This module reads the MCP servers of a Harbor `[environment]` table."""

import re
from typing import Literal

from terminalbench.tasks.fields import Field
from terminalbench.tasks.task import McpServer

_TRANSPORTS: dict[str, Literal["stdio", "sse", "streamable-http"]] = {
    "stdio": "stdio",
    "sse": "sse",
    "streamable-http": "streamable-http",
    "http": "streamable-http",
}
HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_REFERENCE = re.compile(r"\$\{([A-Za-z_]\w*)(?::-((?:(?!\$\{)[^}])*))?\}", re.ASCII)


def read_mcp_servers(field: Field) -> tuple[McpServer, ...]:
    """As in Harbor, a server takes the place of an earlier one with its name."""
    return tuple({server.name: server for server in map(_server, field.elements())}.values())


def _server(table: Field) -> McpServer:
    name = table["name"].required().text() or ""
    transport = _TRANSPORTS[table["transport"].choice(list(_TRANSPORTS)) or "sse"]
    if transport == "stdio":
        argv = (table["command"].required().text() or "", *table["args"].texts())
        server = McpServer(name, transport, argv=argv)
        if table["headers"].raw:
            table["headers"].problem("is for a server with a url. Remove it.")
    else:
        if table["command"].present and not table["url"].present:
            table["command"].problem('needs transport = "stdio" beside it. Add that.')
        else:
            table["url"].required()
        headers = {key: _header(key, field) for key, field in table["headers"].items()}
        server = McpServer(name, transport, url=table["url"].text(), headers=headers)
    table.finish("url", "command", "args")
    return server


def _header(name: str, field: Field) -> str:
    """No message shows the value, which may be a credential."""

    def from_host(reference: re.Match[str]) -> str:
        variable, default = reference.groups()
        value = field.reading.host_variable(variable)
        if value is None and default is None:
            field.reading.lacks(variable, "required")
        return (default or "") if value is None else value

    written = field.scalar() or ""
    value = _REFERENCE.sub(from_host, written)
    if not HEADER_NAME.fullmatch(name):
        field.problem("is not the name of an HTTP header. Rename it.")
    elif "${" in _REFERENCE.sub(" ", written):
        field.problem("has a broken reference. Write ${NAME} or ${NAME:-default}.")
    elif "\n" in value or "\r" in value:
        field.problem("holds a line break, or takes a variable that does. Remove it.")
    return value
