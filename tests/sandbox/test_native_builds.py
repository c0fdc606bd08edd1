"""Our own builder shares layers, keeps within the image, and leaves nothing half made."""

import asyncio
import gzip
import json
import os
import stat
import subprocess
import uuid
from contextlib import asynccontextmanager
from pathlib import Path

import pytest

from support.cli import processes_with, start, wait_until
from support.images import BASE, cache_without_images
from support.registry import registry
from support.tasks import harbor_task
from support.trials import open_native
from terminalbench.core.errors import Fault, Party
from terminalbench.sandbox.commands import run
from terminalbench.sandbox.native.build.copying import changed_mode
from terminalbench.sandbox.native.build.plan import NeedsBuildah, plan_build
from terminalbench.sandbox.native.image import Image
from terminalbench.sandbox.protocol import Command
from terminalbench.tasks.load import load_task
from terminalbench.tasks.network import NO_NETWORK
from terminalbench.tasks.task import Build, Environment
from terminalbench.tasks.tree import Entry, Link, Tree

RANDOM = "cat /proc/sys/kernel/random/uuid"


def recipe(steps, base=BASE, **files):
    context = Tree(tuple(Entry(name, content) for name, content in files.items()))
    return Environment(Build(context, f"FROM {base}\n{steps}\n"), network=NO_NETWORK)


def cold():
    """A first step that makes the others new to the cache."""
    return f"RUN echo {uuid.uuid4().hex} > /cold"


async def output(backend, environment, script):
    sandbox = await backend.start(environment)
    try:
        return (await run(sandbox, Command(("bash", "-c", script)))).output
    finally:
        await sandbox.close()


def planned(steps, **files):
    return plan_build(recipe(steps, **files).image, {BASE: Image("", ("/base",), {})})


@asynccontextmanager
async def opened():
    backend = await open_native()
    try:
        yield backend
    finally:
        await backend.close()


async def test_a_shared_beginning_is_built_once_by_two_back_ends_at_once(native):
    steps = f"{cold()}\nCOPY shared /\nRUN {RANDOM} > /once\nCOPY own /\nRUN {RANDOM} > /each"
    recipes = [recipe(steps, shared=b"same", own=b"%d" % number) for number in range(4)]
    async with opened() as other:
        read = (
            output(b, r, "cat /once /each")
            for b, r in zip([native, other] * 2, recipes, strict=True)
        )
        once, each = zip(*map(str.split, await asyncio.gather(*read)), strict=True)
    assert (len(set(once)), len(set(each))) == (1, 4)
    assert once[0] not in await output(native, recipe(steps, shared=b"new", own=b"0"), "cat /once")


async def test_a_layer_holds_only_what_its_steps_wrote(native):
    steps = f"{cold()}\nRUN true\nWORKDIR /tmp\nRUN echo 1.2.3.4 a >> /etc/hosts\nCOPY a b /to/"
    image = await native.images.get(recipe(steps, a=b"", b=b"").image)
    base = await native.images.get(BASE)
    own = image.layers[: -len(base.layers)]
    listed = [sorted(str(p.relative_to(layer)) for p in Path(layer).rglob("*")) for layer in own]
    assert listed == [["to", "to/a", "to/b"], ["cold"]]


async def test_a_command_is_confined_as_a_sandboxs_is(native):
    look = "grep -E '^(Cap|Seccomp:)' /proc/self/status; ls /dev /sys/class/net /sys/firmware"
    built = recipe(f"{cold()}\nRUN ({look}) > /seen")
    assert await output(native, built, "cat /seen") == await output(native, Environment(BASE), look)


async def test_a_command_can_open_a_harmless_device_that_it_made_and_no_other(native):
    if native.machine.identity.rootless or "devices" not in native.machine.cgroups.parents:
        pytest.skip("only root can make devices, and only with the controller that closes them")
    call = {"x86_64": 259, "aarch64": 33}[os.uname().machine]  # mknodat
    script = f"$p = shift; syscall({call}, -100, $p, 020666, 0 + shift); open F, $p; print $!, '.'"
    null, unassigned = os.makedev(1, 3), os.makedev(1, 99)
    tried = (
        json.dumps(["sh", "-c", f'perl -e "$0" /{n} {n} >> /said', script])
        for n in (null, unassigned)
    )
    built = recipe("\nRUN ".join((cold(), *tried)))
    harmless, other, _ = (await output(native, built, "cat /said")).split(".")
    assert "denied" not in harmless and other == "Operation not permitted"


async def test_no_link_leads_a_copy_out_of_the_image_or_the_context(native, tmp_path):
    (tmp_path / "secret").write_text("of this machine")
    up = "../" * 30 + str(tmp_path)
    links = f"RUN ln -s {tmp_path} /a && ln -s {up} /b && ln -s {tmp_path}/secret /c"
    steps = f"{links}\nCOPY file /a/\nCOPY file /b/other\nCOPY file /c\nWORKDIR /b/new"
    found = await output(native, recipe(f"{steps}\nRUN true", file=b"x"), f"pwd; ls {tmp_path}")
    assert found.split() == [f"{tmp_path}/new", "file", "new", "other", "secret"]
    assert [(p.name, p.read_text()) for p in tmp_path.iterdir()] == [("secret", "of this machine")]
    stolen = [f"{links}\nFROM {BASE}\nCOPY --from=0 {path} /" for path in ("/c", "/b/sec*")]
    for steps in (*stolen, "COPY out /", "COPY up/secret /"):
        with pytest.raises(Fault, match=r"the source .*No such file"):
            await native.prepare(recipe(steps, out=Link(f"{tmp_path}/secret"), up=Link(up)))


async def test_a_failed_step_is_named_with_its_output_and_is_not_kept(native):
    failing = recipe(f"{cold()}\nRUN touch /half; {RANDOM}; exit 3")
    said = set()
    async with opened() as later:
        for backend in (native, later):
            with pytest.raises(
                Fault, match=r"RUN touch /half.*\n.+\nIt exited with code 3"
            ) as raised:
                await backend.prepare(failing)
            said.add((raised.value.party, raised.value.message))
    assert [party for party, _ in said] == [Party.TASK] * 2


async def test_a_copy_is_held_to_the_limit_on_storage(native, monkeypatch):
    monkeypatch.setenv("TBENCH_BUILD_STORAGE_MB", "64")
    steps = f"RUN dd of=/sparse bs=1M seek=65 count=0\nFROM {BASE}\nCOPY --from=0 /sparse /"
    with pytest.raises(Fault, match=r"COPY --from=0.*\nA step went over a build's 64 MB of stor"):
        await native.prepare(recipe(steps))


async def test_a_context_that_was_edited_since_it_was_read_is_not_built(native, tmp_path):
    files = {"environment/file": uuid.uuid4().hex}
    task = load_task(harbor_task(tmp_path, dockerfile="COPY . /app", files=files))
    (tmp_path / "environment/file").write_text("edited")
    with pytest.raises(Fault, match="file has changed since the task was read"):
        await native.prepare(task.environment)


async def test_damage_to_a_built_layer_is_found_and_pruning_mends_it(tmp_path, monkeypatch):
    monkeypatch.setenv("TBENCH_CACHE_DIR", cache_without_images(tmp_path / "cache"))
    first, second = (recipe(f"COPY file /\nLABEL n={n}", "scratch", file=b"whole") for n in "12")
    async with opened() as backend:
        image = await backend.images.get(first.image)
        assert await backend.images.damage(image, 0) is None
        Path(image.layers[0], "file").write_text("cut")
    async with opened() as backend:
        assert await backend.images.damage(await backend.images.get(second.image), 0)
    async with opened() as backend:
        assert len(await backend.images.prune(everything=False)) == 2
        assert not await backend.images.listing() and not os.path.exists(image.layers[0])
        assert await backend.images.damage(await backend.images.get(second.image), 0) is None


@pytest.mark.slow
async def test_a_kill_during_a_step_leaves_no_layer_that_is_used(native, tmp_path):
    name = f"1.000{uuid.uuid4().int}"  # A second, which only this step sleeps.
    steps = f"RUN echo begun >> /{name}; sleep {name}; echo done >> /{name}"
    task = load_task(harbor_task(tmp_path / "task", dockerfile=steps))
    with start("image", "pull", "task", "--env", "native", cwd=tmp_path) as pulling:
        wait_until(lambda: processes_with(name))
        pulling.kill()
    wait_until(lambda: not processes_with(name))
    assert await native.images.identity(task.environment.image) is None
    assert await output(native, task.environment, f"cat /{name}") == "begun\ndone\n"


@pytest.mark.slow
async def test_a_pushed_image_has_the_files_and_the_deletions(native, tmp_path):
    steps = f"{cold()}\nRUN rm -r /cold /home && mkdir /home && touch /home/new\nENV SET=yes"
    with registry(tmp_path) as server:
        name = f"{server.host}/team/{uuid.uuid4().hex}:1"
        await native.images.push(recipe(steps).image, name)
        found = await output(native, Environment(name), "echo /col* /home/* $SET")
    assert found == "/col* /home/new yes\n"


@pytest.mark.parametrize(
    "steps",
    [
        "RUN --mount=type=cache,target=/c true",
        "COPY --link plain /",
        "COPY --from=later /a /a\nFROM scratch AS later\nFROM scratch\nCOPY --from=0 /a /a",
        "COPY --chmod=g=u plain /",
        "COPY [!a]* /",
        "ADD https://example.test/file /",
        "ADD p* /",
        "ONBUILD RUN true",
        "ENV A=${B%c}",
        "ENV A=${B:?}",
        'ENV A="open',
        "ENV lone",
        "RUN <<NEVER_CLOSED",
        "CMD [1]",
        "EXPOSE 80:80",
        "HEALTHCHECK --interval=0.5s CMD true",
        "FROM --platform=linux/s390x scratch",
        "RUN true\n" * 127,
        "FORM typo",
    ],
    ids=lambda steps: steps[:30],
)
def test_any_other_form_is_left_to_buildah(steps):
    with pytest.raises(NeedsBuildah):
        planned(steps, plain=b"", packed=gzip.compress(b""))


@pytest.mark.parametrize(
    ("steps", "command"),
    [
        ("RUN <<-'A'\n\techo $B\n\tA", "echo $B\n"),
        ("RUN cat <<-A && cat <<'B'\n\ta\n\tA\nb\nB", "cat <<-A && cat <<'B'\n\ta\nA\nb\nB"),
        ("RUN <<A\n#!/bin/cat\nA", "/dev/pipes/A"),
    ],
)
def test_a_here_document_becomes_the_command_that_buildkit_runs(steps, command):
    assert planned(steps).files.steps[0].argv == ("/bin/sh", "-c", command)


def test_a_copied_here_document_has_its_variables_filled_in_unless_its_name_is_quoted():
    steps = planned("ARG V=1\nCOPY <<A <<'B' /\n'$V' \\$V\nA\n$V\nB").files.steps
    assert [step.source.entries for step in steps] == [
        (Entry("A", b"'1' $V\n"),),
        (Entry("B", b"$V\n"),),
    ]


@pytest.mark.parametrize("change", ["u+x", "go-r,a+X", "ug=rw,o=", "+x", "0750"])
@pytest.mark.parametrize("mode", [0o644, 0o4711])
def test_a_mode_changes_as_with_chmod(tmp_path, mode, change):
    (file := tmp_path / "file").touch()
    file.chmod(mode)
    expected = changed_mode(file.stat().st_mode, change)
    subprocess.run(["chmod", change, file], check=True, umask=0)
    assert stat.S_IMODE(file.stat().st_mode) == expected
