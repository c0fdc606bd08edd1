"""These netlink messages set up a network namespace, and serve its packet queue.

They are built here since `ip` and `nft` would each take longer than a sandbox's whole start. The
numbers are from Linux's rtnetlink.h, nf_tables.h and nfnetlink_queue.h.
"""

import socket
import struct
from collections.abc import Iterator, Sequence
from enum import Enum
from ipaddress import ip_address, ip_interface
from typing import NamedTuple

ADDRESS, NAMESERVER = "10.0.2.100", "10.0.2.3"
SERVICE_NAMESERVER = "127.0.0.11"
"""Docker's services find each other's names here, and some tasks spell it out."""
PORT = 60953
"""Where the router takes redirected connections."""
ROUTING, FILTER = 0, 12
"""The two netlink protocols."""

_GATEWAY, _ADDRESS_6 = "10.0.2.2", "fd00:2::100/64"
_LOOPBACK, _DEVICE, _PEER = 1, 100, 101
_MEMBER, _BRIDGE, _PORT = 100, 10_000, 20_000
"""The first numbers of a project's devices. A pair with equal ones is slow to come up."""
_REQUEST, _ACK, _CREATE, _APPEND, _NESTED = 0x1, 0x4, 0x400, 0x800, 0x8000
_NEW_LINK, _NEW_ADDRESS, _NEW_ROUTE = 16, 20, 24
_UP, _NO_ARP = 0x1, 0x80
_BATCH_BEGIN, _BATCH_END, _TABLES = 16, 17, 10
_NEW_TABLE, _NEW_CHAIN, _NEW_RULE = 0xA00, 0xA03, 0xA06
_QUEUED, _VERDICT, _CONFIGURE = 0x300, 0x301, 0x302
_PREROUTING, _OUTPUT = 0, 3
_META_MARK, _META_IN, _META_OUT, _META_PROTOCOL = 3, 4, 5, 16
_TCP, _UDP, _ICMP_6 = b"\x06", b"\x11", b"\x3a"
_SYN, _SYN_AND_ACK = b"\x02", b"\x12"
_REFUSED_MARK = 0x7462
_TABLE = b"terminalbench\0"
_HEADER = struct.Struct("=IHHII")


class NetlinkStep(NamedTuple):
    """A step is one datagram to send. The first reply to it has an error's number, or 0."""

    protocol: int
    alternatives: tuple[bytes, ...]
    """The first that the kernel accepts will do."""
    is_optional: bool = False


class Sockets(NamedTuple):
    """The router serves a namespace through these sockets, which were made inside it."""

    queue: socket.socket
    injector: socket.socket
    listener: socket.socket
    routing: socket.socket


class PacketVerdict(Enum):
    """The router tells the kernel to do one of these with a queued packet."""

    DROP, REDIRECT, REFUSE = range(3)


def own_namespace() -> list[NetlinkStep]:
    """The steps for a namespace that has only its loopback, and holds the sandbox's processes."""
    peer = _attribute(1, _link(_PEER, 0) + _attribute(3, b"router0\0"))
    pair = _nested(18, _attribute(1, b"veth"), _nested(2, peer))
    large = _attribute(4, struct.pack("=I", 65520))
    device = [
        (
            _NEW_LINK,
            _CREATE,
            _link(_DEVICE, _UP | _NO_ARP) + _attribute(3, b"eth0\0") + large + pair,
        ),
        (_NEW_LINK, 0, _link(_PEER, _UP | _NO_ARP)),
        _address(_DEVICE, f"{ADDRESS}/24"),
    ]
    version_4, *version_6 = _routes()
    return [
        *_filter(_OUTPUT, _META_OUT),
        NetlinkStep(ROUTING, (_messages([*device, version_4]),)),
        NetlinkStep(ROUTING, (_messages(version_6),), is_optional=True),
    ]


def switch_device(*, up: bool) -> bytes:
    """Make the `ROUTING` messages that bring the device up or down, after `own_namespace`.

    While it is down, programs see at once that there is no network.
    """
    link = struct.pack("=xxHiII", 0, _DEVICE, _UP * up, _UP)
    return b"".join(_message(*each) for each in [(_NEW_LINK, 0, link), *(_routes() if up else ())])


def gateway_of_others(addresses: Sequence[str]) -> list[NetlinkStep]:
    """The steps for a namespace that other containers send their packets to, at these addresses."""
    taken = (_messages([_address(_LOOPBACK, f"{address}/32")]) for address in addresses)
    return [*_filter(_PREROUTING, _META_IN), *(NetlinkStep(ROUTING, (one,)) for one in taken)]


def bridges(count: int) -> NetlinkStep:
    """The step for a namespace that holds only a project's bridges, numbered from 0."""
    kind = _nested(18, _attribute(1, b"bridge"))
    made = [(_NEW_LINK, _CREATE, _link(_BRIDGE + n, _UP) + kind) for n in range(count)]
    return NetlinkStep(ROUTING, (_messages(made),))


def bridge_port(number: int, bridge: int, namespace: int, device: int) -> NetlinkStep:
    """The step that joins a bridge to a new `eth<device>` in the namespace of that descriptor."""
    name, place = f"eth{device}\0".encode(), struct.pack("=I", namespace)
    peer = _attribute(1, _link(_MEMBER + device, 0) + _attribute(3, name) + _attribute(28, place))
    pair = _nested(18, _attribute(1, b"veth"), _nested(2, peer))
    master = _attribute(10, struct.pack("=I", _BRIDGE + bridge))
    port = _link(_PORT + number, _UP)  # Unless it is numbered, its peer's number is ignored.
    return NetlinkStep(ROUTING, (_messages([(_NEW_LINK, _CREATE, port + master + pair)]),))


def bridge_member(addresses: Sequence[str], gateway: str | None = None) -> NetlinkStep:
    """The step for a namespace whose devices came from `bridge_port`, with an address for each."""
    messages = [(_NEW_LINK, 0, _link(_LOOPBACK, _UP))]
    for device, address in enumerate(addresses, _MEMBER):
        messages += [(_NEW_LINK, 0, _link(device, _UP)), _address(device, address)]
    if gateway:
        messages.append(_default_route(2, _attribute(5, ip_address(gateway).packed), device=0))
    return NetlinkStep(ROUTING, (_messages(messages),))


def service_nameserver(port: int) -> NetlinkStep:
    """The step that sends its queries to that port, which leaves port 53 free for a service."""
    address = _payload(1, 16, 4) + _compare(ip_address(SERVICE_NAMESERVER).packed)
    is_query = _meta(_META_PROTOCOL) + _compare(_UDP) + _payload(2, 2, 2) + _compare(b"\0\x35")
    rule = address + is_query + _redirect(port)
    return NetlinkStep(FILTER, (_table(_chain("names", "nat", _OUTPUT, -110, [rule])),))


def error_in(reply: bytes) -> int:
    return -int(struct.unpack_from("=i", reply, _HEADER.size)[0])


def queued_packets(datagram: bytes) -> Iterator[tuple[bytes, bytes]]:
    """The id and the content of each packet in a message from the queue."""
    while len(datagram) >= _HEADER.size:
        size, kind, *_ = _HEADER.unpack_from(datagram)
        if kind == _QUEUED:
            found, at = {}, _HEADER.size + 4
            while at + 4 <= size:
                length, name = struct.unpack_from("=HH", datagram, at)
                found[name] = datagram[at + 4 : at + length]
                at += max(length + -length % 4, 4)
            yield found[1][:4], found.get(10, b"")
        datagram = datagram[max(size + -size % 4, _HEADER.size) :]


def verdict(packet_id: bytes, decision: PacketVerdict) -> bytes:
    body = _generic(0) + _attribute(
        2, struct.pack("!I", decision is not PacketVerdict.DROP) + packet_id
    )
    mark = _number(3, _REFUSED_MARK if decision is PacketVerdict.REFUSE else 0)
    return _message(_VERDICT, 0, body + mark)


def _filter(hook: int, device_key: int) -> list[NetlinkStep]:
    """The chains, in the order that a packet meets them: ask, refuse and redirect."""
    is_tcp = _meta(_META_PROTOCOL) + _compare(_TCP)
    tcp_flags = _payload(2, 13, 1)
    masking = (_number(1, 1), _number(2, 1), _number(3, 1), _data(4, _SYN_AND_ACK), _data(5, b"\0"))
    is_begun = is_tcp + tcp_flags + _expression("bitwise", *masking) + _compare(_SYN, equal=False)
    is_local = _meta(device_key) + _compare(struct.pack("=I", _LOOPBACK))
    is_refused = _meta(_META_MARK) + _compare(struct.pack("=I", _REFUSED_MARK))
    accept = _expression("immediate", _number(1, 0), _nested(2, _nested(2, _number(1, 1))))
    unreachable = _expression("reject", _number(1, 2), _attribute(2, b"\x01"))

    def ruleset(queue: bytes) -> bytes:
        passed = (is_local, is_begun, _meta(_META_PROTOCOL) + _compare(_ICMP_6))
        reset = is_refused + is_tcp + _expression("reject", _number(1, 1))
        redirect = is_tcp + _redirect(PORT)
        chains = [
            *_chain("ask", "filter", hook, -300, [*(test + accept for test in passed), queue]),
            *_chain("refuse", "filter", hook, -250, [reset, is_refused + unreachable]),
            *_chain("redirect", "nat", hook, -110, [is_local + accept, redirect]),
        ]
        return _table(chains)

    # A kernel may have only one of these two ways to name queue 0.
    older = _expression(
        "target", _attribute(1, b"NFQUEUE\0"), _number(2, 0), _attribute(3, bytes(8))
    )
    newer = _expression("queue", _attribute(1, bytes(2)))
    whole_packets = _attribute(1, b"\x01\0\0\0") + _attribute(2, struct.pack("!IB", 0xFFFF, 2))
    return [
        NetlinkStep(FILTER, (ruleset(older), ruleset(newer))),
        NetlinkStep(FILTER, (_messages([(_CONFIGURE, 0, _generic(0) + whole_packets)]),)),
    ]


def _table(chains: Sequence[tuple[int, int, bytes]]) -> bytes:
    begin, end = (_message(kind, 0, _generic(0, _TABLES)) for kind in (_BATCH_BEGIN, _BATCH_END))
    table = (_NEW_TABLE, _CREATE, _generic(1) + _attribute(1, _TABLE))
    return begin + _messages([table, *chains]) + end


def _chain(
    name: str, kind: str, hook: int, priority: int, rules: Sequence[bytes]
) -> list[tuple[int, int, bytes]]:
    table, label = _generic(1) + _attribute(1, _TABLE), f"{name}\0".encode()
    place = _nested(4, _number(1, hook), _number(2, priority)) + _attribute(7, f"{kind}\0".encode())
    added = (table + _attribute(2, label) + _nested(4, rule) for rule in rules)
    return [
        (_NEW_CHAIN, _CREATE, table + _attribute(3, label) + place),
        *((_NEW_RULE, _CREATE | _APPEND, body) for body in added),
    ]


def _redirect(port: int) -> bytes:
    number = _expression("immediate", _number(1, 1), _data(2, struct.pack("!H", port)))
    return number + _expression("redir", _number(1, 1))


def _payload(header: int, offset: int, size: int) -> bytes:
    """`header` is 1 for IP's, and 2 for TCP's or UDP's."""
    return _expression(
        "payload", _number(1, 1), _number(2, header), _number(3, offset), _number(4, size)
    )


def _meta(key: int) -> bytes:
    return _expression("meta", _number(1, 1), _number(2, key))


def _compare(value: bytes, *, equal: bool = True) -> bytes:
    return _expression("cmp", _number(1, 1), _number(2, not equal), _data(3, value))


def _expression(name: str, *settings: bytes) -> bytes:
    return _nested(1, _attribute(1, f"{name}\0".encode()), _nested(2, *settings))


def _link(index: int, flags: int) -> bytes:
    return struct.pack("=xxHiII", 0, index, flags, flags)


def _address(index: int, address: str) -> tuple[int, int, bytes]:
    parsed, at_once = ip_interface(address), 0x2
    head = struct.pack(
        "=BBBBI", {4: 2, 6: 10}[parsed.version], parsed.network.prefixlen, at_once, 0, index
    )
    return _NEW_ADDRESS, _CREATE, head + _attribute(2, parsed.ip.packed)


def _routes() -> list[tuple[int, int, bytes]]:
    """List the routes and the address that the device loses when it goes down."""
    gateway = _attribute(5, ip_address(_GATEWAY).packed)
    return [_default_route(2, gateway), _address(_DEVICE, _ADDRESS_6), _default_route(10)]


def _default_route(family: int, via: bytes = b"", device: int = _DEVICE) -> tuple[int, int, bytes]:
    main_table, at_boot, unicast = 254, 3, 1
    head = struct.pack("=BxxxBBxBI", family, main_table, at_boot, unicast, 0)
    return _NEW_ROUTE, _CREATE, head + _attribute(4, struct.pack("=I", device)) + via


def _messages(messages: Sequence[tuple[int, int, bytes]]) -> bytes:
    """Only the last is acknowledged, but any is answered if it fails."""
    *others, (kind, flags, body) = messages
    return b"".join(_message(*other) for other in others) + _message(kind, flags | _ACK, body)


def _message(kind: int, flags: int, body: bytes) -> bytes:
    return _HEADER.pack(_HEADER.size + len(body), kind, _REQUEST | flags, 0, 0) + body


def _generic(family: int, resource: int = 0) -> bytes:
    return struct.pack("!BxH", family, resource)


def _attribute(name: int, value: bytes) -> bytes:
    return struct.pack("=HH", 4 + len(value), name) + value + bytes(-len(value) % 4)


def _nested(name: int, *attributes: bytes) -> bytes:
    return _attribute(name | _NESTED, b"".join(attributes))


def _number(name: int, value: int) -> bytes:
    return _attribute(name, struct.pack("!i", value))


def _data(name: int, value: bytes) -> bytes:
    return _nested(name, _attribute(1, value))
