"""This reads what a run gives its agent, and says what to record of it."""

import hashlib
import json
import os
from dataclasses import asdict

from terminalbench.agents.inputs.mcp_config import read_mcp_config
from terminalbench.agents.inputs.skill_sources import read_skills
from terminalbench.core.errors import UsageError
from terminalbench.core.redaction import MASK, Redactor
from terminalbench.runs.config import RunConfig
from terminalbench.runs.mounts import mount_digest
from terminalbench.runs.variables import filled_in, to_mask
from terminalbench.tasks.task import McpServer
from terminalbench.trial.agent_inputs import AgentInputs

_KINDS = {
    "mcp_config": "MCP servers",
    "skills": "skills",
    "agent_env": "variables of the agent",
    "mounts": "mounts",
}
_MODEL_FLAGS = {
    f"{maker}_{name}": flag
    for maker in ("OPENAI", "ANTHROPIC")
    for name, flag in {
        "BASE_URL": "--model-base-url",
        "API_BASE": "--model-base-url",
        "API_KEY": "--model-api-key",
    }.items()
}


def read_inputs(config: RunConfig, *, is_new: bool) -> AgentInputs:
    """A run that `is_new` asks whether a git source has moved."""
    for name in config.agent_env if config.model else ():
        if flag := _MODEL_FLAGS.get(name):
            raise UsageError(f"--agent-env {name}: the run reaches the model itself. Use {flag}.")
    env = filled_in(config.agent_env, "--agent-env")
    files = [read_mcp_config(path, {**os.environ, **env}) for path in config.mcp_config]
    servers = {server.name: server for file in files for server in file.servers}
    secrets = tuple(
        secret
        for name, value in (pair for file in files for pair in file.named_values)
        for masked in to_mask({name: value}, "mcp_config").values()
        for secret in (masked, masked.removeprefix("Bearer "))
    )
    skills = read_skills(config.skills, refresh=is_new)
    record = {
        "mcp_config": {name: _digest(servers[name], Redactor(secrets)) for name in sorted(servers)},
        "skills": {name: f"sha256:{skills[name].digest}" for name in sorted(skills)},
        "agent_env": {
            name: _shown(name, config.agent_env[name], env[name]) for name in sorted(env)
        },
        "mounts": {target: mount_digest(path) for target, path in sorted(config.mounts.items())},
    }
    given = {setting: digests for setting, digests in record.items() if digests}
    return AgentInputs(tuple(servers.values()), skills, env, secrets, given)


def refuse_changed_inputs(recorded: dict[str, dict[str, str]], now: AgentInputs) -> None:
    for setting, kind in _KINDS.items():
        changes = recorded.get(setting, {}).items() ^ now.record.get(setting, {}).items()
        if names := ", ".join(sorted({name for name, _ in changes})):
            raise UsageError(
                f"These {kind} have changed since the run began, so the scores would not mix: "
                f"{names}. Restore them, or start a new run."
            )


def _digest(server: McpServer, redactor: Redactor) -> str:
    """Another key for the same server is no change."""
    return _sha256(json.dumps(redactor.data(asdict(server)), sort_keys=True))


def _shown(name: str, written: str, value: str) -> str:
    """A value that was given by reference is never stored, and a secret leaves no trace at all."""
    is_reference = written != value
    if to_mask({f"{name} {written}" if is_reference else name: value}, "agent_env"):
        return MASK
    return _sha256(value) if is_reference else value


def _sha256(text: str) -> str:
    return f"sha256:{hashlib.sha256(text.encode(errors='replace')).hexdigest()}"
