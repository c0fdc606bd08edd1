"""These tests check the statistics of agent and emulator reports."""

import random
from itertools import combinations

import pytest
from intervals import POPULATIONS, coverage
from pytest import approx
from scipy import stats

from support.reports import agent_run
from terminalbench.reports.agent import estimates
from terminalbench.reports.agent.estimates import beta_quantile, t_quantile
from terminalbench.reports.emulator.build import result_row
from terminalbench.reports.emulator.samples import mann_whitney, median_interval, summarise


def figures(outcomes):
    return agent_run(outcomes)["results"][0]["figures"]


def test_two_passes_in_five():
    by_k = {row["k"]: row for row in figures("PFPFF")["pass_k"]}
    assert (by_k[2]["any"], by_k[2]["all"]) == approx((0.7, 0.1))
    assert 6 not in by_k and estimates.pass_at_k([(2, 5)], 6) is None


def test_attempts_at_one_task_are_not_independent():
    assert figures("PPPPP FFFFF " * 5)["standard_error"] == approx(0.167, abs=5e-4)


@pytest.mark.parametrize("passes", range(7))
def test_pass_at_k_is_the_mean_over_every_subset(passes):
    attempts = [True] * passes + [False] * (6 - passes)
    for k in range(1, 7):
        subsets = list(combinations(attempts, k))
        assert estimates.pass_at_k([(passes, 6)], k) == approx(
            sum(map(any, subsets)) / len(subsets)
        )
        assert estimates.pass_all_k([(passes, 6)], k) == approx(
            sum(map(all, subsets)) / len(subsets)
        )


@pytest.mark.parametrize(("a", "b"), [(0.2, 1), (1, 89), (44.5, 45.5), (3, 0.4), (6e4, 4e4)])
def test_quantiles_agree_with_scipy(a, b):
    for probability in (0.025, 0.975):
        expected = stats.beta.ppf(probability, a, b)
        assert beta_quantile(probability, a, b) == approx(expected, abs=1e-9)
    assert t_quantile(0.975, int(a) + 1) == approx(stats.t.ppf(0.975, int(a) + 1), rel=1e-6)


@pytest.mark.parametrize(("passes", "tasks"), [(0, 1), (1, 1), (0, 89), (89, 89), (2, 3), (40, 89)])
def test_with_one_attempt_the_interval_is_scipys_exact_one(passes, tasks):
    found = figures("P " * passes + "F " * (tasks - passes))
    assert found["across_tasks"] == approx(stats.binomtest(passes, tasks).proportion_ci(), abs=1e-8)
    assert found["across_reruns"] is None


def test_the_standard_error_and_the_paired_interval_agree_with_scipy():
    chance = random.Random(0)
    first, second = ([chance.randint(0, 5) / 5 for _ in range(2000)] for _ in range(2))
    tallies = [(round(rate * 5), 5) for rate in first]
    assert estimates.standard_error(tallies) == approx(stats.sem(first))
    # Our two imagined tasks make it a little wider.
    ours = estimates.paired_difference([b - a for a, b in zip(first, second, strict=True)])
    assert ours.interval == approx(stats.ttest_rel(second, first).confidence_interval(), abs=1e-4)


def test_the_rank_test_agrees_with_scipy():
    old, new = [1, 2, 2, 4, 7, 9], [2, 5, 8, 9, 11, 12, 13]
    expected = stats.mannwhitneyu(old, new, method="asymptotic").pvalue
    assert mann_whitney(old, new) == approx(expected, abs=1e-6)


def test_outliers_are_judged_as_timed_and_still_count_in_the_tail():
    # As rates, these quartiles would be 25 and 50, and 100 an outlier too.
    summary = summarise([4, 2, 1, 4, 40, 2, 4], convert=lambda seconds: 100 / seconds)
    row = result_row("org.terminalbench.scroll.proxy", summary, backend="x", keep_samples=True)
    assert row["samples"] == [25, 50, 100, 25, 50, 25]
    assert (row["median"], row["runs"], row["outliers_removed"]) == (37.5, 6, 1)
    assert row["stddev"] == approx(stats.tstd(row["samples"], ddof=0), abs=1e-5)
    slow = result_row("org.terminalbench.scroll.proxy", summarise([4, 2, 3, 40, 2]), backend="x")
    assert (slow["median"], slow["p95"]) == (2.5, 40)


@pytest.mark.parametrize("count", [101, 1001])
def test_the_interval_of_a_median_is_near_scipys_by_order_statistics(count):
    samples = random.Random(0).sample(range(count), count)
    expected = stats.quantile_test(samples).confidence_interval()
    assert median_interval(samples) == approx(expected, abs=1)


@pytest.mark.parametrize("outcomes", ["PPPPP " * 3, "FFFFF " * 3])
def test_no_interval_is_empty_at_the_ends(outcomes):
    found = figures(outcomes)
    for name in ("across_tasks", "across_reruns"):
        low, high = found[name]
        assert 0 <= low <= found["accuracy"] <= high <= 1 and high - low > 0.15


@pytest.mark.parametrize("population", POPULATIONS)
@pytest.mark.parametrize(("tasks", "k"), [(3, 5), (30, 1), (30, 5)])
def test_each_interval_covers_the_truth(population, tasks, k):
    assert min(coverage(POPULATIONS[population], tasks, k, runs=150).values()) >= 0.92


def test_the_smallest_detectable_gap_shows_about_four_times_in_five():
    chance, tasks = random.Random(0), 89
    gap = estimates.paired_difference([1, -1] * 8 + [0] * (tasks - 16)).detectable
    flips = max(16 / tasks + gap**2, gap)
    weights = ((flips + gap) / 2, (flips - gap) / 2, 1 - flips)
    runs = (chance.choices((1, -1, 0), weights, k=tasks) for _ in range(400))
    shown = sum(not estimates.paired_difference(run).is_within_noise for run in runs)
    assert 0.72 <= shown / 400 <= 0.88
