"""A task sees the same machine on the native sandbox as on Docker, but for what `MEANT` lists.

probe.pl does the looking. test_builds.py holds both back ends to BuildKit's own results.
"""

import asyncio
import io
import re
import tarfile
from pathlib import Path

import pytest

from support.images import BASE
from support.trials import require_network
from terminalbench.sandbox.commands import BoundedOutput, run
from terminalbench.sandbox.protocol import Command
from terminalbench.tasks.network import NO_NETWORK, PUBLIC
from terminalbench.tasks.task import Build, Environment, Resources
from terminalbench.tasks.tree import Entry, Tree

pytestmark = [pytest.mark.slow, pytest.mark.other_users]

MEANT = (
    # Natively these are plain files, so `sed -i` works on them too.
    r"mount /etc/(hostname|hosts|resolv\.conf)",
    # Each back end keeps our own folders, and volumes, on the file system that it has.
    r"mount /(\.tb|tests|logs|logs/verifier|app/volume)",
    # Each runtime covers hidden paths in its own way. We also hide the first process's memory.
    r"mount /(proc/(?!bus|fs|irq|sys).*|sys/(firmware|devices/.*))",
    # Natively a task sees only the groups that limit it, and in a namespace of its own.
    r"mount /sys/fs/cgroup.*|control groups",
    # These are inherited from whoever started the runtime.
    r"limit (open files|processes)|priority",
    # runc leaves this link out on a kernel that has no /proc/kcore.
    r"file /dev/core",
    # Our filter lists what is denied, and so allows calls that do no harm.
    r"call unshare of nothing",
    # Natively, even root's tests hand on the capability that seals them.
    r"tests: status Cap(Inh|Amb)",
    # Our first process sets it, to the program that it starts.
    r"entrypoint: variable _",
    # Here we do as current Docker does, and the tests' daemon may be older.
    r"call io_uring|/proc/interrupts|port on ::1|setting .*/disable_ipv6",
)
MEANT_WHEN_SHARED = (
    # They lie on the container's file system, and not on the daemon's.
    r"mount /etc/(hostname|hosts|resolv\.conf)",
    # A newer daemon adds comments.
    r"text of /etc/resolv\.conf",
    # With version 1, the daemon gives a container no namespace for them.
    r"tests: control groups",
    # An older daemon turns IPv6 off in a network that it sets up.
    r"port on ::1|setting .*/disable_ipv6",
)
DOCKERFILE = f"""FROM {BASE}
USER ann
WORKDIR /app/own
COPY probe.pl .
ADD old.tar /app/added/
ENV COLOUR=blue PATH=/opt/bin:$PATH
VOLUME /app/volume
CMD perl probe.pl > /tmp/draft 2>&1; mv /tmp/draft /tmp/seen; exec sleep 100
"""
TMPFS = {
    "/scratch/plain": (),
    "/scratch/locked": ("ro",),
    "/scratch/programs": ("exec", "suid", "size=1m", "mode=1770"),
    "/home": (),
}
CAP_MKNOD = 1 << 27


def context():
    with tarfile.open(fileobj=(archive := io.BytesIO()), mode="w") as tar:
        old = tarfile.TarInfo("old")
        old.uid, old.gid, old.mode, old.mtime = 7, 8, 0o4750, 10**9
        tar.addfile(old)
    probe = Path(__file__).with_name("probe.pl")
    return Tree((Entry("old.tar", archive.getvalue()), Entry("probe.pl", probe)))


def differences(one, other, meant):
    is_meant = re.compile(rf"(\S+: )?({'|'.join(meant)})")
    return "\n".join(
        f"{name}: {one.get(name)!r} against {other.get(name)!r}"
        for name in sorted({*one, *other})
        if one.get(name) != other.get(name) and not is_meant.fullmatch(name)
    )


async def look(backend, network):
    """What each kind of process sees."""
    settings = {"tmpfs": TMPFS, "scratch": (*TMPFS,), "extra_hosts": {"db": "192.0.2.7"}}
    image, resources = Build(context(), DOCKERFILE), Resources(1, 512)
    sandbox = await backend.start(
        Environment(image, network=network, resources=resources, **settings)
    )
    waiting = Command(("sh", "-c", "until cat /tmp/seen 2>/dev/null; do sleep 0.05; done"))
    seen = {"entrypoint": (await run(sandbox, waiting, timeout=60)).output}
    for user in ("ann", "root", "7:50"):
        seen[user] = (await run(sandbox, Command(("perl", "probe.pl"), user=user))).output
    output = BoundedOutput()
    tests = await sandbox.spawn_sealed(Command(("perl", "probe.pl"), user="0"), Tree(), output)
    tests.close_input()
    await tests.wait()
    seen["tests"] = output.text()
    pairs = ((who, line.partition("\t")) for who in seen for line in seen[who].splitlines())
    return {f"{who}: {name}": value for who, (name, _, value) in pairs}


@pytest.mark.parametrize("backend", ["docker"], indirect=True)
@pytest.mark.parametrize(
    "network", [PUBLIC, pytest.param(NO_NETWORK, marks=pytest.mark.exhaustive)], ids=str
)
async def test_every_difference_is_meant(native, backend, network):
    require_network(native)
    ours, dockers = await asyncio.gather(look(native, network), look(backend, network))
    if "CAP_MKNOD" not in native.machine.capabilities:  # With control groups version 2.
        for name in filter(re.compile(r".*: status Cap").match, dockers):
            dockers[name] = f"{int(dockers[name], 16) & ~CAP_MKNOD:016x}"
    assert not (found := differences(ours, dockers, MEANT)), found
    # The probe ran to its end everywhere, so that the two do not merely fail alike.
    assert [value for name, value in ours.items() if name.endswith("call inotify")] == ["works"] * 5
    assert ours["root: programs in /scratch/plain"] == "Permission denied"
    assert ours["root: programs in /scratch/locked"] == "Read-only file system"
    assert ours["root: programs in /scratch/programs"] == ours["ann: socket ping"] == "works"


@pytest.mark.parametrize("backend", ["docker"], indirect=True)
async def test_on_docker_a_shared_sidecar_changes_nothing_else(backend):
    shared = await look(backend, PUBLIC)
    assert backend.shared_sidecars.is_possible
    backend.shared_sidecars.is_possible = False
    own = await look(backend, PUBLIC)
    assert not (found := differences(own, shared, MEANT_WHEN_SHARED)), found
