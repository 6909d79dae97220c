"""`dinserve export model.onnx`, on small files."""

import json

import numpy as np
import onnx
import polars as pl
import pytest
from onnx import TensorProto, helper

from dinserve.bundle.reader import Bundle
from dinserve.cli import main
from dinserve.onnx_session import open_session
from dinserve.scoring.model import Model, scores_in
from tests.model_export.graph.graphs import ROWS, Graph

LONGEST, WIDTH = 5, 4
SHOP = {"user": "user", "history": "seen", "lengths": {"count": "seen"}}
USER, SEEN = 3, [[4, 9, 2], [], [1, 2, 3, 4, 5]]
ITEMS, PRICES = [1, 7, ROWS - 1], [0.25, 1.5, -0.75]


def logits_of(graph, user, item, price, seen, is_entry, outputs=1):
    """Ids and `price` are [rows, 1], and the other two [rows, length]. The history is weighed by position."""
    table, rising = graph.table(WIDTH), np.linspace(0.5, 1.5, LONGEST)
    weights = graph.Unsqueeze(graph.Mul(graph.Cast(is_entry, to=TensorProto.FLOAT), rising), [1])
    parts = (
        graph.Gather(graph.table(WIDTH), user),
        graph.Gather(table, item),
        graph.MatMul(weights, graph.Gather(table, seen)),
    )
    joined = graph.Concat(graph.Flatten(graph.Concat(*parts, axis=1)), price, axis=1)
    return graph.layer(graph.Tanh(graph.layer(joined, 3 * WIDTH + 1, 8)), 8, outputs)


def shop(outputs=1, suffix=""):
    graph = Graph()
    user, item, count = (graph.input(name + suffix, (1,), np.int32) for name in ("user", "item", "count"))
    price, seen = graph.input(f"price{suffix}", (1,), np.float32), graph.input(f"seen{suffix}", (LONGEST,))
    is_entry = graph.Less(np.arange(LONGEST, dtype=np.int32), count)
    return graph, logits_of(graph, user, item, price, seen, is_entry, outputs)


def shop_file():
    graph, logits = shop()
    return graph.model(graph.Sigmoid(logits))


def padded(seen, left=False, filler=0):
    gap = [filler] * (LONGEST - len(seen))
    rows = {"user": [[USER]] * 3, "item": np.c_[ITEMS], "price": np.c_[PRICES], "count": [[len(seen)]] * 3}
    return rows | {"seen": [gap + seen if left else seen + gap] * 3}


def request(seen):
    return {"user": {"user": USER}, "history": {"seen": seen}, "candidates": {"item": ITEMS, "price": PRICES}}


def own_scores(model, rows):
    types = {each.name: helper.tensor_dtype_to_np_dtype(each.type.tensor_type.elem_type) for each in model.graph.input}
    feed = {name: np.array(rows[name.removesuffix(":0")], dtype) for name, dtype in types.items()}
    return np.hstack(open_session(model.SerializeToString()).run(None, feed)).squeeze()


@pytest.fixture
def export(tmp_path):
    """`scores` are for each history of `SEEN`, and make the check."""

    def run(model, config=SHOP, scores=None, *options):
        path, settings, check = (tmp_path / name for name in ("model.onnx", "model.json", "check.jsonl"))
        if model is not None:
            path.write_bytes(model if isinstance(model, bytes) else model.SerializeToString())
        settings.write_text(json.dumps(config))
        if scores is not None:
            lines = ({"request": request(seen), "scores": own.tolist()} for seen, own in zip(SEEN, scores, strict=True))
            check.write_text("\n".join(map(json.dumps, lines)))
            options += ("--check", check)
        main(["export", *map(str, (path, "--config", settings, "--out", tmp_path / "bundle", *options))])
        return Model(Bundle.open(tmp_path / "bundle"))

    return run


def assert_serves(served, scores):
    for seen, own in zip(SEEN, scores, strict=True):
        np.testing.assert_allclose(scores_in(served.predict(request(seen))), own, rtol=0, atol=1e-5)


def test_raw_ids_a_catalogue_and_a_name_with_weights_in_another_file(export, tmp_path):
    model, names = shop_file(), {number: f"sku{number}" for number in range(1, ROWS)}
    scores = [own_scores(model, padded(seen)) for seen in SEEN]
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, location="weights.bin", size_threshold=100)
    (tmp_path / "encoders.json").write_text(json.dumps({"item": {name: row for row, name in names.items()}}))
    pl.DataFrame({"item": [names[each] for each in ITEMS], "price": PRICES}).write_csv(tmp_path / "items.csv")
    rows = [
        {"user": USER, "item": names[item], "seen": "|".join(map(names.get, seen)), "score": float(score)}
        for seen, own in zip(SEEN, scores, strict=True)
        for item, score in zip(ITEMS, own, strict=True)
    ]
    pl.DataFrame(rows).write_csv(tmp_path / "rows.csv")
    files = {"--encoders": "encoders.json", "--items": "items.csv", "--check": "rows.csv"}
    options = [each for option, name in files.items() for each in (option, tmp_path / name)]
    served = export(None, SHOP, None, *options, "--name", "shop")
    assert served.manifest.name == "shop"
    assert served.manifest.verified_against.startswith("model.onnx in ONNX Runtime and the scores in rows.csv")
    assert served.features.user == ("user", "count")
    assert {name: each.rows for name, each in served.features.tables.items()} == {"user": ROWS, "item": ROWS}
    body = {"user": {"user": USER}, "history": {"seen": ["sku4", "sku9", "sku2"]}, "candidates": {"item": ["sku7"]}}
    assert served.predict(body)["scores"] == pytest.approx(scores[0][1:2], abs=1e-5)


def test_only_a_check_confirms_how_lists_are_padded(export):
    graph = Graph()
    user, item, seen = graph.input("user", (1,)), graph.input("item", (1,)), graph.input("seen", (LONGEST,))
    price, is_entry = graph.input("price", (1,), np.float32), graph.input("mask", (LONGEST,), np.bool_)
    is_entry = graph.And(is_entry, graph.Greater(seen, 0))
    model = graph.model(graph.Sigmoid(logits_of(graph, user, item, price, seen, is_entry)))
    batches = [padded(seen, left=True, filler=-1) for seen in SEEN]
    scores = [own_scores(model, rows | {"mask": np.array(rows["seen"]) >= 0}) for rows in batches]
    config = {"user": ["user"], "history": ["seen"], "masks": {"mask": "seen"}, "padded_with": {"seen": -1}}
    with pytest.raises(SystemExit, match=r"can't confirm them: how seen is padded \(on the right\)"):
        export(model, config)
    assert "how seen is padded" in export(model, config, None, "--unverified").manifest.verification
    with pytest.raises(SystemExit, match=r"the bundle scores .* how seen is padded"):
        export(model, config, scores)
    assert_serves(export(model, config | {"padding": "left"}, scores), scores)


def test_one_matrix_of_floats_is_taken_apart_by_its_columns(export):
    graph, columns = Graph(), {"user": 1, "seen": LONGEST, "price": 1, "item": 1}
    user, seen, price, item = graph.Split(graph.input("X", (8,), np.float32), list(columns.values()), axis=1, outputs=4)
    user, seen, item = (graph.Cast(each, to=TensorProto.INT64) for each in (user, seen, item))
    model = graph.model(graph.Sigmoid(logits_of(graph, user, item, price, seen, graph.Greater(seen, 0))))
    scores = [own_scores(model, {"X": np.hstack([padded(seen)[name] for name in columns])}) for seen in SEEN]
    served = export(model, {"columns": {"X": columns}, "user": "user", "history": "seen"}, scores)
    assert_serves(served, scores)
    assert {each.name: each.kind for each in served.features.inputs} == {"user": "id", "price": "dense", "item": "id"}
    with pytest.raises(SystemExit, match="can't confirm them: the config's column order"):
        export(model, {"columns": {"X": columns}})
    with pytest.raises(SystemExit, match="the input X holds several features"):
        export(model, {})


def test_columns_of_logits_become_named_outputs(export):
    graph, logits = shop(outputs=3, suffix=":0")
    model = graph.model(logits)
    config = SHOP | {"outputs": {"seconds": 2, "ctr": 0}, "regression": "seconds", "logits": True}
    served = export(model, config, None, "--unverified", "--negative-rate", "ctr=0.1")
    own = [own_scores(model, padded(seen)) for seen in SEEN]
    assert_serves(served, [np.c_[each[:, 2], 1 / (1 + 10 * np.exp(-each[:, 0]))] for each in own])
    assert served.features.output_names == ("seconds", "ctr")
    with pytest.raises(SystemExit, match="should give probabilities"):
        export(model, SHOP, None, "--unverified")


def test_of_two_classes_one_must_be_chosen(export):
    graph, logits = shop(outputs=2)
    model = graph.model(graph.ArgMax(logits, axis=1), graph.Softmax(logits))
    with pytest.raises(SystemExit, match="two classes"):
        export(model)


def test_attention_is_fused_under_a_mask_as_tf2onnx_writes_it(export):
    graph = Graph()
    item, seen, table = graph.input("item", (1,)), graph.input("seen", (LONGEST,)), graph.table(WIDTH)
    query, keys, is_entry = graph.Gather(table, item), graph.Gather(table, seen), graph.Greater(seen, 0)
    hidden = graph.Sigmoid(graph.layer(graph.Concat(keys, graph.Mul(query, keys), axis=2), 2 * WIDTH, 6))
    terms = {is_entry: graph.Flatten(graph.layer(hidden, 6, 1)), graph.Not(is_entry): -(2.0**32)}
    scores = graph.Add(*(graph.Mul(value, graph.Cast(where, to=TensorProto.FLOAT)) for where, value in terms.items()))
    interest = graph.Flatten(graph.MatMul(graph.Unsqueeze(graph.Softmax(scores), [1]), keys))
    model = graph.model(graph.Sigmoid(graph.layer(interest, WIDTH, 1)))
    assert len(export(model, {"history": "seen"}, None, "--unverified").features.graph.units) == 1


def for_batches_of(rows, model):
    for each in model.graph.input:
        each.type.tensor_type.shape.dim[0].dim_value = rows
    return model


def test_a_fixed_batch_size_is_freed_if_it_can_be(export):
    graph, logits = shop()
    scores = [own_scores(graph.model(graph.Sigmoid(logits)), padded(seen)) for seen in SEEN]
    model = for_batches_of(2, graph.model(graph.Sigmoid(graph.Reshape(logits, [2]))))
    assert_serves(export(model, SHOP, scores), scores)
    with pytest.raises(SystemExit, match=r"any number of rows.*The file is for batches of 2"):
        export(for_batches_of(2, graph.model(graph.Sigmoid(graph.Add(logits, np.zeros((2, 1)))))), SHOP, scores)


def with_text(model):
    model.graph.input[0].type.tensor_type.elem_type = TensorProto.STRING


def with_an_open_length(model):
    model.graph.input[4].type.tensor_type.shape.dim[1].dim_param = "length"


def with_a_custom_operator(model):
    model.graph.node[-1].domain, model.graph.node[-1].op_type = "ours", "Squash"
    model.opset_import.append(helper.make_opsetid("ours", 1))


def kept_in(location):
    def change(model):
        onnx.external_data_helper.set_external_data(tensor := model.graph.initializer[1], location)
        tensor.ClearField("raw_data")

    return change


def test_a_length_that_the_file_leaves_open_comes_from_the_config(export):
    with_an_open_length(model := shop_file())
    scores = [own_scores(model, padded(seen)) for seen in SEEN]
    assert_serves(export(model, SHOP | {"maxlen": LONGEST}, scores), scores)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (with_text, "the input user takes text"),
        (with_an_open_length, '"maxlen": {"seen": 50}'),
        (with_a_custom_operator, "ours:Squash.* no custom operators"),
        (kept_in("../weights.bin"), "outside the model's folder"),
        (kept_in("link.bin"), "outside the model's folder"),
        (kept_in("absent.bin"), "absent.bin, which is missing"),
        (kept_in("short.bin"), "damaged"),
        (lambda model: model.SerializeToString()[:-200], "damaged or isn't an ONNX model"),
        (lambda model: b"", "damaged or isn't an ONNX model"),
    ],
)
def test_a_file_that_cant_be_served_is_refused_with_the_cause(export, tmp_path, tmp_path_factory, change, message):
    (elsewhere := tmp_path_factory.mktemp("elsewhere") / "weights.bin").write_bytes(bytes(10_000))
    (tmp_path / "link.bin").symlink_to(elsewhere)
    (tmp_path / "short.bin").write_bytes(bytes(8))
    changed = change(model := shop_file())
    with pytest.raises(SystemExit, match=message):
        export(model if changed is None else changed)
    assert not (tmp_path / "bundle").exists()


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"users": ["user"]}, "users: Extra inputs"),
        ({"user": ["usr"]}, "user names usr, and the model's features are user, item"),
        ({"history": ["sen"]}, "history names sen"),
        ({"history": ["item"]}, "a history needs lists"),
        ({"lengths": {"seen": "item"}}, "names seen as a length, and it has 5 columns"),
        ({"masks": {"price": "seen"}}, "the mask price has 1 columns"),
        ({"columns": {"X": ["a"]}}, "columns names X, and the file's inputs are user"),
        ({"columns": {"seen": ["a", "b"]}}, "gives seen 2 columns, and it has 5"),
        ({"columns": {"user": "item"}}, "two inputs have the feature item"),
        ({"outputs": ["a", "b"]}, "outputs names 'a'"),
        ({"logits": True}, "ends in a sigmoid"),
    ],
)
def test_a_config_that_doesnt_fit_is_refused(export, config, message):
    with pytest.raises(SystemExit, match=message):
        export(shop_file(), config)
