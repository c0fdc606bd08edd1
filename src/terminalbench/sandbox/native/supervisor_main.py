"""The supervisor is a child of the harness that owns all of its sandboxes.

It is the first process of a PID namespace and has a mount namespace of its own, so when it ends
the kernel ends every sandbox and drops every mount. It ends when its socket closes, however the
harness went. For an ordinary user it is also root in a user namespace.

Its parent stays outside, to remove what is then left on disk. Only light modules are imported.
"""

import _thread
import gc
import importlib
import os
import queue
import signal
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from terminalbench.core.dataclass_cache import cache_dataclasses
from terminalbench.sandbox.native import children, linux, wire, workspace

_BESIDE_VERSION_1 = "/sys/fs/cgroup/unified"
_NEEDED_SOON = ("terminalbench.sandbox.native.rootfs", "terminalbench.sandbox.native.crun")


def main(descriptor: int, directory: str, id_maps: list[list[str]]) -> None:
    """`id_maps` are the `newuidmap` and `newgidmap` commands, without a process id, if any."""
    os.set_inheritable(descriptor, False)
    os.umask(0o022)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # A caller that ignores it would hide every exit.
    gc.set_threshold(20_000)
    channel = socket.socket(fileno=descriptor)
    try:
        if os.geteuid():
            _become_root(id_maps)
        lock = workspace.create(directory)
        # Only a child enters the namespace, and one that is dead admits no more: so the child
        # that makes it cannot be the process that later needs `rm`.
        if (maker := os.fork()) == 0:
            os.close(lock)
            _run_supervisor(channel, directory)
    except OSError as error:
        wire.send(channel, (0, error, None))
        return
    channel.close()
    os.waitpid(maker, 0)
    workspace.remove(directory)
    os._exit(0)


def _become_root(id_maps: list[list[str]]) -> None:
    uid, gid, pid = os.geteuid(), os.getegid(), os.getpid()
    if not id_maps:
        linux.unshare(linux.CLONE_NEWUSER)
        for name, text in (
            ("setgroups", "deny"),
            ("uid_map", f"0 {uid} 1"),
            ("gid_map", f"0 {gid} 1"),
        ):
            with open(f"/proc/self/{name}", "w") as file:
                file.write(text)
        return
    waits, signals = os.pipe()
    if (mapper := os.fork()) == 0:  # The maps must be written from outside.
        os.close(signals)
        os.read(waits, 1)
        os._exit(any(os.spawnv(os.P_WAIT, tool, [tool, str(pid), *ids]) for tool, *ids in id_maps))
    try:
        linux.unshare(linux.CLONE_NEWUSER)
    finally:
        os.close(signals)
        os.close(waits)
    if os.waitpid(mapper, 0)[1]:
        raise OSError("newuidmap or newgidmap refused the ranges in /etc/subuid and /etc/subgid")


def _run_supervisor(channel: socket.socket, directory: str) -> None:
    try:
        linux.signal_on_parent_death(signal.SIGKILL)
        linux.unshare(linux.CLONE_NEWPID)
        if supervisor := os.fork():
            channel.close()
            os.waitpid(supervisor, 0)  # Returns once every process of the namespace is gone.
            return
        linux.signal_on_parent_death(signal.SIGKILL)
        linux.unshare(linux.CLONE_NEWNS)
        linux.mount("", "/", linux.MS_REC | linux.MS_SLAVE)
        linux.mount("proc", "/proc", linux.MS_NOSUID | linux.MS_NODEV | linux.MS_NOEXEC)
        if os.path.exists(f"{_BESIDE_VERSION_1}/cgroup.controllers"):
            # crun refuses to see both versions. This is our own namespace, not the machine's.
            linux.mount("tmpfs", _BESIDE_VERSION_1)
        os.chdir(directory)
        cache_dataclasses(Path(directory).parents[1])
        for name in _NEEDED_SOON:
            importlib.import_module(name)
        wire.send(channel, (0, None, None))
        _serve(channel)
    except OSError as error:
        with suppress(OSError):
            wire.send(channel, (0, error, None))
    finally:
        os._exit(0)


def _prepare_network() -> None:
    """Most tasks have a network, and the harness is still starting on another core."""
    from terminalbench.sandbox.native import network

    network.prepare()


def _serve(channel: socket.socket) -> None:
    replies: queue.SimpleQueue[object] = queue.SimpleQueue()

    def reply(number: int, error: Exception | None, value: object) -> None:
        replies.put((number, error, value))

    def send_replies() -> None:
        """This has its own thread: the harness reads no reply while it waits for us to read."""
        with suppress(OSError):
            while True:
                wire.send(channel, replies.get())

    def answer(number: int, steps: list[Callable[[], Any]], descriptors: list[int]) -> None:
        try:
            value, error = [step() for step in steps][-1], None
        except Exception as caught:
            value, error = None, caught
        for descriptor in descriptors:
            os.close(descriptor)
        reply(number, error, value)

    threading.Thread(target=send_replies, daemon=True).start()
    children.start_reaping()
    threading.Thread(target=_prepare_network, daemon=True).start()
    with suppress(EOFError, ConnectionError):
        while True:
            (number, earlier, function, args), descriptors = wire.receive(channel)
            if function is children.wait:  # Most sandboxes only wait, which needs no thread.
                children.on_exit(args[0], partial(reply, number, None))
                continue
            steps = [*earlier, partial(function, *args, *descriptors)]
            # A new one, as a step may move it to another namespace. `Thread` would wait for it.
            _thread.start_new_thread(answer, (number, steps, descriptors))
