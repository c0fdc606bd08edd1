"""This module runs the suite in a new window of an emulator, and always closes that window.

`launch` opens the window, and `main` runs inside it. They talk through files in a private folder.
"""

import logging
import os
import pickle
import shlex
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import psutil

from terminalbench.core.errors import UsageError
from terminalbench.core.publish import publish
from terminalbench.emulator.apps import App
from terminalbench.emulator.errors import Interrupted, SuiteError, interruptible
from terminalbench.emulator.result import SuiteResult
from terminalbench.emulator.settings import SuiteSettings
from terminalbench.emulator.subprocesses import end_group
from terminalbench.emulator.suite import run_suite
from terminalbench.emulator.tty import Size
from terminalbench.reports.values import shorten

_START_SECONDS, _CLOSE_SECONDS = 60, 5
_POLL_SECONDS = 0.1

_JOB, _PID, _ANSWER = "job", "pid", "answer"
_RESIZE_SECONDS = 3


def launch(
    app: App, settings: SuiteSettings, size: Size, timeout: float, within: Path
) -> SuiteResult:
    """Run the suite in `app`. Working files go `within` a folder, as /tmp may forbid programs."""
    with tempfile.TemporaryDirectory(
        prefix=".launch-", dir=within, ignore_cleanup_errors=True
    ) as made:
        window = _Window(app, Path(made).absolute())
        try:
            window.open(replace(settings, app=app.terminal), size)
            answer = window.answer(timeout)
        finally:
            window.close()
    if isinstance(answer, SuiteError):
        raise SuiteError(f"{app.name}: {str(answer).rstrip('.')}.", answer.exit_code)
    return answer


class _Window:
    """A window is an emulator that we started, with the suite's process inside it.

    The emulator's command may end long before its window does, so we watch the suite's process.
    """

    def __init__(self, app: App, exchange: Path) -> None:
        self._app, self._exchange = app, exchange
        self._log = exchange / "log"
        self._emulator: subprocess.Popen[bytes] | None = None
        self._suite: psutil.Process | None = None

    def open(self, settings: SuiteSettings, size: Size) -> None:
        ours = {name: value for name, value in os.environ.items() if name.startswith("TBENCH_")}
        job = _WindowJob(settings, size, os.getcwd(), ours)
        (self._exchange / _JOB).write_bytes(pickle.dumps(job))
        # One file with no arguments is what every emulator can be told to run.
        script = self._exchange / "tbench.command"
        python = [sys.executable, "-P", "-c", f"from {__name__} import main; main()"]
        script.write_bytes(
            os.fsencode(f"#!/bin/sh\nexec {shlex.join([*python, str(self._exchange)])}\n")
        )
        script.chmod(0o700)
        with self._log.open("wb") as log:
            self._emulator = subprocess.Popen(
                self._app.command(size, str(script)),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def answer(self, timeout: float) -> SuiteResult | SuiteError:
        assert self._emulator
        started = time.monotonic()
        while True:
            has_begun = (self._exchange / _PID).exists()
            has_ended = has_begun and not self._is_suite_running()
            if (path := self._exchange / _ANSWER).exists():
                answer: SuiteResult | SuiteError = pickle.loads(path.read_bytes())
                return answer
            waited = time.monotonic() - started
            if has_ended:
                return SuiteError(f"the run ended with no result{self._log_tail()}")
            if not has_begun and (code := self._emulator.poll()):
                return SuiteError(
                    f"it exited with {code}{self._log_tail()}. {_display_hint()}".strip()
                )
            if not has_begun and waited > min(timeout, _START_SECONDS):
                return SuiteError(
                    f"it did not start our program in {waited:.0f} s{self._log_tail()}"
                )
            if waited > timeout:
                return SuiteError(
                    f"the run took over {timeout:g} s. Raise --timeout, or lower --runs"
                )
            time.sleep(_POLL_SECONDS)

    def close(self) -> None:
        if (self._exchange / _PID).exists() and self._is_suite_running() and self._suite:
            with suppress(psutil.Error):
                self._suite.terminate()
            deadline = time.monotonic() + _CLOSE_SECONDS
            while self._is_suite_running() and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS / 5)
            with suppress(psutil.Error):
                self._suite.kill()
        if self._emulator and self._emulator.poll() is None:
            end_group(self._emulator.pid, signal.SIGTERM)
            try:
                self._emulator.wait(_CLOSE_SECONDS)
            except subprocess.TimeoutExpired:
                end_group(self._emulator.pid)
                self._emulator.wait()

    def _is_suite_running(self) -> bool:
        try:
            if not self._suite:
                self._suite = psutil.Process(pickle.loads((self._exchange / _PID).read_bytes()))
            return self._suite.is_running() and self._suite.status() != psutil.STATUS_ZOMBIE
        except psutil.Error:
            return False

    def _log_tail(self) -> str:
        lines = self._log.read_bytes()[-4096:].decode(errors="replace").strip().splitlines()
        return f" ({shorten(' '.join(lines[-2:]), 300)})" if lines else ""


def _display_hint() -> str:
    if sys.platform == "darwin" or {"DISPLAY", "WAYLAND_DISPLAY"} & os.environ.keys():
        return ""
    return "There is no display: try `xvfb-run -a tbench orchestrate ...`"


class _WindowJob(NamedTuple):
    """A job tells the process inside the window what to run."""

    settings: SuiteSettings
    size: Size
    folder: str
    variables: dict[str, str]
    """A window that a running emulator opens has that process's environment, not ours."""


def main() -> None:
    """Run the job inside the window, and write its result or its error for `launch` to read."""
    exchange = Path(sys.argv[1])
    _send(exchange / _PID, os.getpid())
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    answer: SuiteResult | SuiteError
    try:
        with interruptible():
            answer = _run_job(pickle.loads((exchange / _JOB).read_bytes()))
    except Interrupted:
        answer = SuiteError("the run was interrupted, or its window was closed")
    except SuiteError as failure:
        answer = failure
    except UsageError as error:
        answer = SuiteError(str(error), exit_code=2)
    except OSError as error:
        answer = SuiteError(str(error))
    except Exception:  # The window closes with this process, so nobody would read it there.
        answer = SuiteError(traceback.format_exc())
    _send(exchange / _ANSWER, answer)


def _run_job(job: _WindowJob) -> SuiteResult:
    os.chdir(job.folder)
    os.environ.update(job.variables)
    deadline = time.monotonic() + _RESIZE_SECONDS  # Some windows open first, and then resize.
    while (size := Size(*os.get_terminal_size())) != job.size:
        if time.monotonic() > deadline:
            raise SuiteError(
                f"its window is {size}, not {job.size}. Choose a --size that fits the screen; "
                "under a tiling window manager, let the window float"
            )
        time.sleep(0.05)
    return run_suite(job.settings)


def _send(path: Path, value: object) -> None:
    publish(path, pickle.dumps(value))
