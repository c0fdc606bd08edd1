"""This connects the process to a Ray cluster."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from threading import Lock
from typing import Any

import ray

from terminalbench.core.aio import uninterrupted
from terminalbench.core.errors import UsageError

_lock = Lock()
_users: set[object] = set()
"""The runs and pools that use a connection which we made."""


@asynccontextmanager
async def connection() -> AsyncIterator[None]:
    """A caller's own connection is used, and left open. Ours lasts until its last user ends."""
    user = object()
    try:
        # In a thread, Ray leaves our signal handlers alone.
        await uninterrupted(asyncio.to_thread(_join, user))
        yield
    finally:
        _leave(user)


def _join(user: object) -> None:
    with _lock:
        if not ray.is_initialized():
            quiet: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
            # Even so, Ray would tell of a lost node on standard output, which --json needs.
            ray._private.worker._worker_logs_enabled = False
            try:
                ray.init("auto", **quiet)
            except (ConnectionError, RuntimeError, ValueError) as error:
                raise UsageError(
                    f"--executor ray: no cluster can be used ({error}). Start one with "
                    "`ray start --head`, or name one with RAY_ADDRESS."
                ) from None
        elif not _users:
            return
        _users.add(user)


def _leave(user: object) -> None:
    with _lock:
        if _users == {user}:
            ray.shutdown()
            ray._private.worker._worker_logs_enabled = True
        _users.discard(user)
