"""The Docker daemon that the tests were given. They never look for another."""

import os

from support.programs import missing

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

    return await DockerBackend.open(allow_host_access=allow_host_access, environ=environ)
