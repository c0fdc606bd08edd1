"""The supervisor joins a trial's services with networks that are the trial's alone.

Each service has a network namespace. One more holds a bridge for each network, and nothing else.
The last is the router's, which is the gateway of each network that is not internal.
"""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from terminalbench.sandbox.native import linux, network
from terminalbench.sandbox.network import netlink
from terminalbench.sandbox.network.netlink import Sockets
from terminalbench.sandbox.network.resolver import Resolver
from terminalbench.sandbox.network.uplink import Uplink
from terminalbench.tasks.network import NetworkPolicy
from terminalbench.tasks.task import Attachment


class Member(NamedTuple):
    """This is what the supervisor must know of a service that has a namespace of its own."""

    attachments: Sequence[Attachment]
    nameserver: str


@dataclass
class _Project:
    """These are all that keep a project's namespaces alive, but for its containers."""

    namespaces: list[int] = field(default_factory=list)
    resolvers: list[Resolver] = field(default_factory=list)
    router: Sockets | None = None

    def new_namespace(self) -> int:
        self.namespaces.append(network.make_namespace())
        return self.namespaces[-1]


_projects: dict[str, _Project] = {}


def make(name: str, members: Mapping[str, Member]) -> dict[str, str]:
    """Gives the path of each member's namespace. Packets and queries wait until `set_policy`."""
    project = _projects[name] = _Project()
    everyone = [one for member in members.values() for one in member.attachments]
    networks = list(dict.fromkeys(one.network for one in everyone))
    gateways = {
        one.network: f"{one.gateway}/{one.address.partition('/')[2]}"
        for one in everyone
        if one.gateway
    }
    namespaces = {service: project.new_namespace() for service in members}
    devices = {namespaces[s]: [one.network for one in members[s].attachments] for s in members}
    devices[router := project.new_namespace()] = list(gateways)

    project.new_namespace()
    links = (
        (networks.index(joined), namespace, device)
        for namespace, its_networks in devices.items()
        for device, joined in enumerate(its_networks)
    )
    ports = (netlink.bridge_port(number, *link) for number, link in enumerate(links))
    network.configure([netlink.bridges(len(networks)), *ports] if networks else [])

    for service, (attachments, nameserver) in members.items():
        linux.enter_network(_path(namespaces[service]))
        gateway = next((one.gateway for one in attachments if one.gateway), None)
        network.configure([netlink.bridge_member([one.address for one in attachments], gateway)])
        project.resolvers.append(resolver := Resolver(_names(attachments, everyone), nameserver))
        network.configure([netlink.service_nameserver(resolver.listener.getsockname()[1])])
    linux.enter_network(_path(router))
    joining = netlink.bridge_member(list(gateways.values()))
    project.router = network.router_sockets([*netlink.gateway_of_others([]), joining])
    return {service: _path(namespace) for service, namespace in namespaces.items()}


def set_policy(name: str, uplink: Uplink, policy: NetworkPolicy) -> None:
    from terminalbench.sandbox.native import routers

    project = _projects[name]
    assert project.router
    routers.set_policy(name, project.router, uplink, policy)
    routers.serve(project.resolvers)


def close(name: str) -> None:
    from terminalbench.sandbox.native import routers

    project = _projects.pop(name, _Project())
    routers.close(name)
    routers.stop_serving(project.resolvers)
    for resolver in project.resolvers:
        resolver.close()
    for each in project.router or ():
        each.close()
    for namespace in project.namespaces:
        os.close(namespace)


def _names(own: Sequence[Attachment], everyone: Sequence[Attachment]) -> dict[str, list[str]]:
    """A name leads to its addresses on the first network that the two services share."""
    names: dict[str, list[str]] = {}
    for place in own:
        here: dict[str, list[str]] = {}
        for other in (one for one in everyone if one.network == place.network):
            for name in other.names:
                here.setdefault(name, []).append(other.address.partition("/")[0])
        names = here | names
    return names


def _path(namespace: int) -> str:
    return f"/proc/1/fd/{namespace}"
