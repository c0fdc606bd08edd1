"""This fetches the URLs of a build's ADD lines, and holds each redirect to the build's policy."""

import asyncio
import hashlib
import posixpath
import re
import socket
import tarfile
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import IO
from urllib.parse import unquote

import aiohttp
from aiohttp.abc import AbstractResolver, ResolveResult
from yarl import URL

from terminalbench.sandbox.build_limits import over_limit
from terminalbench.sandbox.docker.add_lines import Download
from terminalbench.sandbox.images import build_failure
from terminalbench.sandbox.network.admission import Admission, Route
from terminalbench.sandbox.network.builds import advice
from terminalbench.sandbox.protocol import Limits

_REDIRECTS, _MAX_REDIRECTS = (301, 302, 303, 307, 308), 10


async def fetch_all(
    downloads: Sequence[Download], admission: Admission, limits: Limits, sink: IO[bytes]
) -> None:
    """Write them to `sink` as a tar file, with the mode and the time that ADD gives them."""

    room = (limits.storage_mb or 0) * 2**20
    with tarfile.open(fileobj=sink, mode="w") as archive:
        for number, (url, checksum) in enumerate(downloads):
            name = posixpath.basename(unquote(re.split("[?#]", url)[0]).rstrip("/")).strip("\0")
            member = tarfile.TarInfo(f"{number}/{name if name.strip('.') else 'download'}")
            with tempfile.TemporaryFile(dir=posixpath.dirname(sink.name)) as file:
                try:
                    modified, found = await _fetch(url, admission, file, room)
                except (aiohttp.ClientError, OSError, ValueError) as error:
                    refused = advice([*admission.refusals])
                    raise build_failure(f"ADD {url}\n{error}{refused}") from None
                member.mode, member.size, member.mtime = 0o600, file.tell(), modified
                if (room := room - member.size) < 0:
                    raise build_failure(f"ADD {url}\n{over_limit(limits, 'storage')}")
                if checksum and checksum != found:
                    raise build_failure(f"ADD {url}\nIts checksum is {found}, not {checksum}.")
                file.seek(0)
                await asyncio.to_thread(archive.addfile, member, file)


async def _fetch(url: str, admission: Admission, file: IO[bytes], room: int) -> tuple[float, str]:
    """Write a little more than `room` bytes at most. Gives the file's time and its checksum."""

    place = URL(url)
    for _ in range(1 + _MAX_REDIRECTS):
        if place.scheme not in ("http", "https") or not (place.raw_host and place.port):
            raise ValueError(f"{place} is no HTTP address.")
        if not (route := await admission.route_by_name(place.raw_host, place.port)):
            raise ConnectionRefusedError("It could not be fetched.")
        proxy = route.proxy.geturl() if route.proxy else None
        async with (
            _session(route) as session,
            session.get(place, proxy=proxy, allow_redirects=False) as response,
        ):
            if response.status in _REDIRECTS and "Location" in response.headers:
                place = place.join(URL(response.headers["Location"]))
                continue
            if response.status >= 400:
                raise ValueError(f"The server answered {response.status} {response.reason}.")
            digest, modified = hashlib.sha256(), 0.0
            while file.tell() <= room and (piece := await response.content.readany()):
                file.write(piece)
                digest.update(piece)
            with suppress(ValueError):
                stated = response.headers.get("Last-Modified", "")
                modified = parsedate_to_datetime(stated).timestamp()
            return modified, f"sha256:{digest.hexdigest()}"
    raise ValueError("It redirects too often.")


def _session(route: Route) -> aiohttp.ClientSession:
    """It connects to the addresses that were admitted: a second look-up might give others."""

    class Admitted(AbstractResolver):
        async def resolve(self, host: str, port: int = 0, family: int = 0) -> list[ResolveResult]:
            if not route.addresses:
                raise socket.gaierror(socket.EAI_NONAME, "no such name")
            return [
                ResolveResult(
                    hostname=host,
                    host=str(address),
                    port=port,
                    family=socket.AF_INET if address.version == 4 else socket.AF_INET6,
                    proto=0,
                    flags=socket.AI_NUMERICHOST,
                )
                for address in route.addresses
            ]

        async def close(self) -> None:
            pass

    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(resolver=None if route.proxy else Admitted()),
        timeout=aiohttp.ClientTimeout(sock_connect=60, sock_read=600),
        auto_decompress=False,
        skip_auto_headers=["Accept-Encoding"],
    )
