"""What `terminalbench` promises. A line here may gain an optional part, and never lose one."""

import dataclasses
import inspect
import re
from pathlib import Path

import pytest

import terminalbench as tb
from terminalbench.runs.config import SETTINGS

DOCS = Path(__file__).parents[2] / "docs"
PLACE = "sandbox_mode='auto', image=None"
CALLS = {
    "evaluate": "(tasks, harness='oracle', model=None, **options)",
    "evaluate_async": "async (tasks, harness='oracle', model=None, **options)",
    "compare": (
        "(sources, *, labels=None, baseline=None, vary=(), common=False, threshold=None, "
        "beyond_noise=False, min_shared=50.0, threshold_points=5.0, latest=())"
    ),
    "RunResult.details": "(self, task_id)",
    "AgentContext.run": "async (self, command, *, timeout=None, user=None, cwd=None, env=None)",
    "AgentContext.upload": "async (self, source, target)",
    "AgentContext.download": "async (self, source, target)",
    "AgentContext.type": "async (self, keys, *, wait=1)",
    "AgentContext.read": "async (self, path)",
    "AgentContext.write": "async (self, path, content)",
    "parse_task_spec": "(source)",
    "materialize_task": "(spec)",
    "load_task": "(path)",
    "LoadedTask.cleanup": "(self)",
    "build_session": f"(spec, workspace_root, provider=None, *, {PLACE})",
    "make_terminal_bench_blueprint": f"(spec, workspace_root, provider, *, {PLACE}, max_turns=20)",
    "run_acceptance": f"async (spec, workspace_root, *, {PLACE})",
    "make_acceptance_evaluator": f"(spec, workspace_root, *, {PLACE})",
    "Session.run": "async (self, agent=None)",
    "Pool": "(tasks, *, ready=0, **options)",
    "Pool.prepare": "async (self, task_id, count=1)",
    "Pool.reset": "async (self, start)",
    "Pool.reset_batch": "async (self, starts)",
    "Batch.step": "async (self, keys, *, wait=0)",
    "Batch.finish": "async (self)",
    "Episode.step": "async (self, keys='', *, wait=0, message='', until_idle=False)",
    "Episode.run": "async (self, command, *, timeout=None, message='')",
    **{f"Episode.{name}": "async (self)" for name in ("advance", "snapshot", "fork")},
    "Episode.finish": "async (self, stop_reason=None)",
    "Episode.close": "async (self)",
    "TextFormat": "(parser_name='json', *, prompt_template=None, max_observation_bytes=10000)",
    "TextFormat.opening": "(self, instruction, observation)",
    "TextFormat.parse": "(self, reply, *, truncated=False)",
    "TextFormat.describe": "(self, observation, action=None)",
    "Dialogue": "(episode, text_format=None, *, until_idle=False, max_wait=inf)",
    "Dialogue.take": "async (self, reply, *, truncated=False)",
    "Dialogue.fork": "async (self)",
    "AgentPool": "(tasks, harness, model, **options)",
    "AgentPool.roll_out": "async (self, task_id)",
    "TrlEnvironment": (
        "(tasks, *, max_turns=20, max_tokens=None, max_wait=60, until_idle=False, "
        "text_format=None, system_prompt=None, **options)"
    ),
    "TrlEnvironment.rollout": "(self, prompts, trainer)",
}
FIELDS = {
    "RunResult": "run_dir total evaluated errors accuracy accuracy_all stopped trials",
    "TrialResult": "task_id attempt reward correct stop_reason fault reason flags raw_reward",
    "TaskSpec": "id title repo goal acceptance_command timeout_seconds difficulty",
    "LoadedTask": "spec workspace_root",
    "Provider": "model base_url api_key protocol params",
    "AgentSpec": "harness params",
    "Blueprint": "session agent_spec",
    "Verdict": "kind reason",
    "Action": "keys complete warnings problem",
    "Segment": "token_ids loss_mask logprobs",
    "AcceptanceResult": "verdict exit_code output duration_ms",
    "SessionResult": "verdict exit_code output duration_ms stop_reason trajectory",
    "Observation": "screen new_output shell_exited exit_code output",
    "EpisodeResult": (
        "reward correct stop_reason reason flags tests output trajectory raw_reward rewards"
    ),
}
FIELDS["AgentRollout"] = f"{FIELDS['EpisodeResult']} task_id segments"
OTHERS = {
    "EvalOptions",
    "Fault",
    "ForkError",
    "NotComparable",
    "SandboxMode",
    "Snapshot",
    "UsageError",
    "load_environment",
}


def test_the_exports_are_these_and_each_is_on_the_page():
    assert set(tb.__all__) == {name.partition(".")[0] for name in CALLS} | set(FIELDS) | OTHERS
    page = (DOCS / "library.md").read_text()
    for name in tb.__all__:
        assert getattr(tb, name) and re.search(rf"\| .*`(await )?{name}[`(]", page), name


@pytest.mark.parametrize("name", CALLS)
def test_how_it_is_called(name):
    owner, _, method = name.partition(".")
    function = getattr(getattr(tb, owner), method) if method else getattr(tb, owner)
    given = inspect.signature(function).parameters.values()
    bare = inspect.Signature([one.replace(annotation=one.empty) for one in given])
    assert "async " * inspect.iscoroutinefunction(function) + str(bare) == CALLS[name]


@pytest.mark.parametrize("name", FIELDS)
def test_what_it_holds(name):
    kind = getattr(tb, name)
    held = getattr(kind, "_fields", None) or [field.name for field in dataclasses.fields(kind)]
    assert " ".join(held) == FIELDS[name]


def test_every_flag_that_means_something_here_is_an_option():
    assert SETTINGS.keys() ^ tb.EvalOptions.__annotations__ == {"progress", "fail_under"}
