import subprocess
import sys

PROGRAM = """
import dataclasses, pathlib, sys
from terminalbench.core.dataclass_cache import cache_dataclasses
cache_dataclasses(pathlib.Path(sys.argv[1]))
Point = dataclasses.make_dataclass("Point", [("x", int, int(sys.argv[2]))], frozen=True)
print(Point(), Point() == Point(1))
"""


def test_cached_methods_take_their_own_defaults_and_a_damaged_cache_is_replaced(tmp_path):
    def run(default):
        argv = [sys.executable, "-c", PROGRAM, tmp_path, default]
        return subprocess.check_output(argv, text=True)

    assert run("1") == "Point(x=1) True\n"
    [cache] = tmp_path.iterdir()
    written = cache.stat()
    assert run("2") == "Point(x=2) False\n"
    assert cache.stat().st_ino == written.st_ino
    cache.write_bytes(cache.read_bytes()[:100])
    assert run("3") == "Point(x=3) False\n"
    assert cache.stat().st_size == written.st_size
