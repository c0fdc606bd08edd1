"""The variables that our scripts are started with."""

import posixpath
from collections.abc import Iterable, Mapping

from terminalbench.sandbox.protocol import Command
from terminalbench.sandbox.remote.provider import Container
from terminalbench.sandbox.toolkit import MOUNT


def for_relay(container: Container, command: Command) -> dict[str, str]:
    """Those that tell scripts/relay.sh what to run."""
    env = {**container.env, **command.env}
    words = [*(f"{name}={value}" for name, value in env.items()), *command.argv]
    variables = {f"TBENCH_{number}": word for number, word in enumerate(words)}
    quoted = " ".join(f'"${{{name}}}"' for name in variables)
    return variables | {
        "TBENCH_WORDS": f'-i -- "HOME=${{HOME}}" {quoted}',
        "TBENCH_CWD": posixpath.join(container.workdir, command.cwd or ""),
    }


def blanked(inherited: Iterable[str], variables: Mapping[str, str]) -> dict[str, str]:
    """A command inherits the container's variables, and none of them may steer our programs."""
    env = {name: "" for name in inherited if name != "HOME"}
    # Without SHELL, bash would look its user up, by whichever libraries the image names.
    return env | {"LC_ALL": "C", "SHELL": f"{MOUNT}/bin/bash", "PATH": f"{MOUNT}/none", **variables}
