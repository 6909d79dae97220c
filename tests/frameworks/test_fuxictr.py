"""Rankers made of the real FuxiCTR's layers, on a data set that its own processor encodes."""

import json

import numpy as np
import pytest
import torch

from dinexport import ExportError, export_model
from dinserve.bundle.reader import Bundle
from dinserve.scoring.model import Model
from tests.frameworks.scoring import assert_scores, check_file, export

layers = pytest.importorskip("fuxictr.pytorch.layers")
BaseModel = pytest.importorskip("fuxictr.pytorch.models").BaseModel
MultiTaskModel = pytest.importorskip("fuxictr.pytorch.models").MultiTaskModel
FeatureProcessor = pytest.importorskip("fuxictr.preprocess.feature_processor").FeatureProcessor
polars = pytest.importorskip("polars")
pytestmark = pytest.mark.filterwarnings("ignore")

HISTORY = ("hist_item", "hist_shop")
PAIRED = {
    "embedding_dim": 4, "din_target_field": [("item", "shop")], "din_sequence_field": [HISTORY],
    "dnn_hidden_units": [9, 5], "dnn_activations": ["Dice", "PReLU"], "net_dropout": [0, 0.2], "batch_norm": True,
    "attention_hidden_units": [7, 3], "attention_hidden_activations": "Dice", "attention_dropout": 0.1,
    "attention_output_activation": None, "din_use_softmax": False,
}  # fmt: skip
APART = PAIRED | {
    "din_target_field": ["item", "shop"], "din_sequence_field": list(HISTORY), "dnn_hidden_units": [],
    "dnn_activations": "relu", "attention_hidden_activations": "GELU", "attention_output_activation": "Sigmoid",
    "din_use_softmax": True,
}  # fmt: skip


def names(fields):
    return [fields] if isinstance(fields, str) else fields


class Din(BaseModel):
    """The model zoo isn't in the package. This has the attributes of its DIN."""

    def __init__(self, feature_map, args):
        super().__init__(feature_map, verbose=0, model_root=feature_map.data_dir, metrics=[])
        vars(self).update(args)
        self.embedding_layer = layers.FeatureEmbeddingDict(feature_map, self.embedding_dim)
        unit = [args[f"attention_{key}"] for key in ("hidden_units", "hidden_activations", "output_activation")]
        self.attention_layers = torch.nn.ModuleList(
            layers.DIN_Attention(width, *unit, self.attention_dropout, use_softmax=self.din_use_softmax)
            for width in (self.embedding_dim * len(names(each)) for each in self.din_target_field)
        )
        head = (self.dnn_hidden_units, self.dnn_activations, 1, "Sigmoid", self.net_dropout, self.batch_norm)
        self.dnn = layers.MLP_Block(feature_map.sum_emb_out_dim(), *head)

    def forward(self, inputs):
        vectors = self.embedding_layer(self.get_inputs(inputs))
        for unit, *fields in zip(self.attention_layers, self.din_target_field, self.din_sequence_field, strict=True):
            query, keys = (torch.cat([vectors[name] for name in names(each)], -1) for each in fields)
            listed = names(fields[1])
            vectors.update(zip(listed, unit(query, keys, inputs[listed[0]] != 0).chunk(len(listed), -1), strict=True))
        return {"y_pred": self.dnn(self.embedding_layer.dict2tensor(vectors, flatten_emb=True))}


def raw_request(rng, length, ids, count=5):
    """Its ids are below `ids`. The shop is a number in a candidate and, like all else there, text in a history."""

    def texts(prefix, size):
        return [f"{prefix}{each}" for each in rng.integers(0, ids, size)]

    return {
        "history": {"hist_item": texts("i", length), "hist_shop": texts("", length)},
        "candidates": {
            "item": texts("i", count), "shop": [None, *rng.integers(0, ids, count - 1).tolist()],
            "size": rng.integers(0, ids, count).astype(float).tolist(), "price": rng.normal(50, 20, count).tolist(),
            "age": [None, *rng.uniform(0, 90, count - 1).tolist()], "image": rng.normal(size=(count, 3)).tolist(),
            "tags": [texts("t", rng.integers(0, 6)) for _ in range(count)],
            "seen": [texts("i", rng.integers(0, 4)) for _ in range(count)],
        },
    }  # fmt: skip


def as_frame(request):
    rows = request["candidates"] | {name: [ids] * 5 for name, ids in request["history"].items()}
    joined = {name: ["^".join(ids) or None for ids in rows[name]] for name in (*HISTORY, "tags", "seen")}
    return polars.LazyFrame(rows | joined, schema_overrides=dict.fromkeys(joined, polars.String))


def fitted(folder, item=None, price=None, padding="pre"):
    def sequence(size, encoder, **more):
        return {"dtype": "str", "type": "sequence", "max_len": size, "feature_encoder": encoder, **more}

    columns = {
        "price": {"dtype": "float", "type": "numeric", "normalizer": "StandardScaler", **(price or {})},
        "item": {"dtype": "str", "type": "categorical", **(item or {})},
        "shop": {"dtype": "int", "type": "categorical"},
        "hist_shop": sequence(5, None, share_embedding="shop", padding=padding),
        "hist_item": sequence(5, None, share_embedding="item", padding=padding),
        "size": {"dtype": "float", "type": "categorical", "embedding_dim": 2},
        "age": {"dtype": "float", "type": "numeric", "normalizer": "MinMaxScaler", "fill_na": 30.0},
        "tags": sequence(3, "layers.MaskedSumPooling()"),
        "seen": sequence(3, "layers.MaskedAveragePooling()", share_embedding="item"),
        "image": {"dtype": "list", "type": "embedding", "pretrain_dim": 3},
    }
    processor = FeatureProcessor([{"name": n, "active": True, **c} for n, c in columns.items()], [], "data", folder)
    rng = np.random.default_rng(0)
    processor.fit(processor.preprocess(polars.concat([as_frame(raw_request(rng, 5, 9)) for _ in range(9)])))
    return processor


def random_din(processor, args, kind=Din):
    torch.manual_seed(0)
    processor.feature_map.default_emb_dim = args["embedding_dim"]
    din = kind(processor.feature_map, args).eval()
    for name, tensor in din.state_dict().items():
        if tensor.is_floating_point() and "pretrain_embedding" not in name:
            tensor.uniform_(0.5, 1.5) if name.endswith("running_var") else tensor.normal_(0, 0.4)
    return din


@torch.no_grad()
def scored(din, processor, output="y_pred"):
    rng, lines = np.random.default_rng(1), []
    for length in (0, 1, 2, 3, 5, 8):
        request = raw_request(rng, length, 13)
        frame = processor.preprocess(as_frame(request)).collect().to_dict(as_series=False)
        inputs = {name: torch.tensor(np.array(each)) for name, each in processor.transform(frame).items()}
        lines.append((request, din(inputs)[output][:, 0].numpy()))
    return lines


@pytest.mark.parametrize(
    ("args", "pretrained"),
    [
        (PAIRED, None),
        (APART, {"pretrain_dim": 4, "freeze_emb": False}),
        (PAIRED, {"pretrain_dim": 6, "pretrain_usage": "sum"}),
        (APART, {"pretrain_dim": 3, "pretrain_usage": "concat", "freeze_emb": False}),
    ],
)
def test_raw_values_give_the_scores_of_the_processor_and_the_model(tmp_path, args, pretrained):
    if pretrained:
        vectors = np.random.default_rng(2).normal(0, 0.4, (8, pretrained["pretrain_dim"]))
        np.savez(tmp_path / "items.npz", key=[f"i{each}" for each in range(4, 12)], value=vectors)
    processor = fitted(tmp_path, pretrained and pretrained | {"pretrained_emb": str(tmp_path / "items.npz")})
    din = random_din(processor, args)
    lines = scored(din, processor)
    export_model(din, tmp_path / "live", raw_values=True)
    assert_scores(tmp_path / "live", lines)

    din.save_weights(tmp_path / "DIN.model")
    config = tmp_path / "model.json"
    config.write_text(json.dumps({"framework": "fuxictr", "feature_map": "data/feature_map.json", "args": args}))
    options = ["--config", config, "--raw-values", "--check", check_file(tmp_path, lines)]
    assert_scores(export(tmp_path / "DIN.model", tmp_path / "bundle", *options), lines)


class DeepFm(BaseModel):
    def __init__(self, feature_map):
        super().__init__(feature_map, verbose=0, model_root=feature_map.data_dir, metrics=[])
        self.embedding_layer, self.fm = (
            layers.FeatureEmbedding(feature_map, 4),
            layers.FactorizationMachine(feature_map),
        )
        self.mlp = layers.MLP_Block(feature_map.sum_emb_out_dim(), [9], "ReLU", 1, batch_norm=True)

    def forward(self, inputs):
        vectors = self.embedding_layer(features := self.get_inputs(inputs))
        return {"y_pred": self.output_activation(self.fm(features, vectors) / 4 + self.mlp(vectors.flatten(1)))}


class TwoTasks(MultiTaskModel):
    def __init__(self, feature_map):
        tasks = ["binary_classification", "regression"]
        super().__init__(feature_map, task=tasks, num_tasks=2, verbose=0, model_root=feature_map.data_dir, metrics=[])
        self.embedding_layer = layers.FeatureEmbedding(feature_map, 4)
        self.cross, self.towers = (
            layers.CrossNetV2(width := feature_map.sum_emb_out_dim(), 1),
            torch.nn.Linear(width, 2),
        )

    def forward(self, inputs):
        both = self.towers(self.cross(self.embedding_layer(self.get_inputs(inputs)).flatten(1))).chunk(2, 1)
        outputs = [activation(each / 4) for activation, each in zip(self.output_activation, both, strict=True)]
        return {f"{label}_pred": each for label, each in zip(self.feature_map.labels, outputs, strict=True)}


class EditedDin(Din):
    def forward(self, inputs):
        return {"y_pred": super().forward(inputs)["y_pred"].logit().tanh().sigmoid()}


@pytest.mark.parametrize("padding", ["pre", "post"])
def test_an_edited_din_keeps_its_own_graph(tmp_path, padding):
    din = random_din(processor := fitted(tmp_path, padding=padding), PAIRED, EditedDin)
    export_model(din, tmp_path / "live", raw_values=True, user=["age", "seen"])
    assert_scores(tmp_path / "live", scored(din, processor))
    assert len(Bundle.open(tmp_path / "live").manifest.features.graph.units) == 1


def pooled_everywhere(processor):
    specs = processor.feature_map.features
    for name in HISTORY:
        specs[name]["feature_encoder"] = "layers.MaskedAveragePooling()"
    del specs["size"]["embedding_dim"]
    return processor


def test_another_ranker_keeps_its_own_graph(tmp_path):
    processor = pooled_everywhere(fitted(tmp_path))
    processor.feature_map.features["image"]["type"] = "meta"  # The framework's linear part can't take a vector.
    model = random_din(processor, PAIRED, lambda feature_map, _: DeepFm(feature_map))
    export_model(model, tmp_path / "live", raw_values=True, history=HISTORY)
    assert_scores(tmp_path / "live", scored(model, processor))


def test_tasks_are_named_after_their_labels(tmp_path):
    processor = pooled_everywhere(fitted(tmp_path))
    processor.feature_map.labels = ["click", "stay"]
    model = random_din(processor, PAIRED, lambda feature_map, _: TwoTasks(feature_map))
    export_model(model, tmp_path / "live", raw_values=True, history=HISTORY)
    served = Model(Bundle.open(tmp_path / "live"))
    assert [each.is_probability for each in served.features.outputs] == [True, False]
    for name in ("click", "stay"):
        for request, scores in scored(model, processor, f"{name}_pred"):
            np.testing.assert_allclose(served.predict(request)["outputs"][name], scores, atol=1e-5)


def test_by_default_a_long_list_keeps_its_first_entries(tmp_path):
    din = random_din(processor := fitted(tmp_path, padding="post"), PAIRED)
    export_model(din, tmp_path / "live", raw_values=True)
    assert_scores(tmp_path / "live", scored(din, processor))


def test_a_column_that_code_prepares_has_no_raw_values(tmp_path, monkeypatch):
    monkeypatch.setattr(FeatureProcessor, "doubled", lambda self, name: polars.col(name) * 2, raising=False)
    din = random_din(fitted(tmp_path, price={"preprocess": "doubled"}), PAIRED)
    with pytest.raises(ExportError, match="price has the preprocess 'doubled'"):
        export_model(din, tmp_path / "live", raw_values=True)
    export_model(din, tmp_path / "live")
