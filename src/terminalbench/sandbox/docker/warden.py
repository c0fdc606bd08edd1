"""The container beside the agent's, from which our file work and the tests enter the sandbox.

It alone has the capabilities to do so. The agent's container keeps Docker's defaults, and so does
whatever anyone starts in it.
"""

import asyncio
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from terminalbench.aio import uninterrupted
from terminalbench.errors import Fault, Party
from terminalbench.sandbox.confinement import SEAL
from terminalbench.sandbox.docker.container import Container, Exec
from terminalbench.sandbox.docker.engine import Stream
from terminalbench.sandbox.docker.owner import remove_container
from terminalbench.sandbox.docker.stage import Daemon, attach, kit_mount
from terminalbench.sandbox.toolkit import TOOLS

_CAPABILITIES = ("CAP_SYS_ADMIN", "CAP_SYS_PTRACE", "CAP_SYS_CHROOT", SEAL)
# What the tests must have as the agent has it.
_SHARED = """DeviceCgroupRules DeviceRequests Devices GroupAdd Memory MemorySwap NanoCpus PidsLimit
    Privileged Ulimits UsernsMode CpusetCpus""".split()  # noqa: SIM905


class Warden:
    def __init__(self, daemon: Daemon, agent: Container, image: str) -> None:
        self._daemon, self._engine, self._agent, self._image = daemon, daemon.engine, agent, image
        self._names: list[str] = []

    async def start_clerk(self, variables: Mapping[str, str]) -> Stream:
        """In a new container: the last one ended with its clerk, if the agent killed that."""
        engine, name = self._engine, self._daemon.owner.new_name()
        config = await self._config(variables)
        self._names.append(name)
        await uninterrupted(engine.call("POST", "containers/create", config, name=name))
        stream = await attach(engine, name)
        try:
            await uninterrupted(engine.call("POST", f"containers/{name}/start"))
        except BaseException:
            stream.close()
            raise
        return stream

    async def execute_sealed(self, variables: Mapping[str, str], *user: str) -> Exec:
        """`user` is as scripts/seal.sh takes it."""
        ours = replace(self._agent, id=self._names[-1])
        return await ours.execute(TOOLS.script("enter", "relay", *user), "0", variables)

    async def remove(self) -> None:
        await asyncio.gather(*(remove_container(self._engine, name) for name in self._names))

    async def _config(self, variables: Mapping[str, str]) -> dict[str, Any]:
        daemon, beside = self._daemon, f"container:{self._agent.id}"
        theirs = (await self._engine.call("GET", f"containers/{self._agent.id}/json"))["HostConfig"]
        if theirs["PidMode"] not in ("", "private"):  # Its first process would be another's.
            raise Fault(Party.TASK, "The agent's service cannot share another's processes (`pid`).")
        return {
            "Image": self._image,
            "Entrypoint": TOOLS.script("enter", "clerk"),
            "Cmd": [],
            "WorkingDir": "/",
            "User": "0:0",
            "Env": self._agent.blanked(variables),
            "Labels": daemon.owner.labels("warden"),
            "Healthcheck": {"Test": ["NONE"]},
            **dict.fromkeys(("OpenStdin", "StdinOnce", "AttachStdin"), True),
            "HostConfig": {
                **{key: theirs[key] for key in _SHARED if theirs.get(key)},
                "AutoRemove": True,
                "Init": False,
                "LogConfig": {"Type": "none"},
                "Mounts": [kit_mount(await daemon.kit(self._image))],
                "PidMode": beside,
                "NetworkMode": beside,
                "CapAdd": [*_CAPABILITIES, *(theirs["CapAdd"] or ())],
                "SecurityOpt": daemon.security_options(warden=True),
            },
        }
