import pytest

from terminalbench.core.errors import UsageError
from terminalbench.models.settings import resolve_model

BOTH = {"OPENAI_API_KEY": "openai-secret", "ANTHROPIC_API_KEY": "anthropic-secret"}
GPU = "http://gpu.example.test:8000"
LOCAL = "http://localhost:8000"


def resolved(name, environ=BOTH, **flags):
    settings = resolve_model(name, environ=environ, **flags)
    key = settings.api_key and settings.api_key.get_secret_value()
    return settings.name, settings.url, key


@pytest.mark.parametrize(
    ("typed", "name", "url", "key"),
    [
        ("gpt-5", "gpt-5", "https://api.openai.com/v1/chat/completions", "openai-secret"),
        ("openai/gpt-5", "gpt-5", "https://api.openai.com/v1/chat/completions", "openai-secret"),
        ("gpt-5-codex", "gpt-5-codex", "https://api.openai.com/v1/responses", "openai-secret"),
        ("claude-x", "claude-x", "https://api.anthropic.com/v1/messages", "anthropic-secret"),
        ("anthropic/x", "x", "https://api.anthropic.com/v1/messages", "anthropic-secret"),
    ],
)
def test_a_name_alone_finds_its_provider(typed, name, url, key):
    assert resolved(typed) == (name, url, key)


@pytest.mark.parametrize("name", ["openai/gpt-5", "anthropic/claude-x", "Qwen/Qwen3-8B"])
def test_a_gateway_gets_the_name_as_typed_and_never_anthropics_key(name):
    assert resolved(name, base_url=f"{LOCAL}/v1") == (
        name,
        f"{LOCAL}/v1/chat/completions",
        "openai-secret",
    )


@pytest.mark.parametrize(
    ("path", "protocol", "expected"),
    [
        ("", None, "/v1/chat/completions"),
        ("/v1/ \n", None, "/v1/chat/completions"),
        ("/api/v4", None, "/api/v4/chat/completions"),
        ("/v1/chat/completions", None, "/v1/chat/completions"),
        ("/v1/responses", None, "/v1/responses"),
        ("/v1", "openai-responses", "/v1/responses"),
        ("", "anthropic", "/v1/messages"),
        ("/v1", "anthropic", "/v1/messages"),
        ("/v1/messages", None, "/v1/messages"),
        ("/api/anthropic", None, "/api/anthropic/v1/messages"),
    ],
)
def test_base_urls_as_people_paste_them(path, protocol, expected):
    assert resolved("m", {}, base_url=LOCAL + path, protocol=protocol) == (
        "m",
        LOCAL + expected,
        None,
    )


def test_the_providers_variables_apply_and_flags_beat_them():
    environ = {"ANTHROPIC_BASE_URL": LOCAL, "ANTHROPIC_AUTH_TOKEN": "token\r\n"}
    assert resolved("claude-x", environ)[1:] == (f"{LOCAL}/v1/messages", "token")
    assert resolved("claude-x", environ, api_key="flag")[2] == "flag"
    gateway = {"OPENAI_BASE_URL": f"{LOCAL}/v1", "OPENAI_API_KEY": "k"}
    assert resolved("claude-x", gateway)[1:] == (f"{LOCAL}/v1/chat/completions", "k")


def test_a_key_in_the_environment_stays_with_its_provider():
    assert resolved("m", {"OPENAI_API_KEY": "k"}, base_url=LOCAL, protocol="anthropic")[2] is None
    assert resolved("m", {"ANTHROPIC_API_KEY": "k"}, base_url=LOCAL)[2] is None
    chat = {"base_url": "https://api.anthropic.com/v1", "protocol": "openai-chat"}
    assert resolved("claude-x", **chat)[2] == "anthropic-secret"
    with pytest.raises(UsageError, match="Set OPENROUTER_API_KEY"):
        resolved("openai/x", base_url="https://openrouter.ai/api/v1")


@pytest.mark.parametrize(
    ("url", "variable", "is_sent"),
    [
        ("https://models.example.test/v1", None, False),
        ("https://api.openai.com.example.test/v1", None, False),
        ("https://models.example.test/v1", "https://other.example.test/v1", False),
        ("http://models.example.test/v1", "https://models.example.test/v1", False),
        ("https://models.example.test/v2", "https://models.example.test/v1", True),
        ("http://[::1]:8000", None, True),
    ],
)
def test_a_key_in_the_environment_goes_to_no_stranger(url, variable, is_sent):
    environ = BOTH | {"OPENAI_ORG_ID": "org", "OPENAI_BASE_URL": variable or ""}
    settings = resolve_model("m", base_url=url, environ=environ)
    assert (bool(settings.api_key), bool(settings.headers)) == (is_sent, is_sent)
    assert ("No key was sent" in settings.key_advice) is not is_sent


@pytest.mark.parametrize(
    ("typed", "variables", "served_as", "url"),
    [
        ("openrouter/qwen/x", ["OPENROUTER_API_KEY"], "qwen/x", "https://openrouter.ai/api/v1"),
        ("deepseek/x", ["DEEPSEEK_API_KEY"], "x", "https://api.deepseek.com/v1"),
        ("together_ai/a/x", ["TOGETHERAI_API_KEY"], "a/x", "https://api.together.ai/v1"),
        (
            "gemini/x",
            ["GEMINI_API_KEY"],
            "x",
            "https://generativelanguage.googleapis.com/v1beta/openai",
        ),
        ("hosted_vllm/a/x", ["HOSTED_VLLM_API_KEY", "HOSTED_VLLM_API_BASE"], "a/x", f"{GPU}/v1"),
        ("ollama/x", ["OLLAMA_API_KEY"], "x", "http://localhost:11434/v1"),
        # A gateway that lists models by their makers.
        ("deepseek/x", ["OPENAI_API_KEY", "OPENAI_BASE_URL"], "deepseek/x", f"{GPU}/v1"),
    ],
)
def test_a_prefix_picks_the_address_and_the_key(typed, variables, served_as, url):
    environ = BOTH | dict(zip(variables, ("its own", GPU), strict=False))
    settings = resolve_model(typed, environ=environ)
    assert (settings.name, settings.served_as[0], settings.base_url) == (typed, served_as, url)
    assert settings.api_key.get_secret_value() == "its own"


@pytest.mark.parametrize(
    ("name", "agent", "protocol"),
    [
        ("claude-x", "openai-responses", "anthropic"),
        ("gpt-6", "anthropic", "openai-chat"),
        ("gpt-6", "openai-responses", "openai-responses"),
    ],
)
def test_the_model_picks_the_provider_whatever_the_agent_speaks(name, agent, protocol):
    assert resolve_model(name, agent_protocol=agent, environ=BOTH).protocol == protocol


def test_the_key_is_in_no_repr_or_dump():
    settings = resolve_model("gpt-5", environ=BOTH)
    shown = [repr(settings), str(settings), settings.model_dump(), settings.model_dump_json()]
    assert "openai-secret" not in repr([*shown, vars(settings)])


@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [
        (" ", {}, "name is empty"),
        ("gpt-5", {}, "Set OPENAI_API_KEY"),
        ("claude-x", {}, "Set ANTHROPIC_API_KEY"),
        ("Qwen/x", {"api_key": "secret"}, "--model-base-url"),
        ("open_router/x", {"api_key": "secret"}, "Did you mean 'openrouter'"),
        ("gemini/x", {}, "Set GEMINI_API_KEY"),
        ("hosted_vllm/x", {}, "HOSTED_VLLM_API_BASE"),
        ("m", {"protocol": "openai-response"}, "Did you mean 'openai-responses'"),
        ("m", {"base_url": "", "api_key": "secret"}, "--model-base-url is empty"),
        ("m", {"base_url": "localhost:8000"}, "not an http or https URL"),
        ("m", {"base_url": "http://localhost:port"}, "not an http or https URL"),
        ("m", {"base_url": "http://me:secret@localhost"}, "may not hold a user"),
        ("m", {"base_url": "http://localhost/v1?key=secret"}, "may not hold a user"),
        ("m", {"api_key": "secret\nsecret"}, "line break"),
        ("m", {"api_key": "k", "params": {"api_key": "secret"}}, "use --model-api-key"),
        ("m", {"api_key": "k", "params": {"stream": True}}, "cannot set 'stream'"),
        ("m", {"api_key": "k", "params": {"max_retries": -1}}, "max_retries"),
        ("m", {"api_key": "k", "params": {"prices": {"input": 1}}}, "prices.output"),
        ("m", {"api_key": "k", "params": {"top_p": float("nan")}}, "plain JSON"),
    ],
)
def test_bad_input_is_named_without_the_key(name, flags, message):
    with pytest.raises(UsageError, match=message) as raised:
        resolve_model(name, environ={}, **flags)
    assert "secret" not in str(raised.value)


@pytest.mark.parametrize("key", [None, "its-own"])
@pytest.mark.parametrize(("maker", "protocol"), [("OPENAI", None), ("ANTHROPIC", "anthropic")])
def test_headers_in_the_environment_go_only_where_a_key_would(maker, protocol, key):
    def at(url, **more):
        environ = {f"{maker}_CUSTOM_HEADERS": "X-Gateway-Key: secret", **more}
        return resolve_model("m", base_url=url, protocol=protocol, api_key=key, environ=environ)

    assert not at(GPU).headers and f"{maker}_CUSTOM_HEADERS" in at(GPU).key_advice
    for named in (at(LOCAL), at(GPU, **{f"{maker}_BASE_URL": GPU})):
        assert named.headers["x-gateway-key"].get_secret_value() == "secret"
