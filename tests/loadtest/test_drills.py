"""Short forms of the drills. They check outcomes, and leave times to the full ones."""

import shutil
import sys

import pytest

from dinserve.bundle.reader import Bundle
from dinserve.cli.demo import DEMO_BUNDLE
from loadtest import drills

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="they read /proc and pin cores")
DEMO = Bundle.open(DEMO_BUNDLE)


def test_swaps():
    figures = drills.swaps(DEMO, seconds=1, count=4)
    assert [figures[name] for name in ("failed", "wrong", "versions still mapped")] == [0, 0, 1]
    assert figures["versions seen"] >= 4


def test_overload(shop):
    figures = drills.overload(shop.bundle, seconds=1, deadline_ms=200)
    assert {200, 503} <= set(figures["statuses"]) <= {200, 503, 504}
    assert figures["wrong"] == 0


def test_chaos_and_soak():
    figures = drills.chaos(DEMO, seconds=5, count=1000)
    assert set(figures["good"]) == {200}
    assert set(figures["bad"]) == {400, 404, 413, 422}
    assert (figures["wrong"], figures["tracebacks"]) == (0, 0)
    first, *_, last = figures["MB in each tenth of the run"] * 2
    assert last < first + 150


@pytest.mark.skipif(not shutil.which("wrk"), reason="needs wrk")
def test_the_cost_of_metrics():
    figures = drills.metrics(DEMO, seconds=1, rounds=1)
    assert min(figures["--metrics"] + figures["--no-metrics"]) > 0
