"""Whole trials against a real llama.cpp server. Its model is too small to solve anything."""

import json

import pytest

from support.cli import details, evaluate
from support.images import BASE
from support.llama_cpp import LONGEST_CONTEXT, llama_server, write_weights
from support.programs import require

pytestmark = [pytest.mark.exhaustive, pytest.mark.timeout(1800), pytest.mark.usefixtures("native")]


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    require("llama-server")
    return write_weights(tmp_path_factory.mktemp("model") / "small.gguf")


def attempt_on(url, harness, cwd, *flags, **params):
    task = ("demo", harness, "small", "--task=hello-file", "--image", BASE, "--agent-timeout=1500")
    given = ("--model-base-url", url, "--harness-params", json.dumps(params), *flags)
    [attempt] = details(evaluate(*task, *given, cwd=cwd)["run_dir"], "hello-file")["attempts"]
    assert attempt["fault"] is None and attempt["reward"] is not None
    assert attempt["metrics"]["completion_tokens"] > 0 == attempt["metrics"]["provider_failures"]
    return attempt


@pytest.mark.parametrize("protocol", ["openai-chat", "openai-responses", "anthropic"])
def test_terminus2_goes_on_past_a_full_context(weights, tmp_path, protocol):
    with llama_server(weights, 1024) as url:
        flag = f"--model-api-protocol={protocol}"
        attempt = attempt_on(url, "terminus2", tmp_path, flag, max_turns=8)
    assert attempt["stop_reason"] == "max_turns"
    assert any("context" in step.get("extra", ()) for step in attempt["trajectory"]["steps"])


@pytest.mark.parametrize("flags", [[], ["--model-api-protocol=openai-chat"]], ids=["found", "chat"])
@pytest.mark.parametrize("harness", ["codex", "claude_code"])
def test_an_installed_agent_completes_a_trial(weights, tmp_path, harness, flags):
    with llama_server(weights, LONGEST_CONTEXT) as url:
        attempt = attempt_on(url, harness, tmp_path, *flags, max_turns=2)
    assert attempt["metrics"]["prompt_tokens"] > 1000
    assert attempt["conditions"]["translations"] or not flags
