"""How the waits of a run are classified against its baseline."""

import pytest

from yarnsniff.replay.cluster.waiting_changes import classify_change
from yarnsniff.replay.cluster.waiting_time import WaitingTimes


@pytest.mark.parametrize(
    ("baseline", "run", "speeds", "expected"),
    [
        ((70, False), (2, True), (1, 20), "shorter"),
        ((2, True), (30, False), (1, 1), "longer"),
        ((70, False), (3.5, False), (1, 20), "unserved"),  # a run at a higher speed only ends sooner
        ((70, False), (80, False), (1, 1), "unserved"),  # a run waits longer for the scheduler
        ((3.5, False), (2, True), (20, 20), "shorter"),
        ((40, True), (2, True), (1, 1), "shorter"),
        ((40, True), (2, True), (1, 20), None),
        ((1, False), (1, True), (1, 1), "same"),  # the recording ended before a grant was due
    ],
)
def test_classify_change_one_wait_has_expected_class(baseline, run, speeds, expected):
    waits = WaitingTimes(), WaitingTimes()
    for times, wait in zip(waits, (baseline, run), strict=True):
        times.add_wait(*wait)
    assert classify_change(waits, 4.0, speeds) == expected
