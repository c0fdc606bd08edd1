"""Real trials on the native sandbox."""

import sys
from contextlib import asynccontextmanager
from pathlib import Path

import terminalbench
from support.programs import missing
from terminalbench.errors import UsageError
from terminalbench.sandbox.native import network
from terminalbench.sandbox.native.backend import NativeBackend
from terminalbench.tasks.load import load_task
from terminalbench.trial.trial import AgentInfo, Trial

DEMO = Path(terminalbench.__file__).parent / "demo"


async def open_native():
    if sys.platform != "linux":
        missing("the native sandbox needs Linux")
    try:
        return await NativeBackend.open()
    except UsageError as error:
        missing(str(error))


def require_network(backend):
    if backend.name == "native" and (obstacle := network.obstacle()):
        missing(obstacle)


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
