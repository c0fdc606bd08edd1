"""This benchmark times our writer and `cat` in turn, on the same bytes, into a drained PTY."""

import argparse
import statistics
import subprocess
import tempfile
import time
from contextlib import nullcontext

from terminalbench.emulator.payloads import fixture
from terminalbench.emulator.scenarios.ceiling import null_terminal, time_write


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=15)
    runs = parser.parse_args().runs
    payload = fixture("plain") * 8  # Long enough that starting `cat` does not count against it.
    with tempfile.NamedTemporaryFile() as file, null_terminal(60) as tty:
        file.write(payload)
        file.flush()
        for name, mode in (("raw", tty.raw_output), ("cooked", nullcontext)):
            ours, cats = [], []
            with mode():
                for _ in range(runs):
                    ours.append(time_write(tty, payload))
                    started = time.perf_counter()
                    subprocess.run(
                        ["cat", file.name], stdout=tty.descriptor_for_child(), check=True
                    )
                    cats.append(time.perf_counter() - started)
            we, cat = (len(payload) / 1e6 / statistics.median(each) for each in (ours, cats))
            print(f"{name:<7} ours {we:6.1f} MB/s, cat {cat:6.1f} MB/s: {we / cat:.0%} of cat")


if __name__ == "__main__":
    main()
