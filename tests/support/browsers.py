"""Opening the viewer in a real browser."""

import subprocess
from contextlib import contextmanager

from support.cli import TBENCH
from terminalbench.viewer.catalogue import Catalogue
from terminalbench.viewer.html import standalone


def export(folder, *runs):
    (folder / "run.html").write_text(standalone(Catalogue(runs)))
    return (folder / "run.html").as_uri()


@contextmanager
def opened(browser, address, **settings):
    """The page may report no error, but that of a server which a test has stopped."""
    context = browser.new_context(**settings)
    page = context.new_page()
    problems = []
    page.on("pageerror", lambda error: problems.append(error.stack or error.message))
    page.on("console", lambda said: said.type == "error" and problems.append(said.text))
    try:
        page.goto(address)
        yield page
        assert [text for text in problems if "ERR_CONNECTION" not in text] == []
        assert "hacked" not in page.title()
    finally:
        context.close()


@contextmanager
def served(folder, port=0):
    command = [*TBENCH, "view", folder, f"--port={port}"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as viewer:
        try:
            yield viewer.stdout.readline().decode().strip()
        finally:
            viewer.terminate()
