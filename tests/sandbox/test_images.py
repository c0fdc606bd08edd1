"""A user can pull images from a real registry, and import, list and prune them."""

import uuid

import pytest

from support.cli import evaluate, tbench
from support.images import cache_without_images, write_rootfs
from support.registry import registry
from support.tasks import harbor_task, reward_if


@pytest.fixture
def rootfs(tmp_path):
    return write_rootfs(tmp_path / "root.tar", {"etc/unique": uuid.uuid4().hex}, "bash cat")


def test_a_pull_uses_the_users_login_and_outlasts_a_rate_limit(backend, env, tmp_path, rootfs):
    with registry(tmp_path, login=("ann", "made-up")) as server:
        name = server.push(f"team/{uuid.uuid4().hex}:1", rootfs, Env=["FROM_IMAGE=yes"])
        harbor_task(tmp_path / "task", image=name, test=reward_if('[ "$FROM_IMAGE" = yes ]'))
        anonymous = {"DOCKER_CONFIG": str(tmp_path / "nobody")}
        refused = tbench("image", "pull", "task", *env, cwd=tmp_path, env=anonymous, expect=1)
        assert name in refused.stderr and "0 of 1 tasks" in refused.stdout

        server.refuse(1)
        logins = {"DOCKER_CONFIG": server.write_logins(tmp_path / "config")}
        assert "1 of 1" in tbench("image", "pull", "task", *env, cwd=tmp_path, env=logins).stdout
        assert 429 in [status for *_, status in server.requests]
    assert evaluate("task", *env, cwd=tmp_path)["accuracy"] == 1


@pytest.mark.prunes
def test_import_list_and_prune(backend, env, tmp_path, rootfs):
    place = {"cwd": tmp_path, "env": {"TBENCH_CACHE_DIR": cache_without_images(tmp_path / "cache")}}
    name = f"example/{uuid.uuid4().hex}:1"
    tbench("image", "import", rootfs, name, *env, **place)
    harbor_task(tmp_path / "task", image=name, dockerfile="ENV BUILT=1")
    assert evaluate("task", *env, **place)["accuracy"] == 1

    listed = tbench("image", "list", *env, **place).stdout
    assert name in listed and "terminalbench-build" in listed
    tbench("image", "prune", *env, **place)
    listed = tbench("image", "list", *env, **place).stdout
    assert name in listed and "terminalbench-build" not in listed

    (tmp_path / "notes.txt").write_text("not an archive")
    assert (
        "notes.txt" in tbench("image", "import", "notes.txt", name, *env, **place, expect=2).stderr
    )
