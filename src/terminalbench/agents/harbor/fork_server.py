"""This program imports Harbor once, which takes seconds, and forks a process for each trial."""

import os
import signal
import socket
import sys
import traceback
from contextlib import suppress
from dataclasses import replace
from importlib import import_module
from typing import IO, NoReturn

from terminalbench.agents.harbor import messages
from terminalbench.agents.harbor.messages import ProcessSettings


def main(control: socket.socket) -> None:
    """Fork a process for each socket that arrives on `control`. They end when the harness does."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # Nobody waits for them.
    given = set(os.environ.items())
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        with socket.socket(fileno=descriptors[0]) as channel:
            stream = channel.makefile("rb")
            launch, modules = messages.read(stream) or (None, ())
            for module in modules:
                with suppress(Exception):  # The new process will meet that again, and say so.
                    import_module(module)
            if launch and not os.fork():
                control.close()
                # LiteLLM sets one on import, without which its tokenizers are downloaded.
                environ = {**launch.environ, **dict(os.environ.items() - given)}
                _serve(replace(launch, environ=environ), channel, stream)
            stream.close()


def _serve(launch: ProcessSettings, channel: socket.socket, stream: IO[bytes]) -> NoReturn:
    try:
        os.setsid()
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        log = os.open(launch.log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        for standard in (1, 2):
            os.dup2(log, standard)
        os.environ.clear()
        os.environ.update(launch.environ)
        os.chdir(launch.cwd)
        sys.path[:] = launch.path

        from terminalbench.agents.harbor.worker import serve

        serve(channel, stream)
    except BaseException:
        traceback.print_exc()
    os._exit(1)


if __name__ == "__main__":
    main(socket.socket(fileno=int(sys.argv[1])))
