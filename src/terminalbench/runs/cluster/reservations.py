"""This reserves each trial's resources with Ray, without a process for each.

A reservation is a placement group, so other users of the cluster and its autoscaler see it. Small
trials share one, because Ray slows down with thousands of groups on a node.
"""

import asyncio
import logging
import math
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import RayError

from terminalbench.core.aio import BackgroundTasks
from terminalbench.core.errors import Fault, Party
from terminalbench.core.timers import running_time

log = logging.getLogger(__name__)

_REVIEW_INTERVAL = 0.5
_LONGEST_REUSE = 30
"""Seconds. An older block goes back to Ray once it is empty, so that other users get a turn."""
_MAKE_ROOM_AFTER = 2
_WARN_AFTER = 20
_CLOSED = "The pool was closed while this waited for room."
_MAX_BLOCK_MEMORY = 4 * 2**30
_PRECISION = 10_000
"""Ray counts resources in so many parts."""


@dataclass(frozen=True)
class Needs:
    """This is what is reserved for one trial."""

    cpus: float
    memory: int = 0
    """In bytes."""
    gpus: int = 0

    def __str__(self) -> str:
        parts = {"CPUs": self.cpus, "MB": self.memory >> 20, "GPUs": self.gpus}
        return ", ".join(f"{amount:g} {unit}" for unit, amount in parts.items() if amount)

    def fitted(self, nodes: Sequence[Mapping[str, float]]) -> "Needs":
        """Cut these needs down to what one node has.

        Ray lets a request that fits no node wait for ever.
        """
        offers = [
            (min(self.memory, node.get("memory", 0)), min(self.cpus, node["CPU"]))
            for node in nodes
            if node.get("CPU") and node.get("GPU", 0) >= self.gpus
        ]
        # With no offer, an autoscaler has yet to add a node.
        memory, cpus = max(offers, default=(self.memory, self.cpus))
        # Above 1, Ray takes only whole numbers.
        cpus = math.ceil(cpus) if cpus > 1 else max(1, int(cpus * _PRECISION)) / _PRECISION
        return Needs(cpus, int(memory), self.gpus)

    def bundle(self, places: int = 1) -> dict[str, float]:
        amounts = {"CPU": self.cpus, "memory": self.memory, "GPU": self.gpus}
        return {name: round(amount * places, 4) for name, amount in amounts.items() if amount}

    @property
    def most_in_a_block(self) -> int:
        most = min(int(1 / self.cpus), _MAX_BLOCK_MEMORY // max(self.memory, 1))
        return 1 if self.gpus else max(1, most)


class ReservedBlock:
    """This is one placement group, with places on one node for trials of equal needs."""

    def __init__(self, needs: Needs, places: int) -> None:
        self.needs, self.places = needs, places
        self.group: Any = None
        self.node = ""
        self.taken = 0
        self.granted_at = self.emptied_at = 0.0
        self.ended = asyncio.get_running_loop().create_future()


class _Queue:
    """These callers wait for places of equal needs, on one node or on any."""

    def __init__(self) -> None:
        self.waiting: deque[asyncio.Future[ReservedBlock]] = deque()
        self.requests: list[ReservedBlock] = []
        """Those that Ray has not granted yet."""
        self.served_at = running_time()

    @property
    def shortfall(self) -> int:
        return len(self.waiting) - sum(block.places for block in self.requests)


class Reservations:
    """This gives out places in blocks, which it takes from Ray and returns as they are needed."""

    def __init__(self, make_room: Callable[[int], None]) -> None:
        """`make_room` is told how many callers have long been waiting."""
        self._make_room = make_room
        self._queues: dict[tuple[Needs, str | None], _Queue] = {}
        self._blocks: dict[Needs, list[ReservedBlock]] = {}
        """Those that were granted and may be given out, oldest first."""
        self._holding = BackgroundTasks()
        self._live: set[ReservedBlock] = set()
        self._reviewing = asyncio.create_task(self._review())
        self._has_warned = False
        self._is_open = True

    async def take(self, needs: Needs, node: str | None = None) -> ReservedBlock:
        """Wait for a place, which is the caller's until `give_back`."""
        if not self._is_open:
            raise Fault(Party.HARNESS, _CLOSED)
        queue = self._queues.setdefault((needs, node), _Queue())
        if not queue.waiting:
            queue.served_at = running_time()
        granted: asyncio.Future[ReservedBlock] = asyncio.get_running_loop().create_future()
        queue.waiting.append(granted)
        self._serve(needs)
        # Callers who come together are then served by one request.
        asyncio.get_running_loop().call_soon(self._request, needs, node)
        try:
            return await asyncio.shield(granted)
        except asyncio.CancelledError:
            if not granted.done():
                queue.waiting.remove(granted)
            elif not granted.exception():
                self.give_back(granted.result())
            raise

    def give_back(self, block: ReservedBlock) -> None:
        block.taken -= 1
        if not block.taken:
            block.emptied_at = running_time()
            is_withdrawn = block not in self._blocks[block.needs]
            if is_withdrawn or block.emptied_at - block.granted_at > _LONGEST_REUSE:
                self._end(block)
        self._serve(block.needs)

    def withdraw(self, node: str) -> None:
        """Give out no more of what was granted on that node, which may be lost."""
        for blocks in self._blocks.values():
            for block in [one for one in blocks if one.node == node]:
                blocks.remove(block)
                if not block.taken:
                    self._end(block)

    def refuse_more(self) -> None:
        self._is_open = False
        for queue in self._queues.values():
            self._refuse(queue, Fault(Party.HARNESS, _CLOSED))

    async def close(self) -> None:
        self._reviewing.cancel()
        for block in [*self._live]:
            self._end(block)
        await asyncio.wait([self._reviewing, *self._holding])

    def _serve(self, needs: Needs) -> None:
        queues = [(node, queue) for (of, node), queue in self._queues.items() if of == needs]
        # Those who need a certain node go first.
        for node, queue in sorted(queues, key=lambda pair: pair[0] is None):
            for block in self._blocks.get(needs, ()) if queue.waiting else ():
                while queue.waiting and block.taken < block.places and node in (None, block.node):
                    block.taken += 1
                    queue.served_at = running_time()
                    queue.waiting.popleft().set_result(block)

    def _request(self, needs: Needs, node: str | None) -> None:
        queue = self._queues[needs, node]
        while (shortfall := queue.shortfall) > 0:
            # Callers who come one by one would otherwise get a group each.
            growth = sum(block.taken for block in self._blocks.get(needs, ())) // 8
            self._begin(
                ReservedBlock(needs, min(max(shortfall, growth), needs.most_in_a_block)), node
            )

    def _begin(self, block: ReservedBlock, node: str | None) -> None:
        self._queues[block.needs, node].requests.append(block)
        self._live.add(block)
        self._holding.start(self._hold(block, node))

    def _end(self, block: ReservedBlock) -> None:
        with suppress(KeyError, ValueError):
            self._blocks[block.needs].remove(block)
        if block in self._live:
            self._live.remove(block)
            block.ended.set_result(None)

    async def _hold(self, block: ReservedBlock, node: str | None) -> None:
        """Ask Ray for the block, and keep it until it has ended."""
        queue = self._queues[block.needs, node]
        try:
            await _granted(block, node)
        except RayError as error:
            self._refuse(queue, Fault(Party.SANDBOX, f"Ray reserved nothing: {error}"))
        with suppress(ValueError):
            queue.requests.remove(block)
        if block.node and block in self._live:
            block.granted_at = block.emptied_at = running_time()
            self._blocks.setdefault(block.needs, []).append(block)
            self._serve(block.needs)
            await block.ended
        self._end(block)
        if block.group:
            with suppress(RayError):  # It ends with this process at the latest.
                await asyncio.to_thread(ray.util.remove_placement_group, block.group)

    async def _review(self) -> None:
        while True:
            await asyncio.sleep(_REVIEW_INTERVAL)
            now = running_time()
            for block in [block for blocks in self._blocks.values() for block in blocks]:
                if not block.taken and now - block.emptied_at > _REVIEW_INTERVAL:
                    self._end(block)
            for (needs, node), queue in self._queues.items():
                while queue.requests and queue.shortfall + queue.requests[-1].places <= 0:
                    self._end(queue.requests.pop())
                self._request(needs, node)
                if queue.waiting and (stalled := now - queue.served_at) > _REVIEW_INTERVAL:
                    self._halve_smallest(queue, node)
                    if node is None:
                        self._report_stall(needs, len(queue.waiting), stalled)

    def _report_stall(self, needs: Needs, count: int, seconds: float) -> None:
        if seconds > _MAKE_ROOM_AFTER:
            self._make_room(count)
        if seconds > _WARN_AFTER and not self._has_warned:
            self._has_warned = True
            advice = "Add nodes, or reserve less with --overcommit."
            log.warning("The cluster is full, and %d wait for %s each. %s", count, needs, advice)

    def _halve_smallest(self, queue: _Queue, node: str | None) -> None:
        """A node may have room for some of a block, and not for all of it."""
        smallest = min(queue.requests, key=lambda block: block.places)
        if half := smallest.places // 2:
            queue.requests.remove(smallest)
            self._end(smallest)
            self._begin(ReservedBlock(smallest.needs, smallest.places - half), node)
            self._begin(ReservedBlock(smallest.needs, half), node)

    def _refuse(self, queue: _Queue, fault: Fault) -> None:
        while queue.waiting:
            queue.waiting.popleft().set_exception(fault)


async def _granted(block: ReservedBlock, node: str | None) -> None:
    """This sets the block's node, unless the block ends first or that node is lost at once."""
    selector: Any = [{"ray.io/node-id": node}] if node else None
    bundles = [block.needs.bundle(block.places)]
    block.group = await asyncio.to_thread(
        ray.util.placement_group, bundles, bundle_label_selector=selector
    )
    ready = asyncio.wrap_future(block.group.ready().future())
    await asyncio.wait([ready, block.ended], return_when=asyncio.FIRST_COMPLETED)
    if not ready.cancel():
        ready.result()
        table = await asyncio.to_thread(ray.util.placement_group_table, block.group)
        block.node = table["bundles_to_node_id"][0]
