"""These functions read a sandbox's packets, which are untrusted, and write replies to them."""

import struct
from contextlib import suppress
from ipaddress import ip_address
from typing import NamedTuple

from terminalbench.tasks.network import Address

ICMP, TCP, UDP = 1, 6, 17

_ECHO_REQUEST = 8


class Flow(NamedTuple):
    """A flow is a packet's protocol, source and destination."""

    protocol: int
    source: Address
    source_port: int
    """For an echo request, its identifier."""
    destination: Address
    port: int


def parse(packet: bytes) -> tuple[Flow, bytes] | None:
    """Return a packet's flow and payload, or None unless it is TCP, UDP or an echo request."""
    with suppress(IndexError, ValueError, struct.error):
        if packet[0] >> 4 == 4:
            if int.from_bytes(packet[6:8]) & 0x3FFF:  # A fragment.
                return None
            protocol, ends = packet[9], (packet[12:16], packet[16:20])
            rest = packet[packet[0] % 16 * 4 :]
        else:
            protocol, ends, rest = packet[6], (packet[8:24], packet[24:40]), packet[40:]
        source, destination = map(ip_address, ends)
        if protocol in (TCP, UDP):
            source_port, port = struct.unpack_from("!HH", rest)
            return Flow(protocol, source, source_port, destination, port), rest[8:]
        if protocol == ICMP and rest[0] == _ECHO_REQUEST:
            return Flow(ICMP, source, int.from_bytes(rest[4:6]), destination, 0), rest
    return None


def reply(flow: Flow, payload: bytes) -> bytes:
    """An IPv4 packet that answers `flow`. The kernel fills in its length and its checksum."""
    if flow.protocol == UDP:
        body = struct.pack("!HHHxx", flow.port, flow.source_port, 8 + len(payload)) + payload
    else:
        rest = struct.pack("!H", flow.source_port) + payload[6:]
        body = payload[:2] + _checksum(payload[:2] + rest) + rest
    header = struct.pack("!BxxxxxxxBBxx", 0x45, 64, flow.protocol)
    return header + flow.destination.packed + flow.source.packed + body


def _checksum(data: bytes) -> bytes:
    return (-int.from_bytes(data + bytes(len(data) % 2)) % 0xFFFF).to_bytes(2)
