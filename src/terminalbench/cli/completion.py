"""`tbench completion` prints a script that holds every word, so that Tab never starts Python."""

import argparse
import re
from collections.abc import Iterator

from terminalbench.cli.main import COMMANDS, Parser, load

# shtab completes `--flag value`. These two make it complete `--flag=value` as well.
_BASH_WITHOUT_EQUALS = """
_tbench() {
  local word kept=()
  for word in "${COMP_WORDS[@]:0:COMP_CWORD}"; do [[ $word = = ]] || kept+=("$word"); done
  local COMP_WORDS=("${kept[@]}" "${COMP_WORDS[COMP_CWORD]#=}") COMP_CWORD=${#kept[@]}
  _shtab_tbench
}
complete -o bashdefault -F _tbench tbench"""
_ZSH_FLAG_WITH_VALUE = re.compile(r'(--[\w-]+(?:}")?)(?=\[.*\]:)')


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = 'In your shell\'s start-up file: eval "$(tbench completion bash)"'
    parser.add_argument("shell", choices=("bash", "zsh"))


def main(args: argparse.Namespace) -> int:
    import shtab

    from terminalbench.agents.registry import harness_names
    from terminalbench.models.providers import PROTOCOLS
    from terminalbench.runs.config import SETTINGS
    from terminalbench.sandbox.registry import backend_names

    choices = {name: setting.choices for name, setting in SETTINGS.items()}
    choices |= {"env": backend_names(), "model_api_protocol": PROTOCOLS}
    # These take a file too.
    names = {"tasks": ["demo"], "source": ["demo"], "harness": harness_names()}
    root = Parser(prog="tbench")
    commands = root.add_subparsers(parser_class=Parser)
    for name, (_, summary) in COMMANDS.items():
        load(name).configure(parser := commands.add_parser(name, help=summary))
        for action in all_actions(parser):
            action.choices = action.choices or choices.get(action.dest) or None
            if not action.choices and action.nargs != 0:
                words = " ".join(filter(str.isidentifier, names.get(action.dest, ())))
                vars(action)["complete"] = _file_or(action.dest, words) if words else shtab.FILE
    script = shtab.complete(root, args.shell)
    if args.shell == "zsh":
        print("(( $+functions[compdef] )) || { autoload -Uz compinit && compinit; }")
        print(_ZSH_FLAG_WITH_VALUE.sub(r"\1=", script))
    else:
        print(script + _BASH_WITHOUT_EQUALS)
    return 0


def all_actions(parser: argparse.ArgumentParser) -> Iterator[argparse.Action]:
    for action in parser._actions:
        yield action
        if isinstance(action, argparse._SubParsersAction):
            for below in action.choices.values():
                yield from all_actions(below)


def _file_or(name: str, words: str) -> dict[str, object]:
    """A function for each shell, which offers the words only where no file fits."""
    function = f"_tbench_{name}"
    bodies = {
        "bash": f'compgen -f -- "$1" || compgen -W "{words}" -- "$1"',
        "zsh": f"_files || compadd {words}",
    }
    preamble = {shell: f"{function}() {{ {body}; }}" for shell, body in bodies.items()}
    return {"bash": function, "zsh": function, "preamble": preamble}
