"""This joins one trial to the process of its agent: the sandbox, and the way to the gateway."""

import asyncio
import errno
import os
import secrets
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from terminalbench.agents.harbor.messages import MAX_OUTPUT, AgentDescription, CallResult
from terminalbench.agents.harbor.process import AgentProcess, fork
from terminalbench.agents.harbor.routing import (
    ADDRESSES,
    KEYS,
    for_process,
    gateway_variables,
)
from terminalbench.agents.loopback import without_proxy
from terminalbench.core.aio import uninterrupted
from terminalbench.core.errors import Fault, Party
from terminalbench.sandbox.clock import Clock
from terminalbench.sandbox.commands import BoundedOutput, Result, SparingProcess, complete
from terminalbench.sandbox.protocol import Command
from terminalbench.tasks.tree import Entry, Tree
from terminalbench.trial.outcome import BudgetSpent
from terminalbench.trial.trial import Trial

if TYPE_CHECKING:
    from terminalbench.models.client import Model
    from terminalbench.models.gateway.server import Gateway

LOG = "agent.log"

_PORTS_TRIED = 8
_SHORTEST_KEY = 16
"""A shorter one is a placeholder, and may be a word of a command."""
_LARGEST_SEARCHED = 2**20


@dataclass(frozen=True)
class AgentTemplate:
    """All of a run's trials make their agent from this."""

    source: str
    kwargs: Mapping[str, Any]
    environ: Mapping[str, str]
    preloaded: Sequence[str]
    model: "Model | None"


class AgentSession:
    """The agent may act on the sandbox only while the harness waits for it in `phase`."""

    process: AgentProcess
    folder: Path

    def __init__(self, trial: Trial, template: AgentTemplate, about: AgentDescription) -> None:
        self._trial, self._template, self._about = trial, template, about
        self.token = f"tbench-{secrets.token_hex(24)}"
        self.gateway: Gateway | None = None
        """That of the step under way."""
        self.requests = 0
        """Those that have reached a gateway in any step."""
        self.env = dict(trial.settings.inputs.env)
        self._routes: dict[str, str] = {}
        key = template.model and template.model.settings.api_key
        self._key = key.get_secret_value() if key and len(key) >= _SHORTEST_KEY else None
        self._ending: asyncio.Future[Exception] | None = None
        self._is_working = False

    async def open(self, stack: AsyncExitStack) -> None:
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="tbench-")))
        if model := self._template.model:
            url = f"http://127.0.0.1:{await self._listen(stack)}"
            self._routes = gateway_variables(model.settings.name, url, self.token)
        self.env = {k: self._routes.get(k) or self._masked(v) for k, v in self.env.items()}
        own = {name: self._masked(value) for name, value in self._template.environ.items()}
        environ = for_process(self.env) | own | self._routes
        channel = fork(environ, self.folder / LOG, self._template.preloaded)
        self.process = AgentProcess(*await asyncio.open_unix_connection(sock=channel), self._serve)
        stack.push_async_callback(self.process.close)

    async def phase(self, method: str, *args: Any) -> CallResult:
        """Raises what ends a trial, which is not the agent's to catch."""
        self._is_working = method == "run"
        ending = self._ending = asyncio.get_running_loop().create_future()
        call = asyncio.create_task(self.process.call(method, *args))
        try:
            watched: list[asyncio.Future[Any]] = [call, ending]
            await asyncio.wait(watched, return_when=asyncio.FIRST_COMPLETED)
        finally:
            self._ending = None
            call.cancel()
            await uninterrupted(self.process.stop_serving())
        if ending.done():
            raise ending.result()
        return call.result()

    async def _listen(self, stack: AsyncExitStack) -> int:
        """One address serves here and in the sandbox, so it does not matter where a client runs."""
        sandbox, loop = self._trial.sandbox, asyncio.get_running_loop()
        for _ in range(_PORTS_TRIED):
            port = await sandbox.listen(self._accept)
            try:
                stack.callback((await loop.create_server(self._accept, "127.0.0.1", port)).close)
                return port
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise
        raise Fault(Party.SANDBOX, "No port was free both in the sandbox and on this machine.")

    def _accept(self) -> asyncio.Protocol:
        from terminalbench.models.gateway.server import HangUp

        return self.gateway.accept() if self.gateway else HangUp()

    async def _serve(self, method: str, args: tuple[Any, ...]) -> Any:
        if not (ending := self._ending) or ending.done():
            raise RuntimeError("The agent's time is over.")
        work = {"run": self._run, "upload": self._upload, "download": self._trial.sandbox.download}
        try:
            return await work[method](*args)  # type: ignore[operator]
        except (Fault, BudgetSpent) as error:
            if not ending.done():
                ending.set_result(error)
            raise

    async def _run(self, command: Command, timeout: float | None) -> Result:
        trial, output = self._trial, BoundedOutput(MAX_OUTPUT)
        env = {name: self._masked(value) for name, value in {**self.env, **command.env}.items()}
        argv = tuple(map(self._masked, command.argv))
        command = replace(command, argv=argv, env=self._with_routes(argv, env))
        if self._is_working:
            return await trial.run(command, timeout, output=output, spare_servers=True)
        process = await SparingProcess.spawn(trial.sandbox, command, output)
        return await complete(process, output, Clock(trial.sandbox, timeout))

    async def _upload(self, files: Tree, folder: str) -> None:
        if self._is_working:
            self._trial.note_action()
        if self._key:
            files = await asyncio.to_thread(lambda: Tree(tuple(map(self._safe, files.entries))))
        await self._trial.sandbox.upload(files, folder)

    def _with_routes(self, argv: Sequence[str], env: dict[str, str]) -> dict[str, str]:
        """An agent of the user's may pass on the key and not the address, or neither."""
        about = self._about
        has_token = any(self.token in text for text in (*argv, *env.values()))
        if not (self._routes and (about.is_installed or has_token)):
            return env
        names = () if about.has_connection else (*ADDRESSES, *KEYS)
        exempt = without_proxy({**self._trial.sandbox.facts.env, **env})
        return {name: self._routes[name] for name in names} | env | exempt

    def _masked(self, text: str) -> str:
        """An agent may have the key from a file, or under another name."""
        return text.replace(self._key, self.token) if self._key else text

    def _safe(self, entry: Entry) -> Entry:
        content, key = entry.read(_LARGEST_SEARCHED), os.fsencode(self._key or "")
        if content is not None and key in content:
            return replace(entry, content=content.replace(key, self.token.encode()))
        return entry
