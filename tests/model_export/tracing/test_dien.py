"""DeepCTR-Torch's DIEN, on our own recurrences."""

import pytest
import torch

from dinexport import export_model
from dinexport.tracing.dien import traceable
from dinserve.engines.cost import blank_job
from loadtest.peers.deepctr import DenseFeat, SparseFeat, VarLenSparseFeat, models, randomize
from tests.model_export.tracing.traffic import Ids, Numbers, Traffic, assert_serves

LONGEST, WIDTH = 9, 4
ITEM = {"item": Ids(70), "cat": Ids(12)}
HISTORY = {f"hist_{name}": each._replace(max_length=LONGEST) for name, each in ITEM.items()}
TRAFFIC = Traffic({"user": Ids(40)}, ITEM | {"price": Numbers()}, HISTORY)


def dien(**options):
    columns = [SparseFeat(name, each.count, WIDTH) for name, each in (TRAFFIC.user | ITEM).items()]
    for prefix in ("hist_", "neg_hist_"):
        for name, each in ITEM.items():
            ids = SparseFeat(prefix + name, each.count, WIDTH, embedding_name=name)
            columns.append(VarLenSparseFeat(ids, LONGEST, length_name="hist_item_len"))
    model = models.DIEN([*columns, DenseFeat("price")], list(ITEM), dnn_hidden_units=[12], **options)
    randomize(model)
    for name, weight in model.named_parameters():
        if name.rpartition(".")[2].startswith("weight_"):  # The recurrences' own start near 0.
            torch.nn.init.normal_(weight, 0, 0.6)
    return model.eval()


def matrix(model, rows):
    columns = (rows[name.removeprefix("neg_")] for name in model.feature_index)
    return torch.cat([each.reshape(len(each), -1).float() for each in columns], 1)


@pytest.mark.parametrize("gru_type", ["GRU", "AIGRU", "AGRU", "AUGRU"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"att_weight_normalization": False, "att_activation": "dice", "use_negsampling": True, "use_bn": True},
        {"att_activation": "prelu", "att_hidden_units": [5], "dnn_activation": "sigmoid"},
    ],
    ids=["defaults", "dice", "prelu"],
)
@pytest.mark.parametrize("lengths", [(0, 1, LONGEST, 4), (3, 0)], ids=["full", "short"])
@torch.no_grad()
def test_the_stand_in_scores_as_the_framework_does(gru_type, options, lengths):
    model = dien(gru_type=gru_type, **options)
    rows, random_state = matrix(model, TRAFFIC.batch(lengths)), torch.get_rng_state()
    torch.testing.assert_close(traceable(model)(rows), model(rows), rtol=0, atol=1e-6)
    assert torch.equal(torch.get_rng_state(), random_state)


def test_it_is_served_with_one_loop_and_its_first_gru_on_the_users_side(tmp_path):
    model = dien(gru_type="AUGRU", use_negsampling=True)
    export_model(model, tmp_path, user=["user"])

    def score(rows):  # The framework raises if every history is empty.
        return model(torch.cat([matrix(model, rows), matrix(model, TRAFFIC.batch([1]))]))[:-1]

    served = assert_serves(tmp_path, TRAFFIC, score)
    assert [each.name for each in served.features.history_features] == list(HISTORY)
    assert not any("neg_" in name for name in served.features.by_name)
    once, for_each = map(served.features.graph.summary.get, ("once for a request", "for each candidate"))
    assert "1 GRU" in once
    assert "GRU" not in for_each
    assert "1 Scan" in for_each
    assert blank_job(served.engine.network, 1, []).user.max() == LONGEST  # So that its cost is that of a full history
