"""`tbench run` with no TASKS runs the emulator suite in the terminal where it is typed."""

import argparse
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from terminalbench.core.console import reader_may_leave
from terminalbench.emulator.commands.flags import add_suite_flags, command, given_settings
from terminalbench.emulator.errors import SuiteError


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options]\n       %(prog)s TASKS ...    (see `tbench eval --help`)"
    parser.epilog = (
        "The report also goes to standard output, and a recap to standard error. Exit codes: "
        "0 a report was written; 1 nothing was measured; 2 bad usage; 128+N ended by signal N."
    )
    add = parser.add_argument
    add("--output", metavar="FILE", type=Path, help="(default: results/tbench-DATE-TIME.json)")
    add("--app", metavar="NAME", type=_line, help="what the report calls this terminal")
    add("--keep-samples", action="store_true", help="store them, for intervals in comparisons")
    add("--strict", action="store_true", help="exit with 1 if a scenario has no result")
    add_suite_flags(parser)


def is_for_eval(
    words: Sequence[str], configure_eval: Callable[[argparse.ArgumentParser], None]
) -> bool:
    """True if the first word that is not the suite's own is TASKS, or is nearer to eval's flags."""
    ours = _flags_of(configure)
    rest = iter(words)
    for word in rest:
        flag, has_value, _ = word.partition("=")
        if flag in ours:
            if ours[flag].nargs != 0 and not has_value:
                next(rest, None)
        elif word == "--" or not word.startswith("-"):
            return True
        else:
            import difflib

            [nearest] = difflib.get_close_matches(flag, ours | _flags_of(configure_eval), 1, 0)
            return nearest not in ours
    return False


@command
def main(args: argparse.Namespace) -> int:
    from terminalbench.emulator import files
    from terminalbench.emulator.suite import run_lock, run_suite
    from terminalbench.emulator.text_summary import recap

    settings = replace(given_settings(args), app=args.app)
    output = args.output and files.prepare(args.output)
    with run_lock(force=args.force):
        output = output or files.prepare(files.stamped("tbench", ".json"))
        result = run_suite(settings)
        if not result.rows:
            raise SuiteError(
                "\n  ".join(["Nothing was measured, so there is no report.", *result.warnings])
            )
        report = result.report(keep_samples=args.keep_samples)
        try:
            files.save(output, report)
        finally:  # With a full disk, this copy is all that there is.
            with reader_may_leave():
                sys.stdout.write(files.as_text(report))
    print(f"\n{recap(result.report(keep_samples=True))}\n\nWrote {output}", file=sys.stderr)
    if args.strict and result.empty_scenarios:
        raise SuiteError(f"--strict: no result for {', '.join(result.empty_scenarios)}.")
    return 0


def _flags_of(add_flags: Callable[[argparse.ArgumentParser], None]) -> dict[str, argparse.Action]:
    parser = argparse.ArgumentParser()
    add_flags(parser)
    return parser._option_string_actions


def _line(text: str) -> str:
    if not text or text != text.strip() or not text.isprintable():
        raise argparse.ArgumentTypeError("must be one line, with no spaces around it")
    return text
