"""This says in which settings two runs differ, so that their attempts may not be mixed."""

from terminalbench.core.json_type import Json
from terminalbench.core.settings import Effect
from terminalbench.runs.plan import Plan

OF_THE_TESTS = frozenset(
    {
        *("verifier_timeout", "max_verifier_timeout", "verifier_timeout_multiplier"),
        *("verifier_env", "allow_verifier_host"),
    }
)
"""The agent meets none of these, so regrading makes up for a difference in them."""

_KNOWN_BY_OUTCOME = ("env", "env_params", "model_api_protocol")
"""What came of these is compared: each trial's back end, and the protocol that was spoken."""
_OF_THE_CONNECTION = ("request_timeout", "timeout", "max_retries", "retry_delay")


def differing_controls(first: Plan, second: Plan) -> list[str]:
    """The names of the settings, as a config file has them. Both plans must be as stored."""
    ours, theirs = _controls(first), _controls(second)
    return [name for name in ours | theirs if ours.get(name) != theirs.get(name)]


def subject_of(plan: Plan) -> tuple[str, str | None]:
    return plan.agent["name"], plan.model["name"] if plan.model else None


def address_of(plan: Plan) -> str | None:
    return plan.model["base_url"] if plan.model else None


def _controls(plan: Plan) -> Json:
    config, agent = plan.config, plan.agent
    found: Json = dict(zip(("harness", "model"), subject_of(plan), strict=True))
    # The agents that bear our own version are told apart by their prompts.
    found["the agent's version"] = agent["version"] != plan.version and agent["version"]
    found["the agent's prompt or definition"] = agent["prompt_digest"]
    found["the agent's code"] = agent.get("code_digest")
    for effect in (Effect.SUBJECT, Effect.CONDITION, Effect.OVERRIDE):
        found |= config.changed(effect)
    found |= agent.get("inputs", {})  # By their content, wherever that lay.
    for name in (*_KNOWN_BY_OUTCOME, "harness_params", "model_params"):
        found.pop(name, None)
    found |= _keys("harness_params", dict(config.harness_params), "prompt_template")
    if plan.model:
        found["model_api_protocol"] = plan.model["protocol"]
        # A price changes a score only by ending an agent's work.
        prices = () if config.max_trial_cost else ("prices",)
        found |= _keys("model_params", plan.model["params"], *_OF_THE_CONNECTION, *prices)
    return found


def _keys(setting: str, params: Json, *left_out: str) -> Json:
    return {f"{setting}.{key}": value for key, value in params.items() if key not in left_out}
