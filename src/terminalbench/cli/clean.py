"""`tbench clean` has each back end remove what killed runs left behind."""

import argparse


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Runs that are still going, results and images are left alone."


def main(args: argparse.Namespace) -> int:
    from terminalbench.cli.process import run_interruptibly

    run_interruptibly(_clean())
    return 0


async def _clean() -> None:
    from terminalbench.core.errors import UsageError
    from terminalbench.sandbox.registry import backend_class, backend_names, open_backend

    for name in backend_names()[1:]:
        try:
            if not backend_class(name).may_have_leftovers():
                continue
            backend = await open_backend(name)
        except UsageError:
            print(f"{name}: not available here")
            continue
        try:
            count = await backend.remove_leftovers()
        finally:
            await backend.close()
        noun = "leftover" if count == 1 else "leftovers"
        print(f"{name}: removed {count} {noun}" if count else f"{name}: clean")
