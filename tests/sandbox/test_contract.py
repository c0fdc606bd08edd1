"""What every back end must do."""

import asyncio
import tarfile
import tempfile
from contextlib import asynccontextmanager

import pytest

from support.images import BASE, fetch, server
from support.trials import require_network
from terminalbench.core.errors import Fault, Party
from terminalbench.sandbox.clock import Clock
from terminalbench.sandbox.commands import BoundedOutput, complete, run
from terminalbench.sandbox.inproc import InprocBackend
from terminalbench.sandbox.protocol import CANNOT_START, Change, Command
from terminalbench.tasks.network import NO_NETWORK, PUBLIC
from terminalbench.tasks.task import Build, Environment, Resources
from terminalbench.tasks.tree import Entry, Link, Tree

# Prime only pulls images, and the stand-in for it has no limits to enforce.
not_hosted = pytest.mark.parametrize("backend", ["native", "docker"], indirect=True)


@pytest.fixture(params=["native", "docker", pytest.param("prime", marks=pytest.mark.slow)])
def backend(backend, request):
    backend.test_image = request.getfixturevalue("prime").base if backend.name == "prime" else BASE
    return backend


@asynccontextmanager
async def started(backend, image=None, bundle=None, **settings):
    environment = Environment(image or backend.test_image, **{"network": NO_NETWORK} | settings)
    sandbox = await backend.start(environment, bundle)
    try:
        yield sandbox
    finally:
        await sandbox.close()


@pytest.fixture
async def isolated(backend):
    async with started(backend, workdir="/app") as sandbox:
        yield sandbox


async def sh(sandbox, script, timeout=30, **options):
    return await run(sandbox, Command(["bash", "-c", script], **options), timeout=timeout)


async def sealed(sandbox, script, tests=None, **options):
    output = BoundedOutput()
    command = Command(["bash", "-c", script], **options)
    process = await sandbox.spawn_sealed(command, tests or Tree(), output)
    result = await complete(process, output, Clock(sandbox, 30))
    return result, contents(await process.rewards(2**20))


def contents(tree):
    return {entry.path: entry.content for entry in tree.entries}


class Common:
    """Holds for `inproc` too."""

    async def test_a_command_gives_its_output_and_exit_code(self, sandbox):
        result = await sh(sandbox, "echo out; echo err >&2; echo $V; exit 3", env={"V": "a b"})
        assert (result.exit_code, result.output, result.timed_out) == (3, "out\nerr\na b\n", False)
        assert (await sh(sandbox, "kill -9 $$")).exit_code == 137

    async def test_streams_can_be_apart_and_input_is_exact(self, sandbox):
        out, err = bytearray(), bytearray()
        data = bytes(range(256)) * 2000
        command = Command(["sh", "-c", "cat; echo done >&2"])
        process = await sandbox.spawn(command, out.extend, err.extend)
        process.write(data)
        process.close_input()
        assert await process.wait() == 0
        assert (out, err) == (data, b"done\n")

    async def test_a_command_that_cannot_start_is_a_result(self, sandbox):
        result = await run(sandbox, Command(["no-such-program"]))
        assert result.exit_code == CANNOT_START
        assert "no-such-program" in result.output
        assert (await sh(sandbox, "true", cwd="/no/such/folder")).exit_code != 0
        assert (await sh(sandbox, "touch plain; ./plain")).exit_code == 126

    async def test_a_timeout_keeps_the_output_and_stops_every_descendant(self, sandbox):
        writer = "trap '' TERM HUP INT; while :; do echo x >> ticks; sleep 0.02; done"
        result = await sh(sandbox, f'echo word; bash -c "setsid bash -c \\"{writer}\\" & wait"', 1)
        assert (result.output.split()[0], result.timed_out) == ("word", True)
        before, after = (await sh(sandbox, "wc -c <ticks; sleep 0.2; wc -c <ticks")).output.split()
        assert int(before) == int(after) > 0

    async def test_a_background_child_neither_delays_nor_dies(self, sandbox):
        result = await sh(sandbox, "sleep 1234 & echo started", timeout=10)
        assert (result.output, result.timed_out) == ("started\n", False)
        await sh(sandbox, "sleep 0.1")
        assert "sleep 1234" in await sandbox.processes()

    async def test_output_is_bounded(self, sandbox):
        command = Command(["sh", "-c", "echo first; yes | head -c 3000000; echo last"])
        output = (await run(sandbox, command, limit=1000)).output
        assert output.startswith("first\n") and output.endswith("last\n")
        assert "2999011 bytes left out" in output

    async def test_files_go_in_and_come_out(self, sandbox):
        program = Entry("sub dir/é.sh", b"#!/bin/sh\necho ran", 0o755)
        await sandbox.upload(Tree((program, Entry("link", Link("sub dir")))), "in")
        assert (await sh(sandbox, "in/link/é.sh")).output == "ran\n"
        folder = await sandbox.download("in", 1000)
        assert (folder.is_folder, folder.complete) == (True, True)
        assert contents(folder.files) == {
            "link": Link("sub dir"),
            "sub dir": None,
            "sub dir/é.sh": program.content,
        }
        assert (await sandbox.download("in/link/é.sh", 1000)).text() == "#!/bin/sh\necho ran"
        assert not (await sandbox.download("in", 5)).complete
        assert await sandbox.download("absent", 1000) is None

    async def test_an_upload_replaces_what_is_in_its_way(self, sandbox):
        await sh(sandbox, "mkdir d; mkfifo d/a; echo kept > target; ln -s ../target d/b")
        await sandbox.upload(Tree((Entry("a", b"1"), Entry("b", b"2"))), "d")
        assert (await sh(sandbox, "cat d/a d/b target")).output == "12kept\n"

    async def test_a_download_neither_hangs_nor_reads_the_host(self, sandbox, tmp_path):
        secret = tmp_path / "secret"
        secret.write_text("of the host")
        await sh(sandbox, f"mkdir d; mkfifo d/fifo; ln -s {secret} d/out; ln -s /dev/zero zero")
        for path in ("d/fifo", "d/out", "zero", f"../../../../../..{secret}"):
            assert await sandbox.download(path, 1000) is None
        folder = await sandbox.download("d", 1000)
        assert (contents(folder.files), folder.complete) == ({"out": Link(str(secret))}, False)

    async def test_changes_are_those_since_the_mark(self, sandbox):
        await sh(sandbox, "echo 1 > kept; echo 1 > edited; echo 1 > gone")
        await sandbox.mark()
        await sh(sandbox, "echo 2 > edited; rm gone; mkdir new; echo 3 > new/file")
        with tempfile.TemporaryFile() as archive:
            changes = await sandbox.changes(archive, 2**20)
            archive.seek(0)
            with tarfile.open(fileobj=archive) as tar:
                stored = {m.name: tar.extractfile(m).read() for m in tar if m.isfile()}
        assert changes.files == (
            Change("/app/edited", "modified"),
            Change("/app/gone", "deleted"),
            Change("/app/new", "added"),
            Change("/app/new/file", "added"),
        )
        assert changes.archived and stored == {"app/edited": b"2\n", "app/new/file": b"3\n"}
        await sh(sandbox, "head -c 3000000 /dev/zero > large")
        with tempfile.TemporaryFile() as archive:
            changes = await sandbox.changes(archive, 2**20)
        assert not changes.archived and Change("/app/large", "added") in changes.files

    async def test_a_closed_sandbox_is_a_fault(self, sandbox):
        await sandbox.close()
        await sandbox.close()
        with pytest.raises(Fault) as caught:
            await sh(sandbox, "true")
        assert caught.value.party is Party.SANDBOX


class TestInproc(Common):
    @pytest.fixture
    async def sandbox(self):
        backend = await InprocBackend.open()
        async with started(backend, "host") as sandbox:
            yield sandbox
        await backend.close()


class TestIsolating(Common):
    @pytest.fixture
    def sandbox(self, isolated):
        return isolated


async def test_changes_deep_in_the_image_are_found_in_each_sandbox_of_it(backend):
    async def changes(script):
        async with started(backend, scratch=("/usr/local/bin",)) as sandbox:
            await sandbox.mark()
            await sh(sandbox, script)
            with tempfile.TemporaryFile() as archive:
                found = await sandbox.changes(archive, 2**20)
        return {change.path: change.kind for change in found.files}

    assert await changes("true") == {}
    script = "cp -p /bin/yes /bin/seq; rm /bin/tr; touch /usr/local/bin/new; rm -r /home"
    assert await changes(script) == {
        "/home": "deleted",
        "/usr/bin/seq": "modified",
        "/usr/bin/tr": "deleted",
        "/usr/local/bin/new": "added",
    }
    moved = await changes("mv /home /moved")
    assert moved == {"/home": "deleted", "/moved": "added", "/moved/ann": "added"}


async def test_a_file_can_be_had_as_the_image_has_it(isolated):
    await sh(isolated, "echo mine > /etc/group; rm /etc/profile; echo new > /new")
    assert (
        await isolated.original("/etc/group", 1000) == b"root:x:0:\nann:x:1000:\nstaff:x:50:ann\n"
    )
    assert b"PS1" in await isolated.original("/etc/profile", 1000)
    for path, limit in (("/etc/group", 5), ("/new", 1000), ("/etc", 1000)):
        assert await isolated.original(path, limit) is None


@pytest.mark.other_users
async def test_users_are_those_of_the_image(isolated):
    result = await sh(isolated, "id -u; id -G; echo $HOME; touch /etc/x", user="ann")
    assert result.output.split("\n")[:3] == ["1000", "1000 50", "/home/ann"]
    assert result.exit_code == 1
    assert (await sh(isolated, "id -u; id -g", user="77:88")).output == "77\n88\n"
    unknown = await sh(isolated, "true", user="bob")
    assert unknown.exit_code != 0 and "bob" in unknown.output


async def test_root_has_only_dockers_capabilities(backend, isolated):
    status = (await sh(isolated, "cat /proc/self/status")).output
    assert "CapBnd:\t00000000a80425fb" in status
    assert "Seccomp:\t2" in status or backend.name == "prime"  # Its kernel is its own.
    assert (await sh(isolated, "echo x > /.tbench/scripts/x")).exit_code != 0
    assert (await sh(isolated, "echo 1 > /proc/sys/kernel/hostname")).exit_code != 0


async def test_sandboxes_see_nothing_of_each_other(backend):
    async with started(backend) as one, started(backend) as two:
        for sandbox, name in ((one, "first"), (two, "second")):
            await sh(sandbox, f"touch /tmp/{name}; {server(8080, name)} >/dev/null 2>&1 &")
        assert (await sh(one, f"{fetch(8080)}; ls /tmp")).output == "first\nfirst\n"
        assert (await sh(two, f"{fetch(8080)}; ls /tmp")).output == "second\nsecond\n"
        assert "first" not in (await sh(two, "cat /proc/*/cmdline")).output


async def test_the_network_can_be_given_and_taken_away(backend):
    require_network(backend)

    async def has_route():
        return len((await sh(sandbox, "cat /proc/net/route")).output.splitlines()) > 1

    async with started(backend) as sandbox:
        assert not await has_route()
    async with started(backend, network=PUBLIC, extra_hosts={"db": "127.0.0.9"}) as sandbox:
        assert await has_route()
        assert "db" in (await sh(sandbox, "grep 127.0.0.9 /etc/hosts")).output
        await sandbox.set_network(NO_NETWORK)
        assert not await has_route()
        await sandbox.set_network(PUBLIC)
        assert await has_route()


@not_hosted
async def test_memory_is_limited_and_the_kill_is_counted(backend):
    async with started(backend, resources=Resources(cpus=4096, memory_mb=64)) as sandbox:
        limits = sandbox.facts.limits
        if limits.memory_mb is None:
            pytest.skip("this machine grants us no memory controller")
        assert limits.memory_mb == 64 and limits.cpus < 4096
        assert await sandbox.oom_kills() == 0
        assert (await sh(sandbox, "exec perl -e '$x = q(x) x 2e8'")).exit_code == 137
        assert await sandbox.oom_kills() == 1


@pytest.mark.other_users
async def test_files_scratch_and_tmpfs_are_there_before_the_entrypoint(backend):
    async with started(
        backend,
        workdir="/work",
        user="ann",
        files={".": Tree((Entry("given", b"hello\n"),))},
        scratch=("/data", "/small"),
        tmpfs={"/small": ("size=1m",)},
        entrypoint=("sh", "-c", "cp given /data/copy; touch own; exec sleep infinity"),
    ) as sandbox:
        result = await sh(sandbox, "until [ -e own ]; do sleep 0.02; done; cat /data/copy", 10)
        assert result.output == "hello\n"
        assert "No space" in (await sh(sandbox, "head -c 2000000 /dev/zero > /small/f")).output


@not_hosted
async def test_an_image_is_built_once_and_again_when_a_file_changes(backend, caplog, tmp_path):
    def environment(text):
        recipe = f"FROM {BASE}\nCOPY note /note\nRUN cat /proc/sys/kernel/random/uuid > /built\n"
        context = Tree((Entry("note", f"{text} {tmp_path}".encode()),))
        return Environment(Build(context, recipe), network=NO_NETWORK)

    caplog.set_level("INFO")
    identities = await asyncio.gather(*(backend.prepare(environment("one")) for _ in range(16)))
    assert len(set(identities)) == 1
    assert sum("Building" in message for message in caplog.messages) == 1
    assert await backend.prepare(environment("two")) != identities[0]
    async with started(backend, environment("two").image) as sandbox:
        assert (await sh(sandbox, "cat /note")).output.startswith("two")


@not_hosted
async def test_a_failed_build_is_the_tasks_fault_and_shows_why(backend):
    build = Build(Tree(), f"FROM {BASE}\nRUN echo the cause $((6 * 7)); false\n")
    with pytest.raises(Fault, match="the cause 42") as caught:
        await backend.prepare(Environment(build))
    assert caught.value.party is Party.TASK


@pytest.mark.parametrize("user", [None, "ann"])
@pytest.mark.other_users
async def test_a_sealed_command_sees_the_sandbox_but_is_not_seen(isolated, user):
    spy = (
        "while :; do for p in /proc/[0-9]*; do cat $p/root/tests/hidden $p/cwd/hidden; "
        "echo 9 > $p/root/logs/verifier/planted; done; done >/tmp/stolen 2>/dev/null &"
    )
    await sh(isolated, f"echo mine > file; {server(8080)} >/dev/null 2>&1 & {spy}")
    await sh(isolated, spy.replace("stolen", "stolen2"), user="ann")
    script = f"cat file; {fetch(8080)}; cd /tests; sleep 0.5; cat hidden; id -un; echo $V"
    script += "; echo 1 > /logs/verifier/reward.txt"
    tests = Tree((Entry("hidden", b"secret\n"),))
    result, rewards = await sealed(isolated, script, tests, user=user, env={"V": "v"})
    assert result.output == f"mine\nserved\nsecret\n{user or 'root'}\nv\n"
    assert rewards == {"reward.txt": b"1\n"}
    after = await sh(isolated, "cat /tmp/stolen /tmp/stolen2; ls /tests /logs/verifier")
    assert "secret" not in after.output and "hidden" not in after.output
    assert "planted" in after.output and "reward.txt" not in after.output


async def test_the_sealed_paths_cannot_be_moved_or_replaced(isolated):
    for path in ("/tests", "/logs", "/logs/verifier"):
        assert (await sh(isolated, f"mv {path} /tmp/moved || rm -r {path}")).exit_code != 0
    await sh(isolated, "mkfifo /logs/verifier/reward.txt; ln -s /dev/null /tests/test.sh")
    script = "cat /tests/test.sh > /logs/verifier/reward.txt"
    _, rewards = await sealed(isolated, script, Tree((Entry("test.sh", b"0"),)))
    assert rewards == {"reward.txt": b"0"}


async def test_a_look_at_the_load_that_is_given_up_does_not_end_the_tests(isolated):
    output = BoundedOutput()
    process = await isolated.spawn_sealed(Command(["sleep", "2.5"]), Tree(), output)
    for turns in range(1, 6):
        looking = asyncio.create_task(isolated.load())
        for _ in range(turns):
            await asyncio.sleep(0)
        looking.cancel()
    assert (await complete(process, output, Clock(isolated, 30))).exit_code == 0


async def test_a_large_log_does_not_crowd_out_the_reward(isolated):
    script = "cd /logs/verifier; head -c 1048576 /dev/zero > a.log; echo 1 > reward.txt; mkfifo f"
    _, rewards = await sealed(isolated, script)
    assert rewards == {"reward.txt": b"1\n"}


async def test_the_agent_cannot_end_the_sandbox_with_signals(isolated):
    await sh(isolated, "for s in HUP INT QUIT TERM USR1 ALRM KILL; do kill -$s 1; done; kill -9 -1")
    assert (await sh(isolated, "sleep 0.1; echo alive")).output == "alive\n"


async def test_a_port_on_its_own_loopback_reaches_us_without_a_network(backend):
    class Shouts(asyncio.Protocol):
        def connection_made(self, transport):
            self.transport = transport

        def data_received(self, data):
            self.transport.write(data.upper())

    async with started(backend) as sandbox, started(backend) as other:
        address = f"/dev/tcp/127.0.0.1/{await sandbox.listen(Shouts)}"
        both = f"exec 3<>{address} 4<>{address}; echo b >&4; echo a >&3; head -n1 <&3; head -n1 <&4"
        assert (await sh(sandbox, both)).output == "A\nB\n"
        assert "refused" in (await sh(other, f"exec 3<>{address}")).output


@pytest.mark.other_users
async def test_a_bundle_is_read_only_and_open_to_every_user(backend, tmp_path):
    bundle = tmp_path / "contract-bundle-1"
    bundle.mkdir()
    (bundle / "hello").write_text("#!/bin/sh\necho hello\n")
    (bundle / "hello").chmod(0o755)
    async with started(backend, bundle=bundle) as sandbox:
        assert (await sh(sandbox, f"{sandbox.facts.bundle}/hello", user="ann")).output == "hello\n"
        assert "Read-only" in (await sh(sandbox, f"touch {sandbox.facts.bundle}/hello")).output
