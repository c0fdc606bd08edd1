"""An edit to what a Python agent uses makes it another agent, and no other edit does."""

import sys

from support.experiments import run, write_task
from support.tasks import write_files
from terminalbench.agents.python.code_digest import code_digest
from terminalbench.agents.python.configure import import_class

FILES = {
    "digested.py": """
import functools, json, os, digested_helpers
from dataclasses import dataclass

PROMPT, TOOLS, API_KEY, K = "be brief", [{"name": "bash"}], "made-up", 3

@dataclass
class Limits:
    turns: int = 7

LIMITS = Limits()

@functools.cache
def shell():
    return "true"

class Base:
    @staticmethod
    def greet():
        return "hello"

class Mine(Base):
    async def run(self, context):
        json.dumps([PROMPT, TOOLS, API_KEY, LIMITS.turns, os.environ.get("HOME")])
        await context.run(" ".join(digested_helpers.quoted(shell()) for _ in "x"))
""",
    "digested_helpers.py": "def quoted(word):\n    return f'({word})'\n",
}


def agent(folder, monkeypatch, old="", new=""):
    write_files(folder, {name: text.replace(old, new) for name, text in FILES.items()})
    monkeypatch.setattr(sys, "path", [*sys.path])
    for name in FILES:
        sys.modules.pop(name.removesuffix(".py"), None)
    return f"{folder}/digested.py:Mine"


def test_it_follows_what_the_class_uses(tmp_path, monkeypatch):
    same = [("", ""), ('", 3', '", 5'), ("made-up", "another")]
    other = [(word, word.upper()) for word in ("brief", "bash", "true", "hello")]
    other += [("= 7", "= 8"), ("({word})", "{word}")]
    digests = [
        code_digest(import_class(agent(tmp_path / str(number), monkeypatch, *edit)))
        for number, edit in enumerate(same + other)
    ]
    assert len(set(digests[:3])) == 1 and len(set(digests)) == 1 + len(other)


def test_attempts_are_not_taken_over_from_another_prompt(native_image, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_task("a")
    run("eval", "tasks", agent(tmp_path / "first", monkeypatch))
    edited = agent(tmp_path / "second", monkeypatch, "brief", "thorough")
    said = run("eval", "tasks", edited, "--from=results", "--dry-run")
    assert "differs in the agent's code." in said.err and "Would run 1 " in said.out
