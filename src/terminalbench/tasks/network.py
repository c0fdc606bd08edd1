"""A network policy says what a sandbox may reach in one phase of a trial."""

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_network
from typing import Literal

Address = IPv4Address | IPv6Address

HOST_FORMS = "a name, *.suffix, an address or a range such as 192.0.2.0/24, with no scheme or port"

_NAME = re.compile(r"(?:\*\.)?(?:[a-z0-9_-]{1,63}\.)*(?!\d+$)[a-z0-9_-]{1,63}")


@dataclass(frozen=True)
class NetworkPolicy:
    """A policy allows the internet, a list of hosts or nothing, and any that the user opens."""

    mode: Literal["public", "allowlist", "none"] = "public"
    """`public` is the internet, without this machine or its private networks."""
    listed: tuple[str, ...] = ()
    """The task's allow-list, which can only narrow `public`."""
    opened: tuple[str, ...] = ()
    """The hosts that the user allows besides, whatever their addresses."""
    of_other_services: "NetworkPolicy | None" = None
    """The task's own policy, where its Compose file takes the network from the agent alone."""

    @property
    def is_off(self) -> bool:
        return self.mode == "none"

    @property
    def is_public(self) -> bool:
        return self.mode == "public"

    def lists(self, host: str | Address) -> bool:
        return _matches(self.listed, host)

    def opens(self, host: str | Address) -> bool:
        return _matches(self.opened, host)

    def opening(self, hosts: Iterable[str]) -> "NetworkPolicy":
        """Where there was no network, these hosts become an allow-list, as in Harbor."""
        opened = tuple(sorted({*self.opened, *hosts}))
        return replace(
            self, mode="allowlist" if opened and self.is_off else self.mode, opened=opened
        )

    def for_services(self) -> "NetworkPolicy":
        """What holds for those of a task's services that have a network."""
        return self.of_other_services.opening(self.opened) if self.of_other_services else self

    def __str__(self) -> str:
        listed = f" of {', '.join(self.listed)}" if self.listed else ""
        return self.mode + listed + (f", with {', '.join(self.opened)}" if self.opened else "")


PUBLIC = NetworkPolicy()
NO_NETWORK = NetworkPolicy("none")


def normalise_host(text: str) -> str:
    """An entry of an allow-list in its usual spelling. Raises ValueError if it is none."""
    host = text.strip().lower().removesuffix(".")
    if (addresses := _as_range(host)) and "%" not in host:
        return str(addresses if "/" in host else addresses.network_address)
    if len(host) > 253 or not _NAME.fullmatch(host):
        raise ValueError(HOST_FORMS)
    return host


def _matches(entries: tuple[str, ...], host: str | Address) -> bool:
    if isinstance(host, str):
        return any(host == e or (e.startswith("*.") and host.endswith(e[1:])) for e in entries)
    return any(host in addresses for addresses in map(_as_range, entries) if addresses)


@lru_cache(maxsize=4096)
def _as_range(entry: str) -> IPv4Network | IPv6Network | None:
    with suppress(ValueError):
        return ip_network(entry)
    return None
