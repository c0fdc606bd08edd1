"""The harness controls a native sandbox's network by calling `network` in the supervisor."""

import asyncio
import os
import socket

from terminalbench.core.errors import Fault, Party
from terminalbench.sandbox.native import network
from terminalbench.sandbox.native.supervisor import Supervisor
from terminalbench.sandbox.network.uplink import Uplink
from terminalbench.sandbox.protocol import RefusedConnection
from terminalbench.tasks.network import NO_NETWORK, NetworkPolicy


class NetworkHandle:
    """This handle sets one sandbox's network policy, and reads its refused connections."""

    def __init__(self, supervisor: Supervisor, uplink: Uplink, name: str) -> None:
        self._supervisor, self._uplink, self._name = supervisor, uplink, name
        self._policy = NO_NETWORK
        self._routing: asyncio.Future[None] | None = None

    async def set_policy(self, namespace: str, policy: NetworkPolicy) -> None:
        if policy == self._policy:
            return
        is_first = self._routing is None
        try:
            await (
                self._routing
                or self._supervisor.call(network.open_namespace, self._name, namespace)
            )
        except OSError as error:
            raise Fault(
                Party.SANDBOX,
                f"The sandbox's network cannot be set up ({error}). It needs {network.NEEDS}.",
            ) from None
        self._policy = policy
        self._routing = self._supervisor.call(network.set_policy, self._name, self._uplink, policy)
        if not is_first:  # At first nothing gets out before the router has started.
            await asyncio.shield(self._routing)

    async def refusals(self) -> dict[RefusedConnection, int]:
        if self._routing is None:
            return {}
        await asyncio.shield(self._routing)
        return await self._supervisor.call(network.refusals, self._name)

    async def close(self) -> None:
        if self._routing:
            await asyncio.gather(self._routing, return_exceptions=True)
            await self._supervisor.call(network.close, self._name)


async def listening_socket(supervisor: Supervisor, namespace: str) -> socket.socket:
    ours, theirs = socket.socketpair()
    with ours, theirs:
        await supervisor.call(network.listen_in, namespace, descriptors=[theirs.fileno()])
        _, [descriptor], _, _ = socket.recv_fds(ours, 1, 1)
    os.set_inheritable(descriptor, False)
    return socket.socket(fileno=descriptor)
