"""What an example is taken to show, the export's options on a traced model, and what is refused."""

import json
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch_rechub.basic.features import SequenceFeature, SparseFeature
from torch_rechub.models.ranking import DeepFM

from dinexport import ExportError, export_model
from dinexport.importers.interface import Config
from dinexport.tracing.examples import histories_in, lists_in
from dinexport.tracing.padding_side import padding_side
from dinexport.tracing.ranker import Lists, Mask
from dinexport.tracing.running import PaddingIds
from dinexport.tracing.torch_ranker import Given, ranker_of
from dinserve.bundle.reader import Bundle
from dinserve.scoring.model import Model
from tests.model_export.tracing.test_every_class import randomize, rechub_case
from tests.model_export.tracing.traffic import assert_serves
from tests.models import assert_close


class Small(nn.Module):
    def __init__(self, finish=lambda logits, x: logits[:, 0].sigmoid()):
        super().__init__()
        torch.manual_seed(0)
        self.items, self.cats, self.finish = nn.Embedding(9, 2), nn.Embedding(5, 2), finish
        self.by_position, self.head = nn.Parameter(torch.randn(3, 1)), nn.Linear(5, 2)

    def forward(self, x):
        seen = ((self.items(x["hist"]) + self.cats(x["hist_cat"])) * self.by_position).sum(1)
        inputs = torch.cat([self.items(x["item"]) * seen, self.cats(x["cat"]), x["price"][:, None]], 1)
        return self.finish(self.head(inputs), x)


def batch(**changes):
    rows = {"item": [3, 4], "cat": [1, 2], "price": [0.5, 1.0], "hist": [[1, 2, 3]] * 2, "hist_cat": [[4, 3, 1]] * 2}
    return {name: torch.tensor(each) for name, each in (rows | changes).items()}


def export(model, out, **options):
    export_model(model, out, **{"example": batch(), "history": ["hist", "hist_cat"], "padding": "right"} | options)
    return Model(Bundle.open(out))


def test_raw_values_a_check_a_catalogue_and_a_negative_rate(tmp_path):
    model = Small(lambda logits, x: logits.sigmoid())
    scores = model(batch(hist=[[0, 2, 3]] * 2, hist_cat=[[0, 2, 1]] * 2)).detach().numpy()
    (tmp_path / "items.csv").write_text("item,cat,price\nb,2,0\nc,1,15\nd,2,20\n")
    rows = {"item": ["c", "d"], "hist": [["b", "c"]] * 2, "score_click": scores[:, 0], "score_buy": scores[:, 1]}
    options = {
        "encoders": {"item": {"vocabulary": list("abcd"), "first_row": 1}, "price": {"subtract": 10, "divide": 10}},
        "items": tmp_path / "items.csv",
        "outputs": ["click", "buy"],
        "padding": "left",
        "negative_rate": {"click": 0.5},
        "name": "shop",
    }
    with pytest.raises(ExportError, match=r"padding side \(left\) of hist; the vocabulary of item.*\"score_buy\""):
        export(model, tmp_path / "bundle", **options)
    with pytest.raises(ExportError, match="candidate 0, buy: the bundle scores"):
        export(model, tmp_path / "bundle", check=rows | {"score_buy": scores[:, 1] + 1e-3}, **options)
    assert not (tmp_path / "bundle").exists()

    served = export(model, tmp_path / "bundle", check=rows, **options)
    reply = served.predict({"history": {"hist": ["b", "c"]}, "candidates": {"item": ["c", "d"]}})
    assert_close(reply["scores"], scores[:, 0] / (2 - scores[:, 0]))
    assert_close(reply["outputs"]["buy"], scores[:, 1])
    assert served.manifest.name == "shop"
    assert "the check's dataframe" in served.manifest.verified_against


PLACES = torch.arange(3)
READINGS = {
    "by ids": (lambda x: x["hist"] != 0, True),
    "by a mask": (lambda x: x["hist_mask"], True),
    "the last entries": (lambda x: 3 - x["hist_len"][:, None] <= PLACES, True),
    "everything": (lambda x: torch.ones_like(x["hist"]), True),
    "the first entries": (lambda x: x["hist_len"][:, None] > PLACES, False),
}


@pytest.mark.parametrize("reading", READINGS)
def test_full_lists_leave_the_padding_side_to_the_user_where_it_matters(reading):
    attended, is_open = READINGS[reading]

    class Positional(Small):
        def forward(self, x):
            return (self.items(x["hist"]) * self.by_position * attended(x)[..., None]).sum((1, 2)).sigmoid()

    def side(model):
        given = Given(batch(hist_len=[3, 3], hist_mask=[[1, 1, 1]] * 2), ["hist", "hist_len"])
        return padding_side(ranker_of(model.eval(), given, Config(), False, False), "hist")

    if is_open:
        with pytest.raises(ExportError, match=r'which side hist is padded.*give padding="right"'):
            side(Positional())
    else:
        assert side(Positional()) == "right"


def test_scores_that_are_all_alike_prove_nothing(tmp_path):
    with pytest.warns(UserWarning, match="unverified.*all alike"):
        served = export(Small(lambda logits, x: (logits[:, 0] * 1e-6).sigmoid()), tmp_path)
    assert served.manifest.verified_against is None


def test_a_padded_length_that_moves_scores_needs_a_check(tmp_path):
    features = [SparseFeature("item", 9, 2), SequenceFeature("tags", 7, 2, "mean")]
    model = randomize(DeepFM(features, features, {"dims": [3]}))
    with pytest.raises(ExportError, match="give it in maxlen"):
        export_model(model, tmp_path)
    scores = model({"item": torch.tensor([1, 2]), "tags": torch.tensor([[3, 0, 0], [4, 5, 0]])}).tolist()
    request = {"candidates": {"item": [1, 2], "tags": [[3], [4, 5]]}}
    (check := tmp_path / "check.jsonl").write_text(json.dumps({"request": request, "scores": scores}))
    with pytest.raises(ExportError, match=r"can't confirm them: the maxlen \(3\) of tags"):
        export_model(model, tmp_path / "bundle", maxlen=3)
    export_model(model, tmp_path / "bundle", maxlen=3, check=check)
    assert not Bundle.open(tmp_path / "bundle").manifest.unverified


def test_an_example_gives_a_stock_din_its_padded_length(tmp_path):
    model, traffic, score, _ = rechub_case("DIN", random.Random(0))
    export_model(model, tmp_path, example=traffic.batch(), user=["user"])
    served = assert_serves(tmp_path, traffic, score)
    assert served.manifest.verified_against == "the live torch-rechub model"
    assert set(served.engine.paths.values()) == {"fused"}


@pytest.mark.parametrize(
    ("use", "found"),
    [
        (lambda ids: ids != 0, None),
        (lambda ids: ids > 0, None),
        (lambda ids: ids.long() >= 0, -1),
        (lambda ids: ids[..., None].ne(9), 9),
        (lambda ids: ids == 4, None),
        (nn.Embedding(8, 2, padding_idx=-1), 7),
    ],
)
def test_the_models_code_shows_the_padding_of_full_lists(use, found):
    ids = torch.tensor([[1, 4, 2], [3, 2, 1]])
    with PaddingIds({"hist": ids}) as seen:
        use(ids)
    assert seen.found.get("hist") == found


def branching(logits, x):
    if x["price"].max() > 100:
        return logits[:, 1].sigmoid()
    return logits[:, 0].sigmoid()


def shortcut(logits, x):
    if (x["price"] > 100).any():
        return logits[:, 1].sigmoid()
    return logits[:, 0].sigmoid()


REFUSALS = {
    "branch": (branching, {}, r'test_options.py line \d+ \(`if x\["price"\].max\(\) > 100:`\).*depends on the data'),
    "guess": (shortcut, {}, r"The condition at test_options.py line \d+ .* was traced as True"),
    "numpy": (lambda logits, x: torch.tensor(logits.numpy()[:, 0]).sigmoid(), {}, r"at test_options.py line \d+"),
    "operator": (lambda logits, x: torch.igamma(logits[:, 0].abs(), x["price"]), {}, "no operator for igamma, at"),
    "rows": (lambda logits, x: torch.stack([each[0] for each in logits]).sigmoid(), {}, "fixes the number of rows"),
    "batch": (lambda logits, x: logits[:, 0].softmax(0), {}, "depends on the other rows"),
    "logits": (lambda logits, x: logits[:, 0], {}, "should give probabilities.*logits=True"),
    "sigmoid": (lambda logits, x: logits.sigmoid()[:, 0], {"logits": True}, "leave out logits=True"),
    "classes": (lambda logits, x: logits.softmax(1), {}, "two classes"),
    "random": (lambda logits, x: nn.functional.dropout(logits).sum(1).sigmoid(), {}, "random even in evaluation"),
    "maxlen": (None, {"maxlen": 50}, "maxlen is 50, and the example's hist.* is padded to 3"),
    "loss": (lambda logits, x: logits.sum(), {}, "expected a number for each row"),
    "key": (lambda logits, x: x["weight"], {}, "fails on the example at test_options.py.*KeyError: 'weight'"),
    "user": (None, {"user": ["uid"]}, "user names uid, and the model's features are item, cat"),
    "history": (None, {"history": ["clicks"]}, "history names clicks"),
    "no list": (None, {"history": ["hist", "price"]}, "neither a list nor a length"),
    "outputs": (None, {"outputs": ["a", "b"]}, "outputs names 'a'"),
    "onnx": (None, {"onnx": "model.onnx"}, "keeps its own graph"),
    "example": (None, {"example": [batch()]}, "a dictionary of tensors"),
}


@pytest.mark.parametrize("name", REFUSALS)
def test_a_refusal_names_its_cause_and_nothing_else_is_printed(tmp_path, capfd, name):
    finish, options, message = REFUSALS[name]
    with pytest.raises(ExportError, match=message) as refusal:
        export(Small(finish) if finish else Small(), tmp_path / "bundle", **options)
    assert len(str(refusal.value)) < 500
    assert capfd.readouterr() == ("", "")
    assert not list(tmp_path.iterdir())


def read(history=("hist",), score=lambda rows: np.zeros((len(rows["hist"]), 1)), **columns):
    example = {name: np.array(each) for name, each in columns.items()}
    return lists_in(example, Lists(histories_in(history)), Config(), score)


SHORT, FULL = [[5, 6, 0, 0], [7, 0, 0, 0], [1, 2, 3, 0]], [[5, 6, 7, 8], [4, 3, 2, 1]]


def test_a_length_is_known_by_its_values_and_its_name():
    assert read(hist=SHORT, n=[2, 1, 3], rank=[1, 2, 3]).lengths == {"n": ["hist"]}
    assert read(hist=SHORT[:1], n=[2], seq_len=[2], title_len=[2]).lengths == {"seq_len": ["hist"]}
    assert read(["hist", "n"], hist=FULL, n=[2, 1]).lengths == {"n": ["hist"]}
    both = read(hist=FULL, tags=FULL, tags_len=[4, 4], hist_len=[4, 4])
    assert both.lengths == {"tags_len": ["tags"], "hist_len": ["hist"]}


def test_a_length_that_ids_run_past_is_known_by_what_the_model_reads():
    def score(rows):
        return (rows["hist"] * (np.arange(4) < rows["seq_len"][:, None])).sum(1, keepdims=True) / 100

    assert read(score=score, hist=FULL, seq_len=[2, 3], title_len=[1, 2]).lengths == {"seq_len": ["hist"]}
    assert not read(score=score, hist=[FULL[0], [0] * 4], seq_len=[4, 1]).lengths  # The caller's own rule for none


def test_a_mask_is_known_by_its_values_and_its_name():
    real = np.array(SHORT) > 0
    lists = read(["hist", "mask", "liked"], hist=SHORT, mask=real, is_pad=~real, liked=real * 1.0)
    assert lists.masks == {"mask": Mask("hist"), "is_pad": Mask("hist", marks_padding=True)}
    assert lists.histories == [["hist", "liked"]]


def test_the_padding_is_the_examples():
    assert read(hist=FULL).sides == {}
    assert read(hist=np.array(SHORT)[:, ::-1]).sides == {"hist": {"padding": "left"}}
    assert read(hist=[[0, 5, 6, 7], [1, 2, 3, 4]]).sides == {}  # That may be a real id.
    assert read(hist=[[5, 6, 9, 9], [7, 9, 9, 9], [0, 1, 2, 9]]).fillers == {"hist": 9}
    assert read(["hist", "age"], hist=SHORT, age=np.where(SHORT, 0.5, -1)).fillers == {"age": -1}


def test_padding_that_callers_could_not_send_is_refused():
    def score(rows):
        return (rows["hist"] * np.arange(4) + rows["age"]).sum(1, keepdims=True) / 100

    with pytest.raises(ExportError, match="age has varying values where hist is padded"):
        read(["hist", "age"], score, hist=SHORT, age=np.random.default_rng(0).random((3, 4)))
    with pytest.raises(ExportError, match="give padding="):
        read(["hist", "age"], score, hist=[[0, 5, 6, 7], [1, 2, 3, 4]], age=np.zeros((2, 4)))
