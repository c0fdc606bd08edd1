"""Pressing Tab in real shells."""

import pytest

from support.cli import tbench, wait_until
from support.programs import require

COMPLETED = {
    "che": "check",
    "eval x --task-c": "eval x --task-concurrency",
    "image pr": "image prune",
    "export x --format ju": "export x --format junit",
    "shell x --env d": "shell x --env docker",
    "shell x --env=na": "shell x --env=native",
    "eval x --executor r": "eval x --executor ray",
    "eval de": "eval demo",
    "eval x term": "eval x terminus2",
    "eval x mi": "eval x mine.yaml",
    "eval --config mi": "eval --config mine.yaml",
}


@pytest.mark.parametrize(("shell", "bare"), [("bash", "--norc"), ("zsh", "-f")])
def test_tab_completes_commands_flags_values_and_files(tmp_path, tmux, shell, bare):
    def until(text):
        wait_until(lambda: f"\n{text}\n" in tmux("capture-pane", "-p"), 30)

    (tmp_path / "mine.yaml").touch()
    script = tbench("completion", shell, cwd=tmp_path).stdout
    (tmp_path / "script").write_text(script + 'tbench() { echo "$*" >> typed; }; unset HISTFILE')
    home = ("-c", tmp_path, "-e", f"HOME={tmp_path}", "-e", f"ZDOTDIR={tmp_path}")
    tmux("new-session", "-d", "-y", "100", *home, require(shell), bare)
    tmux("send-keys", 'eval "$(cat script)"; echo; echo ready', "Enter")
    until("ready")
    for line in COMPLETED:
        tmux("send-keys", f"tbench {line}", "Tab", "Enter")
    tmux("send-keys", "echo; echo done", "Enter")
    until("done")
    assert (tmp_path / "typed").read_text().splitlines() == list(COMPLETED.values())
