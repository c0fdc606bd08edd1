"""`tbench list` prints the suite's scenarios and workloads."""

import argparse

from terminalbench.core.console import print_columns


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "For agents' tasks, see `tbench datasets` and `tbench tasks`."


def main(args: argparse.Namespace) -> int:
    from terminalbench.emulator.features import FEATURES
    from terminalbench.emulator.payloads import PAYLOADS
    from terminalbench.emulator.scenarios import SCENARIOS

    rows = [
        (name, "--scenario", "v1" if scenario.is_v1 else "tbench", scenario.summary)
        for name, scenario in SCENARIOS.items()
    ]
    payloads = PAYLOADS | {name: feature.payload for name, feature in FEATURES.items()}
    rows += [(name, "--workload", "tbench", payload.summary) for name, payload in payloads.items()]
    print_columns(("NAME", "FOR", "PROFILES", "WHAT"), rows)
    return 0
