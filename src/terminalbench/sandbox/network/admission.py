"""A network policy decides which names a sandbox may look up, and where it may connect."""

import asyncio
import socket
from collections import Counter, OrderedDict
from contextlib import suppress
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from typing import Literal
from urllib.parse import SplitResult

from terminalbench.sandbox.network.uplink import Uplink
from terminalbench.sandbox.protocol import RefusedConnection
from terminalbench.tasks.network import Address, NetworkPolicy

MAX_REFUSALS = 100

_PRIVATE = """
    0.0.0.0/8 10.0.0.0/8 100.64.0.0/10 127.0.0.0/8 169.254.0.0/16 172.16.0.0/12 192.0.0.0/24
    192.168.0.0/16 224.0.0.0/3 168.63.129.16/32
"""  # The last is Azure's own service.
_PRIVATE_RANGES = [ip_network(text) for text in _PRIVATE.split()]
_GLOBAL_6, _TRANSLATED_6 = ip_network("2000::/3"), ip_network("64:ff9b::/96")
_PLACEHOLDERS = ip_network("240.0.0.0/8")
"""A name gets one of these addresses if the sandbox could not use its real ones."""
_PRIVATE_ENDINGS = (
    *(".internal", ".local", ".localhost", ".localdomain", ".home.arpa"),
    *(".lan", ".home", ".corp", ".intranet", ".private", ".svc"),
)
_MAX_REMEMBERED = 4096
_LOOKUPS_AT_ONCE = 8  # The threads that make them serve every sandbox.


@dataclass(frozen=True)
class Route:
    """A route says where an admitted connection goes."""

    host: str
    port: int
    addresses: tuple[Address, ...]
    proxy: SplitResult | None = None
    checks_names: bool = False
    """It was admitted for a name, and other names may share its address."""
    is_proxy: bool = False
    """It goes to the machine's proxy, which must not be asked for a closed host."""


class Admission:
    """This class applies one sandbox's policy to its look-ups and connections."""

    def __init__(self, uplink: Uplink, policy: NetworkPolicy) -> None:
        self.uplink, self.policy = uplink, policy
        self.refusals: Counter[RefusedConnection] = Counter()
        self._names: OrderedDict[Address, dict[str, None]] = OrderedDict()
        """The names that each address was given out for, the latest last."""
        self._placeholders: dict[str, Address] = {}
        self._servers: dict[str, list[Address]] = {}
        self._lookups = asyncio.Semaphore(_LOOKUPS_AT_ONCE)

    def refuse(self, refusal: RefusedConnection) -> None:
        if refusal in self.refusals or len(self.refusals) < MAX_REFUSALS:
            self.refusals[refusal] += 1

    def allows(self, name: str) -> bool:
        """Whether the name itself may leave the sandbox, wherever it leads."""
        host: str | Address = _literal(name) or name
        return self.policy.is_public or self.policy.lists(host) or self.policy.opens(host)

    def may_look_up(self, name: str) -> bool:
        is_proxy = any(name == host for host, _ in self.uplink.proxy_servers)
        return self.allows(name) or (is_proxy and not self.policy.is_off)

    async def look_up(self, name: str) -> list[Address]:
        """The IPv4 addresses to give the sandbox. Raises `socket.gaierror`."""
        is_server = any(name == host for host, _ in self.uplink.proxy_servers)
        is_proxied = any(self.uplink.proxy_for(name, port) for port in (80, 443)) and not is_server
        found = [] if is_proxied else await self._resolve(name)
        usable: list[Address] = [
            a for a in found if a.version == 4 and not (a.is_loopback and self.policy.opens(name))
        ]
        if not usable and len(self._placeholders) < _MAX_REMEMBERED:
            usable = [
                self._placeholders.setdefault(name, _PLACEHOLDERS[1 + len(self._placeholders)])
            ]
        for address in usable:
            names = [known for known in self._names.pop(address, ()) if known != name]
            self._names[address] = dict.fromkeys([*names[-20:], name])
        while len(self._names) > _MAX_REMEMBERED:
            self._names.popitem(last=False)
        return usable

    async def route(self, address: Address, port: int, *, is_tcp: bool) -> Route | None:
        """The route for a connection. None if it is refused, which is recorded."""
        names = list(self._names.get(address, ()))
        if address in _PLACEHOLDERS and names:
            return await self.route_by_name(names[-1], port, is_tcp=is_tcp)
        if is_tcp and not self.policy.is_off:
            for host, proxy_port in self.uplink.proxy_servers:
                if port == proxy_port and address in await self._addresses_of(host):
                    return Route(host, port, (address,), is_proxy=True)
        return await self._decide(names, [address], port, is_tcp, str(address))

    async def route_by_name(self, name: str, port: int, *, is_tcp: bool = True) -> Route | None:
        if literal := _literal(name):
            return await self._decide([], [literal], port, is_tcp, name)
        addresses: list[Address] = []
        with suppress(OSError, UnicodeError):  # Behind a proxy, only the proxy may know it.
            addresses = await self._resolve(name) if self.allows(name) else []
        return await self._decide([name], addresses, port, is_tcp, name)

    async def _decide(
        self, names: list[str], addresses: list[Address], port: int, is_tcp: bool, host: str
    ) -> Route | None:
        policy = self.policy
        opened_address = bool(addresses) and all(map(policy.opens, addresses))
        listed_address = bool(addresses) and all(map(policy.lists, addresses))
        closed = [address for address in addresses if is_closed(address)]
        is_listed = is_tcp and (listed_address or any(map(policy.lists, names)))
        if not (opened_address or any(map(policy.opens, names))):
            are_mirrors = [is_tcp and await self._is_mirror(address, port) for address in closed]
            if not addresses and _is_private_name(host):  # The proxy would look it up, and connect.
                are_mirrors.append((host, port) in self.uplink.mirrors)
            if not ((policy.is_public or is_listed) and all(are_mirrors)):
                kind: Literal["tcp", "udp"] = "tcp" if is_tcp else "udp"
                self.refuse(RefusedConnection(names[-1] if names else host, port or None, kind))
                return None
        proxy = self.uplink.proxy_for(host, port) if is_tcp and not closed else None
        by_name = not (policy.is_public or opened_address or listed_address)
        return Route(host, port, tuple(addresses), proxy, by_name)

    async def _is_mirror(self, address: Address, port: int) -> bool:
        hosts = {host for host, its_port in self.uplink.mirrors if its_port == port}
        found = await asyncio.gather(*map(self._addresses_of, hosts))
        return not address.is_link_local and any(address in addresses for addresses in found)

    async def _addresses_of(self, host: str) -> list[Address]:
        if host not in self._servers:
            with suppress(OSError, UnicodeError):
                self._servers[host] = await self._resolve(host)
        return self._servers.get(host, [])

    async def _resolve(self, name: str) -> list[Address]:
        async with self._lookups:
            found = await asyncio.to_thread(socket.getaddrinfo, name, None, type=socket.SOCK_STREAM)
        texts = (str(place[0]).partition("%")[0] for *_, place in found)
        return list(dict.fromkeys(map(ip_address, texts)))


def is_closed(address: Address) -> bool:
    """Whether it is this machine's own, or in a range that is no part of the internet."""
    if isinstance(address, IPv6Address):
        if inner := address.sixtofour or (
            address in _TRANSLATED_6 and IPv4Address(address.packed[12:])
        ):
            return is_closed(inner)
        return address not in _GLOBAL_6 or _is_own(address)
    return any(address in addresses for addresses in _PRIVATE_RANGES) or _is_own(address)


def _is_private_name(name: str) -> bool:
    """Whether its form shows that it is no name on the internet."""
    name = name.lower().removesuffix(".")
    return "." not in name or name.endswith(_PRIVATE_ENDINGS)


def _is_own(address: Address) -> bool:
    """Whether it is one of this machine's addresses. Neither test sends anything."""
    family = socket.AF_INET if address.version == 4 else socket.AF_INET6
    nobodys = "240.0.0.1" if address.version == 4 else "100::1"

    def can_bind(host: str) -> bool:
        with suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.bind((host, 0))
            return True
        return False

    with suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect((str(address), 9))
        if probe.getsockname()[0] == str(address):
            return True
    return can_bind(str(address)) and not can_bind(nobodys)  # A machine may allow any.


def _literal(host: str) -> Address | None:
    with suppress(ValueError):
        return ip_address(host.strip("[]"))
    return None
