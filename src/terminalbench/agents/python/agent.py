"""This runs a user's class as the agent."""

import asyncio
import functools
import threading
import traceback
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from terminalbench.agents.gateway_recorder import GatewayRecorder
from terminalbench.agents.inputs.accepts import Accepts
from terminalbench.agents.inputs.skills import Skill, find_skills
from terminalbench.agents.logs import keep_log_folder, make_log_folder
from terminalbench.agents.python.context import AgentContext, ModelAccess
from terminalbench.agents.python.read_files import ReadFiles
from terminalbench.core import timers
from terminalbench.core.errors import Fault, LimitExceeded, Party
from terminalbench.trial.outcome import StopReason
from terminalbench.trial.trial import Trial

if TYPE_CHECKING:
    from terminalbench.models.client import Model
    from terminalbench.models.gateway.server import Gateway


_MISTAKES = (AttributeError, ImportError, NameError, SyntaxError, TypeError)


@functools.cache
def _agents_loop() -> asyncio.AbstractEventLoop:
    """Apart from ours, so that a blocking call can stall neither the gateway nor a deadline."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="terminalbench-agents", daemon=True).start()
    return loop


@dataclass(frozen=True)
class AgentLimits:
    """We hold a user's class to these."""

    max_turns: int | None
    setup_timeout: float


class PythonAgent:
    """This runs a user's class on a separate event loop, with a new instance for each step.

    A class that has `setup` has one instance for the whole trial, which keeps what that learnt.
    """

    def __init__(
        self,
        kind: type,
        arguments: Mapping[str, Any],
        limits: AgentLimits,
        model: "Model | None",
        extra_models: Mapping[str, "Model"],
        accepts: Accepts,
    ) -> None:
        self.name = agent_name(kind)
        self.version = str(getattr(kind, "version", "unpinned"))
        self.accepts = accepts
        self.read_files = ReadFiles(kind)
        self._kind, self._arguments, self._limits = kind, arguments, limits
        self._model, self._extra_models = model, extra_models
        self._instances: WeakKeyDictionary[Trial, Any] = WeakKeyDictionary()

    async def set_up(self, trial: Trial) -> None:
        await make_log_folder(trial)
        if not hasattr(self._kind, "setup"):
            return
        await trial.begin_install()

        async def call(context: AgentContext) -> None:
            self.read_files.watch()
            instance = self._kind(**self._arguments)
            await instance.setup(context)
            self._instances[trial] = instance

        try:
            async with timers.timeout(seconds := self._limits.setup_timeout):
                error = await _on_agents_loop(call, AgentContext(trial))
        except TimeoutError:
            message = f"The setup of {self.name} took over {seconds:g} s (setup_timeout)."
            raise Fault(Party.SANDBOX, message) from None
        if error:  # The model had no part in this, so it is no measure of the model.
            await keep_log_folder(trial)
            is_mistake = isinstance(error, _MISTAKES)
            party, message = Party.HARNESS if is_mistake else Party.SANDBOX, _crash(error)
            raise Fault(party, f"The setup of {self.name} {message}", stops_run=is_mistake)

    async def run(self, trial: Trial) -> StopReason:
        skills = await find_skills(trial)
        try:
            if self._model:
                return await self._run_with(self._model, trial, skills)
            trial.trajectory.add_user(trial.instruction)
            return await self._work(trial, AgentContext(trial, skills=skills))
        finally:
            trial.note_read_files(self.read_files.digests)
            await keep_log_folder(trial)

    async def _run_with(self, model: "Model", trial: Trial, skills: Sequence[Skill]) -> StopReason:
        turns = self._limits.max_turns
        with ExitStack() as stack:
            recorder = stack.enter_context(GatewayRecorder(trial, turns))
            gateway, own = await _serve(model, recorder, stack)
            extra = {}
            for name, other in self._extra_models.items():
                aside = stack.enter_context(GatewayRecorder(trial, turns, other.settings.name))
                extra[name] = await _serve(other, aside, stack)
            accesses = {name: access for name, (_, access) in extra.items()}
            context = AgentContext(trial, own.model, own.base_url, own.api_key, skills, accesses)
            work = self._work(trial, context)
            for other_gateway, _ in extra.values():
                work = other_gateway.supervise(work)
            try:
                ending = await gateway.supervise(work)
            except Fault as fault:
                # An SDK raises at a block or a full context. Our own agents' work is graded then.
                is_agents = fault.party is Party.AGENT and not isinstance(fault, LimitExceeded)
                if is_agents and (reason := recorder.ending_for(gateway.failure, has_failed=True)):
                    return reason
                raise
            return recorder.ending_for(gateway.failure, has_failed=False) or ending

    async def _work(self, trial: Trial, context: AgentContext) -> StopReason:
        async def call(context: AgentContext) -> None:
            self.read_files.watch()
            await (self._instances.get(trial) or self._kind(**self._arguments)).run(context)

        if (error := await _on_agents_loop(call, context)) is None:
            return StopReason.COMPLETED
        if isinstance(error, asyncio.CancelledError):
            raise Fault(Party.AGENT, f"{self.name} was cancelled")
        # Such a mistake measures nothing, and every other trial would meet it.
        if isinstance(error, _MISTAKES) and not (trial.has_acted or trial.trajectory.usage.calls):
            message = f"{self.name} failed before it began: it {_crash(error)}"
            raise Fault(Party.HARNESS, message, stops_run=True)
        raise Fault(Party.AGENT, f"{self.name} {_crash(error)}")


async def _serve(
    model: "Model", recorder: GatewayRecorder, stack: ExitStack
) -> tuple["Gateway", ModelAccess]:
    from terminalbench.models.gateway.server import Gateway

    gateway = Gateway(await model.endpoint(), recorder, online=True)
    server = await asyncio.get_running_loop().create_server(gateway.accept, "127.0.0.1", 0)
    stack.callback(server.close)
    url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
    return gateway, ModelAccess(model.settings.name, url, gateway.token)


async def _on_agents_loop(
    call: Callable[[AgentContext], Awaitable[None]], context: AgentContext
) -> BaseException | None:
    """What the user's code raised, if anything. What ended the trial meanwhile is raised."""

    async def caught() -> BaseException | None:
        try:
            await call(context)
        except (Exception, SystemExit) as error:
            return error
        return None

    finished = asyncio.wrap_future(asyncio.run_coroutine_threadsafe(caught(), _agents_loop()))
    try:
        watched: list[asyncio.Future[Any]] = [finished, context._ending]
        await asyncio.wait(watched, return_when=asyncio.FIRST_COMPLETED)
        if context._ending.done():
            raise context._ending.result()
    finally:
        context._ending.cancel()
        finished.cancel()
    return asyncio.CancelledError() if finished.cancelled() else finished.result()


def _crash(error: BaseException) -> str:
    frames = "".join(traceback.format_tb(error.__traceback__)[2:][-5:])
    return f"raised {error!r}\n{frames}".strip()


def agent_name(kind: type) -> str:
    return str(getattr(kind, "name", kind.__name__))
