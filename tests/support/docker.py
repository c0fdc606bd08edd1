"""The Docker daemon that the tests were given. They never look for another."""

import os
import subprocess

from support.programs import missing, require
from terminalbench.sandbox.protocol import BackendContext

_OTHER_DAEMONS = ("DOCKER_CONTEXT", "DOCKER_TLS", "DOCKER_TLS_VERIFY", "DOCKER_CERT_PATH")


def docker_environ(**changes):
    """This process's variables, with every Docker client aimed at the tests' daemon."""
    host = os.environ.get("TBENCH_TEST_DOCKER_HOST") or missing(
        "TBENCH_TEST_DOCKER_HOST does not name a Docker daemon"
    )
    kept = {name: value for name, value in os.environ.items() if name not in _OTHER_DAEMONS}
    return kept | {"DOCKER_HOST": host} | changes


async def open_docker(*, allow_host_access=False, **variables):
    environ = docker_environ(**variables)
    from terminalbench.sandbox.docker.backend import DockerBackend

    return await DockerBackend.open(
        BackendContext(allow_host_access=allow_host_access), environ=environ
    )


def docker(*words, **variables):
    """What the `docker` command prints."""
    argv = [require("docker"), *map(str, words)]
    return subprocess.check_output(argv, env=docker_environ(**variables), text=True).strip()


def made_by(pid):
    """The purposes of the containers, networks and volumes that the process `pid` has there."""
    shape = '{{.Label "terminalbench.owner"}} {{.Label "terminalbench"}}'
    kinds = (("container", "ls", "--all"), ("network", "ls"), ("volume", "ls"))
    lines = (line for kind in kinds for line in docker(*kind, "--format", shape).splitlines())
    return [line.split()[1] for line in lines if f"-{pid}-" in line and "cached" not in line]
