"""These tests check that an image is known by what it was made from, and that it travels."""

import gzip
import json
import lzma
import os
import tarfile
import uuid
from contextlib import asynccontextmanager

import pytest

from support.images import cache_without_images, write_rootfs
from support.trials import open_native
from terminalbench.core.errors import UsageError
from terminalbench.sandbox.builders import used_images
from terminalbench.sandbox.image_archive import export_images, import_images
from terminalbench.sandbox.image_identity import identity_of, recipe_label
from terminalbench.sandbox.image_names import BUILT, full_name
from terminalbench.sandbox.native import image as host
from terminalbench.tasks.dockerfile import Dockerfile
from terminalbench.tasks.network import NO_NETWORK
from terminalbench.tasks.task import Build, Environment
from terminalbench.tasks.tree import Tree


@pytest.fixture
def fresh(tmp_path, monkeypatch):
    """Opens the native back end on a cache of that name, which starts without images."""
    caches = {name: cache_without_images(tmp_path / name) for name in ("first", "second")}

    @asynccontextmanager
    async def opened(name):
        with monkeypatch.context() as patch:
            patch.setenv("TBENCH_CACHE_DIR", caches[name])
            backend = await open_native()
            try:
                yield backend
            finally:
                await backend.close()

    return opened


def rootfs(path, text="one"):
    return write_rootfs(path, {"note": text}, programs="sh cat")


def unrepeatable(base):
    recipe = f"FROM {base} AS a\nRUN cat /proc/sys/kernel/random/uuid >/built\nFROM a AS b\n"
    return Environment(Build(Tree(), recipe, target="a"), network=NO_NETWORK)


async def test_a_build_has_one_identity_in_any_cache_until_its_base_changes(fresh, tmp_path):
    archive, environment = rootfs(tmp_path / "one.tar"), unrepeatable("example/base")
    (tmp_path / "one.tar.xz").write_bytes(lzma.compress(archive.read_bytes(), preset=0))
    async with fresh("first") as backend:
        await backend.images.import_archive(archive, "example/base")
        first = await backend.prepare(environment)
        await backend.images.import_archive(archive, "example/base")
        assert await backend.images.identity(environment.image) == first
        await backend.images.import_archive(rootfs(tmp_path / "two.tar", "two"), "example/base")
        assert await backend.prepare(environment) != first
    async with fresh("second") as backend:
        await backend.images.import_archive(tmp_path / "one.tar.xz", "example/base")
        assert await backend.prepare(environment) == first


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["docker"], indirect=True)
async def test_images_are_the_same_on_docker_and_travel_both_ways(backend, fresh, tmp_path, caplog):
    base = f"example/{uuid.uuid4().hex}"
    archive, environment = rootfs(tmp_path / "one.tar", base), unrepeatable(base)
    names = [full_name(base), full_name(environment.image)]
    async with fresh("first") as native:
        await native.images.import_archive(archive, base)
        expected = await native.prepare(environment)
        await export_images(native.images, native.images.used(), tmp_path / "native.tar")
    await backend.images.import_archive(archive, base)
    assert await backend.prepare(environment) == expected
    await export_images(backend.images, backend.images.used(), tmp_path / "docker.tar")
    await backend.images.import_archive(rootfs(tmp_path / "two.tar", "two"), base)
    assert await backend.prepare(environment) != expected

    caplog.set_level("INFO")
    caplog.clear()
    (tmp_path / "docker.tgz").write_bytes(gzip.compress((tmp_path / "docker.tar").read_bytes(), 1))
    async with fresh("second") as native:
        assert await import_images(native.images, tmp_path / "docker.tgz") == names
        assert await native.prepare(environment) == expected
    assert await import_images(backend.images, tmp_path / "native.tar") == names
    assert await backend.prepare(environment) == expected
    assert "Building" not in caplog.text
    with tarfile.open(tmp_path / "native.tar") as tar:
        layers = [image["Layers"] for image in json.load(tar.extractfile("manifest.json"))]
        assert layers[0][0] == layers[1][0] and tar.getnames().count(layers[0][0]) == 1
    await backend.images.remove_built(environment.image)


async def test_an_archive_that_cannot_be_imported_by_name_says_why(native, tmp_path):
    with pytest.raises(UsageError, match="Give a NAME"):
        await import_images(native.images, rootfs(tmp_path / "root.tar"))
    (tmp_path / "manifest.json").write_text('[{"Config": "absent", "RepoTags": ["a"]}]')
    with tarfile.open(tmp_path / "bad.tar", "w") as tar:
        tar.add(tmp_path / "manifest.json", "manifest.json")
    with pytest.raises(UsageError, match=r"bad\.tar: is damaged"):
        await import_images(native.images, tmp_path / "bad.tar")


def test_a_recipe_names_every_image_that_reaches_the_target():
    text = """ARG V=1
        FROM tools:$V AS Tools
        FROM unused
        FROM scratch AS last
        COPY --from=tools /a /a
        COPY --from=0 /a /b
        COPY --from=files:2 /c /c
        RUN --mount=type=bind,from=mounted,target=/m echo --from=word
        FROM later
    """
    found = used_images(Dockerfile.parse(text), {"V": "3"}, "last")
    assert found == ["tools:3", "files:2", "mounted"]


@pytest.mark.parametrize(
    ("name", "base", "is_by_recipe"),
    [(f"{BUILT}:a", "sha256:1", True), (f"{BUILT}:a", None, False), ("theirs", "sha256:1", False)],
)
def test_a_recipe_counts_only_if_it_is_whole_and_the_build_is_ours(name, base, is_by_recipe):
    config = {"Labels": recipe_label(f"{BUILT}:a", {"base": base})}
    one, other = (identity_of(name, "amd64", [layer], config) for layer in "12")
    assert (one == other) is is_by_recipe


def test_the_host_image_is_known_by_what_is_installed_and_not_by_when(tmp_path, monkeypatch):
    (programs := tmp_path / "bin").mkdir()
    monkeypatch.setenv("TBENCH_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(host, "_INSTALLED", str(programs))
    monkeypatch.setattr(host, "_FROM_ETC", "os-release")

    def installed(text, when):
        (programs / "tool").write_text(text)
        for path in (programs / "tool", programs):
            os.utime(path, (when, when))
        return host.host_image().identity

    assert installed("1.0", 1) == installed("1.0", 2) != installed("1.10", 3)
