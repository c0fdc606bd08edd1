"""The containers of a build's steps get their limits here, as the daemon makes each.

Neither the daemon's build request nor Compose can limit their processes or their storage.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager, suppress
from datetime import datetime

from terminalbench.core.aio import uninterrupted
from terminalbench.sandbox.build_limits import RunningBuild, over_limit
from terminalbench.sandbox.docker.engine import Engine, EngineError
from terminalbench.sandbox.images import build_failure
from terminalbench.sandbox.protocol import Limits
from terminalbench.sandbox.storage import StorageGuard

_EVENTS = {"type": ["container"], "event": ["create", "oom"]}


@asynccontextmanager
async def limited_steps(
    engine: Engine, router: str, limits: Limits, guard: StorageGuard
) -> AsyncIterator[None]:
    """A step is known by being in the network of the container `router`."""
    steps: list[str] = []

    async def stored_bytes() -> int:
        found = await engine.find(f"containers/{steps[-1]}/json", size=True) if steps else None
        return int((found or {}).get("SizeRw") or 0)

    async def limit(container: str) -> None:
        found = await engine.call("GET", f"containers/{container}/json")
        if found["HostConfig"]["NetworkMode"] in networks:
            steps.append(container)
            memory = (limits.memory_mb or 0) * 2**20
            wanted = {"Memory": memory, "MemorySwap": memory, "PidsLimit": limits.processes}
            await engine.call("POST", f"containers/{container}/update", wanted)

    async def watch() -> None:
        since = datetime.fromisoformat(described["Created"]).timestamp()
        async with aclosing(engine.follow("GET", "events", since=since, filters=_EVENTS)) as events:
            async for event in events:
                if event.get("Action") == "create":
                    with suppress(EngineError):  # It has ended already.
                        await limit(event["Actor"]["ID"])
                elif event.get("Action") == "oom" and event["Actor"]["ID"] in steps:
                    await running.end(build_failure(over_limit(limits, "memory")))

    described = await engine.call("GET", f"containers/{router}/json")
    networks = (f"container:{router}", f"container:{described['Id']}")
    running, watching = RunningBuild(limits, stored_bytes), asyncio.create_task(watch())
    try:
        async with running.guarded_by(guard):
            yield
    finally:
        watching.cancel()
        await uninterrupted(asyncio.gather(watching, return_exceptions=True))
