"""These tests check the paired test against SciPy's, and that its interval agrees with it."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from intervals import paired
from pytest import approx
from scipy import stats

from terminalbench.reports.agent.estimates import paired_difference


@pytest.mark.parametrize("falls", [[1] * 7, [0.2] * 7, [1] + [0.001] * 6])
@pytest.mark.parametrize("unchanged", [0, 18, 1000])
def test_seven_tasks_worse_and_none_better_is_a_finding(falls, unchanged):
    found = paired_difference([-fall for fall in falls] + [0] * unchanged)
    assert found.p_value == 2 / 2**7 and not found.is_within_noise and found.interval[1] < 0


@pytest.mark.parametrize(("up", "down"), [(0, 5), (6, 0), (3, 11), (4, 4), (40, 61), (460, 540)])
def test_with_changes_of_one_size_it_is_the_sign_test(up, down):
    found = paired_difference([1 / 3] * up + [-1 / 3] * down + [0] * 5)
    assert found.p_value == approx(stats.binomtest(up, up + down).pvalue, rel=0.01)


def test_with_several_sizes_it_is_scipys_permutation_test():
    changes = random.Random(0).choices([-1, -0.6, -0.4, -0.2, 0.2, 0.4], k=11)
    expected = stats.permutation_test([changes], sum, permutation_type="samples", vectorized=False)
    assert paired_difference(changes).p_value == approx(expected.pvalue)


@settings(max_examples=150, deadline=None)
@given(st.lists(st.floats(-1, 1) | st.sampled_from([-1, -0.2, -0.1, 0]), min_size=1, max_size=40))
def test_the_interval_holds_zero_exactly_when_the_test_finds_nothing(changes):
    found = paired_difference(changes)
    low, high = found.interval
    assert (low <= 0 <= high) == found.is_within_noise and -1 <= low <= high <= 1
    assert paired_difference([-change for change in changes]).p_value == found.p_value


def test_it_finds_more_than_the_t_interval_and_still_covers():
    found = paired("all 30% worse", 25, 5, 1, runs=150)
    assert found["now"][0] >= 0.95 and found["now"][1] > found["t alone"][1] + 0.2
    assert paired("none", 25, 2, 10, runs=150)["now"][1] <= 0.08
