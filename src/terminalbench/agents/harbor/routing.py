"""This leads an agent's model requests to the gateway, and keeps the user's secrets from it."""

import os
import re
from collections.abc import Iterable, Mapping

from terminalbench.agents.loopback import without_proxy
from terminalbench.models.providers import ANTHROPIC, OPENAI, PROVIDERS, maker_of

PROTOCOLS = {"openai_chat_completions", "openai_responses", "anthropic_messages"}
"""Those of the gateway, by Harbor's names."""
ADDRESSES = (*OPENAI.url_variables, *ANTHROPIC.url_variables)
KEYS = (OPENAI.key_variables[0], ANTHROPIC.key_variables[0])

_OWN_PROTOCOL = ("gemini", "ollama", "ollama_chat")
"""Under these prefixes, clients speak what the gateway does not."""
_INHERITED = re.compile(
    r"PATH|HOME|USER|LOGNAME|SHELL|TERM|TZ|TMPDIR|LANG|LANGUAGE|LC_\w+|XDG_\w+_HOME|PYTHON\w+"
    r"|VIRTUAL_ENV|CONDA_PREFIX|(DY)?LD_LIBRARY_PATH|SSL_CERT_(FILE|DIR)|REQUESTS_CA_BUNDLE"
    r"|HF_HOME|HF_HUB_OFFLINE|TIKTOKEN_CACHE_DIR|LITELLM_LOCAL_\w+|HARBOR_TELEMETRY"
)
_PROXY = re.compile(r"(https?|all|no)_proxy", re.IGNORECASE)


def inherited_variables(named: Iterable[str] = ()) -> dict[str, str]:
    """Choose the few variables of this machine that an agent sees.

    It may copy any of them into the sandbox.
    """
    kept = {
        name: value
        for name, value in os.environ.items()
        if _INHERITED.fullmatch(name) or (_PROXY.fullmatch(name) and "@" not in value)
    }
    # LiteLLM would load a `.env` that it finds.
    quiet = {"PYTHON_DOTENV_DISABLED": "1", "LITELLM_MODE": "PRODUCTION", "PYTHONUNBUFFERED": "1"}
    return kept | without_proxy(kept) | quiet | {name: os.environ[name] for name in named}


def for_process(agent_env: Mapping[str, str]) -> dict[str, str]:
    """An agent may look for these in `os.environ`, but for those that describe the sandbox."""
    return {
        name: value
        for name, value in agent_env.items()
        if not (_INHERITED.fullmatch(name) or _PROXY.fullmatch(name) or name.startswith("LD_"))
    }


def gateway_variables(model: str, url: str, token: str) -> dict[str, str]:
    """Make the variables that point a client at the gateway.

    They are those of the model's own provider, and the two families that every client falls back
    on.
    """
    prefix = model.partition("/")[0]
    variables = dict.fromkeys(ADDRESSES, url) | dict.fromkeys(KEYS, token)
    for name in ("litellm_proxy", prefix):
        if (provider := PROVIDERS.get(name)) and provider not in (OPENAI, ANTHROPIC):
            stems = (name.upper(), provider.stem or name.upper())
            variables |= {f"{s}_{end}": url for s in stems for end in ("BASE_URL", "API_BASE")}
            variables |= dict.fromkeys(provider.key_variables, token)
    if prefix == "mistral":  # LiteLLM knows no other name for its address.
        variables["MISTRAL_AZURE_API_BASE"] = url
    return variables


def routed_name(model: str, *, is_installed: bool) -> str:
    """The name by which a client speaks one of the gateway's protocols.

    The provider never sees it, since the gateway names the run's model.
    """
    prefix, _, bare = model.partition("/")
    if bare and prefix in PROVIDERS and prefix not in _OWN_PROTOCOL:
        return model
    name = bare if prefix in _OWN_PROTOCOL and bare else model
    if maker := maker_of(model):
        return f"{maker.name}/{name.rpartition('/')[2]}"
    # Under `openai/`, LiteLLM drops settings such as `thinking`. Programs know no other prefix.
    return f"{'openai' if is_installed else 'litellm_proxy'}/{name}"
