"""The results' command: what it chooses, and that a run is made once."""

import json

import numpy as np
import pytest
from filelock import FileLock

from dinexport.training.config import Config, merged
from loadtest.ablation import rows, tables
from loadtest.ablation.runs import Run, Store
from tests.model_export.training.logs import BASE, clicks, impressions, write


@pytest.mark.parametrize("data_set", rows.DATA_SETS)
def test_every_row_is_a_valid_config(data_set):
    compared = (rows.PEER, *rows.MODELS, *rows.OPTIONS, *(rows.LABELS if data_set == rows.KUAIRAND else ()))
    for row in compared:
        runs = rows.grid_runs(row, data_set)
        assert len({Config.model_validate(run.settings).model_dump_json() for run in runs}) == len(row.grid)


def keep(store, run, validation, test):
    def period(value):
        figures = {"model": value, "popularity": 0.6}
        return {
            "click": {
                of: dict.fromkeys(("auc", "gauc", "frozen_gauc", "logloss"), each) for of, each in figures.items()
            }
        }

    result = {"validation": period(validation), "test": period(test), "cpu_seconds": {"training": 1}}
    (store.folder / run.file_name).write_text(json.dumps(result))


def test_validation_chooses_the_settings_and_the_best_model(tmp_path):
    store, gla = Store(tmp_path), rows.EVERYWHERE[-1]
    plain, stronger = rows.grid_runs(rows.PALM, rows.KUAIRAND)
    keep(store, plain, validation=0.7, test=0.9)
    assert not rows.seed_runs(store, rows.PALM, rows.KUAIRAND)
    keep(store, stronger, validation=0.8, test=0.64)
    assert rows.seed_runs(store, rows.PALM, rows.KUAIRAND) == [stronger._replace(seed=seed) for seed in range(3)]
    keep(store, *rows.grid_runs(gla, rows.KUAIRAND), validation=0.75, test=0.95)
    keep(store, *rows.grid_runs(rows.PEER, rows.KUAIRAND), validation=0.65, test=0.65)
    table = tables.of_models(store, rows.KUAIRAND, "test")
    assert "| PALM | 0.6400 | 0.6400 | 0.6400 | 0.6400 | 1 | 1 | `regularisation = 0.5` |" in table
    assert "Best on validation: PALM. In the mean it doesn't beat" in table


@pytest.mark.parametrize("by_peer", [True, False], ids=["the peer", "ours"])
def test_a_run_learns_and_is_made_once(tmp_path, by_peer):
    log, random = impressions(1500, 30, 10)
    (tmp_path / "shop").mkdir()
    write(tmp_path / "shop", log=log | {"click": clicks(random, log["item"] - np.float64(4.5))})
    changes = {"model": "din" if by_peer else "palm", "history": {"max_length": 3}, "training": {"epochs": 4}}
    store, run = Store(tmp_path / "results"), Run("shop", merged(BASE, changes), by_peer=by_peer)
    with FileLock(store.folder / "locks" / run.file_name):
        assert not store.make(run, tmp_path)
    assert store.make(run, tmp_path)
    assert not store.make(run, tmp_path)
    assert store.get(run)["test"]["click"]["model"]["frozen_gauc"] > 0.8
