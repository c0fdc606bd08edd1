"""The supervisor starts buildah inside a build's network, and measures what it writes.

Buildah itself fetches the source of an ADD, so it is held to the same policy as a RUN step.
"""

import os
import re
import socket
from collections.abc import Mapping, Sequence
from contextlib import suppress

from terminalbench.sandbox.launch import HOSTNAME
from terminalbench.sandbox.native import children, linux
from terminalbench.sandbox.native.children import Child
from terminalbench.sandbox.network import netlink
from terminalbench.sandbox.system_files import network_files
from terminalbench.sandbox.usage import FIND_FORMAT, DiskUsage

_WORKING_CONTAINER = re.compile(rb"/overlay/([0-9a-f]{64})/merged ")


def spawn(
    network: str, scratch: str, argv: Sequence[str], env: Mapping[str, str], *stdio: int
) -> Child:
    """The calling thread stays in the child's namespaces, so it must be one that then ends."""
    linux.enter_network(network)
    linux.unshare(linux.CLONE_NEWNS | linux.CLONE_NEWUTS)
    socket.sethostname(HOSTNAME)
    for path, text in network_files(HOSTNAME, [], [netlink.NAMESERVER]).items():
        with open(ours := f"{scratch}/{os.path.basename(path)}", "w") as file:
            file.write(text)
        with suppress(FileNotFoundError):
            linux.bind(ours, path)
    return children.spawn(argv, env, *stdio)


def stored_bytes(buildah: Child, storage: str, scratch: str, find: Sequence[str]) -> int:
    """Its mounts are its own, so they tell which of the store's layers it is writing."""
    with open(f"/proc/{buildah.pid}/mountinfo", "rb") as mounts:
        layers = {name.decode() for name in _WORKING_CONTAINER.findall(mounts.read())}
    folders, usage = [f"{storage}/overlay/{name}/diff" for name in layers], DiskUsage()
    children.stream([*find, scratch, *folders, "-xdev", "-printf", FIND_FORMAT], usage)
    return usage.bytes
