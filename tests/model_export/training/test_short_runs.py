"""A small log gives sound scores under the default settings."""

import numpy as np
import pytest

from dinexport.evaluation import evaluate
from dinexport.training.config import Config
from dinexport.training.data.designing import prepare
from dinexport.training.trainer import Trainer, predict
from tests.model_export.training.logs import BASE, clicks, impressions, write


@pytest.mark.parametrize(("model", "multi_task"), [("din", "mmoe"), ("palm", "mmoe"), ("palm", "esmm")])
def test_a_hundred_steps_give_a_model_that_ranks_and_adds_up(tmp_path, model, multi_task):
    log, random = impressions(5000, 400, 40)
    logits = random.normal(-1, 1.5, 40)[log["item"]]
    click = clicks(random, logits)
    write(tmp_path, log=log | {"click": click, "buy": click * (random.random(5000) < 0.08)})
    settings = {"model": model, "log": BASE["log"], "labels": {"buy": {}}, "network": {"multi_task": multi_task}}
    config = Config.model_validate(settings)
    dataset = prepare(config, tmp_path)
    rows = np.concatenate(dataset.splits[1:])
    scores, targets = predict(Trainer(config, dataset, 0).fit(), dataset, rows), dataset.targets(rows)
    assert evaluate(targets[:, 0].astype(np.int8), scores[:, 0])["auc"] > 0.75
    assert scores.mean(0) == pytest.approx(targets.mean(0), rel=0.3)
