"""This shares out the machine's GPUs, so that no two of our trials use one at once."""

import asyncio
import os
import weakref
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from contextvars import ContextVar
from functools import cached_property

from terminalbench.core.errors import Fault, Party, UsageError
from terminalbench.sandbox.native import cdi
from terminalbench.sandbox.native.cdi import NO_EDITS, Edits, Gpu

_reserved: ContextVar[tuple[Gpu, ...]] = ContextVar("reserved", default=())
"""All of a trial's sandboxes use these, so that its verifier never waits for its agent's."""
_by_loop: "weakref.WeakValueDictionary[object, Gpus]" = weakref.WeakValueDictionary()


class Gpus:
    """These are the GPUs that CDI files describe, and that `CUDA_VISIBLE_DEVICES` lets us use."""

    def __init__(self) -> None:
        self._taken: set[str] = set()
        self._freed = asyncio.Event()
        self._queue = asyncio.Lock()
        self._uses: Counter[str] = Counter()

    @staticmethod
    def shared() -> "Gpus":
        """One for all the runs that take turns on this event loop."""
        return _by_loop.setdefault(asyncio.get_running_loop(), Gpus())

    def obstacle(self, count: int) -> str | None:
        """Why no sandbox can have that many, with the fix."""
        try:
            cdi.edits_for(usable := self._usable())
        except UsageError as error:
            return str(error)
        if count <= len(usable):
            return None
        places = " or ".join(map(str, cdi.folders()))
        if not self._described:
            return f"no CDI file in {places} describes a GPU; `nvidia-ctk cdi generate` writes one"
        return f"this run can use only {len(usable)}, by {places} and CUDA_VISIBLE_DEVICES"

    @asynccontextmanager
    async def reserve(self, count: int) -> AsyncIterator[None]:
        self._require(count)
        async with self._queue:  # In turn, or a trial that needs several could wait for ever.
            while len(free := [g for g in self._usable() if g.name not in self._taken]) < count:
                self._freed.clear()
                await self._freed.wait()
        self._taken |= (names := {gpu.name for gpu in free[:count]})
        token = _reserved.set(tuple(free[:count]))
        try:
            yield
        finally:
            _reserved.reset(token)
            self._taken -= names
            self._freed.set()

    def edits(self, count: int) -> Edits:
        """For a sandbox. Outside any reservation, sandboxes get the GPUs in turn."""
        if not count:
            return NO_EDITS
        self._require(count)
        chosen = _reserved.get() or sorted(self._usable(), key=lambda gpu: self._uses[gpu.name])
        self._uses.update(gpu.name for gpu in chosen[:count])
        return cdi.edits_for(chosen[:count])

    @cached_property
    def _described(self) -> list[Gpu]:
        return cdi.find_gpus()

    def _usable(self) -> list[Gpu]:
        # Read each time, since Ray sets it for each trial.
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        names = None if visible is None else [name.strip() for name in visible.split(",")]
        return [gpu for gpu in self._described if names is None or gpu.name in names]

    def _require(self, count: int) -> None:
        if obstacle := self.obstacle(count):
            raise Fault(Party.SANDBOX, f"The task needs {count} GPUs, but {obstacle}.")
