"""A small log that gains a day at a time, with new items each day."""

import json

import numpy as np
import polars as pl

from dinserve.cli import main
from tests.model_export.training.logs import DAY, FIRST_DAY, as_toml, clicks, impressions

DAYS, NEW_ITEMS_A_DAY = 9, 4
SETTINGS = {
    "items": {"file": "items.csv"},
    "features": {"kind": "id", "price": "number", "place": {"kind": "buckets", "buckets": 3}, "shop": {"hash": 7}},
    "hits": {"liked": {"key": "kind"}},
    "history": {"max_length": 8},
    "training": {"batch_size": 64},
}


def _whole_log():
    log, random = impressions(400 * DAYS, 60, 1, days=DAYS)
    day = (log["time"] - FIRST_DAY) // DAY
    item = random.integers(10 + NEW_ITEMS_A_DAY * (day + 1))
    click = clicks(random, 3.0 * (item % 2) - 1.5 + 3.0 * (log["user"] % 2) - 1.5)
    others = {"place": random.normal(day, 3), "shop": random.integers(30, size=len(day)), "day": day}
    return pl.DataFrame(log | others | {"item": item, "click": click, "bought": click * (item % 3 == 0)})


LOG = _whole_log()


def rows_of(*days):
    return LOG.filter(pl.col("day").is_in(days))


def write_days(folder, log, /, **settings):
    """`log` is a table, or how many days there have been."""
    folder.mkdir(exist_ok=True)
    (rows_of(*range(log)) if isinstance(log, int) else log).write_csv(folder / "log.csv")
    items = np.arange(10 + NEW_ITEMS_A_DAY * DAYS)
    pl.DataFrame({"item": items, "kind": items // 5, "price": items * 1.5}).write_csv(folder / "items.csv")
    (folder / "config.toml").write_text(as_toml(SETTINGS | settings))
    return folder / "config.toml"


def train(config, out, *flags):
    main(["train", str(config), "--out", str(out), *map(str, flags)])
    return json.loads((out / "report.json").read_text())
