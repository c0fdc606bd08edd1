"""terminalbench evaluates AI agents on terminal tasks. It exports its public names here."""

# Each name is imported on first use, so that the commands start quickly.
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from terminalbench.agents.python.context import AgentContext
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
    from terminalbench.api.training.episode import (
        Episode,
        EpisodeResult,
        ForkError,
        Observation,
        Snapshot,
    )
    from terminalbench.api.training.pool import Batch, Pool
    from terminalbench.api.verifiers.environment import load_environment
    from terminalbench.core.errors import Fault, UsageError

__version__ = "0.1.0"

__all__ = [
    "AcceptanceResult",
    "AgentContext",
    "AgentSpec",
    "Batch",
    "Blueprint",
    "Episode",
    "EpisodeResult",
    "EvalOptions",
    "Fault",
    "ForkError",
    "LoadedTask",
    "Observation",
    "Pool",
    "Provider",
    "RunResult",
    "SandboxMode",
    "Session",
    "SessionResult",
    "Snapshot",
    "TaskSpec",
    "TrialResult",
    "UsageError",
    "Verdict",
    "build_session",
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
    "api.session",
    "api.training.episode",
    "api.training.pool",
    "api.verifiers.environment",
)

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        from importlib import import_module

        for home in _HOMES if name in __all__ else ():
            if found := vars(import_module(f"terminalbench.{home}")).get(name):
                return found
        raise AttributeError(f"module 'terminalbench' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
