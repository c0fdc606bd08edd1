"""The supervisor runs each sandbox's network, so it works while the harness is suspended.

Only `open_namespace` is needed before a sandbox starts. The router, with asyncio, is loaded later.
"""

import os
import socket
import threading
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from functools import cache
from importlib import import_module

from terminalbench.sandbox.native import linux
from terminalbench.sandbox.network import netlink
from terminalbench.sandbox.network.netlink import NetlinkStep, Sockets
from terminalbench.sandbox.network.uplink import Uplink
from terminalbench.sandbox.protocol import RefusedConnection
from terminalbench.tasks.network import NetworkPolicy

NEEDS = "nf_tables with its NAT, redirect and reject modules, nfnetlink_queue and veth"

_BUFFER = 2**22

_opened: dict[str, Sockets] = {}
_lock = threading.Lock()


def prepare() -> None:
    """Do now what the first sandbox with a network would wait for."""
    with _lock:
        import_module("terminalbench.sandbox.native.routers")
    probe()


@cache
def probe() -> str | None:
    """Why no sandbox can have a network here, if none can."""
    try:
        linux.unshare(linux.CLONE_NEWNET)
        for each in router_sockets(netlink.own_namespace()):
            each.close()
    except OSError as error:
        return f"the kernel cannot filter it ({error.strerror}); it needs {NEEDS}"
    return None


def make_namespace() -> int:
    """Gives a descriptor of a new namespace with only its loopback. The calling thread stays in."""
    linux.unshare(linux.CLONE_NEWNET)
    configure([netlink.bridge_member([])])
    return os.open("/proc/thread-self/ns/net", os.O_RDONLY)


def open_namespace(name: str, namespace: str) -> None:
    """Packets wait in the queue until `set_policy`."""
    linux.enter_network(namespace)
    _opened[name] = router_sockets(netlink.own_namespace())


def set_policy(name: str, uplink: Uplink, policy: NetworkPolicy) -> None:
    with _lock:
        from terminalbench.sandbox.native import routers

    routers.set_policy(name, _opened[name], uplink, policy)
    _opened[name].routing.send(netlink.switch_device(up=not policy.is_off))


def refusals(name: str) -> dict[RefusedConnection, int]:
    from terminalbench.sandbox.native import routers

    return routers.refusals(name)


def close(name: str) -> None:
    from terminalbench.sandbox.native import routers

    routers.close(name)
    for each in _opened.pop(name, ()):
        each.close()


def listen_in(namespace: str, sink: int) -> None:
    """Send to `sink` a listening socket on the namespace's loopback."""
    linux.enter_network(namespace)
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.socket(fileno=os.dup(sink)) as out,
    ):
        socket.send_fds(out, [b"."], [server.fileno()])


def configure(steps: Iterable[NetlinkStep]) -> None:
    """Take these steps in the calling thread's namespace."""
    with _netlink(netlink.ROUTING) as routing, _netlink(netlink.FILTER) as rules:
        _take(steps, routing, rules)


def router_sockets(steps: Iterable[NetlinkStep]) -> Sockets:
    """As `configure`, for steps that send packets to a router."""
    with ExitStack() as stack:
        routing = stack.enter_context(_netlink(netlink.ROUTING))
        queue = stack.enter_context(_netlink(netlink.FILTER))
        _take(steps, routing, queue)
        queue.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _BUFFER)
        injector = stack.enter_context(
            socket.socket(type=socket.SOCK_RAW, proto=socket.IPPROTO_RAW)
        )
        both = socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if both else socket.AF_INET
        listener = socket.create_server(
            ("", netlink.PORT), family=family, backlog=512, dualstack_ipv6=both
        )
        stack.pop_all()
    return Sockets(queue, injector, listener, routing)


def _take(steps: Iterable[NetlinkStep], routing: socket.socket, rules: socket.socket) -> None:
    for step in steps:
        channel = routing if step.protocol == netlink.ROUTING else rules
        errors = []
        for message in step.alternatives:
            errors.append(_exchange(channel, message))
            if not errors[-1]:
                break
        if errors[-1] and not step.is_optional:
            raise OSError(errors[0], os.strerror(errors[0]))


def _netlink(protocol: int) -> socket.socket:
    return socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, protocol)


def _exchange(channel: socket.socket, message: bytes) -> int:
    channel.send(message)
    if error := netlink.error_in(channel.recv(2**16)):
        with suppress(BlockingIOError):  # Each later message of a failed batch is answered too.
            while channel.recv(2**16, socket.MSG_DONTWAIT):
                pass
    return error
