"""Small synthetic logs, and configs for them."""

import json

import numpy as np
import polars as pl

from dinexport.training.config import Config, merged
from dinexport.training.data.designing import prepare
from dinexport.training.trainer import Trainer, predict

FIRST_DAY, DAY = 1_767_225_600, 86_400
BASE = {
    "log": {"file": "log.csv", "user": "user", "item": "item", "time": "time", "label": "click"},
    "network": {"width": 6, "attention": [12], "head": [16]},
    "training": {"epochs": 1, "warmup_steps": 5, "learning_rate": 0.01, "embedding_learning_rate": 0.03},
}


def impressions(rows, users, items, seed=0, days=6):
    """In order of time, with many ties. `click` is yet to be set."""
    random = np.random.default_rng(seed)
    times = FIRST_DAY + 600 * np.sort(random.integers(days * DAY // 600, size=rows))
    return {"time": times, "user": random.integers(users, size=rows), "item": random.integers(items, size=rows)}, random


def clicks(random, logits):
    return (random.random(len(logits)) < 1 / (1 + np.exp(-logits))) * 1


def write(folder, **tables):
    for name, columns in tables.items():
        pl.DataFrame(columns).write_csv(folder / f"{name}.csv")


def config_of(**settings):
    return Config.model_validate(merged(BASE, settings))


def as_toml(settings):
    def spell(value):
        if isinstance(value, dict):
            return "{" + ", ".join(f"{json.dumps(key)} = {spell(each)}" for key, each in value.items()) + "}"
        return "[" + ", ".join(map(spell, value)) + "]" if isinstance(value, list) else json.dumps(value)

    return "".join(f"{key} = {spell(value)}\n" for key, value in merged(BASE, settings).items())


def trained(folder, seed=0, **settings):
    """The model, its test labels and its scores of them."""
    dataset = prepare(config := config_of(**settings), folder)
    model = Trainer(config, dataset, seed).fit()
    return model, dataset.events.labels[dataset.splits.test], predict(model, dataset, dataset.splits.test)[:, 0]
