import os

import pytest

from support.git_server import GitServer
from terminalbench.core.errors import UsageError
from terminalbench.tasks.datasets import fetch, registry
from terminalbench.tasks.datasets.resolve import resolve_tasks

_FORMATS = {
    "harbor": {
        "task.toml": '[environment]\ndocker_image = "debian:12"\n',
        "instruction.md": "Do it.\n",
        "tests/test.sh": "#!/bin/bash\necho 1 > /logs/verifier/reward.txt\n",
        "solution/solve.sh": "#!/bin/bash\ntrue\n",
    },
    "tb1": {
        "task.yaml": "instruction: Do it.\ndifficulty: easy\n",
        "Dockerfile": "FROM debian:12\nCOPY . /app\n",
        "run-tests.sh": "pytest $TEST_DIR -rA\n",
        "tests/test_outputs.py": "def test_it():\n    pass\n",
        "solution.sh": "true\n",
        "docker-compose.yaml": """\
services:
  client:
    build: {dockerfile: Dockerfile}
    image: ${T_BENCH_TASK_DOCKER_CLIENT_IMAGE_NAME}
    container_name: ${T_BENCH_TASK_DOCKER_CLIENT_CONTAINER_NAME}
    command: [sh, -c, sleep infinity]
    environment: ["TEST_DIR=${T_BENCH_TEST_DIR}"]
    volumes:
      - ${T_BENCH_TASK_LOGS_PATH}:${T_BENCH_CONTAINER_LOGS_PATH}
      - ${T_BENCH_TASK_AGENT_LOGS_PATH}:${T_BENCH_CONTAINER_AGENT_LOGS_PATH}
""",
    },
    "spec": {
        "spec.yaml": """\
id: fix-add
title: Fix add
repo:
  kind: inline
  files:
    src/util.py: |
      def add(a, b):
          return a - b
goal: Fix it.
acceptanceCommand: python3 -m pytest
timeoutSeconds: 60
difficulty: trivial
"""
    },
    "none": {},
}


@pytest.fixture(autouse=True)
def _isolated(tmp_path, monkeypatch):
    """No test reads the user's cache or git settings, or can reach a public address."""
    monkeypatch.setenv("TBENCH_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(registry, "DEFAULT_REGISTRIES", ())
    monkeypatch.setattr(fetch, "TERMINAL_BENCH_2_URL", str(tmp_path / "absent"))


@pytest.fixture
def files():
    """A small sound task of each format, as path: text."""
    return {name: dict(content) for name, content in _FORMATS.items()}


@pytest.fixture
def write(tmp_path):
    """Writes a task of a format with `changes` to its files. None removes one."""

    def write(format, changes=None, name="task"):
        folder = tmp_path / "tasks" / name
        folder.mkdir(parents=True, exist_ok=True)
        for path, content in (_FORMATS[format] | (changes or {})).items():
            if content is not None:
                (folder / path).parent.mkdir(parents=True, exist_ok=True)
                (folder / path).write_bytes(
                    content.encode() if isinstance(content, str) else content
                )
        return folder

    return write


@pytest.fixture
def refusal():
    """The message with which a path is refused."""

    def refusal(path, **environ):
        with pytest.raises(UsageError) as caught:
            resolve_tasks(str(path), environ)
        return str(caught.value)

    return refusal


@pytest.fixture
def contents():
    """A tree's files, as path: bytes."""
    return lambda tree: {
        entry.path: entry.content
        if isinstance(entry.content, bytes)
        else entry.content.read_bytes()
        for entry in tree.entries
        if isinstance(entry.content, bytes | os.PathLike)
    }


@pytest.fixture
def server(tmp_path):
    with GitServer(tmp_path / "server") as server:
        yield server
