"""Real trials on the native sandbox."""

import asyncio
import functools
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from pathlib import Path

import terminalbench
from support.programs import missing
from terminalbench.core.errors import UsageError
from terminalbench.sandbox.native.backend import NativeBackend
from terminalbench.sandbox.protocol import BackendContext
from terminalbench.tasks.load import load_task
from terminalbench.trial.trial import AgentInfo, Trial

DEMO = Path(terminalbench.__file__).parent / "demo"


async def open_native():
    if sys.platform != "linux":
        missing("the native sandbox needs Linux")
    try:
        return await NativeBackend.open(BackendContext())
    except UsageError as error:
        missing(str(error))


def require_network(backend):
    """A kernel with no modules for filtering has none."""
    if backend.name == "native" and (obstacle := _network_obstacle()):
        missing(obstacle)


@functools.cache
def _network_obstacle():
    async def probe():
        backend = await open_native()
        try:
            return await backend.network_obstacle()
        finally:
            await backend.close()

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(asyncio.run, probe()).result()


@asynccontextmanager
async def open_trial(task, tmp_path, settings=None, agent=None):
    """A trial that is already reset. `task` is a path, or the id of a demo task."""
    loaded = load_task(DEMO / task if isinstance(task, str) else task)
    backend = await open_native()
    try:
        info = agent or AgentInfo("test", "0", "scripted")
        async with Trial(loaded, backend, tmp_path / "trial", info, settings) as trial:
            await trial.reset()
            yield trial
    finally:
        await backend.close()
