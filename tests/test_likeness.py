"""What may differ between two runs: little in state, and a little more on a screen."""

import pytest

from terminalbench.agents.replay.outputs import Outputs
from terminalbench.core.likeness import blurred


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("[29/Dec/2026 15:26:37] GET", "[01/Jan/2027 01:02:03] GET"),
        ("from 10.0.0.1:41234 in 3 ms", "from 10.0.0.1:50001 in 12 ms"),
        ("[1] 41", "[1] 1207"),
    ],
)
def test_forks_and_replays_allow_the_same_times_and_ports(one, other):
    assert blurred(one) == blurred(other) and not Outputs().difference(one, other, "")


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("1812323456", "1812323999"),
        ("wait 5 seconds", "wait 7 seconds"),
        ("real 0m1.204s", "real 1m0.003s"),
        ("up 1:02:03", "up 12:02:04"),
        ("Mem: 100 20", "Mem: 100 30"),
        ("a.deb 45%[=====>      ] 1.2M", "a.deb 52%[=======>    ] 1.4M"),
        ("━━━━━╺━━━ 1.2/3.0 MB 5.3 MB/s", "━━━━━━━╺━ 2.2/3.0 MB 4.1 MB/s"),
        ("0%\r10%\r100%\r\ndone\r\n", "0%\r100%\r\ndone\r\n"),
    ],
)
def test_what_a_screen_may_vary_in_is_state_in_a_file(one, other):
    assert blurred(one) != blurred(other) and not Outputs().difference(one, other, "")


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("test_a.py ............ [100%]", "test_a.py .....F...... [100%]"),
        ("41 rows\r\n", "42 rows\r\n"),
        ("listens on 0.0.0.0:8000", "listens on 0.0.0.0:9000"),
        ("root 41 0.0 0.1 2500 0:00 serve", "root 41 0.0 0.1 2500 0:00 sleep"),
    ],
)
def test_neither_allows_another_result(one, other):
    assert blurred(one) != blurred(other) and Outputs().difference(one, other, "cat; pwd")
