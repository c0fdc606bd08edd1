"""The program in a window that `launch` opened. The two talk through files in a private folder."""

import logging
import os
import pickle
import sys
import time
import traceback
from pathlib import Path
from typing import NamedTuple

from terminalbench.core.errors import UsageError
from terminalbench.core.publish import publish
from terminalbench.emulator.outcome import Outcome
from terminalbench.emulator.settings import Settings
from terminalbench.emulator.stops import Failed, Interrupted, interruptible
from terminalbench.emulator.suite import run_suite
from terminalbench.emulator.tty import Size

JOB, PID, ANSWER = "job", "pid", "answer"

_RESIZE_SECONDS = 3


class Job(NamedTuple):
    settings: Settings
    size: Size
    folder: str
    variables: dict[str, str]
    """A window that a running emulator opens has that process's environment, not ours."""


def main() -> None:
    exchange = Path(sys.argv[1])
    _hand_over(exchange / PID, os.getpid())
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    answer: Outcome | Failed
    try:
        with interruptible():
            answer = _work(pickle.loads((exchange / JOB).read_bytes()))
    except Interrupted:
        answer = Failed("the run was interrupted, or its window was closed")
    except Failed as failure:
        answer = failure
    except UsageError as error:
        answer = Failed(str(error), exit_code=2)
    except OSError as error:
        answer = Failed(str(error))
    except Exception:  # The window closes with this process, so nobody would read it there.
        answer = Failed(traceback.format_exc())
    _hand_over(exchange / ANSWER, answer)


def _work(job: Job) -> Outcome:
    os.chdir(job.folder)
    os.environ.update(job.variables)
    deadline = time.monotonic() + _RESIZE_SECONDS  # Some windows open first, and then resize.
    while (size := Size(*os.get_terminal_size())) != job.size:
        if time.monotonic() > deadline:
            raise Failed(
                f"its window is {size}, not {job.size}. Choose a --size that fits the screen; "
                "under a tiling window manager, let the window float"
            )
        time.sleep(0.05)
    return run_suite(job.settings)


def _hand_over(path: Path, value: object) -> None:
    publish(path, pickle.dumps(value))
