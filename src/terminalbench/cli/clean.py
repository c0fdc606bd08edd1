"""`tbench clean`."""

import argparse


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Runs that are still going, results and images are left alone."


def main(args: argparse.Namespace) -> int:
    from terminalbench.cli.process import run_interruptibly

    run_interruptibly(_clean())
    return 0


async def _clean() -> None:
    from terminalbench.core.errors import UsageError
    from terminalbench.core.paths import cache_dir
    from terminalbench.sandbox.registry import open_isolating, open_prime

    for name in ("native", "docker", "prime"):
        if name == "prime" and not (cache_dir() / name).exists():  # It was never used.
            continue
        try:
            backend = await (open_prime() if name == "prime" else open_isolating(name))
        except UsageError:
            print(f"{name}: not available here")
            continue
        try:
            count = await backend.swept
        finally:
            await backend.close()
        print(
            f"{name}: removed {count} leftover{'s' * (count != 1)}" if count else f"{name}: clean"
        )
