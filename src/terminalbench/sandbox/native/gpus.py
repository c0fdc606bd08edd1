"""This shares out the machine's GPUs, so that no two of our trials use one at once."""

import asyncio
import hashlib
import os
import re
import subprocess
import weakref
from collections.abc import AsyncIterator, Sequence
from contextlib import ExitStack, asynccontextmanager
from contextvars import ContextVar
from functools import cached_property
from itertools import pairwise

from terminalbench.core.aio import try_lock
from terminalbench.core.errors import Fault, Party, UsageError
from terminalbench.core.paths import cache_dir
from terminalbench.sandbox.native import cdi
from terminalbench.sandbox.native.cdi import NO_EDITS, Edits, Gpu
from terminalbench.sandbox.protocol import Unsupported
from terminalbench.sandbox.requirements import ANY_GPU_FIX
from terminalbench.tasks.task import Environment

_BETWEEN_LOOKS = 0.05
_LIST_MODELS = ("nvidia-smi", "--query-gpu=index,uuid,name", "--format=csv,noheader")

_reserved: ContextVar[tuple[Gpu, ...]] = ContextVar("reserved", default=())
"""All of a trial's sandboxes use these, so that its verifier never waits for its agent's."""
_by_loop: "weakref.WeakValueDictionary[object, Gpus]" = weakref.WeakValueDictionary()


class Gpus:
    """These are the GPUs that CDI files describe, and that `CUDA_VISIBLE_DEVICES` lets us use."""

    def __init__(self) -> None:
        self._queue = asyncio.Lock()

    @staticmethod
    def shared() -> "Gpus":
        """One for all the runs that take turns on this event loop."""
        return _by_loop.setdefault(asyncio.get_running_loop(), Gpus())

    def refusal(self, wanted: Sequence[Environment]) -> Unsupported | None:
        """Why a trial with those sandboxes cannot have its GPUs, with the fix."""
        if not (count := max(one.gpus for one in wanted)):
            return None
        setting, places = f"gpus = {count}", " or ".join(map(str, cdi.folders()))
        try:
            cdi.edits_for(usable := self._usable())
        except UsageError as error:
            return Unsupported(setting, str(error))
        if not self._described:
            fix = "`nvidia-ctk cdi generate` writes one"
            return Unsupported(setting, f"no CDI file in {places} describes a GPU; {fix}")
        if count > len(usable):
            few = f"this run can use only {len(usable)}, by {places} and CUDA_VISIBLE_DEVICES"
            return Unsupported(setting, few)
        if count > len(self._fitting(wanted)):
            types = [*dict.fromkeys(name for one in wanted for name in one.gpu_types)]
            found = (
                self._models.get(gpu.name, "one that nvidia-smi does not name") for gpu in usable
            )
            cause = f"it needs {count}, and this run has {', '.join(found)}; {ANY_GPU_FIX}"
            return Unsupported(f"gpu_types = {types}", cause)
        return None

    @asynccontextmanager
    async def reserve(self, wanted: Sequence[Environment]) -> AsyncIterator[None]:
        """The locks are files, so other processes with the same cache respect them too."""
        self._require(wanted)
        count = max(one.gpus for one in wanted)
        with ExitStack() as locks:
            async with self._queue:  # In turn, or a trial that needs several could wait for ever.
                while len(taken := _lock_some(self._fitting(wanted), count, locks)) < count:
                    locks.close()
                    await asyncio.sleep(_BETWEEN_LOOKS)
            token = _reserved.set(taken)
            try:
                yield
            finally:
                _reserved.reset(token)

    def edits(self, environment: Environment) -> Edits:
        """For a sandbox. Only a person's shell starts one outside any reservation."""
        if not environment.gpus:
            return NO_EDITS
        self._require([environment])
        return cdi.edits_for((_reserved.get() or self._fitting([environment]))[: environment.gpus])

    @cached_property
    def _described(self) -> list[Gpu]:
        return cdi.find_gpus()

    @cached_property
    def _models(self) -> dict[str, str]:
        """Each GPU's, by its number and by its UUID. A CDI file does not tell them."""
        try:
            said = subprocess.run(_LIST_MODELS, capture_output=True, text=True, timeout=60).stdout
        except (OSError, subprocess.TimeoutExpired):
            return {}
        rows = re.findall(r"(?m)^(\d+), (\S+), (.+)$", said)
        return {name: model for *names, model in rows for name in names}

    def _usable(self) -> list[Gpu]:
        # Read each time, since Ray sets it for each trial.
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        names = None if visible is None else [name.strip() for name in visible.split(",")]
        return [gpu for gpu in self._described if names is None or gpu.name in names]

    def _fitting(self, wanted: Sequence[Environment]) -> list[Gpu]:
        lists = [one.gpu_types for one in wanted if one.gpu_types]
        return [
            gpu
            for gpu in self._usable()
            if all(any(_is_of(t, self._models.get(gpu.name, "")) for t in some) for some in lists)
        ]

    def _require(self, wanted: Sequence[Environment]) -> None:
        if refusal := self.refusal(wanted):
            raise Fault(Party.SANDBOX, f"The task has {refusal.setting}, but {refusal.reason}.")


def _lock_some(gpus: Sequence[Gpu], count: int, locks: ExitStack) -> tuple[Gpu, ...]:
    """Up to `count` that nobody holds."""
    taken: list[Gpu] = []
    for gpu in gpus:
        name = hashlib.sha256(repr((os.uname().nodename, gpu.file, gpu.name)).encode()).hexdigest()
        if len(taken) < count and (lock := try_lock(cache_dir() / "gpus" / name[:16])) is not None:
            locks.callback(os.close, lock)
            taken.append(gpu)
    return tuple(taken)


def _is_of(kind: str, model: str) -> bool:
    """`A100-80GB` is in `NVIDIA A100-SXM4-80GB`, and `RTX4090` in `RTX 4090`, but `A10` is not."""
    wanted, words = (re.findall(r"[a-z0-9]+", text.lower()) for text in (kind, model))
    return bool(wanted) and set(wanted) <= {*words, *map("".join, pairwise(words))}
