"""`tbench view` serves runs to a browser, or writes them as one page."""

import argparse
import errno
import sys
from contextlib import suppress
from pathlib import Path

from terminalbench.cli.outputs import write_output
from terminalbench.core.errors import UsageError

_PORT = 8377


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("runs", metavar="RUN", nargs="*", type=Path, help="a run, or a folder of runs (results)")
    add("-o", "--output", metavar="FILE", type=Path, help="write one HTML file, and serve nothing")
    add("--port", type=int, help=f"on 127.0.0.1 (default: {_PORT}, or any that is free)")
    add("--no-open", action="store_true", help="only print the address")


def main(args: argparse.Namespace) -> int:
    from terminalbench.viewer.catalogue import Catalogue
    from terminalbench.viewer.html import standalone
    from terminalbench.viewer.server import Viewer

    paths = args.runs or [Path("results")]
    catalogue = Catalogue(paths)
    if args.output:
        if not catalogue.runs:
            raise UsageError(f"{paths[0]}: has no run in it. Name a folder that has run.json.")
        if args.output.suffix.lower() not in (".html", ".htm"):
            raise UsageError(f"--output {args.output}: give it a name that ends in .html.")
        write_output(args.output, standalone(catalogue))
        return 0
    try:
        try:
            viewer = Viewer(catalogue, _PORT if args.port is None else args.port)
        except OSError as error:
            if args.port or error.errno != errno.EADDRINUSE:
                raise
            viewer = Viewer(catalogue, 0)
    except (OSError, OverflowError) as error:
        raise UsageError(f"--port {args.port}: cannot be used ({error}). Name another.") from None
    with viewer, suppress(KeyboardInterrupt):
        print(viewer.url, flush=True)
        print("Ctrl-C stops it.", file=sys.stderr)
        if sys.stdout.isatty() and not args.no_open:
            _open_browser(viewer.launch_url)
        viewer.serve_forever()
    return 0


def _open_browser(url: str) -> None:
    import os
    import threading
    import webbrowser

    # Without a desktop, a text browser would take over the terminal.
    if sys.platform != "linux" or {"DISPLAY", "WAYLAND_DISPLAY", "BROWSER"} & os.environ.keys():
        threading.Thread(target=webbrowser.open, args=(url,), daemon=True).start()
