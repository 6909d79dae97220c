"""Short forms of the drills. They check outcomes, and leave times to the full ones."""

import shutil
import sys

import pytest

from dinserve.bundle.reader import Bundle
from dinserve.cli.demo import DEMO_BUNDLE
from loadtest.drills.__main__ import all_drills, main
from loadtest.drills.bad_traffic import chaos
from loadtest.drills.metrics_cost import metrics
from loadtest.drills.overloading import explain_flood, open_loop, overload, storm
from loadtest.drills.swapping import swaps

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="they read /proc and pin cores")
DEMO = Bundle.open(DEMO_BUNDLE)


def test_the_command_finds_each_modules_drills_and_their_flags(capsys):
    assert {swaps, overload, chaos, metrics} <= set(all_drills().values())
    assert "variant" not in all_drills()
    with pytest.raises(SystemExit):
        main(["overload", "--help"])
    assert "--deadline-ms" in capsys.readouterr().out


def test_swaps():
    figures = swaps(DEMO, seconds=1, count=4)
    assert [figures[name] for name in ("failed", "wrong", "versions still mapped")] == [0, 0, 1]
    assert figures["versions seen"] >= 4


def test_overload(shop):
    figures = overload(shop.bundle, seconds=1, deadline_ms=200)
    assert {200, 503} <= set(figures["statuses"]) <= {200, 503, 504}
    assert figures["wrong"] == 0


def test_storm(shop):
    figures = storm(shop.bundle, seconds=1, connections=300, deadline_ms=200)
    assert {200, 503} <= set(figures["statuses"]) <= {200, 503, 504}
    assert (figures["wrong"], figures["tracebacks"]) == (0, 0)


def test_open_loop():
    figures = open_loop(DEMO, seconds=0.5, share=0.5, stall_ms=50)
    assert (set(figures["statuses"]), figures["wrong"]) == ({200}, 0)


def test_explain_flood(shop):
    figures = explain_flood(shop.bundle, seconds=0.5, candidates=200, history=200)
    assert (set(figures["explanations"]), set(figures["small requests"]), figures["wrong"]) == ({200}, {200}, 0)


def test_chaos_and_soak():
    figures = chaos(DEMO, seconds=5, count=1000)
    assert set(figures["good"]) == {200}
    assert set(figures["bad"]) == {400, 404, 413, 422}
    assert (figures["wrong"], figures["tracebacks"]) == (0, 0)
    first, *_, last = figures["MB in each tenth of the run"] * 2
    assert last < first + 150


@pytest.mark.skipif(not shutil.which("wrk"), reason="needs wrk")
def test_the_cost_of_metrics():
    figures = metrics(DEMO, seconds=1, rounds=1)
    assert min(figures["--metrics"] + figures["--no-metrics"]) > 0
