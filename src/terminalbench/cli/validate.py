"""`tbench-validate` checks reports. The protocol fixes its streams, so it does without argparse."""

import json
import signal
import sys
from typing import TextIO

from terminalbench.reports.agent.leaderboard import STATUSES, check_leaderboard
from terminalbench.reports.diagnostics import InvalidReport
from terminalbench.reports.explain import (
    explain_decision,
    explain_invalid,
    explain_reasons,
    json_line,
)
from terminalbench.reports.profiles import profiles
from terminalbench.reports.validation import gate, is_agent_report, load_report

USAGE = """\
usage: tbench-validate validate REPORT     check a report's structure and claims
       tbench-validate compare A B         decide whether two reports may be compared
       tbench-validate leaderboard REPORT  check a run against the leaderboard's conditions
       tbench-validate profiles            list the registered profiles

A report is a JSON file, or a run's folder.

exit  0  conformant, or the answer is yes  5  unsupported wire version
      2  bad usage                         6  unsupported profile
      3  unreadable, or not strict JSON    7  NOT_COMPARABLE, or NOT_ELIGIBLE
      4  not conformant                    8  UNDETERMINED"""


def main() -> int:
    # Nothing here needs cleaning up, so end as any filter does under Ctrl-C or `| head`.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    return run(sys.argv[1:])


def run(arguments: list[str]) -> int:
    try:
        match arguments:
            case ["validate" | "compare" | "leaderboard", "-h" | "--help"] | [
                "-h" | "--help" | "help"
            ]:
                print(USAGE)
            case ["validate", path]:
                _validate(path)
            case ["compare", first, second]:
                return _compare(first, second)
            case ["leaderboard", path]:
                return _leaderboard(path)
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


def _leaderboard(path: str) -> int:
    report = load_report(path)
    if not is_agent_report(report):
        print(f"{path} is about an emulator, and the leaderboard is for agents.", file=sys.stderr)
        return 2
    decision = check_leaderboard(report)
    status, score = STATUSES[decision.exit_code], report["results"][0]["figures"]["accuracy_all"]
    print(json_line({**decision.to_json(), "status": status, "score": score}), flush=True)
    head = f"{status}. With errors counted as failures, the score is {score:.1%}."
    _tell(sys.stderr, explain_reasons([head], decision.reasons))
    return decision.exit_code


def _tell(idle_stream: TextIO, explanation: str) -> None:
    """Explain in words on the stream that the protocol leaves idle, if that is a terminal."""
    if idle_stream.isatty():
        print(f"\n{explanation}", file=idle_stream)


if __name__ == "__main__":
    sys.exit(main())
