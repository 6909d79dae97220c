import numpy as np
import pytest

from dinserve.bundle.features import Scaling, Sessions, Times
from dinserve.scoring.dense import time_inputs

TIMES = Times(name="time", scaling=Scaling(log="log1p"), sessions=Sessions(name="starts", pause=1800))
PAUSE = 1_800_000_000


@pytest.mark.parametrize("second", [0, 2**30 - 900, 1_651_593_600, 2**31 - 900])
def test_only_a_gap_of_over_the_pause_begins_a_session(second):
    """Around a power of two, float64 rounds the two ends of a gap differently."""
    microseconds = second * 10**6 + np.arange(0, 10**6, 997)[:, None] + np.cumsum([0, PAUSE, 0, PAUSE + 1, PAUSE - 1])
    starts = time_inputs(TIMES, microseconds / 10**6, 4e9)["starts"]
    assert (starts == [1, 0, 0, 1, 0]).all()


def test_entries_with_no_time_are_one_session_of_the_usual_age():
    inputs = time_inputs(TIMES, np.array([np.nan, np.nan, 5, 6]), 6)
    assert inputs["starts"].tolist() == [1, 0, 1, 0]
    assert inputs["time"].tolist() == pytest.approx([0, 0, np.log(2), 0])
