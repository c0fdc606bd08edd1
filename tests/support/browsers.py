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
def opened(browser, address, *, viewport=None, offline=False):
    """The page may report no error, but that of a server which a test has stopped.

    Each test gets the same window, since a new one takes a second of CPU time.
    """
    [page] = browser.contexts[0].pages if browser.contexts else [browser.new_context().new_page()]
    page.context.set_offline(offline)
    page.set_viewport_size(viewport or {"width": 1280, "height": 720})
    try:
        page.goto(address)
        yield page
        said = (
            message.text
            for message in page.console_messages(filter="all")
            if message.type == "error"
        )
        assert [text for text in said if "ERR_CONNECTION" not in text] == []
        assert page.page_errors(filter="all") == []
        assert "hacked" not in page.title()
    finally:
        for other in page.context.pages[1:]:
            other.close()
        page.goto("about:blank")
        page.clear_console_messages()
        page.clear_page_errors()


@contextmanager
def served(folder, port=0):
    command = [*TBENCH, "view", folder, f"--port={port}"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as viewer:
        try:
            yield viewer.stdout.readline().decode().strip()
        finally:
            viewer.terminate()
