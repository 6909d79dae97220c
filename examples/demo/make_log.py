"""Writes the demo's synthetic ad log and its tables: python make_log.py [FOLDER] [ROWS]

Each user favours a few categories, which change over time, so only their recent clicks reveal them. A click is likelier
in a favoured category, for a better ad, for a category that suits the user's gender, and at a lower price.
Some clicks lead to a purchase: more in a favoured category, at a lower price, and in some categories than in others.
"""

import sys
from pathlib import Path

import numpy as np
import polars as pl

CATEGORIES, GENDERS, FAVOURITES, DAYS, PHASES = 30, 3, 2, 14, 2
FIRST_DAY = 1_767_225_600  # 1 January 2026
ROWS_PER_USER, ROWS_PER_ITEM = 80, 40


def write_log(folder: Path, rows: int = 80_000) -> None:
    random = np.random.default_rng(0)
    user_count, per_category = rows // ROWS_PER_USER, max(rows // ROWS_PER_ITEM // CATEGORIES, 1)
    item_count = per_category * CATEGORIES
    gender, eagerness = random.integers(GENDERS, size=user_count), random.normal(0, 0.3, user_count)
    quality, price = random.normal(0, 0.5, item_count), random.lognormal(-0.8, 0.6, item_count).round(2)
    appeal = random.normal(0, 0.3, (GENDERS, CATEGORIES))
    favourites = random.integers(CATEGORIES, size=(user_count, PHASES, FAVOURITES))

    users, minutes = random.integers(user_count, size=rows), np.sort(random.integers(DAYS * 1440, size=rows))
    favoured = favourites[users, minutes * PHASES // (DAYS * 1440)]
    targeted = favoured[np.arange(rows), random.integers(FAVOURITES, size=rows)]
    categories = np.where(random.random(rows) < 0.35, targeted, random.integers(CATEGORIES, size=rows))
    items = categories + CATEGORIES * random.integers(per_category, size=rows)
    logits = 3.0 * (favoured == categories[:, None]).any(1) - 2.6
    logits += quality[items] + eagerness[users] + appeal[gender[users], categories] - 0.8 * price[items]
    clicks = random.random(rows) < 1 / (1 + np.exp(-logits))
    sells = random.normal(0, 0.8, CATEGORIES)
    logits = 1.0 * (favoured == categories[:, None]).any(1) - 0.8 + sells[categories] - 1.5 * price[items]
    purchases = clicks & (random.random(rows) < 1 / (1 + np.exp(-logits)))

    item_ids = np.arange(item_count)
    tables = {
        "log": {
            "time": FIRST_DAY + 60 * minutes,
            "user_id": users + 1,
            "item_id": items + 1,
            "click": clicks * 1,
            "purchase": purchases * 1,
        },
        "items": {"item_id": item_ids + 1, "cate_id": item_ids % CATEGORIES + 1, "price": price},
        "users": {"user_id": np.arange(user_count) + 1, "gender": gender},
    }
    folder.mkdir(parents=True, exist_ok=True)
    for name, columns in tables.items():
        pl.DataFrame(columns).write_csv(folder / f"{name}.csv.gz", compression="gzip")


if __name__ == "__main__":
    write_log(Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parent, *map(int, sys.argv[2:]))
