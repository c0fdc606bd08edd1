"""Running the suite in a new window of an emulator, and closing that window whatever happens."""

import os
import pickle
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import psutil

from terminalbench.emulator import guest
from terminalbench.emulator.apps import App
from terminalbench.emulator.children import end_group
from terminalbench.emulator.outcome import Outcome
from terminalbench.emulator.settings import Settings
from terminalbench.emulator.stops import Failed
from terminalbench.emulator.tty import Size
from terminalbench.reports.values import shorten

_START_SECONDS, _CLOSE_SECONDS = 60, 5
_POLL_SECONDS = 0.1


def launch(app: App, settings: Settings, size: Size, timeout: float, within: Path) -> Outcome:
    """The working files go `within` a folder of the user's, since /tmp may forbid programs."""
    with tempfile.TemporaryDirectory(
        prefix=".launch-", dir=within, ignore_cleanup_errors=True
    ) as made:
        window = _Window(app, Path(made).absolute())
        try:
            window.open(replace(settings, app=app.terminal), size)
            answer = window.answer(timeout)
        finally:
            window.close()
    if isinstance(answer, Failed):
        raise Failed(f"{app.name}: {str(answer).rstrip('.')}.", answer.exit_code)
    return answer


class _Window:
    """The emulator's command may end long before its window does, so the guest is what we watch."""

    def __init__(self, app: App, exchange: Path) -> None:
        self._app, self._exchange = app, exchange
        self._log = exchange / "log"
        self._emulator: subprocess.Popen[bytes] | None = None
        self._guest: psutil.Process | None = None

    def open(self, settings: Settings, size: Size) -> None:
        ours = {name: value for name, value in os.environ.items() if name.startswith("TBENCH_")}
        job = guest.Job(settings, size, os.getcwd(), ours)
        (self._exchange / guest.JOB).write_bytes(pickle.dumps(job))
        # One file with no arguments is what every emulator can be told to run.
        script = self._exchange / "tbench.command"
        python = [sys.executable, "-P", "-c", f"from {guest.__name__} import main; main()"]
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

    def answer(self, timeout: float) -> Outcome | Failed:
        assert self._emulator
        started = time.monotonic()
        while True:
            has_begun = (self._exchange / guest.PID).exists()
            has_ended = has_begun and not self._guest_lives()
            if (path := self._exchange / guest.ANSWER).exists():
                answer: Outcome | Failed = pickle.loads(path.read_bytes())
                return answer
            waited = time.monotonic() - started
            if has_ended:
                return Failed(f"the run ended with no result{self._last_words()}")
            if not has_begun and (code := self._emulator.poll()):
                return Failed(
                    f"it exited with {code}{self._last_words()}. {_display_hint()}".strip()
                )
            if not has_begun and waited > min(timeout, _START_SECONDS):
                return Failed(f"it did not start our program in {waited:.0f} s{self._last_words()}")
            if waited > timeout:
                return Failed(f"the run took over {timeout:g} s. Raise --timeout, or lower --runs")
            time.sleep(_POLL_SECONDS)

    def close(self) -> None:
        if (self._exchange / guest.PID).exists() and self._guest_lives() and self._guest:
            with suppress(psutil.Error):
                self._guest.terminate()
            deadline = time.monotonic() + _CLOSE_SECONDS
            while self._guest_lives() and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS / 5)
            with suppress(psutil.Error):
                self._guest.kill()
        if self._emulator and self._emulator.poll() is None:
            end_group(self._emulator.pid, signal.SIGTERM)
            try:
                self._emulator.wait(_CLOSE_SECONDS)
            except subprocess.TimeoutExpired:
                end_group(self._emulator.pid)
                self._emulator.wait()

    def _guest_lives(self) -> bool:
        try:
            if not self._guest:
                self._guest = psutil.Process(
                    pickle.loads((self._exchange / guest.PID).read_bytes())
                )
            return self._guest.is_running() and self._guest.status() != psutil.STATUS_ZOMBIE
        except psutil.Error:
            return False

    def _last_words(self) -> str:
        lines = self._log.read_bytes()[-4096:].decode(errors="replace").strip().splitlines()
        return f" ({shorten(' '.join(lines[-2:]), 300)})" if lines else ""


def _display_hint() -> str:
    if sys.platform == "darwin" or {"DISPLAY", "WAYLAND_DISPLAY"} & os.environ.keys():
        return ""
    return "There is no display: try `xvfb-run -a tbench orchestrate ...`"
