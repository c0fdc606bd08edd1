"""These tests run images that the OCI specification allows, and our builds rarely make."""

import hashlib
import io
import json
import platform
import tarfile
from dataclasses import replace

import pytest

from support.images import write_rootfs
from terminalbench.core.errors import Fault, Party, UsageError
from terminalbench.sandbox.commands import run
from terminalbench.sandbox.protocol import Change, Command
from terminalbench.tasks.network import NO_NETWORK
from terminalbench.tasks.task import Environment

HERE = {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()]


def packed(files):
    with tarfile.open(fileobj=(archive := io.BytesIO()), mode="w") as tar:
        for name, content in files.items():
            info = tarfile.TarInfo(name)
            info.size = len(content)
            tar.addfile(info, io.BytesIO(content))
    return archive.getvalue()


async def imported(backend, folder, *layers, architecture=HERE, **config):
    """An image as `docker save` writes it. `layers` map paths to contents, lowest first."""
    base = write_rootfs(folder / "base.tar", programs="bash cat find sort").read_bytes()
    blobs = {hashlib.sha256(blob).hexdigest(): blob for blob in (base, *map(packed, layers))}
    rootfs = {"type": "layers", "diff_ids": [f"sha256:{digest}" for digest in blobs]}
    described = {"os": "linux", "architecture": architecture, "rootfs": rootfs, "config": config}
    manifest = [{"Config": "config.json", "Layers": list(blobs)}]
    documents = {"config.json": described, "manifest.json": manifest}
    files = blobs | {name: json.dumps(each).encode() for name, each in documents.items()}
    (folder / "image.tar").write_bytes(packed(files))
    name = f"terminalbench-test/{architecture}:{folder.name.rstrip('0123456789_')}"
    await backend.images.import_archive(folder / "image.tar", name)
    return Environment(name, network=NO_NETWORK)


async def output(backend, environment, script):
    sandbox = await backend.start(environment)
    try:
        return (await run(sandbox, Command(["bash", "-c", script]), timeout=30)).output.split()
    finally:
        await sandbox.close()


async def test_whiteouts_hide_what_is_below_and_themselves(backend, tmp_path):
    lower = dict.fromkeys(["srv/gone", "srv/kept", "srv/swept/old", "srv/folder/old"], b"")
    upper = dict.fromkeys(["srv/.wh.gone", "srv/.wh.folder", "srv/swept/new"], b"")
    environment = await imported(backend, tmp_path, lower, upper | {"srv/swept/.wh..wh..opq": b""})
    found = await output(backend, environment, "find /srv -mindepth 1 | sort")
    assert found == ["/srv/kept", "/srv/swept", "/srv/swept/new"]


async def test_triggers_for_later_builds_do_not_fire(backend, tmp_path):
    triggers = ["ENV FIRED=yes", "USER ann", "COPY absent /absent"]
    environment = await imported(backend, tmp_path, OnBuild=triggers)
    assert await output(backend, environment, "echo ${FIRED-no} $UID") == ["no", "0"]


async def test_an_image_for_another_processor_is_not_run_in_silence(backend, tmp_path, caplog):
    if backend.name == "native":
        with pytest.raises(UsageError, match="is for linux/s390x"):
            await imported(backend, tmp_path, architecture="s390x")
        [name] = [image.name for image in await backend.images.listing() if "s390x" in image.name]
        with pytest.raises(Fault, match="is for linux/s390x") as refused:
            await backend.prepare(Environment(name))
        assert refused.value.party is Party.TASK
    else:
        await backend.prepare(await imported(backend, tmp_path, architecture="s390x"))
        assert "is for s390x" in caplog.text


async def test_a_container_starts_as_docker_would_start_it(backend, tmp_path):
    config = {"Entrypoint": [""], "Cmd": ["bash", "-c", "echo ran >/data/ran"]}
    config |= {"Volumes": {"/data": {}}, "WorkingDir": "/x/../y/"}
    environment = replace(await imported(backend, tmp_path, **config), tmpfs={"/a/b": (), "/a": ()})
    script = "until [[ -s /data/ran ]] || ((SECONDS > 5)); do :; done; cat /data/ran; pwd; find /a"
    assert await output(backend, environment, script) == ["ran", "/y", "/a", "/a/b"]


async def test_a_file_that_a_layer_removed_is_new_when_written_again(backend, tmp_path):
    lower = dict.fromkeys(["srv/gone", "srv/swept/old"], b"")
    upper = dict.fromkeys(["srv/.wh.gone", "srv/swept/.wh..wh..opq"], b"")
    sandbox = await backend.start(await imported(backend, tmp_path, lower, upper))
    await sandbox.mark()
    await run(sandbox, Command(["bash", "-c", "echo >/srv/gone; echo >/srv/swept/old"]))
    with (tmp_path / "changes.tar").open("wb") as archive:
        found = await sandbox.changes(archive, 2**20)
    assert found.files == (Change("/srv/gone", "added"), Change("/srv/swept/old", "added"))
