"""terminalbench evaluates AI agents on terminal tasks. It exports its public names here."""

# Each name is imported on first use, so that the commands start quickly.
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from terminalbench.agents.python.context import AgentContext
    from terminalbench.agents.terminus2.text_format import Action, TextFormat
    from terminalbench.api.evaluation import (
        EvalOptions,
        RunResult,
        TrialResult,
        evaluate,
        evaluate_async,
    )
    from terminalbench.api.session import (
        AcceptanceResult,
        AgentSpec,
        Blueprint,
        Provider,
        SandboxMode,
        Session,
        SessionResult,
        Verdict,
        build_session,
        make_acceptance_evaluator,
        make_terminal_bench_blueprint,
        run_acceptance,
    )
    from terminalbench.api.specs import (
        LoadedTask,
        TaskSpec,
        load_task,
        materialize_task,
        parse_task_spec,
    )
    from terminalbench.api.training.agent_pool import AgentPool, AgentRollout, Segment
    from terminalbench.api.training.dialogue import Dialogue
    from terminalbench.api.training.episode import (
        Episode,
        EpisodeResult,
        ForkError,
        Observation,
        Snapshot,
    )
    from terminalbench.api.training.pool import Batch, Pool
    from terminalbench.api.trl.environment import TrlEnvironment
    from terminalbench.api.verifiers.environment import load_environment
    from terminalbench.core.errors import Fault, UsageError
    from terminalbench.reports.comparison.compare import NotComparable, compare

__version__ = "0.2.0"

__all__ = [
    "AcceptanceResult",
    "Action",
    "AgentContext",
    "AgentPool",
    "AgentRollout",
    "AgentSpec",
    "Batch",
    "Blueprint",
    "Dialogue",
    "Episode",
    "EpisodeResult",
    "EvalOptions",
    "Fault",
    "ForkError",
    "LoadedTask",
    "NotComparable",
    "Observation",
    "Pool",
    "Provider",
    "RunResult",
    "SandboxMode",
    "Segment",
    "Session",
    "SessionResult",
    "Snapshot",
    "TaskSpec",
    "TextFormat",
    "TrialResult",
    "TrlEnvironment",
    "UsageError",
    "Verdict",
    "build_session",
    "compare",
    "evaluate",
    "evaluate_async",
    "load_environment",
    "load_task",
    "make_acceptance_evaluator",
    "make_terminal_bench_blueprint",
    "materialize_task",
    "parse_task_spec",
    "run_acceptance",
]

# Lightest first: a name comes from the first that has it, and the rest are never imported.
_HOMES = (
    "core.errors",
    "api.specs",
    "agents.python.context",
    "api.evaluation",
    "reports.comparison.compare",
    "api.session",
    "api.training.episode",
    "api.training.pool",
    "api.verifiers.environment",
    "api.training.agent_pool",
    "agents.terminus2.text_format",
    "api.training.dialogue",
    "api.trl.environment",
)
_FOR_VERIFIERS = {
    "TerminalTaskset": "api.verifiers.v1.taskset",
    "TerminalHarness": "api.verifiers.v1.harness",
    "TerminalEnv": "api.verifiers.v1.env",
}

if not TYPE_CHECKING:
    # verifiers 0.4 finds a plug-in's classes in `__all__`. They are listed only once it is loaded,
    # so that `import *` works without it.
    _EXPORTS = globals().pop("__all__")

    def __getattr__(name: str) -> object:
        import sys
        from importlib import import_module

        plug_in = _FOR_VERIFIERS if "verifiers.v1" in sys.modules else {}
        if name == "__all__":
            return [*_EXPORTS, *plug_in]
        for home in [plug_in[name]] if name in plug_in else _HOMES if name in _EXPORTS else ():
            if found := vars(import_module(f"terminalbench.{home}")).get(name):
                return found
        raise AttributeError(f"module 'terminalbench' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return _EXPORTS
