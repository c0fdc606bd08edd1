import io
import os
import subprocess
import tarfile

from terminalbench.sandbox.files import walk_path
from terminalbench.sandbox.tar_writer import TarWriter


def described(folder):
    return {
        found.path: (
            *(found.status.st_mode, found.status.st_mtime_ns, found.status.st_nlink),
            (folder / found.path).is_file() and (folder / found.path).read_bytes(),
        )
        for found in walk_path(str(folder))
    }


def test_tar_and_tarfile_read_back_what_was_written(tmp_path):
    source, copy = tmp_path / "source", tmp_path / "copy"
    (source / ("d" * 200)).mkdir(parents=True)
    copy.mkdir()
    # Around these lengths, a name leaves its header and a record's length gains a digit.
    names = [*("n" * length for length in (99, 100, 101)), "é", os.fsdecode(b"\xff"), "a b\n"]
    names += [f"{'d' * 200}/{'e' * 200}"]
    for size, name in enumerate(names):
        (source / name).write_bytes(os.urandom(size * 256))
    (source / "large").write_bytes(os.urandom(2**20 + 1))
    os.link(source / "large", source / "twin")
    os.symlink("large", source / "link")
    os.mkfifo(source / "fifo")
    os.utime(source / "é", ns=(0, -2 * 10**9))
    os.utime(source / "a b\n", ns=(0, 1))
    os.utime(source / ("n" * 100), ns=(0, 10**9))
    os.utime(source / ("n" * 101), ns=(0, 2 * 10**18))
    writer = TarWriter(archive := io.BytesIO(), 2**21)
    assert all([writer.add(found) for found in walk_path(str(source))])  # noqa: C419
    writer.end()

    argv = ["tar", "-xpf", "-", "--warning=no-timestamp"]
    subprocess.run(argv, input=archive.getvalue(), cwd=copy, check=True)
    assert described(copy) == described(source)
    with tarfile.open(fileobj=io.BytesIO(archive.getvalue())) as tar:
        assert tar.getnames() == [*described(source)]
    small = TarWriter(io.BytesIO(), 2**20)
    assert not all(small.add(found) for found in walk_path(str(source)))
