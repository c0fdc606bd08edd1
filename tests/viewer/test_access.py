"""Only those who were given the viewer's address can read its runs."""

import http.client
import threading
from urllib.parse import urlsplit

import pytest

from terminalbench.viewer.catalogue import Catalogue
from terminalbench.viewer.server import Viewer


@pytest.fixture
def viewer(tmp_path, monkeypatch):
    monkeypatch.setenv("TBENCH_CACHE_DIR", str(tmp_path / "cache"))
    with Viewer(Catalogue([tmp_path]), 0) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def ask(viewer, path, host="localhost:9"):
    connection = http.client.HTTPConnection("127.0.0.1", viewer.server_port)
    connection.request("GET", urlsplit(path).path + "?of=runs", headers={"Host": host})
    with connection.getresponse() as reply:
        return reply.status, reply.getheader("Location") or reply.read().decode()


def test_nothing_is_served_without_the_token(viewer):
    assert ask(viewer, f"{viewer.url}document") == (200, "[]")
    refusals = [ask(viewer, path) for path in ("/", "/document", "/wrong/document")]
    for status, said in (*refusals, ask(viewer, viewer.url, host="elsewhere.example")):
        assert status == 403 and viewer.token not in said
    assert ask(viewer, viewer.url.rstrip("/")) == (303, f"/{viewer.token}/")


def test_the_address_that_a_browser_is_started_with_works_once(viewer):
    launch = viewer.launch_url
    assert viewer.token not in launch
    assert ask(viewer, launch) == (303, f"/{viewer.token}/")
    assert ask(viewer, launch)[0] == 403


def test_the_token_outlasts_a_restart_only_while_it_is_private(viewer, tmp_path):
    def next_token():
        with Viewer(viewer.catalogue, 0) as restarted:
            return restarted.token

    [file] = (tmp_path / "cache").iterdir()
    assert next_token() == viewer.token and file.stat().st_mode & 0o777 == 0o600
    file.chmod(0o644)
    assert next_token() != viewer.token
