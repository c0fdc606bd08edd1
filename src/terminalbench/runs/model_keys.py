"""This keeps a key that was given for one model from the address of another."""

from collections.abc import Iterable
from urllib.parse import urlsplit

from terminalbench.agents.registry import find_harness
from terminalbench.core.errors import UsageError
from terminalbench.core.variables import expand_variable
from terminalbench.runs.config import NO_KEY, RunConfig
from terminalbench.runs.experiment import Subject

_URL, _KEY = "model_base_url", "model_api_key"


def refuse_stray_keys(runs: Iterable[tuple[Subject, RunConfig]]) -> None:
    """A flag, or a setting for the whole file, must not part a model's key from its address."""
    pairs = [(subject.settings, config) for subject, config in runs if config.model]
    if len(pairs) < 2:
        return
    are_alike = len({(own.get(_URL), own.get(_KEY)) for own, _ in pairs}) == 1
    for own, config in pairs:
        has_own_key = config.model_api_key == own.get(_KEY) and own.get(_KEY) not in (None, NO_KEY)
        if has_own_key and config.model_base_url != own.get(_URL) and not are_alike:
            raise UsageError(
                f"The key of {config.model} would go to an address that was not given with it. "
                f"Give each model its {_URL} beside its key, and none for all of them."
            )
    shared = {
        config.model_api_key for own, config in pairs if config.model_api_key != own.get(_KEY)
    }
    for key in shared - {None, NO_KEY}:
        given = (config for _, config in pairs if config.model_api_key == key)
        if len(servers := sorted({urlsplit(_address(one)).netloc for one in given})) > 1:
            raise UsageError(
                f"One key would go to several servers: {', '.join(servers)}. Give each model its "
                f"own {_KEY} in an experiment file, or leave the key to each provider's variable."
            )


def _address(config: RunConfig) -> str:
    from terminalbench.models.settings import resolve_model

    url = config.model_base_url
    return resolve_model(
        config.model or "",
        protocol=config.model_api_protocol,
        agent_protocol=find_harness(config.harness).protocol,
        base_url=url and expand_variable(url, "--model-base-url"),
        api_key=NO_KEY,
    ).base_url
