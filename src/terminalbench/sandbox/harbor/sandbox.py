"""This is a remote sandbox in which our own programs run beside the agent's."""

from collections.abc import Awaitable, Callable
from dataclasses import replace
from pathlib import Path

from terminalbench.core.errors import Fault, Party
from terminalbench.sandbox.harbor.provider import UNSEALED, HarborProvider
from terminalbench.sandbox.harbor.service import BEGUN
from terminalbench.sandbox.protocol import Command, SealedProcess, Sink
from terminalbench.sandbox.remote.provider import RequestRefused
from terminalbench.sandbox.remote.sandbox import RemoteSandbox
from terminalbench.tasks.network import NetworkPolicy
from terminalbench.tasks.task import TESTS_DIR
from terminalbench.tasks.tree import Tree


class HarborSandbox(RemoteSandbox):
    """This adds what follows from having no container of our own around the agent."""

    # The service has started the image's entrypoint before we can list a file.
    changes_since_start = None  # type: ignore[assignment]

    def __init__(self, provider: HarborProvider) -> None:
        super().__init__(provider, None)
        self._harbor = provider

    @property
    def architecture(self) -> str:
        return self._harbor.architecture

    @property
    def missing(self) -> tuple[str, ...]:
        return self._harbor.missing

    async def start(self, policy: NetworkPolicy, bundle: Path | None) -> None:
        await super().start(policy, bundle)
        self.facts = replace(self.facts, missing=self.missing)

    async def spawn_sealed(self, command: Command, tests: Tree, output: Sink) -> SealedProcess:
        process = await super().spawn_sealed(command, tests, output)
        return _Tests(process, self._remove_tests) if UNSEALED in self.missing else process

    async def original(self, path: str, limit: int) -> bytes | None:
        return None  # The service shows no untouched image.

    async def processes(self) -> list[str]:
        """List the processes, but for the commands that the service runs for us.

        Those may be caught while they start or rename themselves.
        """
        lines, loader = await super().processes(), self.facts.tools.loader
        partial = {" ".join(loader[:count]) for count in range(1, len(loader) + 1)}
        ours = (BEGUN, "runc init", " ".join(self.facts.tools.program("perl")))
        return [one for one in lines if one not in partial and not any(m in one for m in ours)]

    async def _remove_tests(self) -> None:
        try:
            await self._harbor.remove_tests()
        except RequestRefused as error:
            raise await self._lost(error.said) from None
        if self._image_tests:
            await self.upload(self._image_tests, TESTS_DIR)

    async def _lost(self, symptom: str, is_outage: bool = False) -> Fault:
        self._agent_container()
        self._fatal = self._harbor.exchange.failure
        message = f"The sandbox is running but cannot be used: {symptom}"
        return self._fatal or Fault(Party.AGENT, message)


class _Tests:
    """These tests lie where the agent can read them, so they go before it has another step."""

    def __init__(self, process: SealedProcess, remove: Callable[[], Awaitable[None]]) -> None:
        self._process, self._remove = process, remove

    def write(self, data: bytes) -> None:
        self._process.write(data)

    def close_input(self) -> None:
        self._process.close_input()

    async def wait(self) -> int:
        return await self._process.wait()

    async def kill(self) -> None:
        await self._process.kill()
        await self._remove()

    async def rewards(self, limit: int) -> Tree:
        await self._remove()  # Not in `wait`, which is on the tests' clock.
        return await self._process.rewards(limit)
