"""This runs one of Harbor's agents on our trials."""

import asyncio
import shutil
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from terminalbench.agents.gateway_recorder import GatewayRecorder
from terminalbench.agents.harbor import logs, terminals
from terminalbench.agents.harbor.messages import (
    AgentArguments,
    AgentDescription,
    CallResult,
    ErrorText,
)
from terminalbench.agents.harbor.session import LOG, AgentSession, AgentTemplate
from terminalbench.agents.inputs.accepts import Accepts, servers_of
from terminalbench.agents.inputs.skills import gather_skills, upload_skills
from terminalbench.agents.logs import FOLDER, MAX_LOGS, SANDBOX_LOGS, make_log_folder
from terminalbench.core import timers
from terminalbench.core.aio import uninterrupted
from terminalbench.core.errors import Fault, Party
from terminalbench.models.usage import Usage
from terminalbench.sandbox.clock import Clock
from terminalbench.tasks.tree import Tree
from terminalbench.trial.folders import empty_folder
from terminalbench.trial.outcome import Flag, StopReason
from terminalbench.trial.trial import Trial

UNMETERED = "unmetered"

_SECONDS_TO_STOP = 5
_SECONDS_TO_REPORT = 120
_REFUSALS_LISTED = 3
_MISCOUNT = 1.1
"""An agent's count of its tokens may be so many times ours, and mean the same requests."""


class HarborAgent:
    """This has one instance of Harbor's class for each trial, in a process of its own."""

    def __init__(
        self,
        name: str,
        template: AgentTemplate,
        about: AgentDescription,
        max_turns: int | None,
        setup_timeout: float | None,
        resumes: bool,
    ) -> None:
        self.name, self.version = name, about.version or "unpinned"
        able = about.capabilities
        self.accepts = Accepts(
            mcp_servers=able["mcp_servers"],
            skills=able["skills"],
            history=able["load_atif_trajectory"],
            credentials=able["mcp_http_headers"],
            advice="An agent of Harbor's lists what it takes in `capabilities`.",
        )
        self._template, self._about, self._model = template, about, template.model
        self._max_turns, self._resumes = max_turns, resumes
        self._setup_timeout = setup_timeout or about.setup_timeout
        self._sessions: dict[Trial, AgentSession] = {}

    async def set_up(self, trial: Trial) -> None:
        """The sandbox still has the network of the task's environment, as in Harbor."""
        if not trial.sandbox.facts.tools.loader:
            message = f"{self.name} would install programs and keep logs in this machine's folders."
            raise Fault(Party.HARNESS, f"{message} Use another --env.", stops_run=True)
        session = self._sessions[trial] = AgentSession(trial, self._template, self._about)
        trial.resources.callback(self._sessions.pop, trial)
        await session.open(trial.resources)
        await make_log_folder(trial)
        sandbox = trial.sandbox
        before = await terminals.open_terminals(sandbox) if sandbox.facts.starts_service else set()
        given = await self._arguments(trial, session)
        await trial.begin_install()
        scale = trial.settings.agent_setup_timeout_multiplier or trial.settings.timeout_multiplier
        clock = Clock(sandbox, self._setup_timeout * scale)
        try:
            async with clock.limiting():
                answer = await session.process.call("create", given)
                if error := answer.error:
                    raise Fault(Party.HARNESS, f"{self.name} cannot be made: {_told(error)}")
                if answer.value != self._about.digest:
                    message = f"{self.name} has changed since the run began. Restore its files."
                    raise Fault(Party.HARNESS, message, stops_run=True)
                answer = await session.phase("set_up", trial.current.agent.user)
            problem = answer.error and f"failed: {_told(answer.error)}"
        except TimeoutError:
            problem = f"took over {clock.seconds:g} s (setup_timeout)."
        finally:
            clock.stop()
        if problem:
            await session.process.close()
            await self._keep_logs(trial, session)
            said = f"The set-up of {self.name} {problem}"
            raise Fault(Party.SANDBOX, f"{await _refused(trial)}{said}")
        if answer.value:
            trial.trajectory.set_agent_version(str(answer.value))
        if opened := await terminals.open_terminals(sandbox) - before:
            trial.on_deadline.append(partial(terminals.stop_foreground, sandbox, sorted(opened)))

    async def run(self, trial: Trial) -> StopReason:
        session, is_first = self._sessions[trial], trial.current is trial.task.steps[0]
        if not session.process.is_alive and not is_first:
            trial.trajectory.add_system(f"{self.name} did not outlive an earlier step.")
            return StopReason.ERROR
        if not (is_first or self._resumes):
            await asyncio.to_thread(shutil.rmtree, session.folder / FOLDER)
            (session.folder / FOLDER).mkdir()
            await empty_folder(trial.sandbox, SANDBOX_LOGS)
        last_turn = self._max_turns and trial.trajectory.turns + self._max_turns
        try:
            reason = await self._work(trial, session, is_first)
        finally:
            await uninterrupted(self._end_step(trial, session))
        if self._model and not session.requests:
            trial.flag(Flag(UNMETERED, "The agent made no request to the gateway."))
        is_spent = self._about.counts_turns and last_turn and trial.trajectory.turns >= last_turn
        return StopReason.MAX_TURNS if is_spent and reason is StopReason.COMPLETED else reason

    async def _work(self, trial: Trial, session: AgentSession, is_first: bool) -> StopReason:
        online = trial.task.agent_network(trial.current).is_public
        step = (trial.instruction, trial.current.agent.user, online, self._resumes and not is_first)
        if self._model is None:
            trial.trajectory.add_user(trial.instruction)
            answer = await session.phase("run", *step)
            return self._ending(trial, answer, has_begun=trial.has_acted)

        from terminalbench.models.gateway.server import Gateway

        recorder = GatewayRecorder(trial, None if self._about.counts_turns else self._max_turns)
        gateway = session.gateway = Gateway(await self._model.endpoint(), recorder, online=online)
        gateway.token = session.token
        needs_model = is_first and (self._about.is_installed or self._about.has_connection)
        try:
            with recorder:
                work = session.phase("run", *step)
                answer = await gateway.supervise(work, lambda one: one.error is not None)
        except asyncio.CancelledError:
            if needs_model and not gateway.requests and trial.clock.expired:
                raise await self._never_asked(trial) from None
            raise
        finally:
            session.gateway = None
            session.requests += gateway.requests
        if reason := recorder.ending_for(gateway.failure, has_failed=answer.error is not None):
            return reason
        if needs_model and not (gateway.requests or answer.error):
            raise await self._never_asked(trial)
        return self._ending(trial, answer, has_begun=session.requests > 0 or not is_first)

    def _ending(self, trial: Trial, answer: CallResult, *, has_begun: bool) -> StopReason:
        """As in Harbor, the work is graded whatever was raised. The gateway judges the provider."""
        if error := answer.error:
            if not has_begun:  # The model had no part in this, so it is no measure of the model.
                raise Fault(Party.HARNESS, f"{self.name} failed before it began: {_told(error)}")
            trial.trajectory.add_system(f"{self.name} ended with {_told(error)}")
            return StopReason.ERROR
        return StopReason.COMPLETED

    async def _never_asked(self, trial: Trial) -> Fault:
        return Fault(
            Party.HARNESS,
            f"{await _refused(trial)}{self.name} made no request to the gateway, so the model had "
            f"no part in this attempt. See {FOLDER}/ and {LOG} in its folder.",
        )

    async def _end_step(self, trial: Trial, session: AgentSession) -> None:
        began = timers.running_time()
        if not await session.process.settle(_SECONDS_TO_STOP):
            await session.process.close()
        context = await self._keep_logs(trial, session)
        if not trial.clock.expired:
            trial.clock.leave_out(timers.running_time() - began)
        self._check_usage(trial, session, context)

    async def _keep_logs(self, trial: Trial, session: AgentSession) -> Mapping[str, Any]:
        """Gives the agent's context, which it may fill from those logs."""
        theirs, is_whole, context = Tree(), True, dict[str, Any]()
        with suppress(Fault, OSError):  # Whoever uses the sandbox next meets that too.
            found = await trial.sandbox.download(SANDBOX_LOGS, MAX_LOGS)
            if found and found.is_folder:
                files = (e for e in found.files.entries if isinstance(e.content, bytes))
                theirs, is_whole = Tree(tuple(files)), found.complete
        with suppress(TimeoutError):
            async with timers.timeout(_SECONDS_TO_REPORT):
                context = (await session.process.call("report", theirs)).value or {}
        ours, fits = await asyncio.to_thread(logs.read_logs, session.folder / FOLDER)
        known = {entry.path for entry in theirs.entries}
        added = Tree(tuple(entry for entry in ours.entries if entry.path not in known))
        redactor = trial.settings.redactor
        if added and session.process.is_alive:  # The tests may read them, as in Harbor.
            with suppress(Fault, OSError):
                masked = await asyncio.to_thread(logs.redacted, added, redactor)
                await trial.sandbox.upload(masked, SANDBOX_LOGS)
        kept = ours if context else Tree((*theirs.entries, *added.entries))
        place = (trial.step_directory, redactor)
        with suppress(NotADirectoryError, FileExistsError, IsADirectoryError):
            await asyncio.to_thread(logs.keep_logs, kept, session.folder / LOG, context, *place)
        if not (is_whole and fits):
            trial.note(f"Of the agent's logs, {MAX_LOGS >> 20} MB of plain files are kept.")
        return context

    def _check_usage(self, trial: Trial, session: AgentSession, context: Mapping[str, Any]) -> None:
        """A model can edit its agent's logs, so once it was asked they take no verdict away."""
        seen = trial.trajectory.usage + trial.trajectory.replayed if self._model else Usage()
        read, written = (max(context.get(f"n_{n}_tokens") or 0, 0) for n in ("input", "output"))
        if session.requests:
            is_unseen = read > _MISCOUNT * seen.prompt_tokens > 0
            is_unseen &= written > _MISCOUNT * seen.completion_tokens
        else:
            is_unseen = bool(read or written or context.get("cost_usd"))
        if is_unseen:
            more = (max(read - seen.prompt_tokens, 0), max(written - seen.completion_tokens, 0))
            trial.trajectory.charge(Usage(*more, cost_usd=None))
            counts = f"{read} input and {written} output tokens"
            ours = f"{seen.prompt_tokens} and {seen.completion_tokens}"
            trial.flag(Flag(UNMETERED, f"The agent reports {counts}, and the gateway saw {ours}."))
            if self._model and not session.requests:
                message = f"{self.name} asked a model, but not through the gateway: {counts}."
                advice = "It must take its address from OPENAI_BASE_URL or ANTHROPIC_BASE_URL."
                raise Fault(Party.HARNESS, f"{message} {advice}", stops_run=True)

    async def _arguments(self, trial: Trial, session: AgentSession) -> AgentArguments:
        task, given, limits = trial.task, trial.settings.inputs, trial.task.environment.resources
        table = {"workdir": trial.sandbox.facts.workdir, "memory_mb": limits.memory_mb}
        return AgentArguments(
            self._template.source,
            self._template.kwargs,
            self._model.settings.name if self._model else None,
            session.folder,
            session.env,
            servers_of(task, given),
            await _skills_dir(trial),
            task.steps[0].history,
            task.id.rpartition("/")[2],
            table | {"cpus": limits.cpus},
        )


async def _skills_dir(trial: Trial) -> str | None:
    """Put the run's skills beside the task's, as Harbor does, and return their folder.

    Harbor's agents follow no links to them.
    """
    folder, skills = trial.task.environment.skills_dir, trial.settings.inputs.skills
    if not folder:
        await upload_skills(trial)
        return await gather_skills(trial)
    for name, files in skills.items():
        await empty_folder(trial.sandbox, f"{folder}/{name}")
        entries = (replace(entry, path=f"{name}/{entry.path}") for entry in files.entries)
        await trial.sandbox.upload(Tree(tuple(entries)), folder)
    return folder


async def _refused(trial: Trial) -> str:
    """Sentences on what the network policy has kept from the sandbox."""
    refusals = [*await trial.sandbox.refusals()][:_REFUSALS_LISTED]
    if not refusals and trial.task.environment.network.is_off:
        return "The task has no network. "
    return "".join(f"{refusal.advice}. " for refusal in refusals)


def _told(error: ErrorText) -> str:
    """Describe an error briefly. Its traceback is in the agent's log."""
    message = error.message if len(error.message) < 2000 else f"...{error.message[-2000:]}"
    return f"{error.kind}: {message.strip()}"
