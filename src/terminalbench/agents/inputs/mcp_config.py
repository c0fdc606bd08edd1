"""This reads a user's file of MCP servers: Claude Code's `.mcp.json`, or Harbor's."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from urllib.parse import parse_qsl

from terminalbench.tasks.documents import read_document
from terminalbench.tasks.fields import Field, settings
from terminalbench.tasks.formats.harbor_mcp import HEADER_NAME
from terminalbench.tasks.reading import LoggedReading
from terminalbench.tasks.task import McpServer

_REFERENCE = re.compile(r"\$\{(\w+)(?::-([^}]*))?\}")
_URL = re.compile(r"https?://[^\s/]\S*", re.IGNORECASE)
_TRANSPORTS = ("stdio", "sse", "http", "streamable-http")


@dataclass(frozen=True)
class McpConfig:
    """This is the content of one file."""

    servers: list[McpServer]
    named_values: list[tuple[str, str]]
    """Each value that may be a secret, with the name that says whether it is."""


def read_mcp_config(path: str, environ: Mapping[str, str]) -> McpConfig:
    """`${NAME}` and `${NAME:-default}` are filled in from `environ`."""
    used: list[tuple[str, str]] = []

    def value_of(reference: re.Match[str]) -> str:
        name, default = reference.groups()
        if (value := environ.get(name) or default) is None:
            raise ValueError(f"needs the variable {name}, which is not set. Export it.")
        used.append((name, value))
        return value

    file, reading = Path(path), LoggedReading(Path(path), {})
    top = settings(reading, file, read_document(file), lambda text: _REFERENCE.sub(value_of, text))
    places = (top["mcpServers"], top["mcp_servers"], top["environment"]["mcp_servers"])
    if not (listed := next((place for place in places if place.raw), None)):
        raise top.error("lists no server. Put them under mcpServers, as in .mcp.json.")
    tables = (
        listed.items()
        if isinstance(listed.raw, dict)
        else [(table["name"].required().text() or "", table) for table in listed.elements()]
    )
    servers = [_server(name, table) for name, table in tables if not table["disabled"].flag()]
    reading.check()
    return McpConfig(servers, [*used, *(pair for one in servers for pair in _named_values(one))])


def _server(name: str, table: Field) -> McpServer:
    kind = table["transport"].choice(_TRANSPORTS) or table["type"].choice(_TRANSPORTS)
    if kind == "stdio" or (table["command"].present and not kind):
        argv = (table["command"].required().text() or "", *table["args"].texts())
        server = McpServer(name, "stdio", argv=argv, env=_values(table["env"]))
        for key in server.env:
            if not re.fullmatch(r"[^=\s\0]+", key):
                table["env"][key].problem("is not the name of a variable. Rename it.")
    else:
        url, headers = table["url"].required().text(), _values(table["headers"])
        if url and not _URL.fullmatch(url):
            table["url"].problem("is not an address that begins with http:// or https://.")
        for key, value in headers.items():
            if not (HEADER_NAME.fullmatch(key) and value.isprintable()):
                table["headers"][key].problem("is not an HTTP header on one line. Correct it.")
        is_sse = kind in ("sse", None)  # Harbor's default.
        server = McpServer(name, "sse" if is_sse else "streamable-http", url, headers=headers)
    table.finish("name", "type", "description")
    return server


def _values(table: Field) -> dict[str, str]:
    return {str(key): field.scalar() or "" for key, field in table.items()}


def _named_values(server: McpServer) -> Iterator[tuple[str, str]]:
    yield from (*server.headers.items(), *server.env.items())
    for word, following in pairwise((*server.argv, server.url or "", "")):
        yield "", word
        if word.startswith("-") and "=" not in word:
            yield word, following
        yield from parse_qsl(word.rpartition("?")[2])
