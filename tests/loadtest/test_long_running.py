"""Short forms of the drills of overwritten files and of many swaps."""

import sys

import pytest

from loadtest.drills.long_running import copies, many_swaps
from tests.service.relabelled import DEMO

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="they read /proc")


def test_copies_over_the_served_bundle_lose_no_request_and_change_no_score():
    figures = copies(DEMO, seconds=1, count=20)
    assert figures["requests"] > 0
    assert [figures[name] for name in ("failed", "wrong", "workers replaced", "loads")] == [0, 0, 0, 2]


def test_nothing_grows_with_swaps():
    figures = many_swaps(DEMO, count=10, first=5)
    assert figures["series"][1] == figures["series"][0]
    assert figures["versions with series"] == [4, 4]
    assert figures["descriptors"][1] == figures["descriptors"][0]
    assert figures["MB"][1] < figures["MB"][0] + 30
