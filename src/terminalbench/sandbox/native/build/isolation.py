"""All of one build's commands share a private network and a control group."""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass

from terminalbench.core.aio import uninterrupted
from terminalbench.core.errors import Fault, Party
from terminalbench.sandbox.build_limits import build_limits, over_limit
from terminalbench.sandbox.images import build_failure
from terminalbench.sandbox.native import crun, network, workspace
from terminalbench.sandbox.native.cgroups import Group, remove_groups
from terminalbench.sandbox.native.identity import ONE_USER_FIX
from terminalbench.sandbox.native.network_handle import NetworkHandle
from terminalbench.sandbox.native.sandbox import Shared
from terminalbench.sandbox.network.builds import advice
from terminalbench.sandbox.storage import StorageGuard
from terminalbench.tasks.network import NetworkPolicy


@dataclass(frozen=True)
class Isolation:
    """A command of a build joins this network and this group, and the guard watches its files."""

    network: str
    """The namespace's path, as the supervisor sees it."""
    group: Group
    guard: StorageGuard

    def refuse_kills(self) -> None:
        """A step may outlive a process that was killed for memory, but its files are then wrong."""
        if not self.group.oom_kills():
            return
        if self.group.reached_memory_limit():
            raise build_failure(over_limit(self.group.limits, "memory"))
        raise Fault(Party.SANDBOX, "The machine ran out of memory during the image's build.")


@asynccontextmanager
async def isolated(
    shared: Shared, policy: NetworkPolicy, obstacle: str | None
) -> AsyncIterator[Isolation]:
    """`obstacle` is why it can have no network. A failure within gets its likely causes added."""
    supervisor, machine = shared.supervisor, shared.machine
    name = f"{workspace.prefix(str(supervisor.directory))}build-{os.urandom(6).hex()}"
    machine_mb = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") >> 20
    group = Group(machine.cgroups, name, build_limits(machine.cgroups.parents, machine_mb))
    handle = NetworkHandle(supervisor, shared.uplink, name)
    made = asyncio.gather(
        supervisor.call(network.make_namespace),
        supervisor.call(group.make),
        supervisor.call(crun.make_read_only, str(machine.crun)),
    )

    async def close() -> None:
        with suppress(Fault, OSError):  # What this leaves goes with the supervisor.
            await handle.close()
            await supervisor.call(os.close, (await made)[0])
            await supervisor.call(remove_groups, machine.cgroups.folders(), [name])

    try:
        namespace = f"/proc/1/fd/{(await uninterrupted(made))[0]}"
        if not obstacle:
            await uninterrupted(handle.set_policy(namespace, policy))
        yield Isolation(namespace, group, shared.guard)
    except Fault as fault:
        if fault.party is not Party.TASK:
            raise
        why = f"\nIt had no network, because {obstacle}." if obstacle else ""
        why += advice([*await handle.refusals()])
        why += f"\n{over_limit(group.limits, 'processes')}" * group.reached_process_limit()
        why += f"\nFor users other than root, {ONE_USER_FIX}." * machine.identity.one_user
        raise Fault(fault.party, fault.message + why, stops_run=fault.stops_run) from None
    finally:
        await uninterrupted(close())
