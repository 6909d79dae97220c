"""Vocabularies and scalers in the bundle, the neutral form, and the self-contained ONNX file."""

import json
import pickle
import runpy
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pandas
import pandas as pd
import pytest
import sklearn.preprocessing
import torch
from sklearn.preprocessing import LabelEncoder, MaxAbsScaler, MinMaxScaler, RobustScaler, StandardScaler
from torch_rechub.basic.features import SequenceFeature, SparseFeature
from torch_rechub.models.ranking import DIN as RechubDin

from dinexport import ExportError, export_model
from dinexport.export.checkpoint import export_checkpoint, import_checkpoint
from dinexport.export.importing import model_of
from dinexport.export.preprocessing import with_preprocessing
from dinexport.readers import read_checkpoint
from dinexport.readers.pickles import read_pickle
from dinserve.bundle.reader import Bundle
from dinserve.cli import main
from dinserve.errors import InvalidRequest
from dinserve.options import Limits
from dinserve.request.parsing import RequestParser
from dinserve.scoring.dense import scaled
from dinserve.scoring.model import Model
from dinserve.scoring.oddities import range_checks
from dinserve.scoring.reply_notes import Notes
from loadtest.peers.deepctr import DenseFeat, randomize
from tests.cases import DICE, ROOT, case_folder, case_lines
from tests.model_export.test_checkpoints import imported
from tests.model_export.test_live import small_din
from tests.models import SHOP, assert_close, shop_request


def predict(bundle, request):
    return Model(bundle).predict(json.dumps(request).encode())


def test_a_live_model_takes_raw_values_in_the_bundle_and_in_one_onnx_file(tmp_path):
    din, labels = small_din(DenseFeat("time"), DenseFeat("price")), LabelEncoder().fit(["a", "b", "0104", "商品"])
    table = pandas.DataFrame({"time": 1.7e9 + np.array([0, 40, 90.0]), "price": [3, 80, 9.0]})
    scaler = StandardScaler().fit(table)
    encoders = {"item": {"vocabulary": labels, "first_row": 1, "unknown_row": 29}, "time": scaler, "price": scaler}

    numbers = scaler.transform(table)
    rows = {"item": [1, 4, 29], "hist_item": [[3, 29, 0, 0, 0]] * 3, "length": [2] * 3}
    expected = din.predict({k: np.array(v) for k, v in rows.items()} | {"time": numbers[:, 0], "price": numbers[:, 1]})
    candidates = {"item": ["0104", "商品", 104]} | table.to_dict("list")
    check = table.assign(item=["0104", "商品", "104"], hist_item=[["b", "z"]] * 3, score=expected)
    export_model(din, tmp_path / "bundle", encoders=encoders, check=check, onnx=tmp_path / "model.onnx")
    reply = predict(Bundle.open(tmp_path / "bundle"), {"history": {"hist_item": ["b", "z"]}, "candidates": candidates})
    assert_close(reply["scores"], expected[:, 0])
    assert reply["unknown"] == {"item": [104], "hist_item": ["z"]}

    feed = {"item": np.array(["0104", "商品", "104"]), "hist_item": np.array([["b", "z", "", "", ""]] * 3)}
    feed |= {"length": np.array([2] * 3)} | {name: table[[name]].to_numpy() for name in table}
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx", providers=["CPUExecutionProvider"])
    assert_close(session.run(["scores"], feed)[0], expected[:, 0])


@pytest.mark.parametrize(
    "scaler",
    [StandardScaler(with_mean=False), MinMaxScaler((-1, 2), clip=True), MaxAbsScaler(), RobustScaler()],
    ids=repr,
)
def test_a_scaler_is_reproduced(tmp_path, scaler):
    features, _ = with_preprocessing(dice_features(), {"price": scaler.fit([[-3], [5], [40]])}, tmp_path)
    raw = np.array([[-50], [0], [7.5], [99]])
    np.testing.assert_allclose(scaled(features.by_name["price"].scaling, raw), scaler.transform(raw), atol=1e-12)


def dice_features():
    return imported(case_folder(DICE) / "whole_model.pt").features


@pytest.mark.parametrize(
    ("name", "text", "settings"),
    [
        ("v.json", '{"0104": 1, "a b": 2}', {}),
        ("v.json", '["0104", "a b"]', {"first_row": 1}),
        ("v.txt", "\ufeff0104\r\na b\r\n\r\n", {"first_row": 1}),
        ("v.csv", "Items\n\nRow;ID\n2;a b\n;\n1;0104\n", {}),
    ],
)
def test_each_kind_of_vocabulary_file_gives_the_same_rows(tmp_path, name, text, settings):
    (tmp_path / name).write_bytes(text.encode())
    features, vocabularies = with_preprocessing(dice_features(), {"item_id": {"vocabulary": name} | settings}, tmp_path)
    assert vocabularies == {"item_id": {"0104": 1, "a b": 2}}
    assert features.by_name["hist_item_id"].coding == features.by_name["item_id"].coding


@pytest.mark.parametrize(
    ("encoders", "message"),
    [
        ({"item_id": ["a", "b"]}, "needs first_row"),
        ({"item_id": {"vocabulary": [1, "1"], "first_row": 0}}, "two rows"),
        ({"item_id": {"a": 200}}, "rows 0 to 199"),
        ({"item_id": {"a": 1.5}}, "not a whole number"),
        ({"item_id": {"vocabulary": {"a": 1}, "unknown_row": 200}}, "no row 200"),
        ({"item_id": {"vocabulary": {"a": 1}, "fill": "b"}}, "isn't in the vocabulary"),
        ({"item": {"a": 1}}, "no such feature"),
        ({"price": {"mean": 3}}, "price: mean"),
        ({"price": {"divide": 0}}, "greater than 0"),
        ({"price": {"subtract": [1, 2]}}, "price is 1 wide"),
        ({"price": StandardScaler()}, "expected a fitted"),
        ({"price": StandardScaler().fit([[1, 2], [3, 4]])}, "none of them is named price"),
    ],
)
def test_an_encoder_in_doubt_is_refused(encoders, message):
    with pytest.raises(ExportError, match=message):
        model_of(*import_checkpoint(case_folder(DICE) / "whole_model.pt", None), encoders)


def test_recboles_tokens_stand_for_its_internal_ids(tmp_path):
    case = "recbole/item_features_mean"
    bundle = export_checkpoint(case_folder(case) / "DIN.pth", None, tmp_path, raw_values=True)
    dataset = read_checkpoint(case_folder(case) / "DIN.pth")["other_parameter"]["embedding_layer"].dataset
    tokens, line = {row: token for token, row in dataset.field2token_id["item_id"].items()}, case_lines(case)[5]
    request = {
        section: {name: [tokens[row] for row in rows] for name, rows in line["request"][section].items()}
        for section in ("history", "candidates")
    }
    assert_close(predict(bundle, request)["scores"], line["scores"])


def test_the_hand_written_example_exports_with_its_own_scores(tmp_path, capsys):
    example = runpy.run_path(ROOT / "examples" / "hand_written" / "model.py")
    torch.manual_seed(0)
    model = example["MyDin"]()
    for tensor in (model.norm.running_mean, model.norm.running_var, model.norm.weight.data, model.norm.bias.data):
        tensor.uniform_(0.5, 1.5)
    example["save"](model, tmp_path)
    shutil.copy(ROOT / "examples" / "hand_written" / "model.json", tmp_path)
    arguments = "export @weights.safetensors --config @model.json --check @requests.jsonl --onnx @m.onnx --out @bundle"
    main([each.replace("@", f"{tmp_path}/") for each in arguments.split()])
    assert "It is verified against the scores in requests.jsonl" in capsys.readouterr().out

    request = {"user": {"user": 3}, "history": {"clicked": [5, -1, 500]}, "candidates": {"item": [7, -1, 900]}}
    request["candidates"]["price"] = [0.5] * 3
    feed = {"user": [3] * 3, "item": [7, -1, 900], "clicked": [[5, -1, 500, *range(17)]] * 3, "clicked_length": [3] * 3}
    feed = {name: np.array(each) for name, each in feed.items()} | {"price": np.full((3, 1), 0.5, np.float32)}
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx", providers=["CPUExecutionProvider"])
    assert_close(session.run(None, feed)[0], predict(Bundle.open(tmp_path / "bundle"), request)["scores"])


def test_a_live_torch_rechub_model_and_its_pickle(tmp_path):
    targets = [SparseFeature("item", 50, 6), SparseFeature("shop", 9, 6)]
    history = SequenceFeature("seen", 50, 6, pooling="concat", shared_with="item")
    others = [SequenceFeature("tags", 16, pooling="mean"), SparseFeature("user", 20, 12)]
    din = RechubDin(others, [history], targets, {}, {"dims": [7, 5], "activation": "leakyrelu"})
    randomize(din)
    export_model(din, tmp_path / "bundle", maxlen={"seen": 7, "tags": 3}, unverified=True)
    manifest = Bundle.open(tmp_path / "bundle").manifest
    assert manifest.unverified == ("the maxlen (7) of seen", "the maxlen (3) of tags")

    torch.save(din, tmp_path / "whole.pt")
    (tmp_path / "model.json").write_text('{"maxlen": {"seen": 7, "tags": 3}}')
    assert imported(tmp_path / "whole.pt", tmp_path / "model.json").features == manifest.features


def test_weights_may_stand_on_the_other_side_from_their_ids_or_be_null(case_bundle):
    bundle = Bundle.open(case_bundle(case := "deepctr/softmax_weighted_bn"))
    line = next(each for each in case_lines(case) if len(each["request"]["user"]["tags"]) > 1 < len(each["scores"]))
    request, count = line["request"], len(line["scores"])
    for name in ("tags", "tags_weight"):
        user = {key: value for key, value in request["user"].items() if key != name}
        moved = request | {"user": user, "candidates": request["candidates"] | {name: [request["user"][name]] * count}}
        assert_close(predict(bundle, moved)["scores"], line["scores"])

    moved["candidates"]["tags_weight"][1] = None
    reply = predict(bundle, moved)
    assert reply["degraded"] == {"null:tags_weight": [1]}
    assert_close(np.delete(reply["scores"], 1), np.delete(line["scores"], 1))
    moved["candidates"]["tags_weight"][1] = [0.5]
    with pytest.raises(InvalidRequest, match=r"candidates\[1\]: tags, tags_weight share a length"):
        predict(bundle, moved)


@pytest.mark.parametrize("kind", ["MinMaxScaler", "MaxAbsScaler", "StandardScaler"])
@pytest.mark.parametrize("pickled", [False, True])
def test_a_scaler_tells_what_training_saw(kind, pickled, tmp_path):
    prices = pd.DataFrame({"age": np.arange(50.0), "price": np.log1p(np.linspace(1, 9, 50))})
    scaler = getattr(sklearn.preprocessing, kind)().fit(prices)
    (tmp_path / "scaler.pkl").write_bytes(pickle.dumps(scaler))  # As in FuxiCTR's processor, which is never run
    encoders = {"price": {"scaler": read_pickle(tmp_path / "scaler.pkl") if pickled else scaler, "log": "log1p"}}
    features, _ = with_preprocessing(SHOP, encoders, Path())
    request = RequestParser(features, Limits())(json.dumps(shop_request(price=[1, 9, 900])).encode())
    notes = Notes(features, request)
    for check in range_checks(features):
        check.note(request, notes)
    assert notes.degraded == {"out_of_range:price": [2]}
