"""Weighted figures, and their intervals."""

import numpy as np
import pytest
from sklearn.metrics import log_loss, roc_auc_score

from dinexport.evaluation import calibration, evaluate, ratios
from dinexport.intervals import Resamples
from tests.model_export.training.logs import clicks


def drawn(seed, users, rows_each):
    """Users differ in their click rate and in the model's bias, so that one user's rows go together."""
    random, owners = np.random.default_rng(seed), np.repeat(np.arange(users), rows_each)
    logits = random.normal(size=users)[owners] + random.normal(size=len(owners))
    scores = 1 / (1 + np.exp(-logits - random.normal(size=users)[owners]))
    return clicks(random, logits), scores.round(2).clip(0.01, 0.99), owners


def test_figures_with_ties_are_scikit_learns():
    labels, scores, users = drawn(0, 40, 6)
    mixed = [users == each for each in range(40) if len(set(labels[users == each])) == 2]
    found = evaluate(labels, scores, [f"user {each}" for each in users])
    assert found["auc"] == pytest.approx(roc_auc_score(labels, scores))
    assert found["gauc"] == pytest.approx(np.mean([roc_auc_score(labels[each], scores[each]) for each in mixed]))
    assert found["logloss"] == pytest.approx(log_loss(labels, scores))
    assert found["gauc_users"] == len(mixed) < 40
    assert evaluate(labels, scores, [None] * len(labels))["gauc"] is None


def test_a_row_of_weight_w_counts_as_w_rows():
    labels, scores, users = drawn(1, 40, 6)
    weights = np.random.default_rng(0).integers(4, size=len(labels))
    weighted = evaluate(labels, scores, users, weights)
    repeated = evaluate(*(np.repeat(each, weights) for each in (labels, scores, users)))
    for key in ("auc", "gauc", "logloss", "predicted_over_observed", "gauc_users"):
        assert weighted[key] == pytest.approx(repeated[key])
    assert sum(each["rows"] for each in calibration(labels, scores, weights)) == np.count_nonzero(weights)


@pytest.mark.parametrize(("users", "rows_each"), [(150, 20), (2500, 4)], ids=["users", "groups of users"])
def test_an_interval_is_as_wide_as_the_spread_over_fresh_users(users, rows_each):
    def figures(seed):
        labels, scores, owners = drawn(seed, users, rows_each)
        found, rival = (ratios(labels, each, np.ones(len(labels)), owners) for each in (scores, scores.round(1)))
        return found | {"paired": found["auc"].minus(rival["auc"])}, owners

    (first, owners), others = figures(0), [figures(seed)[0] for seed in range(1, 80)]
    resamples = Resamples(owners)
    for key, figure in first.items():
        low, high = resamples.interval(figure)
        assert low < figure.value < high
        assert high - low == pytest.approx(3.92 * np.std([each[key].value for each in others]), rel=0.3), key
    assert Resamples(owners).interval(first["auc"]) == resamples.interval(first["auc"])


def test_a_few_users_give_no_interval():
    labels, scores, users = drawn(0, 9, 100)
    assert Resamples(users).interval(ratios(labels, scores, np.ones(900), users)["auc"]) is None
