import textwrap

import pytest

from terminalbench.tasks.compose.interpolation import interpolate, parse_env_file
from terminalbench.tasks.ignore import dockerignore
from terminalbench.tasks.load import load_task
from terminalbench.tasks.network import NO_NETWORK
from terminalbench.tasks.task import Feature, Resources
from terminalbench.tasks.tree import Tree


def compose(service, top=""):
    image = "" if "build:" in service else "image: debian\n"
    return f"services:\n  client:\n{textwrap.indent(image + service, '    ')}\n{top}"


@pytest.fixture
def load(write):
    def load(service, top="", files=None, **environ):
        changes = {"docker-compose.yaml": compose(service, top), **(files or {})}
        return load_task(write("tb1", changes), environ=environ)

    return load


def settings(task, feature):
    return [need.setting for need in task.requirements if need.feature == feature]


def test_one_service_needs_no_compose(load, contents):
    service = """
build: {context: client, dockerfile: My.Dockerfile, args: [A=1, FROM_HOST, ABSENT], target: run}
platform: linux/amd64
entrypoint: /init --name "a b"
working_dir: /srv
user: 1000
hostname: box
env_file: [a.env, {path: absent.env, required: false}]
environment: {B: "${FROM_DOTENV}", FLAG: true, PRICE: $$5, FROM_HOST: }
extra_hosts: ["a.test:192.0.2.1", "b.test=[::1]"]
dns: 192.0.2.53
network_mode: none
tmpfs: ["/cache:size=100M,mode=755"]
volumes:
  - ./data:/data
  - ./data/x.txt:/etc/y.txt
  - named:/var/lib/db
  - {type: tmpfs, target: /run, tmpfs: {size: 1m, mode: 01777}}
deploy: {resources: {limits: {cpus: "0.5", memory: 4.0G}, reservations: {memory: 1G}}}
healthcheck: {test: exit 1}
ports: ["80:80"]
restart: always
privileged: false
x-note: anything
"""
    files = {
        "client/My.Dockerfile": "FROM debian AS run\n",
        "client/.dockerignore": "*.md\n",
        "client/a.md": "",
        "data/x.txt": "x",
        "a.env": "A=file\nB=file\n",
        ".env": "FROM_DOTENV=dot\nFROM_HOST=dot\n",
    }
    task = load(service, "volumes: {named: }", files, FROM_HOST="host")
    env = task.environment
    assert (task.requirements, task.warnings, env.compose, env.healthcheck) == ((), (), None, None)
    assert (env.image.args, env.image.target) == ({"A": "1", "FROM_HOST": "host"}, "run")
    assert set(contents(env.image.context)) == {".dockerignore", "My.Dockerfile"}
    assert (env.entrypoint, env.command) == (("/init", "--name", "a b"), ())
    assert (env.workdir, env.user, env.hostname, env.network) == ("/srv", "1000", "box", NO_NETWORK)
    assert env.env == {"A": "file", "B": "dot", "FLAG": "true", "PRICE": "$5", "FROM_HOST": "host"}
    assert (env.extra_hosts, env.dns) == ({"a.test": "192.0.2.1", "b.test": "::1"}, ("192.0.2.53",))
    assert env.tmpfs == {"/cache": ("size=100M", "mode=755"), "/run": ("size=1048576", "mode=1777")}
    assert env.scratch == ("/cache", "/data", "/run")
    assert contents(env.files["/data"]) == {"x.txt": b"x"}
    assert contents(env.files["/etc"]) == {"y.txt": b"x"}
    assert env.files["/var/lib/db"] == Tree()
    assert (env.resources, env.platform) == (Resources(0.5, 4096), "linux/amd64")


def test_several_services(load, contents):
    name = "container_name: ${T_BENCH_TASK_DOCKER_CLIENT_CONTAINER_NAME}"
    task = load("", f"  web:\n    image: nginx\n    {name}")
    project = task.environment.compose
    assert settings(task, Feature.COMPOSE) == ['docker-compose.yaml: services = ["client", "web"]']
    assert (project.service, project.file) == ("web", "docker-compose.yaml")
    assert project.file in contents(project.files)
    assert project.variables["T_BENCH_TASK_DOCKER_CLIENT_IMAGE_NAME"] == "tb__task__client"
    assert task.environment.image == "nginx"


@pytest.mark.parametrize(
    ("service", "top", "name"),
    [
        ("shm_size: 1g", "", "shm_size"),
        ("read_only: true", "", "read_only"),
        ("dns_opt: [ndots:1]", "", "dns_opt"),
        ("deploy: {replicas: 2}", "", "replicas"),
        ("networks: [a]", "networks: {a: {internal: true}}", "internal"),
        ("networks: {a: {aliases: [b]}}", "networks: {a: }", "networks.a"),
        ("volumes: ['v:/a', 'v:/b']", "volumes: {v: }", "volumes[1]"),
        ("build: {context: ., shm_size: 1g}", "", "build.shm_size"),
    ],
)
def test_what_only_compose_can_apply(load, service, top, name):
    task = load(service, top)
    (need,) = task.requirements
    assert (need.feature, task.warnings) == (Feature.COMPOSE, ())
    assert f"{name} = " in need.setting
    assert task.environment.compose


@pytest.mark.parametrize(
    ("service", "top", "name"),
    [
        ("privileged: true", "", "privileged"),
        ("privileged: ${UNSET:-true}", "", "privileged"),
        ("<<: {privileged: true}", "", "privileged"),
        ("", "  other: {image: a, privileged: true}", "other.privileged"),
        ("cap_add: [SYS_ADMIN]", "", "cap_add"),
        ("devices: [/dev/example]", "", "devices"),
        ("security_opt: ['seccomp:unconfined']", "", "security_opt[0]"),
        ("network_mode: host", "", "network_mode"),
        ("pid: host", "", "pid"),
        ("ipc: host", "", "ipc"),
        ("extra_hosts: ['h:host-gateway']", "", "extra_hosts[0]"),
        ("volumes: ['${OUT}/docker.sock:/run/docker.sock']", "", "volumes[0]"),
        ("volumes: ['../other:/x']", "", "volumes[0]"),
        ("volumes: ['~/x:/x']", "", "volumes[0]"),
        ("volumes: ['./link/a:/x']", "", "volumes[0]"),
        ("volumes: ['${T_BENCH_TASK_LOGS_PATH}/../../x:/x']", "", "volumes[0]"),
        ("volumes: [{type: bind, source: .., target: /x}]", "", "volumes[0]"),
        ("env_file: ../outside.env", "", "env_file"),
        ("build: ..", "", "build"),
        ("build: {dockerfile: ../Dockerfile}", "", "build.dockerfile"),
        ("build: {additional_contexts: {a: ..}}", "", "additional_contexts"),
        ("build: {network: host}", "", "build.network"),
        ("extends: {file: ../base.yaml, service: a}", "", "extends.file"),
        ("extends: {file: sub/bad.yaml, service: a}", "", "services.a.volumes[1]"),
        ("", "include: [../other.yaml]", "include[0]"),
        ("", "include: [sub/bad.yaml]", "services.a.volumes[1]"),
        ("", "secrets: {a: {file: ../key}}", "secrets.a.file"),
        ("", "volumes: {a: {driver_opts: {type: none, o: bind, device: /x}}}", "driver_opts"),
        ("", "volumes: {a: {external: true}}", "volumes.a.external"),
        ("", "networks: {a: {name: host}}", "networks.a.name"),
    ],
)
def test_host_access_is_named(load, write, tmp_path, service, top, name):
    (write("tb1") / "link").symlink_to(tmp_path)
    bad = "services: {a: {image: a, volumes: ['..:/task', '../..:/outside']}}"
    task = load(service, top, {"sub/bad.yaml": bad}, OUT=str(tmp_path / "outside"))
    is_network = name in ("network_mode", "networks.a.name")
    (setting,) = settings(task, Feature.HOST_NETWORK if is_network else Feature.HOST_ACCESS)
    assert f"{name} = " in setting
    assert settings(task, Feature.COMPOSE)
    assert task.environment.files == {}


def test_host_values_are_in_no_message_or_digest(load, write, refusal):
    secret = "made-up-secret"
    service = "environment: ['K=${K}']\nshm_size: ${K}"
    task = load(service, K=secret)
    assert task.digest == load(service, K="other").digest
    assert secret not in repr(task.requirements)
    for broken in ("mem_limit: ${K}", "build: ${K}", "env_file: ${K}"):
        message = refusal(write("tb1", {"docker-compose.yaml": compose(broken)}), K=secret)
        assert "${K}" in message
        assert secret not in message


def test_a_file_that_includes_itself_is_refused(write, refusal):
    folder = write("tb1", {"docker-compose.yaml": compose("", "include: [docker-compose.yaml]")})
    assert "includes itself" in refusal(folder)


def test_a_read_only_mount_needs_a_project(load):
    [setting] = settings(load("volumes: ['./tests:/data:ro']"), Feature.COMPOSE)
    assert "volumes[0]" in setting


def test_a_misspelt_key_suggests_the_right_one(load):
    assert "Did you mean 'environment'?" in load("enviroment: [A=1]").warnings[0]


def test_harbor_overlay(write, contents):
    def load(name, overlay):
        files = {
            "task.toml": '[environment]\nworkdir = "/a"\nenv = {A = "toml"}',
            "environment/Dockerfile": "FROM debian\n",
            "environment/docker-compose.yaml": overlay,
        }
        return load_task(write("harbor", files, name), environ={})

    task = load(
        "one",
        """
services:
  main:
    working_dir: /b
    environment: {A: compose, B: "${A}"}
    volumes: ["${HOST_VERIFIER_LOGS_PATH}:${ENV_VERIFIER_LOGS_PATH}"]
    healthcheck: {test: [CMD, test, -e, /up], interval: 1m30s}
""",
    )
    env = task.environment
    assert (task.requirements, env.workdir, env.env) == ((), "/a", {"A": "toml", "B": "toml"})
    assert (env.command, env.image.dockerfile) == (("sh", "-c", "sleep infinity"), "FROM debian\n")
    assert (env.healthcheck.argv, env.healthcheck.interval) == (("test", "-e", "/up"), 90)

    project = load("two", "services: {db: {image: db}}").environment.compose
    assert (project.service, project.file) == ("main", "docker-compose.yaml")
    assert "tests/test.sh" not in contents(project.files)
    wider = load("three", "services: {db: {image: db, volumes: ['../tests:/t']}}")
    assert wider.environment.compose.file == "environment/docker-compose.yaml"
    assert not settings(wider, Feature.HOST_ACCESS)
    assert load("four", "services: {main: {command: !reset }}").environment.command is None


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("$A/${A}x $$A $1 } $", "a/ax $A $1 } $"),
        ("${E:-d} ${E-d} ${U-d}", "d  d"),
        ("${A:+y} ${E:+y} ${E+y} ${U+y}", "y  y "),
        ("${U:-${V:-${A}}}!", "a!"),
        ("${A:-${U:?unused}}", "a"),
    ],
)
def test_interpolation(text, expected):
    assert interpolate(text, {"A": "a", "E": ""}.get, pytest.fail) == expected


@pytest.mark.parametrize("text", ["${A:-x", "${}", "${A" * 9999, "${U:-" * 99 + "}" * 99])
def test_bad_interpolation(text):
    with pytest.raises(ValueError, match=r"\. [A-Z]"):
        interpolate(text, {"A": "a"}.get, pytest.fail)


def test_env_file():
    text = "# note\nexport A=1 # c\nB='$A #'\n\nC=\"$A\\n\\$A\nx\"\nD=\nHOST\nE=a#b"
    assert parse_env_file(text, {"HOST": "h"}.get, pytest.fail) == {
        "A": "1",
        "B": "$A #",
        "C": "1\n$A\nx",
        "D": "",
        "HOST": "h",
        "E": "a#b",
    }
    with pytest.raises(ValueError, match="line 2 is not NAME=value"):
        parse_env_file("A=1\nB='open", {}.get, pytest.fail)


@pytest.mark.parametrize(
    ("rules", "path", "kept"),
    [
        ("*.md", "a.md", False),
        ("*.md", "docs/a.md", True),
        ("**/*.md", "docs/a.md", False),
        ("**.md", "docs/a.md", False),
        ("/docs/", "docs/deep/a", False),
        ("docs/**", "docs", True),
        ("docs\n!docs/keep", "docs/keep", True),
        ("!a\n*", "a", False),
        ("# a", "# a", True),
        ("[^a]b", "ab", True),
        ("\\*", "a", True),
    ],
)
def test_dockerignore(rules, path, kept):
    assert (dockerignore(rules)(path, False) == "keep") == kept


def test_the_project_holds_the_conventions_of_its_format_and_no_path_of_the_task(write, files):
    other = "  other: {image: debian}\n"
    changes = {"environment/docker-compose.yaml": f"services:\n{other}"}
    here, there = (load_task(write("harbor", changes, name)).environment.compose for name in "ab")
    assert here.variables == there.variables
    assert here.variables["HOST_ARTIFACTS_PATH"] == here.log_mounts["/logs/artifacts"]
    assert (here.folder_variables, here.default_image) == (("CONTEXT_DIR",), "main")

    changes = {"docker-compose.yaml": files["tb1"]["docker-compose.yaml"] + other}
    project = load_task(write("tb1", changes, "my task")).environment.compose
    assert project.variables["T_BENCH_TASK_DOCKER_CLIENT_CONTAINER_NAME"] == "tb__my-task__trial"
    assert (project.folder_variables, project.default_image, project.log_mounts) == ((), None, {})
