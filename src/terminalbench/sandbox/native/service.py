"""This runs one service of a Compose project in a native sandbox, and says when it is ready."""

import asyncio
import itertools
import posixpath
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from terminalbench.core import timers
from terminalbench.core.aio import uninterrupted
from terminalbench.core.errors import Fault, Party
from terminalbench.sandbox.clock import Clock
from terminalbench.sandbox.commands import run, settle_service
from terminalbench.sandbox.native import rootfs
from terminalbench.sandbox.native.cdi import NO_EDITS, Edits
from terminalbench.sandbox.native.image import Image
from terminalbench.sandbox.native.sandbox import NativeSandbox, Shared
from terminalbench.sandbox.network import netlink
from terminalbench.sandbox.protocol import Command, Download
from terminalbench.sandbox.system_files import system_files
from terminalbench.sandbox.toolkit import TOOLS
from terminalbench.tasks.compose.file import is_trial_logs
from terminalbench.tasks.task import Healthcheck, Service
from terminalbench.tasks.tree import Tree

_FIRST_PAUSE = 0.05
_LONGEST_CHECK_PAUSE = 1
_FIRST_RESTART_PAUSE, _LONGEST_RESTART_PAUSE = 0.1, 60  # Docker's.


class ServiceSandbox(NativeSandbox):
    """This is a native sandbox on its project's networks, with its project's volumes."""

    def __init__(
        self,
        shared: Shared,
        name: str,
        image: Image,
        service: Service,
        bundle: Path | None = None,
        gpus: Edits = NO_EDITS,
    ) -> None:
        super().__init__(shared, name, image, service.environment, bundle, gpus)
        self.service = service
        self._volumes: dict[str, str] = {}

    @property
    def healthcheck(self) -> Healthcheck | None:
        check = self.service.environment.healthcheck or _image_healthcheck(self._image.config)
        return check if check and check.argv else None

    async def join(self, namespace: str, volumes: dict[str, str]) -> None:
        """`volumes` has the folder of each volume so far. New ones count as this one's storage."""
        self._joins, call = namespace, self._supervisor.call
        for number, (path, volume) in enumerate(self.service.volumes.items()):
            if volume.name not in volumes:
                volumes[volume.name] = f"{self._directory}/volume{number}"
                mode = 0o777 if is_trial_logs(volume.name) else 0o755
                await call(rootfs.make_volume, volumes[volume.name], volume.files or Tree(), mode)
            source = volumes[volume.name]
            if volume.files is None:
                await call(rootfs.fill_volume, source, self._root, path)
            if volume.inner_path != ".":
                part = f"{self._directory}/part{number}"
                await call(rootfs.mount_part, source, volume.inner_path, part)
                source = part
            (self._read_only if volume.read_only else self._folders)[path] = source
            self._volumes[path] = source

    async def run_entrypoint(self) -> None:
        await self._begin_entrypoint(await self._run(TOOLS.script("init", *self._launch.service)))

    async def health_problem(self) -> str | None:
        """It waits as long as Docker would, but looks more often."""
        if not (check := self.healthcheck):
            return "has no health check"
        # This clock leaves out the time for which neighbours kept the service from its CPU.
        clock = Clock(self, check.start_period + check.retries * check.interval)
        pause = _FIRST_PAUSE
        try:
            for tries in itertools.count(1):
                began = timers.running_time()
                result = await run(self, Command(check.argv), timeout=check.timeout, limit=2**12)
                took = timers.running_time() - began
                if not result.exit_code:
                    return None
                if tries <= check.retries:  # Docker counts an interval from the end of a check.
                    clock.leave_out(took)
                elif clock.expired:
                    break
                # A costly check must leave the service time to start.
                await asyncio.sleep(min(max(pause, took), check.interval))
                pause = min(pause * 1.5, _LONGEST_CHECK_PAUSE)
        finally:
            clock.stop()
        return f"is unhealthy: {result.output[-500:].strip()}".removesuffix(": ")

    async def stop(self) -> None:
        """End its processes, and keep its files."""
        if self._init:
            await self._end(self._init)

    def _system_files(self) -> Tree:
        addresses = [one.address.partition("/")[0] for one in self.service.attachments]
        hosts, servers = self._environment.extra_hosts, [netlink.SERVICE_NAMESERVER]
        return system_files(self._launch.hostname, addresses, hosts, servers)


class OtherService(ServiceSandbox):
    """This is a service beside the agent's. Its own program is its first process, as in Docker."""

    _pinned: Sequence[str] = ()
    _restarting: asyncio.Task[int] | None = None

    def __init__(self, shared: Shared, name: str, image: Image, service: Service) -> None:
        named = replace(service.environment, hostname=service.environment.hostname or service.name)
        super().__init__(shared, name, image, replace(service, environment=named))

    @property
    def last_output(self) -> str:
        return self._said.text()[-2000:].strip()

    @property
    def has_exited(self) -> bool:
        return bool(self._restarting and self._restarting.done())

    async def run_entrypoint(self) -> None:
        await self._run_once()
        self._restarting = asyncio.create_task(self._keep_running())

    async def exit_code(self) -> int:
        assert self._restarting
        return await asyncio.shield(self._restarting)

    async def health_problem(self) -> str | None:
        while True:
            ended = self._ended
            try:
                return await super().health_problem()
            except Fault:  # It has ended.
                while self._ended is ended and not self.has_exited:
                    await asyncio.sleep(_FIRST_PAUSE)
                if self.has_exited:
                    return f"exited with code {await self.exit_code()}"

    async def settle(self) -> None:
        if self._launch.service:
            with suppress(Fault):  # It has ended.
                await settle_service(self)

    async def download(self, path: str, limit: int, service: str | None = None) -> Download | None:
        """Its files stay after it has exited."""
        with suppress(Fault):
            await self._check()
            return await super().download(path, limit)
        path = posixpath.normpath(posixpath.join(self.facts.workdir, path))
        around = [target for target in self._volumes if f"{path}/".startswith(f"{target}/")]
        target = max(around, key=len, default="")
        root = self._volumes.get(target, f"{self._directory}/root")
        with suppress(OSError):
            return await self._supervisor.call(
                rootfs.download, root, path[len(target) :] or "/", limit
            )
        return None

    async def stop(self) -> None:
        if self._restarting:
            self._restarting.cancel()
            await asyncio.gather(self._restarting, return_exceptions=True)
        await super().stop()

    async def _tear_down(self) -> None:
        with suppress(Fault):
            await self.stop()
        await super()._tear_down()

    async def _run_once(self) -> None:
        if not self._launch.service:
            await super().run_entrypoint()
            return
        try:
            pipes = await self._run(self._launch.service)
        except Fault as fault:
            # crun has one exit code for every failure, and these would come again.
            is_own = fault.party is Party.TASK or "executable file" in fault.message
            message = f"The service {self.service.name} did not start. {fault.message}"
            raise Fault(Party.TASK if is_own else fault.party, message) from None
        if not self.service.has_input:
            pipes.close_input()

    async def _keep_running(self) -> int:
        """Gives the exit code once it is not to be started again."""
        service, pause, restarts = self.service, _FIRST_RESTART_PAUSE, 0
        while True:
            code = await asyncio.shield(self._ended)
            self._root = f"{self._directory}/root"
            is_wanted = service.restart == "always" or (service.restart == "on-failure" and code)
            if not is_wanted or restarts == service.max_restarts:
                return code
            await asyncio.sleep(pause)
            pause, restarts = min(2 * pause, _LONGEST_RESTART_PAUSE), restarts + 1
            try:
                await uninterrupted(self._run_once())
            except Fault:
                return code


def _image_healthcheck(config: Mapping[str, Any]) -> Healthcheck | None:
    check = config.get("Healthcheck") or {}
    kind, *words = check.get("Test") or ["NONE"]
    if kind == "NONE":
        return None

    def seconds(key: str, usual: float) -> float:
        return float(check.get(key, 0) / 1e9 or usual)

    return Healthcheck(
        argv=tuple(words) if kind == "CMD" else ("sh", "-c", *words),
        interval=seconds("Interval", 30),
        timeout=seconds("Timeout", 30),
        start_period=seconds("StartPeriod", 0),
        retries=check.get("Retries") or 3,
    )
