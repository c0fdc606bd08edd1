"""These tests check what sandboxes and builds reach, in a network with no route out."""

import hashlib
import json
import uuid

import pytest

from support import internet as world
from support.cli import details, tbench
from support.images import BASE, PYTHON, ensure_base
from support.tasks import SOLVE, harbor_task, write_files
from support.trials import require_network

PROBE = """
import socket, ssl, sys

def ask(how, host, name=None):
    name = name or host
    if how == "udp":
        with socket.socket(type=socket.SOCK_DGRAM) as channel:
            channel.settimeout(5)
            channel.connect((host, 7))
            channel.send(b"hello")
            return channel.recv(99)
    if how == "ping":
        with socket.socket(type=socket.SOCK_RAW, proto=1) as channel:
            channel.settimeout(2)
            request = bytes.fromhex("0800000012340001") + b"hello!"
            total = (-int.from_bytes(request, "big") % 0xFFFF).to_bytes(2, "big")
            channel.sendto(request[:2] + total + request[4:], (host, 0))
            reply = channel.recv(99)[20:]
            is_sound = reply[4:] == request[4:] and not int.from_bytes(reply, "big") % 0xFFFF
            return reply if is_sound and not reply[0] else b""
    if how == "raw":
        with socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM) as channel:
            own = socket.gethostbyname(socket.gethostname())
            ends = socket.inet_aton(own) + socket.inet_aton(host)
            header = bytes.fromhex("450000210000000040110000") + ends
            total = (-int.from_bytes(header, "big") % 0xFFFF).to_bytes(2, "big")
            packet = header[:10] + total + ends + bytes.fromhex("30390007000d0000") + b"hello"
            channel.sendto(packet, ("eth0", 0x800, 0, 0, b"\\xff" * 6))
            return b""
    port = {"tls": 443, "proxy": 3128, "closed": 81}.get(how, 80)
    channel = socket.create_connection((host, port), 10)
    if how in ("connect", "closed"):
        return b"hello"
    if how == "tls":
        channel = ssl._create_unverified_context().wrap_socket(channel, server_hostname=name)
    path = f"http://{name}/" if how == "proxy" else "/"
    for each in (host, name) if how == "second" else (name,):
        channel.sendall(f"GET {path} HTTP/1.1\\r\\nHost: {each}\\r\\n\\r\\n".encode())
        reply = b""
        while b"hello" not in reply and (piece := channel.recv(999)):
            reply += piece
    return reply

for probe in sys.argv[1:]:
    try:
        if b"hello" in ask(*probe.split()):
            print("reached", probe)
    except OSError as error:
        print("failed", probe, repr(error))
"""
NO_PROXY = dict.fromkeys(("http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"), "")
ALLOWLIST = 'network_mode = "allowlist"\nallowed_hosts = ["a.test", "*.b.test"{}]'


@pytest.fixture(scope="module")
def internet(tmp_path_factory):
    with world.internet(tmp_path_factory.mktemp("internet")) as made:
        yield made


@pytest.fixture
async def run(backend, internet, tmp_path):
    """Runs the task in `tmp_path` on the world's machine, and gives its attempt."""
    require_network(backend)
    await ensure_base(backend, PYTHON)
    internet.seen()

    def run(*flags, env=None, expect=0):
        words = ("eval", "task", f"--env={backend.name}", "--json", "--max-retries=0", *flags)
        said = tbench(
            *words, cwd=tmp_path, before=internet.before, env=NO_PROXY | (env or {}), expect=expect
        )
        folder = tmp_path / json.loads(said.stdout)["run_dir"]
        return details(folder, "task")["attempts"][0] | {"run_dir": folder}

    return run


def probing(probes):
    quoted = " ".join(f"'{probe}'" for probe in probes)
    return f"python3 - {quoted} <<'END'\n{PROBE}\nEND\n"


def task(folder, solve=(), test=(), environment="", **more):
    scripts = {
        "solve": probing(solve),
        "test": probing(test) + "echo 1 > /logs/verifier/reward.txt",
    }
    return harbor_task(folder / "task", image=PYTHON, environment=environment, **scripts, **more)


def reached(attempt, phase="agent"):
    said = attempt["verifier"]
    if phase == "agent":
        said = attempt["trajectory"]["steps"][-1]["observation"]["results"][0]["content"]
    print(said)
    return [
        line.removeprefix("reached ") for line in said.splitlines() if line.startswith("reached")
    ]


def test_public_is_the_internet_and_the_machines_mirror(backend, run, internet, tmp_path):
    open_ = ["http a.test", "tls c.test", f"http {world.OTHER}", "udp a.test", "http mirror.test"]
    open_ += ["http six.test", "ping a.test", f"http {world.PUBLIC_6}"]
    places = (world.PRIVATE, world.LINK_LOCAL, world.OWN, world.PRIVATE_6, "2001:db8::1")
    closed = [f"connect {host}" for host in (*places, "intranet.test", "private-six.test")]
    closed += [
        f"udp {world.PRIVATE}",
        f"raw {world.PRIVATE}",
        f"ping {world.PRIVATE}",
        "closed a.test",
        "closed mirror.test",
    ]
    closed += [f"connect ::ffff:{world.PRIVATE}", "connect 64:ff9b::a09:5", "connect 10.0.2.2"]
    task(tmp_path, open_ + closed)
    attempt = run(env={"PIP_INDEX_URL": "http://mirror.test/simple"})
    assert reached(attempt) == open_
    contacted = {line.split()[1] for line in internet.seen() if line.startswith("tcp")}
    assert contacted == {world.SHARED, world.OTHER, world.MIRROR, world.PUBLIC_6}
    summary = (attempt["run_dir"] / "summary.md").read_text()
    assert (
        f"refused {world.LINK_LOCAL} port 80; --allow-host {world.LINK_LOCAL} opens it" in summary
    )
    assert "intranet.test" in {refusal["host"] for refusal in attempt["metrics"]["refused"]}


def test_an_allowlist_lets_only_its_hosts_through(run, internet, tmp_path):
    open_ = ["http a.test", "tls a.test", "tls x.b.test"]
    closed = [
        "http c.test",
        "http b.test",
        f"tls {world.OTHER} a.test",
        f"http {world.OTHER} a.test",
    ]
    closed += [
        "udp a.test",
        "ping a.test",
        f"raw {world.SHARED}",
        "http secret.c.test",
        "http secret.a.test",
    ]
    closed += [f"{how} a.test shared.test" for how in ("tls", "http", "second")]
    closed += ["http intranet.test", f"http {world.LINK_LOCAL}"]
    listed = ALLOWLIST.format(', "intranet.test", "169.254.0.0/16"')
    task(tmp_path, open_ + closed, environment=listed)
    assert reached(run()) == open_
    seen = set(internet.seen())
    assert {line for line in seen if not line.startswith("dns")} == {f"tcp {world.SHARED}"}
    assert not {line for line in seen if "secret" in line or "c.test" in line}


@pytest.mark.slow
def test_each_phase_has_its_own_policy_and_its_own_flag(run, tmp_path):
    probes = ["http a.test", "http c.test", "http intranet.test", f"http {world.OWN}"]
    phases = f'[agent]\n{ALLOWLIST.format("")}\n[verifier]\nnetwork_mode = "no-network"'
    task(tmp_path, probes, probes, tables=phases)
    plain = run()
    assert (reached(plain), reached(plain, "tests")) == (probes[:1], [])
    flags = ("--allow-agent-host=intranet.test", f"--allow-verifier-host={world.OTHER}/32")
    opened = run(*flags, "--allow-verifier-host=c.test", f"--allow-host={world.OWN}")
    assert reached(opened) == [probes[0], *probes[2:]]
    assert reached(opened, "tests") == [probes[1], probes[3]]
    refused = tbench("compare", plain["run_dir"], opened["run_dir"], cwd=tmp_path, expect=None)
    assert refused.returncode and "network" in refused.stdout + refused.stderr


def test_a_connection_does_not_outlive_its_phase(run, tmp_path):
    folder = task(tmp_path, tables='[verifier]\nnetwork_mode = "no-network"')
    request = r"printf 'GET / HTTP/1.1\r\nConnection: close\r\n\r\n' >&3; cat <&3 > got"
    waiting = f"(until [ -e go ]; do sleep 0.05; done; {request}) >/dev/null 2>&1 &"
    test = "touch go; sleep 1; cat got; echo 1 > /logs/verifier/reward.txt"
    solve = f"exec 3<>/dev/tcp/a.test/80 && echo reached it; {waiting}"
    write_files(folder, {"solution/solve.sh": solve, "tests/test.sh": test})
    attempt = run()
    assert reached(attempt) == ["it"] and "hello" not in attempt["verifier"]


HEAVY_USE = f"""
import socket
for _ in range(600):
    with socket.socket(type=socket.SOCK_DGRAM) as channel:
        channel.settimeout(10)
        channel.sendto(b"hello", ("{world.SHARED}", 7))
        channel.recv(9)
    with socket.create_connection(("{world.SHARED}", 9), 10) as channel:
        channel.recv(9)
print("reached many")
channel = socket.create_connection(("a.test", 8))
channel.send(b"?")
try:
    while True:
        print("reached", channel.recv(99).decode() or exit())
except ConnectionResetError:
    print("reached a reset")
held = [socket.create_connection(("{world.SHARED}", 9), 10) for _ in range(600)]
"""


@pytest.mark.slow
@pytest.mark.exhaustive_on_docker
def test_only_open_connections_count_and_a_reset_arrives_as_one(run, tmp_path):
    write_files(task(tmp_path), {"solution/solve.sh": f"python3 - <<'END'\n{HEAVY_USE}\nEND"})
    attempt = run()
    assert reached(attempt) == ["many", "last words", "a reset"]
    assert [refusal["kind"] for refusal in attempt["metrics"]["refused"]] == ["too many"]


def test_the_machines_proxy_is_used_but_is_no_way_around(run, internet, tmp_path):
    open_ = ["http a.test", "tls c.test", f"proxy {world.PROXY} a.test"]
    closed = ["http intranet.test", f"proxy {world.PROXY} intranet.test", f"http {world.PROXY}"]
    closed += ["http wiki.internal", f"proxy {world.PROXY} wiki"]  # Only a proxy could know these.
    task(tmp_path, open_ + closed)
    proxy = f"http://me:made-up@{world.PROXY}:3128"
    assert reached(run(env={"http_proxy": proxy, "https_proxy": proxy})) == open_
    assert [line for line in internet.seen() if line.startswith("proxy")] == [
        "proxy GET http://a.test:80/ with a login",
        "proxy CONNECT c.test:443 with a login",
        "proxy GET http://a.test/",
    ]


@pytest.mark.slow
def test_a_builds_steps_are_held_to_the_policy(run, tmp_path):
    def recipe(host):
        request = f"exec 3<>/dev/tcp/{host}/80"
        return f'LABEL test={tmp_path}\nRUN ["bash", "-c", "exec 3<>/dev/tcp/a.test/80; {request}"]'

    task(tmp_path, dockerfile=recipe("c.test"), environment='network_mode = "no-network"')
    assert run()["fault"] is None
    task(tmp_path, dockerfile=recipe("intranet.test"))
    assert "--allow-host intranet.test opens it" in run(expect=1)["fault"]["message"]
    assert run("--allow-environment-host=intranet.test")["fault"] is None


@pytest.mark.slow
def test_a_builds_downloads_are_held_to_the_policy(backend, internet, tmp_path):
    def pull(folder, recipes, *flags):
        for name, steps in recipes.items():
            steps = f"LABEL test={uuid.uuid4()}\n{steps}"
            harbor_task(tmp_path / folder / name, dockerfile=steps, files={"environment/own": ""})
        words = ("image", "pull", folder, f"--env={backend.name}", "--task-concurrency=6", *flags)
        return tbench(*words, cwd=tmp_path, before=internet.before, env=NO_PROXY, expect=None)

    require_network(backend)
    internet.seen()
    closed = {
        "plain": "ADD http://intranet.test/x /x",
        "redirected": "ADD http://a.test/to/c.test/to/intranet.test/x /x",
        "in-pieces": "ARG A=http:\nENV B=/intranet.test\nADD $A/$B/x /x",
        "inherited": f"FROM {BASE} AS a\nONBUILD ADD http://a.test/to/intranet.test/x /x\nFROM a",
    }
    closed["repository"] = "ADD http://a.test/to/intranet.test/x.git /x"
    closed["altered"] = f"ADD --checksum=sha256:{'0' * 64} http://a.test/x /x"
    said = pull("closed", closed)
    assert "0 of 6" in said.stdout
    assert said.stderr.count("--allow-host intranet.test opens it") >= 3
    assert f"tcp {world.PRIVATE}" not in internet.seen()

    checksum = hashlib.sha256(f"hello from {world.OTHER}".encode()).hexdigest()
    steps = f"""ARG HOST=a.test FILE=own
        ADD --chown=7:8 http://$HOST/to/c.test/file $FILE /in/
        {closed["redirected"]}
        ADD --checksum=sha256:{checksum} http://c.test/file /checked
        RUN grep {world.OTHER} /in/file && grep {world.PRIVATE} /x && test -e /in/own
        RUN test "$(stat --printf '%u:%g %a,' /in/file /x)" = '7:8 600,0:0 600,'
    """
    said = pull("open", {"task": steps}, "--allow-host=intranet.test")
    assert said.returncode == 0, said.stderr


@pytest.mark.slow
@pytest.mark.parametrize("environment", ["", ALLOWLIST.format("")], ids=["public", "allowlist"])
def test_services_reach_each_other_and_are_held_to_the_policy(run, tmp_path, environment):
    probes = ["http a.test", "http c.test", "http intranet.test", f"connect {world.LINK_LOCAL}"]
    serve = "python3 /probe.py $$PROBES | grep reached > hello; python3 -m http.server 80"
    recipe = 'COPY probe.py /\nRUN ["bash", "-c", ": </dev/tcp/a.test/80"]'
    other = {
        "build": {"dockerfile_inline": f"FROM {PYTHON}\n{recipe}"},
        "command": ["bash", "-c", serve.replace("$$PROBES", " ".join(f"'{p}'" for p in probes))],
        "healthcheck": {
            "test": ["CMD", "bash", "-c", ": </dev/tcp/127.0.0.1/80"],
            "interval": "0.3s",
            "retries": 99,
        },
    }
    files = {
        "environment/docker-compose.yaml": json.dumps({"services": {"other": other}}),
        "environment/probe.py": PROBE,
    }
    folder = task(tmp_path, ["http other", *probes], environment=environment, files=files)
    fetch = "import urllib.request as r; print(r.urlopen('http://other/hello').read().decode())"
    write_files(
        folder, {"tests/test.sh": f'python3 -c "{fetch}"; echo 1 >/logs/verifier/reward.txt'}
    )
    attempt, expected = run(), probes[: 1 if environment else 2]
    assert (reached(attempt), reached(attempt, "tests")) == (["http other", *expected], expected)


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        pytest.param("", ["http a.test", "http c.test"], marks=pytest.mark.exhaustive),
        pytest.param('network_mode = "no-network"', [], marks=pytest.mark.exhaustive),
        pytest.param(ALLOWLIST.format(""), ["http a.test"], marks=pytest.mark.slow),
    ],
    ids=["public", "none", "allowlist"],
)
def test_the_tasks_policy_holds_for_the_others_where_the_agent_has_no_network(
    run, tmp_path, environment, expected
):
    probe = "python3 /probe.py 'http a.test' 'http c.test' > /shared/seen"
    shared = {"volumes": ["shared:/shared"]}
    other = {"image": PYTHON, "command": ["sh", "-c", probe]}
    other["volumes"] = [*shared["volumes"], "./probe.py:/probe.py"]
    waits = {"other": {"condition": "service_completed_successfully"}}
    services = {"main": {"network_mode": "none", "depends_on": waits, **shared}, "other": other}
    project = json.dumps({"services": services, "volumes": {"shared": {}}})
    files = {"environment/docker-compose.yaml": project, "environment/probe.py": PROBE}
    folder = task(tmp_path, ["http a.test"], environment=environment, files=files)
    write_files(folder, {"tests/test.sh": "cat /shared/seen; echo 1 >/logs/verifier/reward.txt"})
    attempt = run()
    assert (reached(attempt), reached(attempt, "tests")) == ([], expected)
    assert "http c.test" in attempt["verifier"]


@pytest.mark.parametrize("backend", ["native"], indirect=True)
def test_a_service_on_an_internal_network_reaches_nothing_outside(run, internet, tmp_path):
    other = {"image": PYTHON, "networks": ["default", "inner"]}
    other["command"] = ["sh", "-c", "echo hello > index.html; python3 -m http.server 80"]
    services = {"main": {"networks": ["inner"]}, "other": other}
    project = {"services": services, "networks": {"inner": {"internal": True}}}
    probes = ["http other", "http a.test", f"http {world.OTHER}", f"raw {world.OTHER}"]
    task(tmp_path, probes, files={"environment/docker-compose.yaml": json.dumps(project)})
    assert reached(run()) == ["http other"]
    assert not internet.seen()


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["docker"], indirect=True)
def test_a_build_that_needs_buildkit_needs_consent(run, tmp_path):
    task(tmp_path, dockerfile=f"LABEL test={tmp_path}\nRUN --mount=type=tmpfs,target=/x true")
    assert "--allow-host-access" in run(expect=1)["fault"]["message"]
    assert run("--allow-host-access")["fault"] is None


@pytest.mark.parametrize("host", ["http://a.test", "a.test:80", "a.*.test", "10.0.0.1/8", "1.2.3"])
def test_a_host_in_another_form_is_refused_with_the_forms(tmp_path, host):
    harbor_task(tmp_path / "task", solve=SOLVE)
    said = tbench("eval", "task", f"--allow-host={host}", cwd=tmp_path, expect=2).stderr
    assert "--allow-host: must be a name, *.suffix" in said
    harbor_task(tmp_path / "task", environment=ALLOWLIST.format(f', "{host}"'))
    assert f"allowed_hosts has '{host}'" in tbench("eval", "task", cwd=tmp_path, expect=2).stderr
