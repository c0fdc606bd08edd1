"""This module gives each service of a Compose project its addresses and its names."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv4Network

from terminalbench.tasks.compose.service import other_settings
from terminalbench.tasks.fields import Field
from terminalbench.tasks.task import Attachment

_SUBNETS = IPv4Network("10.213.0.0/16")
"""Each trial has networks of its own, so all trials can have the same addresses."""


@dataclass(frozen=True)
class _Network:
    """This is one network, with the addresses that are still free on it."""

    subnet: IPv4Network
    gateway: str | None
    free: Iterator[IPv4Address]


class ProjectNetworks:
    """These are a project's networks. Settings that it cannot apply go to `untranslated`."""

    def __init__(
        self, declared: Field, services: Mapping[str, Field], untranslated: list[Field]
    ) -> None:
        self._declared, self._services, self._untranslated = declared, services, untranslated
        self._networks: dict[str, _Network] = {}
        fixed = [
            _subnet(pool["subnet"])
            for _, network in declared.items()
            for pool in network["ipam"]["config"].elements()
        ]
        self._subnets = (
            subnet
            for subnet in _SUBNETS.subnets(new_prefix=24)
            if not any(subnet.overlaps(other) for other in fixed)
        )

    def owner(self, name: str) -> str | None:
        """The other service whose network it uses, if any."""
        mode = self._services[name]["network_mode"]
        kind, _, other = (mode.text() or "").partition(":")
        if kind != "service":
            return None
        if other not in self._services or ":" in (
            self._services[other]["network_mode"].text() or ""
        ):
            self._untranslated.append(mode)
        return other

    def of(self, name: str) -> tuple[Attachment, ...]:
        service = self._services[name]
        names = [name, service["container_name"].text(), service["hostname"].text()]
        links = (text for other in self._services.values() for text in other["links"].texts())
        names += (link.partition(":")[2] for link in links if link.partition(":")[0] == name)
        attachments = []
        for label, place in _places(service).items():
            self._untranslated += other_settings(place, "aliases", "ipv4_address")
            network = self._network(label)
            address = _address(place["ipv4_address"], network.subnet) or next(network.free, None)
            if address is None:
                raise self._declared[label].error("has too few addresses. Widen its subnet.")
            known = (one.lower() for one in (*names, *place["aliases"].texts()) if one)
            with_prefix = f"{address}/{network.subnet.prefixlen}"
            attachments.append(
                Attachment(label, with_prefix, network.gateway, (*dict.fromkeys(known),))
            )
        return tuple(attachments)

    def _network(self, name: str) -> _Network:
        if name in self._networks:
            return self._networks[name]
        field = self._declared[name]
        if name != "default" and name not in dict(self._declared.items()):
            raise field.error("is used and not declared. Add it.")
        pool, *more = field["ipam"]["config"].elements() or [field["ipam"]["config"]]
        known = ("driver", "labels", "attachable", "internal", "ipam", "external", "enable_ipv6")
        self._untranslated += (*other_settings(field, *known), *more)
        self._untranslated += other_settings(field["ipam"], "config", "driver")
        self._untranslated += other_settings(pool, "subnet", "gateway", "aux_addresses")
        subnet = _subnet(pool["subnet"]) if pool.present else next(self._subnets, None)
        if subnet is None:
            raise field.error("has no subnet, and none is free. Give it one.")
        gateway = _address(pool["gateway"], subnet) or next(iter(subnet.hosts()))
        places = (_places(service).get(name) for service in self._services.values())
        fixed = [place["ipv4_address"] for place in places if place]
        fixed += (address for _, address in pool["aux_addresses"].items())
        taken = {gateway, *(_address(address, subnet) for address in fixed)}
        free = (address for address in subnet.hosts() if address not in taken)
        way_out = None if field["internal"].flag() else str(gateway)
        return self._networks.setdefault(name, _Network(subnet, way_out, free))


def _places(service: Field) -> dict[str, Field]:
    """The service's settings on each of its networks, in the order of its devices."""
    listed = service["networks"]
    if service["network_mode"].text() not in (None, "", "bridge", "default"):
        return {}
    nothing = Field(listed.reading, listed.file, None)
    is_list = isinstance(listed.raw, list)
    places = dict.fromkeys(listed.texts(), nothing) if is_list else dict(listed.items())
    return dict(sorted(places.items())) or {"default": nothing}


def _subnet(field: Field) -> IPv4Network:
    try:
        return IPv4Network(field.text(), strict=False)
    except ValueError:
        raise field.error("is not an IPv4 subnet, such as 172.20.0.0/24.") from None


def _address(field: Field, subnet: IPv4Network) -> IPv4Address | None:
    if not field.present:
        return None
    try:
        if (address := IPv4Address(field.text())) in subnet:
            return address
    except ValueError:
        pass
    raise field.error(f"is not an address in {subnet}, its network's subnet.")
