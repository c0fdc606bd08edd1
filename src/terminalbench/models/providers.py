"""These are the providers that a model's name can pick, and the variables with their keys."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, get_args
from urllib.parse import urlsplit

ApiProtocol = Literal["openai-chat", "openai-responses", "anthropic"]
PROTOCOLS: tuple[ApiProtocol, ...] = get_args(ApiProtocol)


@dataclass(frozen=True)
class KnownProvider:
    """This is a hosted service or a kind of server, under the name that Harbor gives it."""

    name: str
    url: str | None = None
    protocols: tuple[ApiProtocol, ...] = PROTOCOLS
    """Those that it may speak. One that it turns out to lack is translated."""
    other_keys: tuple[str, ...] = ()
    is_maker: bool = False
    """Gateways list its models under its name."""
    stem: str | None = None
    """How its variables begin, if not with its name."""

    @property
    def host(self) -> str | None:
        """None for a server that users run themselves."""
        return urlsplit(self.url).hostname if self.url and self.url.startswith("https") else None

    @property
    def key_variables(self) -> tuple[str, ...]:
        return (self.variable("API_KEY"), *self.other_keys)

    @property
    def url_variables(self) -> tuple[str, ...]:
        return (self.variable("BASE_URL"), self.variable("API_BASE"))

    def variable(self, ending: str) -> str:
        return f"{self.stem or self.name.upper()}_{ending}"


_CHAT: tuple[ApiProtocol, ...] = ("openai-chat",)

OPENAI = KnownProvider("openai", "https://api.openai.com/v1", PROTOCOLS[:2], is_maker=True)
ANTHROPIC = KnownProvider(
    "anthropic", "https://api.anthropic.com", ("anthropic",), ("ANTHROPIC_AUTH_TOKEN",), True
)
GEMINI = KnownProvider(
    "gemini",
    "https://generativelanguage.googleapis.com/v1beta/openai",
    _CHAT,
    ("GOOGLE_API_KEY", "GOOGLE_GENERATIVE_AI_API_KEY"),
    is_maker=True,
)

PROVIDERS: Mapping[str, KnownProvider] = {
    provider.name: provider
    for provider in (
        OPENAI,
        ANTHROPIC,
        GEMINI,
        KnownProvider("openrouter", "https://openrouter.ai/api/v1", other_keys=("OR_API_KEY",)),
        KnownProvider("deepseek", "https://api.deepseek.com/v1", _CHAT, is_maker=True),
        KnownProvider("xai", "https://api.x.ai/v1", _CHAT, is_maker=True),
        KnownProvider("mistral", "https://api.mistral.ai/v1", _CHAT, is_maker=True),
        KnownProvider("moonshot", "https://api.moonshot.ai/v1", _CHAT, is_maker=True),
        KnownProvider("minimax", "https://api.minimax.io/v1", _CHAT, is_maker=True),
        KnownProvider("zai", "https://api.z.ai/api/paas/v4", _CHAT, is_maker=True),
        KnownProvider("cerebras", "https://api.cerebras.ai/v1", _CHAT, is_maker=True),
        KnownProvider("dashscope", "https://dashscope.aliyuncs.com/compatible-mode/v1", _CHAT),
        KnownProvider("groq", "https://api.groq.com/openai/v1", _CHAT, is_maker=True),
        KnownProvider("deepinfra", "https://api.deepinfra.com/v1/openai", _CHAT),
        KnownProvider("sambanova", "https://api.sambanova.ai/v1", _CHAT),
        KnownProvider("nvidia_nim", "https://integrate.api.nvidia.com/v1", _CHAT),
        KnownProvider(
            "together_ai",
            "https://api.together.ai/v1",
            _CHAT,
            ("TOGETHER_API_KEY", "TOGETHERAI_API_KEY", "TOGETHER_AI_TOKEN"),
        ),
        KnownProvider(
            "fireworks_ai",
            "https://api.fireworks.ai/inference/v1",
            _CHAT,
            ("FIREWORKS_AI_API_KEY", "FIREWORKSAI_API_KEY", "FIREWORKS_AI_TOKEN"),
            stem="FIREWORKS",
        ),
        KnownProvider("hosted_vllm"),
        KnownProvider("litellm_proxy"),
        KnownProvider("lm_studio", "http://localhost:1234/v1"),
        KnownProvider("ollama", "http://localhost:11434/v1"),
        KnownProvider("ollama_chat", "http://localhost:11434/v1", stem="OLLAMA"),
    )
}


def provider_at(url: str) -> KnownProvider | None:
    host = urlsplit(url).hostname
    return next((provider for provider in PROVIDERS.values() if provider.host == host), None)


def maker_of(model: str) -> KnownProvider | None:
    """OpenAI or Anthropic, for one of their closed models under any gateway's name for it."""
    name = model.rpartition("/")[2].lower()
    if "claude" in name:
        return ANTHROPIC
    is_numbered = name[:1] == "o" and name[1:2].isdigit()
    is_openais = is_numbered or (name.startswith(("gpt-", "codex")) and "gpt-oss" not in name)
    return OPENAI if is_openais else None
