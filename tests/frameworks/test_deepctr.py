"""Models of the real DeepCTR for TensorFlow, from memory and from each kind of file."""

import json
import os
import sys
from contextlib import nullcontext
from types import ModuleType

import numpy as np
import pytest

from dinexport import ExportError, export_model
from dinexport.exactness import exact_float32
from dinexport.export.checkpoint import import_checkpoint
from dinexport.export.importing import model_of
from tests.cases import ROOT
from tests.frameworks.scoring import assert_scores, check_file, export
from tests.model_export.test_checkpoints import assert_same
from tests.test_manual import snippets

os.environ["TF_USE_LEGACY_KERAS"] = "1"
tf = pytest.importorskip("tensorflow")
# Importing the package asks PyPI for a newer version on a thread. This module is where that call lives.
sys.modules["deepctr.utils"] = ModuleType("deepctr.utils")
sys.modules["deepctr.utils"].check_version = lambda version: None
columns_of = pytest.importorskip("deepctr.feature_column")
DIN, custom_objects = pytest.importorskip("deepctr.models").DIN, pytest.importorskip("deepctr.layers").custom_objects
pytestmark = pytest.mark.filterwarnings("ignore")

LISTS = {"hist_item": 5, "hist_shop": 5, "tags": 4, "genres": 3, "tag_weights": 4}
SETTINGS = {
    "dice": {"dnn_activation": "dice", "dnn_use_bn": True, "dnn_hidden_units": [9, 9, 5], "att_hidden_size": [7, 7]},
    "softmax": {"att_weight_normalization": True, "att_activation": "gelu", "dnn_hidden_units": []},
    "no attention layers": {"att_hidden_size": [], "dnn_activation": "leaky_relu", "dnn_hidden_units": [6]},
}


def described(folder):
    """Hashed and looked-up ids, in groups, and shared tables whose columns differ in vocabulary_size."""
    (folder / "shops.csv").write_text("".join(f"{row},s{row}\n" for row in range(1, 9)))

    def sparse(name, size, width, **more):
        return {"type": "SparseFeat", "name": name, "vocabulary_size": size, "embedding_dim": width, **more}

    def listed(column, **more):
        return {"type": "VarLenSparseFeat", "sparsefeat": column, "maxlen": LISTS[column["name"]], **more}

    item = {"use_hash": True, "dtype": "string", "embedding_name": "item"}
    shop = item | {"embedding_name": "shop", "vocabulary_path": str(folder / "shops.csv"), "group_name": "shops"}
    return [
        listed(sparse("genres", 12, 2, group_name="shops"), combiner="max"),
        sparse("user", 30, "auto", use_hash=True, trainable=False),
        sparse("shop", 9, 3, **shop),
        sparse("item", 40, 4, **item),
        sparse("last_item", 25, 4, **item),
        sparse("tag", 10, 3),
        {"type": "DenseFeat", "name": "vector", "dimension": 2},
        listed(sparse("hist_shop", 9, 3, **shop), length_name="length"),
        listed(sparse("hist_item", 50, 4, **item), length_name="length"),
        listed(sparse("tags", 15, 3, embedding_name="tag"), length_name="tags_length", weight_name="tag_weights"),
    ]


def column(given):
    settings = {key: column(value) if key == "sparsefeat" else value for key, value in given.items() if key != "type"}
    return getattr(columns_of, given["type"])(**settings)


def test_tf32_is_off_for_an_export_and_on_again_after_it():
    is_on = tf.config.experimental.tensor_float_32_execution_enabled
    with exact_float32():
        assert not is_on()
    assert is_on()


def random_din(folder, **settings):
    """Also writes its config, as model.json."""
    args = {"dnn_feature_columns": described(folder), "history_feature_list": ["item", "shop"], **settings}
    config = json.dumps({"framework": "deepctr", "args": args}, default=lambda kind: {"class": kind.__name__})
    (folder / "model.json").write_text(config)
    din, rng = DIN(**args | {"dnn_feature_columns": list(map(column, described(folder)))}), np.random.default_rng(0)
    din.set_weights([
        rng.uniform(0.5, 1.5, each.shape) if "variance" in each.name else rng.normal(0, 0.3, each.shape)
        for each in din.weights
    ])  # fmt: skip
    if not tf.executing_eagerly():
        tf.compat.v1.keras.backend.get_session().run(tf.compat.v1.tables_initializer())
    return din


def scored(din, count=4, left=()):
    """The lists in `left` are padded on that side."""
    rng, lines = np.random.default_rng(1), []

    def texts(prefix, size):
        return [f"{prefix}{each}" if each else "0" for each in rng.integers(0, 11, size)]

    for length in range(6):
        history = {"hist_item": texts("i", length), "hist_shop": texts("s", length)}
        sizes = rng.integers(0, 5, count).tolist()
        candidates = {
            "item": texts("i", count), "last_item": texts("i", count), "shop": texts("s", count),
            "user": rng.integers(0, 10**6, count).tolist(), "tag": rng.integers(0, 15, count).tolist(),
            "vector": rng.normal(size=(count, 2)).tolist(), "genres": rng.integers(1, 12, (count, 2)).tolist(),
            "tags": [rng.integers(0, 15, size).tolist() for size in sizes],
            "tag_weights": [rng.normal(size=size).tolist() for size in sizes],
        }  # fmt: skip
        rows = candidates | {name: [ids] * count for name, ids in history.items()}
        rows |= {"length": [length] * count, "tags_length": sizes}
        for name, size in LISTS.items():
            paddings = [["0" if name in history else 0] * (size - len(ids)) for ids in rows[name]]
            rows[name] = [
                pad + ids if name in left else ids + pad for ids, pad in zip(rows[name], paddings, strict=True)
            ]
        inputs = [
            np.array(rows[name]).reshape(count, *each.shape[1:])
            for name, each in zip(din.input_names, din.inputs, strict=True)
        ]
        lines.append(({"history": history, "candidates": candidates}, np.ravel(din.predict_on_batch(inputs))))
    return lines


def imported(checkpoint, config=None):
    return model_of(*import_checkpoint(checkpoint, config))[0]


@pytest.mark.parametrize(("name", "eager"), [*((name, True) for name in SETTINGS), ("dice", False)])
def test_the_live_model_and_its_files_give_its_scores(tmp_path, name, eager):
    """DeepCTR's own example turns eager execution off."""
    with nullcontext() if eager else tf.Graph().as_default():
        random_din(tmp_path, **SETTINGS[name])  # So that the next one's names have numbers.
        din = random_din(tmp_path, **SETTINGS[name])
        lines = scored(din)
        export_model(din, tmp_path / "live")
        din.save_weights(tmp_path / "weights.h5")
        din.save(tmp_path / "model.h5")
        din.save(str(tmp_path / "saved"))
    assert_scores(tmp_path / "live", lines)
    assert_scores(export(tmp_path / "model.h5", tmp_path / "bundle"), lines)
    expected = imported(tmp_path / "model.h5")
    assert_same(imported(tmp_path / "weights.h5", tmp_path / "model.json"), expected)
    (tmp_path / "shops.csv").unlink()
    assert_same(imported(tmp_path / "saved", tmp_path / "model.json"), expected)


@pytest.mark.parametrize("file", ["model.h5", "saved"])
def test_a_model_that_was_loaded_again_gives_its_scores(tmp_path, file):
    din = random_din(tmp_path, **SETTINGS["dice"])
    din.save(str(tmp_path / file))
    again = tf.keras.models.load_model(str(tmp_path / file), custom_objects)
    export_model(again, tmp_path / "live")
    assert_scores(tmp_path / "live", scored(din))
    again.save(str(tmp_path / "again"))
    assert_same(imported(tmp_path / "again"), imported(tmp_path / file))


@pytest.mark.parametrize("name", ["PReLU", "LeakyReLU", "Softmax"])
def test_an_activation_may_be_a_class(tmp_path, name):
    kind = getattr(tf.keras.layers, name)
    din = random_din(tmp_path, att_activation=kind, dnn_activation=kind, dnn_hidden_units=[6, 6])
    export_model(din, tmp_path / "live", unverified=name == "PReLU")
    assert_scores(tmp_path / "live", scored(din))


def test_prelu_needs_the_padding_side_and_a_check(tmp_path):
    din = random_din(tmp_path, att_activation=tf.keras.layers.PReLU, dnn_hidden_units=[6])
    check = check_file(tmp_path, lines := scored(din, left=LISTS))
    with pytest.raises(ExportError, match="padding side"):
        export_model(din, tmp_path / "live")
    export_model(din, tmp_path / "live", padding="left", check=check)
    assert_scores(tmp_path / "live", lines)

    (naming,) = [text for _, text in snippets(ROOT / "docs/frameworks/deepctr.md") if "setattr" in text]
    exec(naming.replace("model.h5", str(tmp_path / "model.h5")), {"model": din})
    (config := tmp_path / "left.json").write_text('{"padding": "left"}')
    assert_scores(export(tmp_path / "model.h5", tmp_path / "bundle", "--config", config, "--check", check), lines)


def test_a_transform_fn_is_refused(tmp_path):
    columns = [*map(column, described(tmp_path)), columns_of.DenseFeat("price", transform_fn=lambda x: x * 2)]
    with pytest.raises(ExportError, match="transform_fn"):
        export_model(DIN(columns, ["item", "shop"]), tmp_path / "live")
