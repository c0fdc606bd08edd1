"""`tbench completion`. The script holds every word, so completing never has to start Python."""

import argparse
import importlib
from collections.abc import Iterator

from terminalbench.cli.main import COMMANDS, Parser

_CHOICES = {
    "--env": "auto native docker prime inproc",
    "--sandbox": "auto native docker prime inproc",
    "--model-api-protocol": "openai-chat openai-responses anthropic",
    "--progress": "auto plain none",
    "--executor": "local ray",
}
_SCRIPT = """\
_tbench() {{
    local now=${{COMP_WORDS[COMP_CWORD]}} before=${{COMP_WORDS[COMP_CWORD-1]}} choices=
    if ((COMP_CWORD == 1)); then
        choices="{commands}"
    elif [[ $now == -* ]]; then
        case ${{COMP_WORDS[1]}} in
{flags}
        esac
    else
        case "${{COMP_WORDS[1]}} $before" in
{values}
        esac
    fi
    COMPREPLY=($(compgen -W "$choices" -- "$now"))
}}
complete -o default -F _tbench tbench
"""
_FOR_ZSH = """\
(( $+functions[compdef] )) || { autoload -Uz compinit && compinit; }
autoload -Uz bashcompinit && bashcompinit
"""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = 'In your shell\'s start-up file: eval "$(tbench completion bash)"'
    parser.add_argument("shell", choices=("bash", "zsh"))


def main(args: argparse.Namespace) -> int:
    flags, values = {}, {f'*" {flag}"': words for flag, words in _CHOICES.items()}
    for name, (module, _) in COMMANDS.items():
        importlib.import_module(f"terminalbench.cli.{module}").configure(parser := Parser())
        actions = list(_actions(parser))
        flags[name] = " ".join(sorted({flag for one in actions for flag in one.option_strings}))
        for action in (one for one in actions if one.choices):
            for before in action.option_strings or [name]:
                values[f'"{name} {before}"'] = " ".join(map(str, action.choices or ()))
    script = _SCRIPT.format(commands=" ".join(COMMANDS), flags=_cases(flags), values=_cases(values))
    print(_FOR_ZSH * (args.shell == "zsh") + script, end="")
    return 0


def _actions(parser: argparse.ArgumentParser) -> Iterator[argparse.Action]:
    for action in parser._actions:
        yield action
        if isinstance(action, argparse._SubParsersAction):
            for below in action.choices.values():
                yield from _actions(below)


def _cases(choices: dict[str, str]) -> str:
    return "\n".join(f'        {key}) choices="{words}" ;;' for key, words in choices.items())
