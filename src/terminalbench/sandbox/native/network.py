"""A sandbox's way out: slirp4netns, which needs no privileges and changes nothing on the host."""

import asyncio
import os
import socket
from pathlib import Path

from terminalbench.errors import Fault, Party
from terminalbench.sandbox.commands import BoundedOutput
from terminalbench.sandbox.native import children, linux
from terminalbench.sandbox.native.children import Child
from terminalbench.sandbox.native.keeper import Keeper
from terminalbench.sandbox.pipes import Pipes

ADDRESS = "10.0.2.100"
NAMESERVER = "10.0.2.3"

_TUN = "/dev/net/tun"
_OPTIONS = (
    "--configure",
    "--mtu=65520",
    "--disable-host-loopback",
    "--enable-sandbox",
    "--enable-seccomp",
    "--netns-type=path",
    "--ready-fd=3",
)


def obstacle() -> str | None:
    """Why no sandbox can have a network here, with the fix."""
    if not os.path.exists(_TUN):
        return f"this machine has no {_TUN} (as root: modprobe tun)"
    if not os.access(_TUN, os.R_OK | os.W_OK):
        return f"your user cannot open {_TUN} (most distributions give it mode 666)"
    return None


async def connect(keeper: Keeper, slirp4netns: Path, namespace: str) -> Child:
    """The connection lasts until the returned process is killed."""
    said = BoundedOutput(4096)
    pipes = Pipes(said, None)
    ready = asyncio.Event()
    notice = Pipes(lambda _: ready.set(), None)
    try:
        argv = [str(slirp4netns), *_OPTIONS, namespace, "eth0"]
        try:
            child = await keeper.spawn(argv, {}, pipes, notice.child_ends[1])
        finally:
            notice.handed_over()
        ended = keeper.call(children.wait, child)
        ended.add_done_callback(lambda _: ready.set())
        await ready.wait()
        if ended.done():
            pipes.drain()
            raise Fault(Party.SANDBOX, f"slirp4netns could not start: {said.text().strip()}")
        return child
    finally:
        notice.close()
        pipes.drain()


async def listening_socket(keeper: Keeper, namespace: str) -> socket.socket:
    """A socket belongs to the namespace that it was made in, whichever process holds it."""
    ours, theirs = socket.socketpair()
    with ours, theirs:
        await keeper.call(linux.listen_in, namespace, descriptors=[theirs.fileno()])
        _, [descriptor], _, _ = socket.recv_fds(ours, 1, 1)
    os.set_inheritable(descriptor, False)
    return socket.socket(fileno=descriptor)
