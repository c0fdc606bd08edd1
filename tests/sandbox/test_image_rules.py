"""Names, users, logins and registries work as Docker's and OCI's documents define them."""

import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import parse_qs

import pytest

from terminalbench.sandbox.docker.endpoint import DaemonEndpoint, proxy_variables
from terminalbench.sandbox.docker.logins import login_for, logins_for
from terminalbench.sandbox.image_names import base_images, full_name
from terminalbench.sandbox.prime.registry import find_published
from terminalbench.sandbox.users import User, resolve_user
from terminalbench.tasks.task import Build
from terminalbench.tasks.tree import Tree

HUB = "https://index.docker.io/v1/"


def configure(folder, **config):
    (folder / "config.json").write_text(json.dumps(config))
    return {"DOCKER_CONFIG": str(folder)}


def stored(user):
    return {"auth": base64.b64encode(f"{user}:made-up".encode()).decode()}


@pytest.mark.parametrize(
    ("name", "full"),
    [
        ("debian", "docker.io/library/debian:latest"),
        ("debian:12.1", "docker.io/library/debian:12.1"),
        ("index.docker.io/debian:12", "docker.io/library/debian:12"),
        ("team/app:V1.2", "docker.io/team/app:V1.2"),
        ("localhost/app", "localhost/app:latest"),
        ("localhost2/app", "docker.io/localhost2/app:latest"),
        ("host:5000/app", "host:5000/app:latest"),
        ("Host/app", "Host/app:latest"),
        ("[fd00::1]:5000/app:1", "[fd00::1]:5000/app:1"),
        (f"a.b/app:1@sha256:{'0' * 64}", f"a.b/app@sha256:{'0' * 64}"),
        (f"a.b/app@sha512:{'0' * 128}", f"a.b/app@sha512:{'0' * 128}"),
    ],
)
def test_a_name_is_completed_as_docker_completes_it(name, full):
    assert full_name(name) == full


@pytest.mark.parametrize("name", ["", "Debian", "team/App", "app:", "a//b", "app@sha256:0"])
def test_a_bad_name_is_refused(name):
    with pytest.raises(ValueError, match="not an image name"):
        full_name(name)


def test_only_an_earlier_stage_hides_a_base_image():
    lines = ["FROM node AS node", "FROM \\", "  a.b/c:1 as second", "FROM node", "FROM $CHOSEN"]
    build = Build(Tree(), "\r\n".join(lines))
    assert base_images(build) == ["docker.io/library/node:latest", "a.b/c:1"]


@pytest.mark.parametrize(
    ("wanted", "user"),
    [
        ("7", User(7, 0, (0,), "/")),
        ("0500", User(500, 500, (500, 50), "/home/ann")),
        ("ann:9", User(500, 9, (9,), "/home/ann")),
        ("ann:short", User(500, 60, (60,), "/home/ann")),
        ("bare", User(501, 501, (501,), "/")),
    ],
)
def test_a_number_is_an_id_and_an_entry_may_be_short(wanted, user):
    passwd = "7:x:900:900::/seven:/bin/sh\nann:x:500:500::/home/ann:/bin/sh\nbare:x:501:501\n"
    group = "9:x:901:\nstaff:x:50:bob,ann \nshort:x:60\n"
    assert resolve_user(wanted, passwd, group) == user


async def test_the_most_exact_entry_of_the_configuration_counts(tmp_path):
    environ = configure(
        tmp_path,
        auths={"https://a.test/v1/": stored("old"), "a.test": stored("ann")},
        credsStore="absent",
        credHelpers={"a.test": ""},
        proxies={"default": {"httpProxy": "http://proxy.test"}, "tcp://near.test:2375": {}},
    )
    assert (await login_for("a.test/app:1", environ))["username"] == "ann"
    assert proxy_variables(DaemonEndpoint("tcp://near.test:2375"), environ) == {}
    assert proxy_variables(DaemonEndpoint("tcp://far.test:2375"), environ)["HTTP_PROXY"]


async def test_a_build_gets_the_logins_of_the_registries_that_it_names(tmp_path, caplog):
    auths = {HUB: stored("ann"), "https://a.test": stored("bob"), "b.test": stored("cy")}
    environ = configure(
        tmp_path, auths=auths | {"c.test": {"auth": "x"}}, credHelpers={"d.test": "absent"}
    )
    build = Build(Tree(), "FROM $BASE\nCOPY --from=a.test/tools /x /x", {"BASE": "b.test/app"})
    logins = await logins_for(build, environ)
    users = {server: login["username"] for server, login in logins.items()}
    assert users == {HUB: "ann", "a.test": "bob", "b.test": "cy"}
    assert not caplog.text


async def test_a_helper_that_answers_nonsense_gives_no_login(tmp_path, caplog):
    (helper := tmp_path / "docker-credential-odd").write_text("#!/bin/sh\necho locked\n")
    helper.chmod(0o755)
    environ = configure(tmp_path, credsStore="odd") | {"PATH": str(tmp_path)}
    assert await login_for("a.test/app:1", environ) == {"serveraddress": "a.test"}
    assert "docker-credential-odd cannot be read" in caplog.text


class TokenRegistry(BaseHTTPRequestHandler):
    """This fake registry asks for a bearer token."""

    def do_POST(self):
        form = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())
        self.server.forms.append(form)
        self.answer(200, {"access_token": "made-up-access"})

    def do_GET(self):
        if self.headers["Authorization"] != "Bearer made-up-access":
            self.answer(401, {})
        else:
            self.answer(200, self.server.documents[self.path.rpartition("/")[2]])

    def answer(self, status, document):
        realm = f"http://127.0.0.1:{self.server.server_port}/token"
        self.send_response_only(status)
        self.send_header("WWW-Authenticate", f'Bearer realm="{realm}",service="here"')
        self.end_headers()
        self.wfile.write(json.dumps(document).encode())


async def test_a_refresh_token_reads_the_plain_amd64_form_in_a_nested_index(tmp_path, monkeypatch):
    def entry(digest, kind="manifest", **platform):
        described = {"digest": digest, "mediaType": f"application/vnd.oci.image.{kind}.v1+json"}
        return described | ({"platform": {"os": "linux", **platform}} if platform else {})

    forms = [entry("arm", architecture="arm64"), entry("new", architecture="amd64", variant="v3")]
    with HTTPServer(("127.0.0.1", 0), TokenRegistry) as server:
        server.forms = []
        server.documents = {
            "1": {"manifests": [entry("other", "unknown"), entry("inner", "index")]},
            "inner": {"manifests": [*forms, entry("plain")]},
            "plain": {"config": {"digest": "settings"}},
            "settings": {"os": "linux", "architecture": "amd64", "config": {"User": "ann"}},
        }
        host = f"127.0.0.1:{server.server_port}"
        configure(tmp_path, auths={host: {"identitytoken": "made-up-refresh"}})
        monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        try:
            found = await find_published(f"{host}/app:1")
        finally:
            server.shutdown()
    assert (found.identity, found.config) == ("settings", {"User": "ann"})
    assert server.forms == [
        {
            "grant_type": ["refresh_token"],
            "refresh_token": ["made-up-refresh"],
            "service": ["here"],
            "scope": ["repository:app:pull"],
            "client_id": ["terminalbench"],
        }
    ]
