"""Left padding and the end at which lists are cut, against DeepCTR-Torch itself."""

import numpy as np
import pytest
import torch
from deepctr_torch.layers.sequence import SequencePoolingLayer
from torch import nn

from dinexport.export.writing import write_bundle
from dinexport.nn.layers import MlpConfig
from dinexport.nn.model import Batch
from dinserve.bundle.features import Attention, Features, History, IdFeature, MultiIdFeature, Table, WeightsFeature
from dinserve.errors import InvalidRequest
from dinserve.scoring.model import Model
from tests.models import assert_close, jobs_of, randomized, unpadded, untrained

LEFT = {"max_length": 4, "padding": "left"}


def history(name, **rules):
    return History(name=name, features=[IdFeature(name=name, table="ids")], **LEFT | rules)


FEATURES = Features(
    tables={"ids": Table(rows=20, width=3)},
    inputs=[
        IdFeature(name="item", table="ids"),
        MultiIdFeature(name="tags", table="ids", keeps="first", **LEFT),
        MultiIdFeature(name="words", table="ids", keeps="last", pools="nonzero", weighted_by="shares", **LEFT),
        WeightsFeature(name="shares", max_length=4),
    ],
    histories=[history("seen", keeps="first"), history("bought", masked_by=["bought"])],
    attention=[Attention(name=f"in_{name}", history=name, query=["item"]) for name in ("seen", "bought")],
)
LISTS = ("tags", "words", "seen", "bought")


@pytest.fixture(scope="module")
def din():
    network = MlpConfig([8], lambda units: nn.Tanh())
    return randomized(untrained(FEATURES, network, network))


@pytest.fixture(scope="module")
def model(din, tmp_path_factory):
    return Model(write_bundle(din, tmp_path_factory.mktemp("left"), ""))


def request(first, last=None, shares=None):
    """`first` goes in the lists that keep their first ids, and `last` in the others."""
    last = first if last is None else last
    candidates = {"item": [3], "tags": [first], "words": [last], "shares": [shares or [each / 9 for each in last]]}
    return {"history": {"seen": first, "bought": last}, "candidates": candidates}


def left_padded(ids):
    rows = dict.fromkeys(LISTS, np.array([[0] * (4 - len(ids)) + ids]))
    lengths = {f"{name}_length": np.array([len(ids)]) for name in ("tags", "seen")}
    return rows | lengths | {"item": np.array([3]), "shares": (rows["words"] / 9).astype(np.float32)}


@pytest.mark.parametrize("length", range(5))
@torch.no_grad()
def test_left_padded_rows_score_as_in_the_framework(din, model, length):
    ids = [5, 6, 7, 8][:length]
    rows = left_padded(ids)
    values = {name: torch.from_numpy(each) for name, each in rows.items()}
    expected = din(Batch(values, dict.fromkeys(LISTS, torch.tensor([length])))).sigmoid()
    assert_close(model.predict(request(ids))["scores"], expected)
    ((_, body),) = unpadded(model.padded_rows, rows)
    assert_close(model.predict(body)["scores"], expected)

    pooled = SequencePoolingLayer("mean")([din.tables["ids"][values["tags"]], torch.tensor([[length]])])
    (job,) = jobs_of(model, request(ids))
    assert_close(job.inputs[:, FEATURES.columns["tags"]], pooled[:, 0])


def test_rows_padded_on_the_other_side_are_refused(model):
    with pytest.raises(InvalidRequest, match=r"seen_length: .* the model pads on the left"):
        unpadded(model.padded_rows, left_padded([5, 6]) | {"seen": np.array([[5, 6, 0, 0]])})


def test_a_long_list_is_cut_at_the_frameworks_end(model):
    whole, cut = request([1, 2, 3, 4, 5, 6]), request([1, 2, 3, 4], [3, 4, 5, 6])
    assert model.predict(whole)["scores"] == model.predict(cut)["scores"]
    with pytest.raises(InvalidRequest, match=r"words, shares share a length.* got 6, 5"):
        model.predict(request([1, 2, 3, 4, 5, 6], shares=[1] * 5))


def test_an_encoder_refuses_left_padding():
    with pytest.raises(ValueError, match="padded on the right"):
        history("seen", encoder_outputs=1)


def test_padding_that_was_sent_is_flagged_unless_the_model_hides_it(model):
    plain = model.predict(request([5, 6]))
    for name, ids, flagged in [
        ("bought", [0, 0, 5, 6], False),
        ("bought", [5, 6, 0, 0], True),
        ("bought", [5, 6, 0, 0, 0, 0], True),
        ("seen", [0, 0, 5, 6], True),
    ]:
        body = request([5, 6])
        body["history"][name] = ids
        reply = model.predict(body)
        assert reply.get("degraded") == ({f"padded:{name}": [0]} if flagged else None)
        assert flagged or reply["scores"] == plain["scores"]
    body = request([5, 6])
    body["candidates"]["tags"] = [[5, 0, 0]]
    assert model.predict(body)["degraded"] == {"padded:tags": [0]}
