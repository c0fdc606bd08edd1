"""This back end runs each sandbox on one of Harbor's environments."""

import asyncio
import json
import logging
import os
import re
import sys
import tempfile
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, ClassVar, Self

from terminalbench.core.aio import Once, uninterrupted
from terminalbench.core.errors import Fault, Party, UsageError, suggest
from terminalbench.core.harbor_extra import require_harbor
from terminalbench.core.variables import expand_variable
from terminalbench.sandbox.harbor import definition
from terminalbench.sandbox.harbor.provider import HarborProvider
from terminalbench.sandbox.harbor.sandbox import HarborSandbox
from terminalbench.sandbox.harbor.service import HarborService
from terminalbench.sandbox.image_names import name_from_task
from terminalbench.sandbox.launch import without_host_image
from terminalbench.sandbox.protocol import Backend, BackendContext, Diagnosis, Unsupported
from terminalbench.sandbox.requirements import ANY_GPU_FIX
from terminalbench.tasks.network import NetworkPolicy
from terminalbench.tasks.task import Environment, Feature, Task

log = logging.getLogger(__name__)

_KEY = re.compile(r"(?:.*_)?(?:api_key|access_key|secret_key|token|password)")
_BOOT_SECONDS = 300


@dataclass(frozen=True)
class HarborSettings:
    """These are the `--env-params`, which Harbor calls the environment's kwargs."""

    kwargs: Mapping[str, Any] = field(default_factory=dict)


@cache
def backend_for(name: str) -> type["HarborBackend"]:
    """`name` is `harbor:NAME` or `harbor:module:Class`."""
    require_harbor(f"--env {name}")
    from harbor.environments.factory import EnvironmentFactory
    from harbor.models.environment_type import EnvironmentType

    wanted, known = name.partition(":")[2], EnvironmentFactory.registered_names()
    if ":" not in wanted and wanted not in known:
        hint = suggest(wanted, known) or f" It has: {', '.join(known)}."
        raise UsageError(f"--env {name}: Harbor has no such environment.{hint}")
    try:
        if ":" in wanted:
            sys.path.append(os.getcwd())
            kind = EnvironmentFactory.get_environment_class(import_path=wanted)
        else:
            kind = EnvironmentFactory.get_environment_class(EnvironmentType(wanted))
    except (Exception, SystemExit) as error:
        raise UsageError(f"--env {name}: cannot be imported: {error}") from None
    return type(HarborBackend.__name__, (HarborBackend,), {"name": name, "kind": kind})


class HarborBackend(Backend):
    """Each of Harbor's classes gets a subclass of this, from `backend_for`."""

    kind: ClassVar[Any]
    Settings = HarborSettings
    start_allowance = _BOOT_SECONDS

    def __init__(self, context: BackendContext, kwargs: Mapping[str, Any]) -> None:
        super().__init__(context)
        self._kwargs = kwargs
        self._phases: dict[tuple[str, NetworkPolicy], list[NetworkPolicy]] = {}
        """Some services must know at the start which policies will follow."""
        self._architecture: Once[str] = Once()
        self._reported: set[tuple[str, ...]] = set()

    @classmethod
    async def open(cls, context: BackendContext) -> Self:
        kwargs = {key: _expanded(key, value) for key, value in context.settings.kwargs.items()}

        def check() -> None:
            try:
                cls.kind.preflight(kwargs=kwargs)
            except (Exception, SystemExit) as error:
                raise UsageError(f"--env {cls.name}: {error}") from None

        await asyncio.to_thread(check)
        return cls(context, kwargs)

    @property
    def label(self) -> str:
        kwargs = self.context.settings.kwargs
        return f"{self.name} {json.dumps(kwargs, sort_keys=True)}" if kwargs else self.name

    async def refusals(self, task: Task) -> list[Unsupported]:
        reason = "through Harbor, a sandbox is one Linux container or machine"
        needs = (need for need in task.requirements if need.feature is not Feature.GPU)
        refused = [Unsupported(need.setting, reason) for need in needs]
        for environment, policies in _policies(task):
            environment = without_host_image(environment)
            refused += definition.refusals(environment)
            if not refused:
                refused += await self._objections(environment, policies)
        return list(dict.fromkeys(refused))

    async def prepare(self, environment: Environment) -> str:
        """The service builds or pulls an image when a sandbox needs it, and tells no digest."""
        return name_from_task(without_host_image(environment).image)

    async def architecture(self, environment: Environment) -> str:
        """Only a sandbox can tell, so one is started for that, once in a run."""

        async def ask() -> str:
            sandbox = await self.start(environment)
            await sandbox.close()
            return sandbox.architecture

        return await self._architecture.get(None, ask)

    async def start(
        self, environment: Environment, bundle: Path | None = None, seconds: float | None = None
    ) -> HarborSandbox:
        environment = without_host_image(environment)
        folder = tempfile.TemporaryDirectory(prefix="tbench-", ignore_cleanup_errors=True)
        phases = self._phases.get(_key(environment), [])
        try:
            made = await self._construct(environment, phases, folder.name)
        except Exception as error:
            folder.cleanup()
            raise Fault(Party.SANDBOX, f"The sandbox did not start: {error}") from None
        asked = definition.asked_resources(self.kind, environment.resources)
        sandbox = HarborSandbox(HarborProvider(HarborService(made, folder), environment, asked))
        await self.track(sandbox, sandbox.start(environment.network, bundle))
        if (missing := sandbox.missing) not in self._reported:
            self._reported.add(missing)
            log.warning(
                "%s runs without %s. Its scores are not comparable with those of protected runs.",
                *(self.name, ", ".join(missing)),
            )
        return sandbox

    async def diagnose(self, try_task: Callable[[], Awaitable[str | None]]) -> list[Diagnosis]:
        problem = await try_task()
        lacks = (Diagnosis(False, "lacks", ", ".join(missing)) for missing in self._reported)
        return [Diagnosis(not problem, self.name, problem or "a demo task passes"), *lacks]

    async def close(self) -> None:
        await uninterrupted(self._architecture.cancel())
        await uninterrupted(super().close())

    async def _objections(
        self, environment: Environment, policies: Sequence[NetworkPolicy]
    ) -> list[Unsupported]:
        """Harbor's classes check a task against their capabilities when they are constructed."""
        own = definition.harbor_policy(environment.network)
        phases = [one for one in policies if definition.harbor_policy(one) != own]
        phases = phases and [*dict.fromkeys(policies)]
        with tempfile.TemporaryDirectory(prefix="tbench-") as folder:
            try:
                made = await self._construct(environment, phases, folder)
            except ImportError as error:
                raise UsageError(f"--env {self.name}: {error}") from None
            except Exception as error:
                return [Unsupported("its environment", " ".join(str(error).split()))]
        if environment.gpu_types and definition.is_docker(type(made)):
            reason = f"Docker cannot choose a GPU by its type; {ANY_GPU_FIX}"
            return [Unsupported("gpu_types", reason)]
        if phases and not made.capabilities.dynamic_network_policy:
            return [Unsupported("a network policy for each phase", "it cannot change the policy")]
        known = self._phases.setdefault(_key(environment), [])
        known += (one for one in phases if one not in known)
        return []

    async def _construct(
        self, environment: Environment, phases: Sequence[NetworkPolicy], folder: str
    ) -> Any:
        arguments = (self.kind, self._kwargs, environment, phases, Path(folder))
        return await uninterrupted(asyncio.to_thread(definition.construct, *arguments))


def _policies(task: Task) -> list[tuple[Environment, list[NetworkPolicy]]]:
    """Each of a task's environments, and the policies that it has after its start."""
    main = [task.agent_network(step) for step in task.steps]
    found = [(task.environment, main)]
    for step in task.steps:
        if step.verifier.environment:
            found.append((step.verifier.environment, [task.verifier_network(step)]))
        else:
            main.append(task.verifier_network(step))
    return found


def _key(environment: Environment) -> tuple[str, NetworkPolicy]:
    return name_from_task(environment.image), environment.network


def _expanded(key: str, value: Any) -> Any:
    if not isinstance(value, str):
        return value
    expanded = expand_variable(value, f"--env-params: {key}")
    if value and expanded == value and _KEY.fullmatch(key):
        raise UsageError(
            f'--env-params: {key} would be stored with the run. Export it, and write "${{NAME}}".'
        )
    return expanded
