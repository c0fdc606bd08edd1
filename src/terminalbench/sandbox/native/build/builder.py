"""The builder carries out a plan's steps, and makes each layer once for all who need it.

A layer ends with each RUN, since only a command is worth not repeating. Its record is named by a
digest of its steps and of the layers below, and is written last: a folder without one is not used.
"""

import asyncio
import hashlib
import itertools
import json
import os
import re
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from weakref import WeakValueDictionary

from terminalbench.core.aio import locked, uninterrupted
from terminalbench.core.errors import Fault, Party
from terminalbench.core.publish import publish
from terminalbench.sandbox.build_limits import RunningBuild, over_limit
from terminalbench.sandbox.commands import BoundedOutput
from terminalbench.sandbox.image_names import BUILD_RULES
from terminalbench.sandbox.images import build_failure
from terminalbench.sandbox.launch import HOSTNAME
from terminalbench.sandbox.native import children, crun, oci, rootfs, workspace
from terminalbench.sandbox.native.build import copying
from terminalbench.sandbox.native.build.draft import Draft, Layer, StepError, remove_store
from terminalbench.sandbox.native.build.isolation import Isolation
from terminalbench.sandbox.native.build.steps import Copy, FileSystem, Layers, Run, Step
from terminalbench.sandbox.native.cdi import NO_EDITS
from terminalbench.sandbox.native.image import Image
from terminalbench.sandbox.native.supervisor import Supervisor
from terminalbench.sandbox.network import netlink
from terminalbench.sandbox.pipes import Pipes
from terminalbench.sandbox.system_files import system_files
from terminalbench.tasks.tree import Tree

_LINES_SHOWN = 20
_LONGEST_STEP_SHOWN = 300

_Isolated = Callable[[], Awaitable[Isolation]]
"""Gives the build's network and control group, which are made when first needed."""


class Builder:
    """This makes layers in the folder `store`, which other processes may be doing too."""

    def __init__(
        self, supervisor: Callable[[], Awaitable[Supervisor]], machine: oci.NativeHost, store: Path
    ) -> None:
        self._supervisor, self._machine, self._store = supervisor, machine, store
        self._numbers = itertools.count(1)
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def build(
        self, files: FileSystem, isolation: AbstractAsyncContextManager[Isolation]
    ) -> list[Layer]:
        """The layers above the base, topmost first."""
        async with AsyncExitStack() as stack:
            opened: list[Isolation] = []

            async def isolated() -> Isolation:
                if not opened:
                    opened.append(await stack.enter_async_context(isolation))
                return opened[0]

            try:
                return await self._layers(files, isolated, {})
            except OSError as error:
                what = "The image could not be built"
                raise Fault.from_os_error(Party.SANDBOX, what, error) from None

    async def remove_layers(self) -> None:
        """The records go first, so that none names a layer that is half removed."""
        for record in self._store.glob("*.json"):
            record.unlink()
        await (await self._supervisor()).call(remove_store, str(self._store))

    async def _layers(
        self, files: FileSystem, isolated: _Isolated, sources: dict[int, FileSystem]
    ) -> list[Layer]:
        """`sources` has each stage that was copied from, once built, by the `id` of its plan."""

        async def with_built_source(step: Step) -> Step:
            if not (isinstance(step, Copy) and isinstance(stage := step.source, FileSystem)):
                return step
            if id(stage) not in sources:
                above = await self._layers(stage, isolated, sources)
                sources[id(stage)] = FileSystem(self._stacked(above, stage.base))
            return replace(step, source=sources[id(stage)])

        made: list[Layer] = []
        for group in _grouped(files.steps):
            steps = [await with_built_source(step) for step in group]
            made[:0] = await self._layer(self._stacked(made, files.base), steps, isolated)
        return made

    async def _layer(
        self, below: Layers, steps: Sequence[Step], isolated: _Isolated
    ) -> list[Layer]:
        """One, or none if the steps change nothing."""
        key = await asyncio.to_thread(self._key, below, steps)
        record = self._store / f"{key}.json"
        if (found := self._recorded(record)) is not None:
            return found
        # The lock on the file is polled, so our own builds take turns before they ask for it.
        async with self._turns.setdefault(key, asyncio.Lock()), locked(record.with_suffix(".lock")):
            if (found := self._recorded(record)) is None:
                found = await self._make(below, steps, await isolated())
                publish(record, json.dumps(found))
            return found

    async def _make(
        self, below: Layers, steps: Sequence[Step], isolation: Isolation
    ) -> list[Layer]:
        supervisor, machine = await self._supervisor(), self._machine
        name = f"{workspace.prefix(str(supervisor.directory))}build{next(self._numbers)}"
        limits = isolation.group.limits
        room = copying.Room((limits.storage_mb or 0) * 2**20, over_limit(limits, "storage"))
        draft = Draft(str(supervisor.directory / name), machine.identity.rootless)
        running = RunningBuild(limits, partial(supervisor.call, draft.stored_bytes, machine.find))
        try:
            await uninterrupted(supervisor.call(draft.mount, below))
            async with running.guarded_by(isolation.guard):
                for step in steps:
                    try:
                        if isinstance(step, Run):
                            await self._run(supervisor, draft, step, isolation)
                        else:
                            await uninterrupted(supervisor.call(draft.apply, step, room))
                    except StepError as error:
                        line = " ".join(step.line.split())[:_LONGEST_STEP_SHOWN]
                        raise build_failure(f"{line}\n{error}") from None
            given = (str(self._store), machine.find)
            layer = await uninterrupted(supervisor.call(draft.commit, *given))
            return [layer] if layer else []
        finally:
            # The next step need not wait. What this leaves goes with the supervisor.
            supervisor.call(rootfs.remove, draft.directory, [], [name])

    async def _run(
        self, supervisor: Supervisor, draft: Draft, step: Run, isolation: Isolation
    ) -> None:
        """The command is its container's first process, so all that it started ends with it."""
        machine, directory, group = self._machine, Path(draft.directory), isolation.group
        given = system_files(HOSTNAME, [], {}, [netlink.NAMESERVER])
        user, workdir, mounts = await uninterrupted(supervisor.call(draft.prepare, step, given))
        if machine.identity.one_user and (user.uid or user.gid):
            raise StepError(f"it cannot run as {step.user!r}")
        process = oci.process(machine, step.argv, workdir, user, step.env)
        config = oci.container(
            *(machine, Image("", (), {}), directory, process, group, mounts),
            read_only={},
            hostname=HOSTNAME,
            gpus=NO_EDITS,
            network=isolation.network,
        )
        runtime = group.joined([str(machine.crun), *crun.options(str(supervisor.directory))])
        start = partial(supervisor.call, draft.start, runtime, config, "devices" in group.folders)
        pipes = Pipes(output := BoundedOutput(2**16), None)
        code = await supervisor.run(start, pipes, partial(supervisor.call, children.end))
        isolation.refuse_kills()
        said = "\n".join(output.text().strip().splitlines()[-_LINES_SHOWN:])
        # crun has one exit code for every failure, and only these two would come again.
        if code is None and not re.search("executable|chdir", said):
            raise Fault(Party.SANDBOX, f"A step of the image's build did not start: {said}")
        if code != 0:
            raise StepError(f"{said}\nIt exited with code {code}.".strip() if code else said)

    def _key(self, below: Layers, steps: Sequence[Step]) -> str:
        """Each layer's folder has a random name, so none is ever put on a rebuilt one's files."""

        def described(source: Tree | FileSystem) -> object:
            if isinstance(source, Tree):
                return source.digest, [entry.mode for entry in source.entries]
            return [os.path.basename(layer) for layer in source.base]

        inputs = [BUILD_RULES, FileSystem(below), *(vars(step) | {"line": ""} for step in steps)]
        return hashlib.sha256(json.dumps(inputs, default=described).encode()).hexdigest()

    def _recorded(self, record: Path) -> list[Layer] | None:
        with suppress(OSError, ValueError, TypeError):
            layers = [Layer(*fields) for fields in json.loads(record.read_text())]
            return layers if all(map(os.path.isdir, self._stacked(layers, ()))) else None
        return None

    def _stacked(self, layers: Sequence[Layer], base: Layers) -> Layers:
        return (*(str(self._store / layer.name) for layer in layers), *base)


def _grouped(steps: Sequence[Step]) -> Iterator[Sequence[Step]]:
    start = 0
    for end, step in enumerate(steps, 1):
        if isinstance(step, Run) or end == len(steps):
            yield steps[start:end]
            start = end
