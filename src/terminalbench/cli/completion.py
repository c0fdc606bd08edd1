"""`tbench completion`. The script holds every word, so completing never has to start Python."""

import argparse
from collections.abc import Iterator

from terminalbench.cli.main import COMMANDS, Parser, load
from terminalbench.runs.options import RECIPES
from terminalbench.sandbox.registry import NAMES as BACKENDS

# The options check these values themselves, so the parsers do not know them.
_CHOICES = {
    "--env": BACKENDS,
    "--sandbox": BACKENDS,
    "--model-api-protocol": ("openai-chat", "openai-responses", "anthropic"),
    "--progress": ("auto", "plain", "none"),
    "--executor": ("local", "ray"),
    "--recipe": tuple(RECIPES),
}
# Bash splits --flag=value into three words, and zsh does not. Names are offered only where no
# file fits, since the shells offer files only when there is nothing else.
_SCRIPT = """\
_tbench() {{
    local now=${{COMP_WORDS[COMP_CWORD]}} before=${{COMP_WORDS[COMP_CWORD-1]}} choices= flag= file
    if [[ $now == = ]]; then
        now=
    elif [[ $before == = ]]; then
        before=${{COMP_WORDS[COMP_CWORD-2]}}
    elif [[ $now == --*=* ]]; then
        before=${{now%%=*}} flag=${{now%%=*}}= now=${{now#*=}}
    fi
    if ((COMP_CWORD == 1)); then
        choices="{commands}"
    elif [[ $now == -* ]]; then
        case ${{COMP_WORDS[1]}} in
{flags}
        esac
    else
        case "${{COMP_WORDS[1]}} $before" in
{values}
        *" -"*) ;;
        *)
            case "${{COMP_WORDS[1]}} $COMP_CWORD" in
            "eval 2" | "check 2" | "shell 2" | "tasks 2") choices=demo ;;
            "eval 3") choices="{harnesses}" ;;
            esac
            for file in "$now"*; do [[ -e $file ]] && choices= && break; done
            ;;
        esac
    fi
    COMPREPLY=($(compgen -P "$flag" -W "$choices" -- "$now"))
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
    from terminalbench.agents.registry import harness_names

    flags, values = {}, {f'*" {flag}"': " ".join(words) for flag, words in _CHOICES.items()}
    for name in COMMANDS:
        load(name).configure(parser := Parser())
        actions = list(all_actions(parser))
        flags[name] = " ".join(sorted({flag for one in actions for flag in one.option_strings}))
        for action in (one for one in actions if one.choices):
            for before in action.option_strings or [name]:
                values[f'"{name} {before}"'] = " ".join(map(str, action.choices or ()))
    script = _SCRIPT.format(
        commands=" ".join(COMMANDS),
        flags=_cases(flags),
        values=_cases(values),
        harnesses=" ".join(filter(str.isidentifier, harness_names())),
    )
    print(_FOR_ZSH * (args.shell == "zsh") + script, end="")
    return 0


def all_actions(parser: argparse.ArgumentParser) -> Iterator[argparse.Action]:
    for action in parser._actions:
        yield action
        if isinstance(action, argparse._SubParsersAction):
            for below in action.choices.values():
                yield from all_actions(below)


def _cases(choices: dict[str, str]) -> str:
    return "\n".join(f'        {key}) choices="{words}" ;;' for key, words in choices.items())
