"""These tests run `trend` and `aa` on reports that are given."""

import pytest

from support.cli import tbench
from support.reports import edited, emulator_run, save


def history(folder, **rows):
    """A report a day, with the next of each row's values."""
    paths = []
    for day, values in enumerate(zip(*rows.values(), strict=True), 1):
        report = emulator_run("xterm", **dict(zip(rows, values, strict=True)))
        dated = edited(report, {"/meta/timestamp": f"2026-01-{day:02}T00:00:00Z"})
        paths.append(save(folder, f"day{day}", dated))
    return paths


def table(markdown):
    """Each row's other cells, by the first word of its first."""
    rows = (line.split("|")[1:-1] for line in markdown.splitlines() if line.startswith("|"))
    return {name.split()[0]: [cell.strip() for cell in cells] for name, *cells in rows}


@pytest.mark.parametrize(
    ("newest", "verdicts"),
    [
        ((105, 95, 2.2), ["steady"] * 3),
        ((105.1, 94.9, 2.3), ["**better**", "**better**", "**worse**"]),
    ],
)
def test_a_change_of_exactly_the_noise_is_steady(tmp_path, newest, verdicts):
    render, scroll, cpu = zip((100, 100, 1.2), newest, strict=True)
    paths = history(tmp_path, render=render, scroll=scroll, cpu=cpu)
    rows = table(tbench("trend", *paths, cwd=tmp_path).stdout)
    names = ("render.throughput", "scroll.proxy", "resource.cpu")
    assert [rows[name][1] for name in names] == verdicts


def test_a_trend_is_a_page_if_its_file_is_named_so(tmp_path):
    tbench("trend", *history(tmp_path, render=(1, 2)), "--output=trend.html", cwd=tmp_path)
    assert (tmp_path / "trend.html").read_text().startswith("<!doctype html>")
    assert "up to 5% counts as noise. The command" in (tmp_path / "trend.html").read_text()


def test_a_trend_says_when_the_reports_share_no_row(tmp_path):
    paths = [*history(tmp_path, render=[1]), save(tmp_path, "new", emulator_run("xterm", scroll=1))]
    assert "No earlier report has a row" in tbench("trend", *paths, cwd=tmp_path).stdout


@pytest.mark.parametrize(
    ("cpu", "flags", "alarms"),
    [
        ((10, 13), [], 1),
        ((10, 13), ["--min-points=3"], 0),
        ((0, 5), [], 0),
        ((0, 6), [], 1),
        ((0, 6), ["--min-points=6"], 0),
    ],
)
def test_aa_counts_the_alarms_that_compare_would_raise(tmp_path, cpu, flags, alarms):
    paths = history(tmp_path, cpu=cpu)
    said = tbench("aa", "--thresholds=10", *flags, "--from", *paths, cwd=tmp_path).stdout
    assert table(said)["resource.cpu"][-1] == str(alarms)
    if not flags:
        tbench("compare", *paths, "--threshold=10", cwd=tmp_path, expect=9 if alarms else 0)


def test_aa_leaves_out_a_row_that_only_some_runs_have(tmp_path):
    paths = [*history(tmp_path, render=[1], cpu=[1])]
    paths.append(save(tmp_path, "short", emulator_run("xterm", render=1)))
    done = tbench("aa", "--from", *paths, cwd=tmp_path)
    assert "left out: resource.cpu idle (%)" in done.stderr
    assert "render.throughput" in done.stdout and "resource.cpu" not in done.stdout
