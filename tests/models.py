"""Models of our own for tests, and their torch scores."""

import json
from typing import NamedTuple

import numpy as np
import torch

from dinexport.export.writing import write_bundle
from dinexport.nn.activations import Dice
from dinexport.nn.layers import AttentionUnit, Head, MlpConfig
from dinexport.nn.model import Din
from dinexport.nn.padding import padded_batch
from dinexport.tables.items import Items
from dinserve.bundle.features import (
    Attention,
    Catalogue,
    DenseFeature,
    Features,
    Hashed,
    History,
    IdFeature,
    MultiIdFeature,
    Table,
    Vocabulary,
)
from dinserve.bundle.reader import Bundle
from dinserve.engines.cpu.engine import CpuEngine
from dinserve.json_lines import reply_to_json
from dinserve.options import Limits
from dinserve.request.parsing import RequestParser
from dinserve.rows.catalogue import storable
from dinserve.rows.tables import Tables
from dinserve.scoring.model import Model, without_waiting

BRANDS = {"acme": 1, 123: 2, "0123": 3, 2**53: 4, 2**53 + 1: 5, "商品": 6, "None": 7, 2**70: 8}

SHOP = Features(
    tables={
        "user": Table(rows=50, width=3),
        "item": Table(rows=5000, width=16),
        "category": Table(rows=20, width=4),
        "brand": Table(rows=10, width=3, unknown_row=9),
        "site": Table(rows=1000, width=2),
        "tag": Table(rows=30, width=3),
    },
    inputs=(
        IdFeature(name="user_id", table="user"),
        IdFeature(name="item_id", table="item"),
        IdFeature(name="cate_id", table="category"),
        IdFeature(name="brand", table="brand", coding=Vocabulary(name="brands", examples=("acme", 123))),
        IdFeature(name="site", table="site", coding=Hashed()),
        MultiIdFeature(name="tags", table="tag", max_length=3, pooling="max", pools="nonzero"),
        DenseFeature(name="price", fill=0.25),
        DenseFeature(name="place", width=2),
    ),
    histories=(
        History(
            name="clicks",
            features=(
                IdFeature(name="hist_item_id", table="item", attribute="item_id"),
                IdFeature(name="hist_cate_id", table="category", attribute="cate_id"),
            ),
            max_length=2000,
        ),
    ),
    attention=(Attention(name="interest", history="clicks", query=("item_id", "cate_id"), softmax=True),),
)


class Exported(NamedTuple):
    torch_model: Din
    bundle: Bundle

    def torch_scores(self, request):
        features = self.torch_model.features
        parsed = RequestParser(features, Limits())(json.dumps(request).encode())
        with torch.no_grad():
            return self.torch_model(padded_batch(features, Tables.open(self.bundle), parsed)).sigmoid().numpy()


@torch.no_grad()
def randomized(module, seed=0):
    """Values that matter in every tensor, and that keep activations near 1."""
    random = torch.Generator().manual_seed(seed)
    for name, tensor in module.state_dict().items():
        if name.endswith("running_var"):
            tensor.uniform_(0.5, 1.5, generator=random)
        elif tensor.is_floating_point():
            tensor.normal_(0, tensor.shape[1] ** -0.5 if name.endswith("linear.weight") else 0.4, generator=random)
    return module.eval()


def untrained(features, attention, head, additive=False):
    tables = {name: torch.randn(table.rows, table.width) * 0.05 for name, table in features.tables.items()}
    units = {}
    for unit in features.attention:
        widths, timed = features.attention_widths(unit), bool(features.history_of(unit).times)
        units[unit.name] = AttentionUnit(*widths, attention.layers, unit.softmax, additive, timed)
    return Din(features, tables, units, Head(head.layers(features.input_width)))


def shop_model(seed=0):
    return randomized(
        untrained(SHOP, MlpConfig([80, 40], Dice), MlpConfig([24, 12], lambda units: torch.nn.ReLU())), seed
    )


def export_shop(folder, seed=0, items=None):
    model = shop_model(seed)
    return Exported(model, write_bundle(model, folder, "a shop", (), {"brands": BRANDS}, items))


def attributes_of(item):
    """What the catalogue says of items 1 to 3999. The other rows of the item table aren't in it."""
    return {"cate_id": item % 20, "brand": list(BRANDS)[item % 8], "tags": [item % 29 + 1, 3], "price": item / 4000}


def shop_items(as_of_update=0):
    catalogue = Catalogue(key="item_id", attributes=tuple(attributes_of(1)), as_of_update=as_of_update)
    return Items(catalogue, {item: storable(list(attributes_of(item).values())) for item in range(1, 4000)})


def by_ids(items, history=(37, 99)):
    """A request that leaves all it can to the catalogue."""
    return shop_request() | {"history": {"hist_item_id": list(history)}, "candidates": {"item_id": list(items)}}


def spelt_out(items, history=(37, 99), **changes):
    """The same as `by_ids`, with the catalogue's values in the request."""
    columns = {name: [attributes_of(item)[name] for item in items] for name in attributes_of(1)}
    categories = [attributes_of(item)["cate_id"] for item in history]
    return shop_request(
        **{"item_id": list(items), "hist_item_id": list(history), "hist_cate_id": categories} | columns | changes
    )


def shop_request(**changes):
    """Three candidates. A keyword replaces that feature's value, or removes it if it is `...`."""
    request = {
        "user": {"user_id": 7, "site": "news", "place": [0.5, -1.0]},
        "history": {"hist_item_id": [37, 99, 4], "hist_cate_id": [4, 18, 2]},
        "candidates": {
            "item_id": [45, 22, 4999],
            "cate_id": [2, 13, 2],
            "brand": ["acme", 123, "商品"],
            "tags": [[1, 2], [3], [4, 5, 6]],
            "price": [0.05, 1.4, 0.3],
        },
    }
    for name, value in changes.items():
        (section,) = (each for each in request.values() if name in each)
        section[name] = value
        if value is ...:
            del section[name]
    return request


def on_cpu(bundle, attention):
    return Model(bundle, CpuEngine(bundle.network(), attention))


def jobs_of(model, body):
    return without_waiting(model.prepare(model.parse(body)))[0].jobs


def unpadded(padded_rows, tensors):
    """Each request's rows and body."""

    async def collect():
        groups = await padded_rows.groups(checked := padded_rows.checked(tensors))
        groups = [groups] if isinstance(groups, slice) else groups
        return [(rows, (await padded_rows.unpadded(checked, rows)).body) for rows in groups]

    return without_waiting(collect())


def as_rows(request):
    columns = request["candidates"]
    return request | {
        "candidates": [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    }


def assert_close(scores, expected, tolerance=1e-5):
    np.testing.assert_allclose(scores, expected, rtol=0, atol=tolerance, strict=False)
    assert len(scores) == len(expected)


def explanation(model, parsed, assembled):
    """By unit, with arrays for the lists of /explain's reply. The jobs must have been encoded."""
    results = model.explainer.step(parsed).run(assembled.jobs)
    units = json.loads(reply_to_json(model.explainer.joined(assembled, results)))
    return {name: {key: np.float32(unit[key]) for key in ("weights", "padding")} for name, unit in units.items()}


def assert_weights_give_the_interest(bundle, model, request):
    """The keys are looked up here, by the ids as sent. Only an encoder's outputs are taken from the engine."""
    features, tables, parsed = model.features, Tables.open(bundle), model.parse(json.dumps(request).encode())
    assembled, _ = without_waiting(model.prepare(parsed))
    assembled.jobs = [model.engine.encode(job) for job in assembled.jobs]
    explained = explanation(model, parsed, assembled)
    jobs = [model.engine.with_rows(job) for job in assembled.jobs]
    engine = CpuEngine(bundle.network()) if model.engine.holds_rows_of else model.engine
    for job in jobs:
        engine.run([job])
    inputs = np.concatenate([job.inputs for job in jobs])
    inputs = inputs if assembled.order is None else inputs[assembled.order.argsort()]
    for unit, described in zip(features.attention, model.engine.network.units, strict=True):
        history, own = features.history_of(unit), explained[unit.name]
        keys = np.hstack([tables.look_up(each, request["history"][each.name]).vectors for each in history.features])
        if history.encoder_outputs:
            encoded = jobs[0].histories[described.history]
            order = (parsed.orders or {}).get(history.name, range(len(keys)))
            keys[order[len(keys) - len(encoded) :]] = encoded[:, : keys.shape[1]]
        padding = np.concatenate([tables.special[each.table][0] for each in history.features])
        interest = own["weights"] @ keys + own["padding"][:, None] * padding
        np.testing.assert_allclose(interest, inputs[:, features.columns[unit.name]], atol=1e-5, rtol=1e-5)
