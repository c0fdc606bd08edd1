"""These are the settings of a run that a trial reads. `RunConfig` inherits them."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from terminalbench.core.paths import absolute_path
from terminalbench.core.settings import Effect, assignments, positive, setting, switch, texts, whole


def _names(value: Any) -> tuple[str, ...]:
    given = value if isinstance(value, list | tuple) else [value]
    return texts([os.fspath(one) if isinstance(one, os.PathLike) else one for one in given])


def absolute_paths(value: Any) -> tuple[str, ...]:
    """A run stores them so, in order that it can be resumed from any folder."""
    return tuple(absolute_path(path) for path in _names(value))


def _skill_sources(value: Any) -> tuple[str, ...]:
    """What is not made an absolute path here is a git source."""

    def source(name: str) -> str:
        if re.match(r"\w+://[^/]*@", name):
            raise ValueError("a URL with no login, since runs store it (git's own helpers work)")
        is_git = re.match(r"\w[\w.:-]*/", name) and not os.path.exists(name.partition("/")[0])
        return name if is_git else absolute_paths(name)[0]

    return tuple(map(source, _names(value)))


# fmt: off
@dataclass(frozen=True, kw_only=True)
class TrialConfig:
    """A field here is a flag, a config key and a library option, and is in `trial.settings`."""

    agent_timeout: float | None = setting(None, positive, "limits --agent-timeout SECONDS",
        "in place of each task's own", Effect.OVERRIDE)
    verifier_timeout: float | None = setting(None, positive, "limits --verifier-timeout SECONDS",
        "in place of each task's own", Effect.OVERRIDE)
    max_agent_timeout: float | None = setting(None, positive, "limits --max-agent-timeout SECONDS",
        "shortens a longer one, before it is scaled", Effect.OVERRIDE)
    max_verifier_timeout: float | None = setting(None, positive,
        "limits --max-verifier-timeout SECONDS",
        "shortens a longer one, before it is scaled", Effect.OVERRIDE)
    timeout_multiplier: float = setting(1.0, positive, "limits --timeout-multiplier X",
        "scales both timeouts", Effect.OVERRIDE)
    execute_timeout_multiplier: float | None = setting(None, positive,
        "limits --agent-timeout-multiplier X",
        "scales the agent's alone", Effect.OVERRIDE, neutral=1)
    verifier_timeout_multiplier: float | None = setting(None, positive,
        "limits --verifier-timeout-multiplier X",
        "scales the verifier's alone", Effect.OVERRIDE, neutral=1)
    agent_setup_timeout_multiplier: float | None = setting(None, positive,
        "limits --agent-setup-timeout-multiplier X",
        "scales the time in which an agent of Harbor's must be set up", Effect.NONE)
    max_trial_cost: float | None = setting(None, positive, "limits --max-trial-cost USD",
        "stop an agent at this cost, and grade its work", Effect.SUBJECT)
    mcp_config: tuple[str, ...] = setting((), absolute_paths, "agent --mcp-config FILE",
        "give the agent the MCP servers of this .mcp.json or Harbor file; repeat it for several",
        Effect.SUBJECT)
    skills: tuple[str, ...] = setting((), _skill_sources, "agent --skill --skills DIR",
        "give it this skill, a folder of them or a git repository's; repeat it for several",
        Effect.SUBJECT, is_secret=True)
    agent_env: Mapping[str, str] = setting({}, assignments, "agent --agent-env --ae KEY=VALUE",
        "set this variable for the agent alone; repeat it for several", Effect.SUBJECT)
    fail_flagged: bool = setting(False, switch, "results --fail-flagged",
        "give 0 to an attempt that is flagged for tampering", Effect.CONDITION)
    keep_changes_mb: int = setting(100, whole, "results --keep-changes-mb MB",
        "keep an attempt's changed files up to this size, for regrading", Effect.NONE)
# fmt: on
