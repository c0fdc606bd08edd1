"""This keeps a key that was given for one model from the address of another."""

from collections.abc import Iterable
from urllib.parse import urlsplit

from terminalbench.agents.registry import find_harness
from terminalbench.core.errors import UsageError
from terminalbench.core.variables import expand_variable
from terminalbench.models.providers import provider_at
from terminalbench.runs.config import NO_KEY, RunConfig
from terminalbench.runs.experiment import Subject

_URL, _KEY = "model_base_url", "model_api_key"


def refuse_stray_keys(runs: Iterable[tuple[Subject, RunConfig]]) -> None:
    """No flag, variable or setting for the whole file may part a model's key from its address."""
    pairs = [(subject.settings, config) for subject, config in runs if config.model]
    if len(pairs) < 2:
        return
    configs = [config for _, config in pairs]
    are_alike = len({(own.get(_URL), own.get(_KEY)) for own, _ in pairs}) == 1
    for own, config in pairs:
        if (key := config.model_api_key) in (None, NO_KEY):
            continue
        if key != own.get(_KEY):
            _refuse_several_servers(one for one in configs if one.model_api_key == key)
        elif not are_alike and _is_misdirected(config, own.get(_URL), configs):
            raise UsageError(
                f"The key of {config.model} would go to an address that was not given with it. "
                f"Give each model its {_URL} beside its key, and none for all of them."
            )


def _refuse_several_servers(configs: Iterable[RunConfig]) -> None:
    if len(servers := sorted({*map(_server, configs)})) > 1:
        raise UsageError(
            f"One key would go to several servers: {', '.join(servers)}. Give each model its "
            f"own {_KEY} in an experiment file, or leave the key to each provider's variable."
        )


def _is_misdirected(config: RunConfig, own_url: str | None, configs: Iterable[RunConfig]) -> bool:
    if config.model_base_url:
        return config.model_base_url != own_url
    # A variable such as OPENAI_BASE_URL, set for one model, draws other makers' models too.
    others = (one for one in configs if one.model_api_key != config.model_api_key)
    return not provider_at(f"//{(server := _server(config))}") and server in map(_server, others)


def _server(config: RunConfig) -> str:
    from terminalbench.models.settings import resolve_model

    url = config.model_base_url
    settings = resolve_model(
        config.model or "",
        protocol=config.model_api_protocol,
        agent_protocol=find_harness(config.harness).protocol,
        base_url=url and expand_variable(url, "--model-base-url"),
        api_key=NO_KEY,
    )
    return urlsplit(settings.base_url).netloc
