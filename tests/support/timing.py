"""For benchmarks. No test is timed."""

import statistics
import subprocess
import time


def report(what, seconds):
    low, middle, high = statistics.quantiles(seconds, n=4) if seconds[1:] else seconds * 3
    print(
        f"{what:<52}{middle * 1e3:9.1f} ms  "
        f"(quartiles {low * 1e3:.1f} to {high * 1e3:.1f}, n={len(seconds)})",
        flush=True,
    )
    return middle


def time_command(argv, runs, **options):
    """Start to exit, after one run that is not timed."""
    seconds = []
    for _ in range(runs + 1):
        started = time.perf_counter()
        subprocess.run(argv, check=True, stdout=subprocess.DEVNULL, **options)
        seconds.append(time.perf_counter() - started)
    return seconds[1:]
