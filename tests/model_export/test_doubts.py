"""A setting that changes scores is fixed by the model, confirmed by a check that reaches it, or owned up to."""

import gzip
import json
import os
import pickle
import runpy
import shutil
from types import SimpleNamespace

import numpy as np
import pandas
import polars as pl
import pytest
import torch
from sklearn.preprocessing import LabelEncoder, StandardScaler
from torch_rechub.basic.features import SequenceFeature, SparseFeature
from torch_rechub.models.ranking import DIN as RechubDin

from dinexport import ExportError, export_model
from dinexport.export.check_rows import read_check
from dinexport.export.checkpoint import export_checkpoint, import_checkpoint
from dinexport.export.importing import model_of
from dinserve.bundle.reader import Bundle
from dinserve.cli import main
from loadtest.peers.deepctr import DenseFeat, randomize
from tests.cases import DICE, ROOT, case_folder, case_lines
from tests.model_export.test_checkpoints import FILES, SELF_DESCRIBING, name_of, with_config
from tests.model_export.test_live import small_din
from tests.model_export.test_raw_values import dice_features, predict
from tests.models import assert_close

LEFT_PADDED = ROOT / "tests" / "reference" / "deepctr" / "prelu_left_padded"


def in_doubt(checkpoint, config=None, encoders=None, raw_values=False):
    return [each.setting for each in model_of(*import_checkpoint(checkpoint, config, raw_values), encoders).doubts]


def written(path, content):
    path.write_text(json.dumps(content))
    return path


def refusal(export, *arguments, **options):
    """The last argument is the bundle's folder."""
    with pytest.raises(ExportError) as raised:
        export(*arguments, **options)
    assert not arguments[-1].exists()
    return str(raised.value)


def small_scores(din, items, histories, left=False, **numbers):
    padded = [[0] * (5 - len(ids)) + ids if left else ids + [0] * (5 - len(ids)) for ids in histories]
    rows = {"item": items, "hist_item": padded, "length": list(map(len, histories)), **numbers}
    return din.predict({name: np.array(each) for name, each in rows.items()})[:, 0]


@pytest.mark.parametrize("path", FILES, ids=name_of)
def test_only_a_checkpoint_that_describes_itself_leaves_nothing_in_doubt(path):
    doubts = in_doubt(path, path.with_name("model.json"))
    assert any("softmax" in each for each in doubts) if path.name not in SELF_DESCRIBING else not doubts


def test_a_checkpoint_that_describes_itself_exports_with_no_flags(tmp_path, capsys):
    main(["export", str(case_folder("deepctr/default_dice") / "model.h5"), "--out", str(tmp_path)])
    assert "It is verified against the settings in the checkpoint" in capsys.readouterr().out


def test_a_side_is_in_doubt_only_where_it_changes_scores(tmp_path):
    masked, by_length = case_folder("deepctr/default_dice") / "model.h5", case_folder(DICE) / "whole_model.pt"
    left = written(tmp_path / "left.json", {"padding": "left", "keeps": "last"})
    assert in_doubt(masked, left) == []
    assert in_doubt(by_length, left) == ["the padding side (left) of hist_item_id"]
    first = written(tmp_path / "first.json", {"keeps": {"hist_cate_id": "first"}})
    assert in_doubt(masked, first) == ["the cut of a long hist_item_id (it keeps the first ids)"]


@pytest.mark.parametrize(
    ("file", "config", "message"),
    [
        ("recbole/item_features_mean/DIN.pth", {"padding": "left"}, "model's own for item_id_list is 'right'"),
        (f"{DICE}/whole_model.pt", {"padding": "pre"}, "padding"),
        (f"{DICE}/whole_model.pt", {"keeps": {"hist": "first"}}, "the model's lists are hist_item_id, hist_cate_id"),
        (f"{DICE}/whole_model.pt", {"padding": {"hist_item_id": "left", "hist_cate_id": "right"}}, "differ in padding"),
    ],
)
def test_a_side_that_cannot_be_is_refused(tmp_path, file, config, message):
    with pytest.raises(ExportError, match=message):
        in_doubt(ROOT / "tests" / "reference" / file, written(tmp_path / "model.json", config))


def test_slopes_by_position_need_the_side_on_which_training_padded(tmp_path):
    model, rows, out = LEFT_PADDED / "model.h5", LEFT_PADDED / "rows.csv", tmp_path / "bundle"
    assert "the padding side (right) of hist_item" in refusal(export_checkpoint, model, None, out)
    assert "as in training: the padding side (right)" in refusal(export_checkpoint, model, None, out, check=rows)
    either_side = pl.read_csv(rows)[[0, 5, 6]]
    assert "hist_item has 1 to 4 known ids" in refusal(export_checkpoint, model, None, out, check=either_side)

    config = written(tmp_path / "model.json", {"padding": "left"})
    main(list(map(str, ["export", model, "--config", config, "--check", rows, "--out", out])))
    assert Bundle.open(out).manifest.verification.startswith("verified against the scores in rows.csv")
    item, history, score = pl.read_csv(rows).row(2)
    request = {"history": {"hist_item": list(map(int, history.split("|")))}, "candidates": {"item": [item]}}
    assert_close(predict(Bundle.open(out), request)["scores"], [score])


def test_a_live_model_that_was_given_left_padded_rows_is_served_as_it_scores_them(tmp_path):
    din, rows = small_din(), {"item": [7, 8, 9], "hist_item": [[4, 5, 6], [3, 2, 1, 9], [1, 2, 3, 4, 5]]}
    check = rows | {"score": small_scores(din, *rows.values(), left=True)}
    assert "isn't as in training: a missing encoder; `padding` or `keeps`" in refusal(
        export_model, din, tmp_path / "wrong", check=check
    )
    export_model(din, tmp_path, padding="left", check=check)
    reply = predict(Bundle.open(tmp_path), {"history": {"hist_item": [9, 8, 7, 6]}, "candidates": {"item": [2]}})
    assert_close(reply["scores"], small_scores(din, [2], [[9, 8, 7, 6]], left=True))


def test_first_row_is_only_the_users_word(tmp_path):
    din, labels, out = small_din(), LabelEncoder().fit(list("abcdefg")), tmp_path / "bundle"
    check = pandas.DataFrame({"item": ["c", "g"], "hist_item": [["b", "d"], ["e", "f", "c"]]})
    check["score"] = small_scores(din, labels.transform(check.item), [[1, 3], [4, 5, 2]])
    wrong, right = ({"item": {"vocabulary": labels, "first_row": row}} for row in (1, 0))
    message = refusal(export_model, din, out, encoders=wrong)
    assert "the vocabulary of item; the vocabulary of hist_item." in message
    assert "the columns item, hist_item," in message
    assert "the bundle scores" in refusal(export_model, din, out, encoders=wrong, check=check)
    export_model(din, out, encoders=right, check=check)
    assert Bundle.open(out).manifest.verification.startswith("verified against the live DeepCTR-Torch model and")


def test_a_check_confirms_only_the_encoders_that_its_rows_go_through(tmp_path):
    din, scaler = small_din(DenseFeat("price"), DenseFeat("age")), StandardScaler().fit([[1], [5]])
    encoders = {"item": {"vocabulary": {"a": 1}, "unknown_row": 9}, "price": scaler, "age": {"divide": 10}}
    check = {"item": ["a"], "hist_item": [["y", "z"]], "price": [4], "age": [0]}
    check["score"] = small_scores(din, [1], [[9, 9]], price=[0.5], age=[0])
    export_model(din, tmp_path, encoders=encoders, check=check, unverified=True)
    manifest = Bundle.open(tmp_path).manifest
    assert manifest.verified_against is None
    assert manifest.unverified == ("the scaling of age", "the vocabulary of hist_item")


def test_null_has_the_row_that_a_label_encoder_gave_the_gaps(tmp_path):
    din, column = small_din(), pandas.Series([3.0, np.nan, 1.0, 2.0])
    labels = LabelEncoder().fit(column)
    scores = small_scores(din, labels.transform(column) + 1, [[1, 2]] * 4)
    check = pandas.DataFrame({"item": column, "hist_item": [[1, 2]] * 4, "score": scores}).dropna()
    export_model(
        din, tmp_path, encoders={"item": {"vocabulary": labels, "first_row": 1, "unknown_row": 9}}, check=check
    )
    request = {"history": {"hist_item": [1, 2]}, "candidates": {"item": [3, None, 1, 2, 77]}}
    assert_close(predict(Bundle.open(tmp_path), request)["scores"], [*scores, *small_scores(din, [9], [[1, 2]])])


def test_all_that_a_hand_written_config_says_is_in_doubt(tmp_path):
    example = ROOT / "examples" / "hand_written"
    torch.save(runpy.run_path(example / "model.py")["MyDin"]().state_dict(), tmp_path / "weights.pt")
    config = json.loads((example / "model.json").read_text())
    config["args"]["features"]["inputs"][2]["scaling"] = {"divide": [100]}
    assert in_doubt(tmp_path / "weights.pt", written(tmp_path / "model.json", config)) == [
        "the config's column order and activations",
        "softmax (on) over clicked",
        "whether the padding of clicked counts",
        "the maxlen (20) of clicked",
        "the scaling of price",
    ]


def rechub_din(padding_idx=None):
    history = SequenceFeature("seen", 50, 6, pooling="concat", shared_with="item")
    din = RechubDin([SparseFeature("user", 9, 6)], [history], [SparseFeature("item", 50, 6)], {}, {"dims": [7]})
    torch.manual_seed(0)
    randomize(din)
    if padding_idx is not None:
        din.embedding.embed_dict["item"].weight.data[padding_idx] = 0
    return din.eval()


def rechub_check(din, *lengths):
    """Of rows that were padded to 8."""
    rows = {"user": [1] * len(lengths), "item": list(lengths), "seen": [list(range(1, 1 + n)) for n in lengths]}
    inputs = rows | {"seen": [ids + [0] * (8 - len(ids)) for ids in rows["seen"]]}
    return pl.DataFrame(rows | {"score": din({name: torch.tensor(each) for name, each in inputs.items()}).tolist()})


def test_torch_rechubs_maxlen_is_only_the_users_word(tmp_path):
    din, out = rechub_din(), tmp_path / "bundle"
    assert "the maxlen (4) of seen" in refusal(export_model, din, out, maxlen=4)
    assert "the bundle scores" in refusal(export_model, din, out, maxlen=4, check=rechub_check(din, 2, 3))
    export_model(din, out, maxlen=8, check=rechub_check(din, 2, 3))
    assert Bundle.open(out).manifest.verified_against


def test_short_histories_say_nothing_of_maxlen_where_padding_adds_nothing(tmp_path):
    din = rechub_din(padding_idx=0)
    message = refusal(export_model, din, tmp_path / "bundle", maxlen=4, check=rechub_check(din, 2, 3))
    assert "can't confirm the maxlen (4) of seen, without a row whose seen has 4 ids or more" in message


def test_columns_that_are_alike_in_every_row_could_be_in_either_order(tmp_path):
    din, dense = small_din(DenseFeat("a"), DenseFeat("b")), [{"type": "DenseFeat", "name": name} for name in "ba"]
    torch.save(din.state_dict(), tmp_path / "weights.pt")
    item = {"type": "SparseFeat", "name": "item", "vocabulary_size": 30}
    history = {"type": "VarLenSparseFeat", "maxlen": 5, "length_name": "length"}
    history["sparsefeat"] = item | {"name": "hist_item", "embedding_name": "item"}
    args = {"dnn_feature_columns": [item, history, *dense], "history_feature_list": ["item"], "dnn_hidden_units": [9]}
    config = written(tmp_path / "model.json", {"framework": "deepctr-torch", "args": args})
    check = {"item": [7], "hist_item": [[1, 2, 3, 4, 5]], "a": [1], "b": [1]}
    check["score"] = small_scores(din, [7], check["hist_item"], a=[1], b=[1])
    message = refusal(export_checkpoint, tmp_path / "weights.pt", config, tmp_path / "bundle", check=check)
    assert "column order and activations, without rows where b and a differ" in message


def with_tokenizers(folder, padding):
    names = ("hist_item_id", "hist_cate_id")
    tokenizers = {f"{name}::tokenizer": SimpleNamespace(_splitter="^", padding=padding) for name in names}
    (folder / "feature_processor.pkl").write_bytes(pickle.dumps(SimpleNamespace(processor_dict=tokenizers)))


def lengthened(line, before):
    """With entries that the framework would have cut."""
    history = {name: [1, 2, *ids] if before else [*ids, 1, 2] for name, ids in line["request"]["history"].items()}
    return line | {"request": line["request"] | {"history": history}}


@pytest.mark.parametrize(("padding", "sides"), [("post", ("right", "first")), ("pre", ("left", "last"))])
def test_fuxictrs_tokenizer_says_which_entries_of_a_long_list_are_kept(tmp_path, padding, sides):
    folder = shutil.copytree(case_folder(case := "fuxictr/paired_dice"), tmp_path / "case")
    with_tokenizers(folder, padding)
    check = folder / "requests.jsonl"
    bundle = export_checkpoint(folder / "DIN.model", folder / "model.json", tmp_path / "bundle", check=check)
    (history,) = bundle.manifest.features.histories
    assert (history.padding, history.keeps) == sides
    assert bundle.manifest.features.separators["hist_item_id"] == "^"
    line = lengthened(case_lines(case)[5], before=padding == "pre")
    assert_close(predict(bundle, line["request"])["scores"], line["scores"])


def test_without_fuxictrs_tokenizer_a_longer_history_is_flagged(case_bundle):
    bundle = Bundle.open(case_bundle(case := "fuxictr/paired_dice"))
    assert not any("cut" in each for each in bundle.manifest.unverified)
    assert "degraded" not in predict(bundle, (line := case_lines(case)[5])["request"])
    assert list(predict(bundle, lengthened(line, before=True)["request"])["degraded"]) == ["cut:hist_item_id"]


def test_without_fuxictrs_tokenizer_only_a_longer_list_confirms_the_cut(tmp_path):
    case = "fuxictr/paired_dice"
    folder = with_config(tmp_path, case, lambda config: config.update(keeps="last"))
    arguments, check = (folder / "DIN.model", folder / "model.json", tmp_path / "bundle"), folder / "requests.jsonl"
    assert "hist_item_id has over 10 ids" in refusal(export_checkpoint, *arguments, check=check)
    written(check, lengthened(case_lines(case)[5], before=True))
    assert export_checkpoint(*arguments, check=check).manifest.verified_against


ROWS = {
    "user_id": [1, 1], "gender": [0, None], "item_id": [3, 4], "cate_id": [5, 6], "price": [0.5, None],
    "hist_item_id": [[7, 8], []], "hist_cate_id": [[9, 9], []], "score": [0.25, 0.5], "label": [0, 1],
}  # fmt: skip


def saved(path, write):
    write(pl.DataFrame(ROWS), path)
    return path


CHECKS = {
    "polars": lambda _: pl.DataFrame(ROWS),
    "pandas": lambda _: pandas.DataFrame(ROWS, index=[9, 4]).assign(other=object()),
    "pandas's own types": lambda _: pandas.DataFrame(ROWS).convert_dtypes().astype({"item_id": "category"}),
    "arrays": lambda _: (
        ROWS
        | {"score": np.array([[0.25], [0.5]], np.float32), "item_id": torch.tensor([3, 4])}
        | {"hist_item_id": [np.array([7, 8]), np.array([])]}
    ),
    "parquet": lambda folder: saved(folder / "rows.parquet", pl.DataFrame.write_parquet),
    "pandas's csv": lambda folder: str(saved(folder / "rows.csv", lambda _, path: pandas.DataFrame(ROWS).to_csv(path))),
}


@pytest.mark.parametrize("kind", CHECKS)
def test_each_kind_of_check_gives_the_same_requests(tmp_path, kind):
    features = dice_features()
    _, (first, second) = read_check(CHECKS[kind](tmp_path), features)
    assert [first.body, second.body] == [each.body for each in read_check(ROWS, features)[1]]
    assert (first.scores.tolist(), second.scores.tolist()) == ([0.25], [0.5])
    assert json.loads(second.body)["candidates"]["price"] == [None]


def test_a_check_of_requests_may_be_zipped_in_parts_or_piped(tmp_path):
    lines = [json.dumps(each).encode() + b"\n" for each in case_lines(DICE)[:2]]
    for number, line in enumerate(lines):
        (tmp_path / f"part-{number}.jsonl.gz").write_bytes(gzip.compress(line))
    reading, writing = os.pipe()
    os.write(writing, b"".join(lines))
    os.close(writing)
    for check in (tmp_path, tmp_path / "*.gz", f"/dev/fd/{reading}"):
        scores = [each.scores.tolist() for each in read_check(check, dice_features())[1]]
        assert scores == [json.loads(each)["scores"] for each in lines]
    os.close(reading)


@pytest.mark.parametrize(
    ("check", "message"),
    [
        ({name: each for name, each in ROWS.items() if name != "score"}, "no column score"),
        (ROWS | {"score": ["high", "low"]}, "score is 'high'"),
        (ROWS | {"price": 3}, "price is 3: expected a value for each row"),
        (ROWS | {"price": [1, 2, 3]}, "price"),
        ([ROWS], "expected a file, a dataframe or a dict of columns"),
    ],
)
def test_a_check_that_is_no_table_of_scores_is_refused(check, message):
    with pytest.raises(ExportError, match=message):
        read_check(check, dice_features())
