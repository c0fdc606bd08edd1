"""`tbench-validate`. Its streams are part of the protocol, so it parses its own arguments."""

import json
import signal
import sys
from typing import TextIO

from terminalbench.reports.diagnostics import InvalidReport
from terminalbench.reports.explain import explain_decision, explain_invalid, json_line
from terminalbench.reports.profiles import profiles
from terminalbench.reports.validation import gate, load_report

USAGE = """\
usage: tbench-validate validate REPORT     check a report's structure and claims
       tbench-validate compare A B         decide whether two reports may be compared
       tbench-validate profiles            list the registered profiles

A report is a JSON file, or a run's folder.

exit  0  conformant, or COMPARABLE      5  unsupported wire version
      2  bad usage                      6  unsupported profile
      3  unreadable, or not strict JSON 7  NOT_COMPARABLE
      4  not conformant                 8  UNDETERMINED"""


def main() -> int:
    # Nothing here needs cleaning up, so end as any filter does under Ctrl-C or `| head`.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    return run(sys.argv[1:])


def run(arguments: list[str]) -> int:
    try:
        match arguments:
            case ["validate" | "compare" | "profiles", "-h" | "--help"] | [
                "-h" | "--help" | "help"
            ]:
                print(USAGE)
            case ["validate", path]:
                _validate(path)
            case ["compare", first, second]:
                return _compare(first, second)
            case ["profiles"]:
                print(json.dumps(sorted(profiles()), indent=2))
            case _:
                print(USAGE)
                return 2
    except InvalidReport as error:
        for diagnostic in error.diagnostics:
            print(json_line(diagnostic._asdict()), file=sys.stderr)
        _tell(sys.stdout, explain_invalid(error))
        return error.exit_code
    return 0


def _validate(path: str) -> None:
    report = load_report(path)
    results, schema = len(report["results"]), report["$schema"]
    print(json.dumps({"results": results, "schema": schema, "status": "CONFORMANT"}))


def _compare(first: str, second: str) -> int:
    decision = gate(load_report(first), load_report(second))
    print(json_line(decision.to_json()), flush=True)
    _tell(sys.stderr, explain_decision(decision, first, second))
    return decision.exit_code


def _tell(idle_stream: TextIO, explanation: str) -> None:
    """A person is told on the stream that the protocol leaves idle, if that is a terminal."""
    if idle_stream.isatty():
        print(f"\n{explanation}", file=idle_stream)


if __name__ == "__main__":
    sys.exit(main())
