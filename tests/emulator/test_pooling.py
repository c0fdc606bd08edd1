"""Several launches of one emulator become one report."""

from support.reports import example
from terminalbench.emulator.context import MeasuredRow
from terminalbench.emulator.result import SuiteResult, pool
from terminalbench.emulator.scenarios import shell
from terminalbench.emulator.settings import EXTENSION, SuiteSettings
from terminalbench.reports.emulator.samples import summarise
from terminalbench.reports.validation import validate


def launch(**trials):
    rows = [
        MeasuredRow(shell.STARTUP, "hyperfine", None, name, None, summarise(own))
        for name, own in trials.items()
    ]
    environment = example("valid-shell")["run_context"]["environment"]
    return SuiteResult(SuiteSettings(("shell-startup",)), environment, {}, None, rows, [], [], None)


def test_each_launch_keeps_its_own_outliers_and_a_row_must_be_in_all():
    pooled = pool([launch(bash=[10, 11, 12, 13, 90], zsh=[1]), launch(bash=[20, 21, 22])])
    report = pooled.report(keep_samples=True)
    assert validate(report) == []
    [row] = report["results"]
    assert row["samples"] == [10, 11, 12, 13, 20, 21, 22]
    assert (row["median"], row["p95"], row["outliers_removed"]) == (13, 90, 1)
    said = " ".join(report["extensions"][EXTENSION]["warnings"])
    assert "Left out shell.startup (zsh)" in said
    assert "Launches differ by over 15% in shell.startup (bash)" in said
