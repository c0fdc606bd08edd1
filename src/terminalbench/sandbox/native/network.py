"""A sandbox's way out: slirp4netns, which needs no privileges and changes nothing on the host."""

import asyncio
import os
from pathlib import Path

from terminalbench.errors import Fault, Party
from terminalbench.sandbox.commands import BoundedOutput
from terminalbench.sandbox.native import children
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
