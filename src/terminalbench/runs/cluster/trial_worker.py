"""This worker runs the trials of a run, and writes their results."""

import asyncio
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from terminalbench.agents.protocol import attempt
from terminalbench.core.errors import Fault, Party, UsageError
from terminalbench.models.usage import Meter
from terminalbench.runs.cluster.messages import (
    LIVE_FILES,
    TrialResponse,
    WorkerReport,
    WorkerSetup,
    draft_of,
)
from terminalbench.runs.cluster.worker import Worker
from terminalbench.runs.loading import passed_variables
from terminalbench.runs.records import result_files
from terminalbench.runs.setup import RunSetup, set_up_run
from terminalbench.tasks.load import TaskSet
from terminalbench.tasks.tree import Entry, Link, Tree
from terminalbench.trial.record import TrialRecord
from terminalbench.trial.trial import Trial

_LOOK_INTERVAL = 1
_ELSEWHERE = "elsewhere"


class WorkerMeter(Meter):
    """This holds one worker to the limit of the whole run.

    No request goes out before the driver has said what the others have spent. So a worker that is
    cut off from the driver spends no more.
    """

    def __init__(self, limit: float | None) -> None:
        super().__init__(limit)
        self.has_news = asyncio.Event()
        self._heard = asyncio.Event()
        self.refresh = None if limit is None else self._hear_from_driver

    @property
    def streaming(self) -> float:
        return sum(cost for key, cost in self.under_way.items() if key != _ELSEWHERE)

    def charge(self, cost: float) -> None:
        super().charge(cost)
        if self.limit is not None:
            self.has_news.set()

    def hear(self, spent_elsewhere: float) -> None:
        self.under_way[_ELSEWHERE] = spent_elsewhere
        self._heard.set()
        self._heard = asyncio.Event()

    async def _hear_from_driver(self) -> None:
        self.has_news.set()
        await self._heard.wait()


@dataclass
class _Mirror:
    """This follows the live files of a trial whose folder the driver cannot see."""

    trial: Trial
    on_driver: Path
    sent: dict[str, int] = field(default_factory=lambda: dict.fromkeys(LIVE_FILES, 0))
    calls: int = 0
    """Of the model, when the files were last read."""

    @property
    def has_new_call(self) -> bool:
        return self.calls < self.trial.trajectory.usage.calls

    def appended(self) -> Iterator[tuple[Path, bytes]]:
        self.calls = self.trial.trajectory.usage.calls
        for name, sent in self.sent.items():
            with suppress(FileNotFoundError):
                if (path := self.trial.directory / name).stat().st_size > sent:
                    with path.open("rb") as file:
                        file.seek(sent)
                        data = file.read()
                    self.sent[name] += len(data)
                    yield self.on_driver / name, data


class TrialWorker(Worker):
    """This has the run's agent and model, as the driver would for a local run."""

    setup: RunSetup

    async def set_up(self, briefing: WorkerSetup) -> RunSetup:
        config = briefing.unpacked(self.scratch)
        self._meter = WorkerMeter(briefing.cost_limit)
        self._mirrors: dict[Path, _Mirror] = {}
        self._next_look = 0.0
        self._was_streaming = False
        opening = set_up_run(
            config, TaskSet("", ()), self._meter, earlier=briefing.model, inputs=briefing.inputs
        )
        with _variables(briefing.variables):
            setup = await self.stack.enter_async_context(opening)
        if setup.configured.prompt_digest != briefing.prompt_digest:
            raise UsageError(f"{setup.agent.name} is not the driver's. Install the same one there.")
        await setup.prepare()
        redactor = setup.settings.redactor | briefing.redactor
        return replace(setup, settings=replace(setup.settings, redactor=redactor))

    async def attempt(self, task_id: str, marker: Path) -> TrialResponse:
        """The driver has put `marker` in the try's folder. Where we see it, we share that."""
        try:
            if _is_ours(marker):
                record = await self._attempt(self._trial(task_id, marker.parent))
                return TrialResponse(record, None, self._meter.spent)
            folder = Path(tempfile.mkdtemp(dir=self.scratch))
            self._mirrors[folder] = _Mirror(trial := self._trial(task_id, folder), marker.parent)
            try:
                record = await self._attempt(trial)
                return TrialResponse(record, Tree(tuple(_entries(folder))), self._meter.spent)
            finally:
                del self._mirrors[folder]
                shutil.rmtree(folder, ignore_errors=True)
        except OSError as error:
            fault = Fault.from_os_error(Party.HARNESS, "The results cannot be written", error)
            raise Fault(fault.party, fault.message, stops_run=True) from None

    async def report(self, spent_elsewhere: float) -> WorkerReport:
        """The driver asks again and again. This answers once there is something to tell."""
        meter, time = self._meter, asyncio.get_running_loop().time
        meter.hear(spent_elsewhere)
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout_at(self._next_look):
                    await meter.has_news.wait()
            if is_due := time() >= self._next_look:
                self._next_look = time() + _LOOK_INTERVAL
            # A call's cost must be on the driver's record at once, in case this node is lost.
            mirrors = (one for one in self._mirrors.values() if is_due or one.has_new_call)
            appended = [piece for one in mirrors for piece in one.appended()]
            if appended or meter.has_news.is_set() or meter.streaming or self._was_streaming:
                meter.has_news.clear()
                self._was_streaming = bool(meter.streaming)
                return WorkerReport(meter.spent, meter.streaming, appended)

    def _trial(self, task_id: str, folder: Path) -> Trial:
        return self.setup.trial(self.tasks[task_id], folder, self.setup.agent_info)

    async def _attempt(self, trial: Trial) -> TrialRecord | None:
        try:
            record = await attempt(self.setup.agent, trial)
        except asyncio.CancelledError:
            return None  # The driver still wants its files, which show what it has cost.
        for name, text in result_files(record, trial.settings.redactor).items():
            draft_of(trial.directory, name).write_bytes(text.encode(errors="replace"))
        steps = (replace(one, verdict=replace(one.verdict, output="")) for one in record.steps)
        return replace(record, trajectory={}, steps=tuple(steps))


@contextmanager
def _variables(given: Mapping[str, str]) -> Iterator[None]:
    """Only for a while, since the node's own HOME or PATH may be among them."""
    earlier = passed_variables(given)
    os.environ.update(given)
    try:
        yield
    finally:
        for name in given:
            del os.environ[name]
        os.environ.update(earlier)


def _is_ours(marker: Path) -> bool:
    """Files of another user's could not be changed or removed by the driver."""
    with suppress(OSError):
        return marker.stat().st_uid == os.geteuid() and os.access(marker.parent, os.W_OK)
    return False


def _entries(folder: Path, prefix: str = "") -> Iterator[Entry]:
    for path in folder.iterdir():
        name, mode = prefix + path.name, path.lstat().st_mode & 0o777
        if path.is_symlink():
            yield Entry(name, Link(os.readlink(path)))
        elif path.is_dir():
            yield Entry(name, None, mode)
            yield from _entries(path, f"{name}/")
        else:
            yield Entry(name, path.read_bytes(), mode)
