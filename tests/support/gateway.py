"""A model client in bash, for agents that run in the tests' image."""

import json

from support.cli import QUICK_MODEL, details, evaluate
from support.tasks import harbor_task

ASK = r"""
# ask BODY [TOKEN [PATH]]: print the gateway's whole reply.
ask() {
    local place=${ANTHROPIC_BASE_URL#http://} LC_ALL=C
    exec 3<>"/dev/tcp/${place/://}"
    printf 'POST %s HTTP/1.0\r\nAuthorization: Bearer %s\r\nContent-Length: %d\r\n\r\n%s' \
        "${3:-/v1/chat/completions}" "${2:-$OPENAI_API_KEY}" "${#1}" "$1" >&3
    cat <&3
}
HELLO='{"messages": [{"role": "user", "content": "Hello"}]}'
STREAMED='{"stream": true, "messages": [{"role": "user", "content": "Hello"}]}'
"""


def run_command(script, cwd, *flags, model=None, expect=0, **params):
    """Run a script that has `ask` as the agent, and give the attempts."""
    if not (cwd / "task").exists():
        harbor_task(cwd / "task")
    words = ["task", "command", "--harness-params", json.dumps({"command": ASK + script} | params)]
    if model:
        words += ["scripted", "--model-base-url", model.url, "--model-params", QUICK_MODEL]
    run = evaluate(*words, *flags, "--max-retries=0", cwd=cwd, expect=expect)["run_dir"]
    attempts = details(run, "task")["attempts"]
    for attempt in attempts:
        log = run / attempt["folder"] / "agent.log"
        attempt |= {"log": log.read_text() if log.exists() else None, "run": run}
    return attempts
