"""This says which inputs an agent can take, and refuses the others."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from terminalbench.core.errors import UsageError
from terminalbench.tasks.task import McpServer, Task
from terminalbench.trial.agent_inputs import AgentInputs

_MAX_LISTED = 20


@dataclass(frozen=True)
class Accepts:
    """An agent can take these."""

    mcp_servers: bool = False
    skills: bool = False
    history: bool = False
    sse: bool = True
    """Whether that includes servers with MCP's older transport over HTTP."""
    credentials: bool = True
    """Whether it includes servers with headers or variables, which a prompt must not show."""
    is_optional: bool = False
    """It may do without them, so a server that is down is no fault."""
    advice: str = ""
    """How the agent's author can make it take more."""


AS_TEXT = Accepts(mcp_servers=True, skills=True, credentials=False)
"""What an agent can take that only reads of them in its instruction."""


@runtime_checkable
class TakesInputs(Protocol):
    """Such an agent is given what its tasks have. Any other, such as the oracle, needs none."""

    @property
    def accepts(self) -> Accepts: ...


def servers_of(task: Task, given: AgentInputs) -> list[McpServer]:
    """As in Harbor, the run's server takes the place of the task's with the same name."""
    both = (*task.environment.mcp_servers, *given.mcp_servers)
    return [*{server.name: server for server in both}.values()]


def refuse_inputs(
    name: str, accepts: Accepts | None, tasks: Sequence[Task], given: AgentInputs
) -> None:
    """Raises `UsageError` if the agent would have to work without something that it is due."""
    able = accepts or Accepts()
    for flag, missed in (
        ("--mcp-config", next(_unusable(given.mcp_servers, able), None)),
        ("--skill", given.skills and not able.skills and "skills"),
    ):
        if missed:
            raise UsageError(f"{flag}: {name} cannot take {missed}. {able.advice}".strip())
    if accepts is None:
        return
    lines = [f"  {task.id}: {one}" for task in tasks for one in _missed(task, accepts, given)]
    if lines:
        if len(lines) > _MAX_LISTED:
            lines[_MAX_LISTED:] = [f"  and {len(lines) - _MAX_LISTED} more"]
        opening = f"{name} cannot take what these tasks give their agent:"
        fix = f"Choose another agent, or leave them out with --exclude. {accepts.advice}".strip()
        raise UsageError("\n".join([opening, *lines, fix]))


def _missed(task: Task, accepts: Accepts, given: AgentInputs) -> Iterator[str]:
    yield from _unusable(servers_of(task, given), accepts)
    if task.environment.skills_dir and not accepts.skills:
        yield f"the skills in {task.environment.skills_dir!r}"
    if any(step.history for step in task.steps) and not accepts.history:
        yield "the earlier conversation in trajectory.json"


def _unusable(servers: Sequence[McpServer], accepts: Accepts) -> Iterator[str]:
    for server in servers:
        what = f"the MCP server {server.name!r}"
        if not accepts.mcp_servers:
            yield what
        elif server.transport == "sse" and not accepts.sse:
            yield f"{what}, whose transport is sse and not streamable-http"
        elif (server.headers or server.env) and not accepts.credentials:
            yield f"{what}, whose {'headers' if server.headers else 'env'} the prompt would show"
