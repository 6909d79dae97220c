"""Traffic against the training summary: the counts, what isn't judged, and the alert on the demo."""

import random
import re
import shutil
from collections import Counter, defaultdict
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from dinexport.training.data.designing import prepare
from dinexport.training.data.raw_rows import raw_request
from dinexport.training.data.summarising import summarise
from dinserve.bundle.reader import Bundle
from dinserve.bundle.summary import Distribution, Histogram
from dinserve.cli.demo import DEMO_BUNDLE, DEMO_REQUEST
from dinserve.options import Limits
from dinserve.request.parsing import RequestParser
from dinserve.runtime.loading import open_model
from dinserve.settings import Settings
from dinserve.telemetry.skew import SkewCounter
from dinserve.telemetry.skew_bins import IdBins, NumberBins
from loadtest.drills.rolling_out import ADMIN_KEY, pinned_pair, tell
from loadtest.skew.judging import judge, play, scrape
from tests.model_export.training.logs import DAY, config_of, impressions, write
from tests.servers import DINSERVE, running, wait_for

DEMO = Path(__file__).parents[2] / "examples/demo"


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    """A config, its data and their summary, with a feature of each kind."""
    folder, (rows, draw) = tmp_path_factory.mktemp("log"), impressions(900, 30, 200)
    rows |= {"hour": rows["time"] // 3600 % 24, "day": rows["time"] // DAY % 7, "click": draw.integers(2, size=900)}
    rows |= {"shop": draw.integers(5, size=900), "tags": draw.choice(["a", "a|b", "c|d"], 900)}
    rows["price"] = [None if each < 0.5 else each for each in draw.lognormal(size=900).round(1).tolist()]
    write(folder, log=rows | {"size": draw.integers(99, size=900)})
    features = {"hour": "id", "day": "number", "shop": "id", "tags": "ids", "price": "number", "size": "buckets"}
    config = config_of(
        features=features, hits={"liked": {"key": "shop"}}, history={"time_aware": True, "max_length": 4}
    )
    dataset = prepare(config, folder)
    return config, dataset, summarise(config, dataset, lambda rows: np.float32(rows[:, None] / 900))


def counted(log, requests):
    """The shares of each source's bins, by feature, aspect and source."""
    _, dataset, summary = log
    parse = RequestParser(dataset.features, Limits())
    counter = SkewCounter(dataset.features, summary.model_copy(update={"test": None}))
    for body, scores in requests:
        list(counter.count(parse(body), {"scores": np.float32(scores)}))
    found = defaultdict(dict)
    for (_, _, *key, _, names), counts in counter.drain("v").items():
        found[tuple(key)] |= dict(zip(names.split(","), counts, strict=True))
    assert counter.drain("v") == {}
    return found


def test_the_training_rows_as_requests_have_exactly_the_summarys_counts(log):
    config, dataset, summary = log
    requests = [
        (raw_request(config, dataset, row) | {"user_key": row}, [row / 900]) for row in dataset.splits.train.tolist()
    ]
    found = counted(log, requests)
    measured = {(name, aspect) for name, aspect, _ in found}
    others = {("tags", "lengths"), ("hist_item", "lengths"), ("score", "scores")}
    assert measured == {(name, "values") for name in summary.training.features} | others
    for name, aspect in measured:
        assert sum(found[name, aspect, "any"].values()) > len(requests) / 2
        assert found[name, aspect, "any"] == pytest.approx(found[name, aspect, "summary"], abs=1e-6), name


def test_only_the_hour_and_the_day_follow_the_clock(log):
    assert {name for name, each in log[2].training.features.items() if each.follows_time} == {"hour", "day"}


def test_a_heavy_user_is_at_most_a_hundredth_of_the_sample(log):
    config, dataset, _ = log
    body = raw_request(config, dataset, 0)
    heavy = body | {"user_key": "crawler", "candidates": body["candidates"] | {"price": [1e6]}}
    usual = [body | {"user_key": user, "candidates": body["candidates"] | {"price": [1]}} for user in range(300)]
    prices = counted(log, [(each, [0.5]) for other in usual for each in (heavy, heavy, other)])[
        "price", "values", "any"
    ]
    assert (prices["above"], sum(prices.values())) == (3, 303)


def test_a_random_candidate_and_the_best_are_counted(log):
    config, dataset, _ = log
    body = raw_request(config, dataset, 0)
    body["candidates"] = {name: each * 4 for name, each in body["candidates"].items()} | {"price": [1, 1, 1e6, 1]}
    random.seed(0)
    found = counted(log, [(body | {"user_key": user}, [0.1, 0.2, 0.9, 0.3]) for user in range(200)])
    assert found["price", "values", "best"]["above"] == 200
    assert 30 < found["price", "values", "any"]["above"] < 70


def excess(bins, values, unknown=()):
    return (bins.count(values, unknown) / len(values) - bins.expected).clip(min=0)[bins.judged].sum()


NUMBERS = Histogram.of(np.arange(100))
HOURS, ITEMS = dict.fromkeys(map(str, range(20)), 1 / 24), dict.fromkeys(map(str, range(20)), 0.01)


@pytest.mark.parametrize(
    ("bins", "honest", "wrong"),
    [
        (IdBins([Distribution(ids=HOURS)]), list(range(24)), ["new"]),
        (IdBins([Distribution(ids=HOURS, follows_time=True)]), [3, 23], ["new"]),
        (IdBins([Distribution(ids=ITEMS)]), ["new"], [None]),
        (IdBins([Distribution(ids=ITEMS)]), [99], [3]),
        (IdBins([Distribution(ids=HOURS), Distribution(unknown=1)]), ["new"], [3]),
        (NumberBins([Distribution(numbers=NUMBERS)]), list(range(100)), [0.5]),
        (NumberBins([Distribution(numbers=NUMBERS, follows_time=True)]), [3], [300]),
        (NumberBins([Distribution(numbers=NUMBERS)], grows=True), [80, 300], [0]),
        (NumberBins([Distribution(numbers=Histogram.of(np.array([0.1, 0.7, 1.1])))]), np.float32([0.1, 0.7, 1.1]), [2]),
        (NumberBins([Distribution(null=1), Distribution(numbers=NUMBERS)]), [None], [1]),
    ],
)
def test_honest_differences_are_not_judged_and_faults_are(bins, honest, wrong):
    assert excess(bins, honest, ["new"]) == pytest.approx(0, abs=1e-9)
    assert excess(bins, wrong, ["new"]) > 0.85


@pytest.mark.parametrize("off", [{"skew_time": 0}, {"metrics": False}])
def test_when_it_is_off_the_summary_is_not_even_read(off):
    assert open_model(Bundle.open(DEMO_BUNDLE), Settings(bundle=DEMO_BUNDLE, **off), None).summary is None


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """A folder with one model, and its two versions, of which the first is pinned."""
    (folder := tmp_path_factory.mktemp("models") / "ctr").mkdir()
    return folder.parent, pinned_pair(Bundle.open(DEMO_BUNDLE), folder)


@pytest.fixture(scope="module")
def server(models):
    options = ["--workers", 2, "--skew-time", 1, "--model-name", "ctr", "--admin-key", ADMIN_KEY]
    with running([*DINSERVE, "serve", models[0], *options]) as started:
        yield started


@pytest.fixture(scope="module")
def requests():
    """The last of the demo's log, with each user's clicks until then."""
    rows = pl.read_csv(DEMO / "log.csv.gz").join(pl.read_csv(DEMO / "users.csv.gz"), "user_id", maintain_order="left")
    rows = rows.join(pl.read_csv(DEMO / "items.csv.gz"), "item_id", maintain_order="left")
    clicks, bodies = defaultdict(list), []
    for number, row in enumerate(rows.iter_rows(named=True)):
        if number >= len(rows) - 150:
            candidates = {name: [row[name]] for name in ("user_id", "gender", "item_id", "cate_id", "price")}
            bodies.append({"history": {"hist_item_id": list(clicks[row["user_id"]])}, "candidates": candidates})
        clicks[row["user_id"]] += [row["item_id"]] * row["click"]
    return bodies


TRAFFIC = {
    "honest": (lambda sent: {}, set()),
    "cents": (lambda sent: {"price": [100 * sent["price"][0]]}, {"price"}),
    "swapped": (lambda sent: {"item_id": sent["cate_id"], "cate_id": sent["item_id"]}, {"cate_id"}),
}


@pytest.fixture(scope="module")
def played(server, requests):
    """The metrics after each kind of traffic."""
    return {
        name: play(
            server, [[each | {"candidates": each["candidates"] | change(each["candidates"])} for each in requests]]
        )[0]
        for name, (change, _) in TRAFFIC.items()
    }


def by_bin(metrics, feature, source="any"):
    chosen = (each for each in metrics if f'feature="{feature}"' in each and f'source="{source}"' in each)
    return Counter({re.search(r'bin="(\w+)"', each)[1]: metrics[each] for each in chosen})


def test_faults_land_in_bins_that_training_left_empty(played):
    prices, categories = by_bin(played["cents"], "price"), by_bin(played["swapped"], "cate_id")
    assert prices["above"] == pytest.approx(prices.total()) != 0
    assert categories["unknown"] > 0.9 * categories.total() > 0
    assert by_bin(played["honest"], "price")["above"] == by_bin(played["honest"], "cate_id")["unknown"] == 0


def test_no_label_holds_a_value(played):
    names = {re.search(r'bin="(\w+)"', each)[1] for each in played["honest"]}
    assert names == {"null", "unknown", "other", "below", "above", *map(str, range(1, 11))}


@pytest.mark.skipif(not shutil.which("promtool"), reason="needs Prometheus's promtool")
@pytest.mark.parametrize("name", TRAFFIC)
def test_the_alert_on_the_demo(played, name):
    """That traffic in each five minutes, for an hour."""
    verdict = judge([{series: step * gain for series, gain in played[name].items()} for step in range(1, 13)])
    assert verdict.minutes_judged
    assert set(verdict.firing) - {"score scores"} == TRAFFIC[name][1]
    assert bool(verdict.firing) == bool(TRAFFIC[name][1])


def test_a_large_request_and_the_catalogues_values_are_counted(server):
    before, users = by_bin(scrape(server), "price"), iter(range(1000))
    body = {"history": DEMO_REQUEST["history"]}
    body["candidates"] = {"item_id": [154] * 10_000, "padding": ["x" * 30] * 10_000}

    def is_counted():
        server.client.post("/predict", json=body | {"user": {"user_id": next(users), "gender": 1}}).raise_for_status()
        return by_bin(scrape(server), "price").total() > before.total()

    wait_for(is_counted)
    (name,) = by_bin(scrape(server), "price") - before
    assert name.isdigit()


def test_a_canary_is_counted_apart(server, models, played, requests):
    tell(server, "rollout?model=ctr", version="v2", share=0.5)
    wanted, bodies = {("ctr", each.manifest.model_version) for each in models[1]}, cycle(requests)

    def counted_versions():
        (gains,) = play(server, [list(islice(bodies, 20))])
        return {re.search(r'model="(\w+)".*version="(\w+)"', each).groups() for each, gain in gains.items() if gain}

    wait_for(lambda: counted_versions() == wanted)
