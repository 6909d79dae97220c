"""Kernel, ONNX and torch agree on random feature descriptions, networks and requests."""

import json
import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from dinexport.export.writing import write_bundle
from dinexport.nn.layers import MlpConfig
from dinserve.bundle.features import (
    Attention,
    DenseFeature,
    Features,
    Hashed,
    History,
    IdFeature,
    MultiIdFeature,
    RowNumbers,
    Table,
    Vocabulary,
    WeightsFeature,
)
from tests.models import (
    Exported,
    assert_close,
    assert_weights_give_the_interest,
    jobs_of,
    on_cpu,
    randomized,
    untrained,
)
from tests.service.test_kernel import ACTIVATIONS

ROWS = 12
CODINGS = [RowNumbers(), Hashed(), Hashed(reserve_padding=True), Vocabulary(name="words", examples=(1, 2, 3))]
HISTORY_RULES = [
    {},
    {"attends": "padded"},
    {"length_from": "list0"},
    {"masked_by": ("{}a",)},
    {"masked_by": ("{}a", "{}b")},
]


def random_model(seed):
    """The seeds go through every activation in turn, and every history rule on each side."""
    draw = random.Random(seed)
    activation = [*ACTIVATIONS.values(), lambda units: nn.GELU()][seed]
    by_position = activation is ACTIVATIONS["prelu by position"]
    side = "left" if by_position or seed % 4 < 2 else "right"
    tables = {name: Table(rows=ROWS, width=draw.randint(1, 20), unknown_row=draw.choice([None, 0, 5])) for name in "ab"}

    def ids(name, table):
        return {"name": name, "table": table, "coding": draw.choice(CODINGS)}

    def history(name, rules):
        features = tuple(IdFeature(**ids(name + table, table)) for table in "ab")
        masked_by = tuple(each.format(name) for each in rules.get("masked_by", ()))
        rules = rules | {"masked_by": masked_by, "padding": side, "keeps": draw.choice(["first", "last"])}
        return History(name=name, features=features, max_length=draw.randint(1, 60), **rules)

    def pooled(index, pooling, pools):
        rules = {"pooling": pooling, "pools": pools, "padding": side, "keeps": draw.choice([None, "first", "last"])}
        if pools != "padded" and draw.random() < 0.5:
            rules |= {"weighted_by": f"weights{index}", "softmax_weights": draw.random() < 0.5}
        return MultiIdFeature(**ids(f"list{index}", "a"), max_length=draw.randint(1, 8), **rules)

    lists = [
        pooled(index, pooling, pools)
        for index, (pooling, pools) in enumerate(
            zip(["sum", "mean", "max"], draw.sample(["sent", "nonzero", "padded"], 3), strict=True)
        )
    ]
    lists += [WeightsFeature(name=each.weighted_by, max_length=each.max_length) for each in lists if each.weighted_by]
    inputs = [IdFeature(**ids(name, name)) for name in "ab"] + lists + [DenseFeature(name="dense", width=2)]
    rules = [HISTORY_RULES[3 if by_position else (seed + index) % 5] for index in range(1 + seed % 2)]
    histories = tuple(history(f"history{index}", each) for index, each in enumerate(rules))
    additive = seed % 3 == 0
    attention = tuple(
        Attention(name=f"unit{index}", history=each.name, query=("b",) if additive else ("a", "b"), softmax=softmax)
        for index, (each, softmax) in enumerate(zip(histories, draw.sample([False, True], 2), strict=False))
    )
    draw.shuffle(inputs)

    def hidden():
        return [draw.randint(1, 50) for _ in range(draw.randint(1, 3))]

    features = Features(tables=tables, inputs=tuple(inputs), histories=histories, attention=attention)
    head = MlpConfig(hidden(), ACTIVATIONS["dice"] if by_position else activation, draw.choice([None, 1e-5]))
    return randomized(
        untrained(features, MlpConfig(hidden(), activation, draw.choice([None, 1e-3])), head, additive), seed
    )


@st.composite
def requests(draw, features):
    count, rng = draw(st.integers(1, 70)), random.Random(draw(st.integers()))

    def ids(length):
        return [rng.choice([0, 0, -1, None, *range(ROWS + 1)]) for _ in range(length)]

    def value(feature):
        if feature.kind == "dense":
            return [rng.gauss(0, 1) for _ in range(feature.width)]
        return ids(1)[0] if feature.kind == "id" else ids(rng.randint(0, feature.max_length + 2 * bool(feature.keeps)))

    request = {"user": {}, "history": {}, "candidates": {"unused": [0] * count}}
    for feature in (each for each in features.inputs if each.kind != "weights"):
        if rng.random() < 0.3:
            request["user"][feature.name] = value(feature)
        else:
            request["candidates"][feature.name] = [value(feature) for _ in range(count)]
        if name := getattr(feature, "weighted_by", None):
            lists = request["candidates"].get(feature.name) or [request["user"][feature.name]] * count
            request["candidates"][name] = [[rng.gauss(0, 1) for _ in each] for each in lists]
    for history in features.histories:
        length = draw(st.integers(0, history.max_length + 3))
        request["history"] |= {feature.name: ids(length) for feature in history.features}
        if length > 2:  # So that it doesn't look padded
            request["history"][history.features[0].name][1] = request["history"][history.features[0].name][-2] = 1
        elif length == 2:
            request["history"][history.features[0].name][rng.randrange(2)] = 1
    return request


@pytest.mark.parametrize("seed", range(len(ACTIVATIONS) + 1))
def test_all_three_agree_and_neighbours_change_nothing(tmp_path, seed):
    torch_model = random_model(seed)
    words = {word: word for word in range(ROWS - 2)}
    onnx = tmp_path / "whole.onnx" if seed in (0, 3) else None  # The export compares it with the bundle.
    exported = Exported(
        torch_model, write_bundle(torch_model, tmp_path / "bundle", "", (), {"words": words}, onnx=onnx)
    )
    models = [on_cpu(exported.bundle, attention) for attention in ("fused", "onnx")]
    assert set(models[0].engine.paths.values()) == {"fused" if seed < len(ACTIVATIONS) else "onnx"}

    @settings(max_examples=15)
    @given(st.lists(requests(torch_model.features), min_size=1, max_size=3))
    def check(batch):
        for model in models:
            bodies = [json.dumps(request).encode() for request in batch]
            for request, body in zip(batch, bodies, strict=True):
                assert_close(model.predict(body)["scores"], exported.torch_scores(request))
            assert_weights_give_the_interest(exported.bundle, model, batch[0])
            jobs = [job for body in bodies for job in jobs_of(model, body)]
            alone = np.concatenate([model.engine.run([job]) for job in jobs])
            assert_close(model.engine.run(jobs), alone, tolerance=1e-6)

    check()
