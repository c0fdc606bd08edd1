"""A router is the other end of a sandbox's network."""

import asyncio
import socket
from collections.abc import Callable
from contextlib import closing, suppress
from ipaddress import ip_address

from terminalbench.core.aio import BackgroundTasks
from terminalbench.sandbox.network import dns, netlink, packets
from terminalbench.sandbox.network.admission import Admission, Route
from terminalbench.sandbox.network.connections import DrainingReader, StreamPair, carry, open_route
from terminalbench.sandbox.network.netlink import PacketVerdict
from terminalbench.sandbox.network.packets import Flow
from terminalbench.sandbox.network.uplink import Uplink
from terminalbench.sandbox.protocol import RefusedConnection, Sink
from terminalbench.tasks.network import Address, NetworkPolicy

MAX_CONNECTIONS = 512

_MAX_RELAYS = 128
_MAX_TASKS = 2 * MAX_CONNECTIONS
_CONNECT_TIMEOUT = 120
_ARRIVAL_TIMEOUT = 30
_IDLE_TIMEOUT = 60
_NAMESERVER = ip_address(netlink.NAMESERVER)


class Router:
    """The router judges queued packets, answers DNS and carries redirected connections."""

    def __init__(self, uplink: Uplink, policy: NetworkPolicy, to_queue: Sink, inject: Sink) -> None:
        """`to_queue` sends a netlink message, and `inject` an IPv4 packet, in the namespace."""
        self._admission = Admission(uplink, policy)
        self._to_queue, self._inject = to_queue, inject
        self._tasks = BackgroundTasks()
        self._connecting: set[Flow] = set()
        self._expected: dict[tuple[Address, int], list[asyncio.Future[StreamPair]]] = {}
        """By destination: the connections that are open outside, and wait for the sandbox's."""
        self._carried: dict[asyncio.Task[None], DrainingReader] = {}
        self._relays: dict[Flow, tuple[socket.socket, asyncio.Task[None]]] = {}
        """The one that has been unused for longest comes first."""

    def set_policy(self, policy: NetworkPolicy) -> None:
        """Open connections end, unless the new policy admits all that the old one did."""
        old, self._admission.policy = self._admission.policy, policy
        admits_listed = policy.is_public or (policy.mode, policy.listed) == (old.mode, old.listed)
        if not (admits_listed and set(old.opened) <= set(policy.opened)):
            self.close()

    def refusals(self) -> dict[RefusedConnection, int]:
        return dict(self._admission.refusals)

    def close(self) -> None:
        self._tasks.cancel()

    def queued(self, datagram: bytes) -> None:
        for number, packet in netlink.queued_packets(datagram):
            flow, payload = packets.parse(packet) or (None, b"")
            if (
                flow is None
                or flow.destination.is_multicast
                or len(self._tasks) >= _MAX_TASKS
                or flow in self._connecting
            ):
                self._decide(number, PacketVerdict.DROP)
            elif flow.protocol == packets.TCP:
                self._tasks.start(self._connect(number, flow))
            else:
                self._tasks.start(self._send(number, flow, payload))

    def accept(
        self, address: Address, port: int, on_reset: Callable[[], None] | None = None
    ) -> asyncio.Protocol:
        """The protocol for a redirected connection, given where it was meant to go."""

        def hand_over(_: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            waiting = self._expected.get((address, port), ())
            if arrival := next((future for future in waiting if not future.done()), None):
                arrival.set_result(StreamPair(reader, writer, on_reset))
            else:
                writer.transport.abort()

        reader = DrainingReader()
        return asyncio.StreamReaderProtocol(reader, hand_over)

    def _decide(self, number: bytes, verdict: PacketVerdict) -> None:
        self._to_queue(netlink.verdict(number, verdict))

    async def _connect(self, number: bytes, flow: Flow) -> None:
        """The sandbox's `connect` succeeds only once ours has, as on a real network."""
        outside = None
        self._connecting.add(flow)
        try:
            with suppress(OSError):
                async with asyncio.timeout(_CONNECT_TIMEOUT):
                    route = await self._route(flow) if self._make_room(flow) else None
                    outside = await open_route(route) if route else None
        finally:
            self._connecting.discard(flow)
            self._decide(number, PacketVerdict.REDIRECT if outside else PacketVerdict.REFUSE)
        if outside and route:
            with closing(outside.writer), suppress(TimeoutError):
                inside = await self._arrival(flow)
                task = asyncio.current_task()
                assert task
                self._carried[task] = inside.reader
                task.add_done_callback(lambda done: self._carried.pop(done, None))
                await carry(inside, outside, route, self._admission)

    def _make_room(self, flow: Flow) -> bool:
        """A connection that the sandbox has closed may wait long for its server to do the same."""
        if len(self._carried) + len(self._connecting) <= MAX_CONNECTIONS:
            return True
        for task, reader in self._carried.items():
            if reader.at_eof():
                del self._carried[task]
                return task.cancel()
        self._admission.refuse(RefusedConnection(str(flow.destination), flow.port, "too many"))
        return False

    async def _arrival(self, flow: Flow) -> StreamPair:
        waiting = self._expected.setdefault(key := (flow.destination, flow.port), [])
        arrival: asyncio.Future[StreamPair] = asyncio.get_running_loop().create_future()
        waiting.append(arrival)
        try:
            return await asyncio.wait_for(arrival, _ARRIVAL_TIMEOUT)
        finally:
            waiting.remove(arrival)
            if not waiting:
                del self._expected[key]

    async def _route(self, flow: Flow) -> Route | None:
        admission = self._admission
        if (flow.destination, flow.port) == (_NAMESERVER, dns.PORT):
            resolver = admission.uplink.resolver if admission.policy.is_public else None
            return Route(resolver, dns.PORT, (ip_address(resolver),)) if resolver else None
        return await admission.route(
            flow.destination, flow.port, is_tcp=flow.protocol == packets.TCP
        )

    async def _send(self, number: bytes, flow: Flow, payload: bytes) -> None:
        """A datagram is taken from the queue, and sent from a socket of ours."""
        verdict = PacketVerdict.REFUSE
        try:
            if flow.source.version != 4:
                return
            if flow.port == dns.PORT and (answer := await self._answer(flow, payload)):
                self._inject(packets.reply(flow, answer))
            elif flow not in self._relays and not await self._open_relay(flow):
                return
            else:
                self._relays[flow] = self._relays.pop(flow)
                self._relays[flow][0].send(payload)
            verdict = PacketVerdict.DROP
        except OSError:
            pass
        finally:
            self._decide(number, verdict)

    async def _answer(self, flow: Flow, query: bytes) -> bytes | None:
        """Answer a DNS query, or return None if a real server is to answer it."""
        admission, question = self._admission, dns.question_in(query)
        is_public = admission.policy.is_public
        if not question or (is_public and flow.destination != _NAMESERVER):
            return None
        if not admission.may_look_up(question.name):
            if question.kind == dns.A:
                admission.refuse(RefusedConnection(question.name, None))
            return question.answer(error=dns.NO_SUCH_NAME)
        if question.kind != dns.A:  # An IPv6-only name is reached through a placeholder.
            return None if is_public and question.kind != dns.AAAA else question.answer()
        try:
            return question.answer(await admission.look_up(question.name))
        except (socket.gaierror, UnicodeError) as error:
            may_pass = isinstance(error, socket.gaierror) and error.errno == socket.EAI_AGAIN
            return question.answer(error=dns.SERVER_FAILED if may_pass else dns.NO_SUCH_NAME)

    async def _open_relay(self, flow: Flow) -> bool:
        route = await self._route(flow)
        if route and route.addresses and flow not in self._relays:
            address = route.addresses[0]
            family = socket.AF_INET if address.version == 4 else socket.AF_INET6
            if len(self._relays) >= _MAX_RELAYS:  # Nothing says when a sandbox is done with one.
                self._relays.pop(next(iter(self._relays)))[1].cancel()
            relay = socket.socket(family, socket.SOCK_DGRAM, flow.protocol)
            self._relays[flow] = (
                relay,
                replying := self._tasks.start(self._relay_replies(flow, relay)),
            )

            def forget(_: object) -> None:
                relay.close()
                if self._relays.get(flow) == (relay, replying):
                    del self._relays[flow]

            replying.add_done_callback(forget)
            relay.setblocking(False)
            relay.connect((str(address), route.port))
        return flow in self._relays

    async def _relay_replies(self, flow: Flow, relay: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        with suppress(OSError):
            while True:
                async with asyncio.timeout(_IDLE_TIMEOUT):
                    self._inject(packets.reply(flow, await loop.sock_recv(relay, 65000)))
