"""A model with its own graph, written by hand around the shop's attention unit, and its scores by numpy."""

from typing import NamedTuple

import numpy as np
import onnx
import torch

from dinserve.bundle.features import (
    DenseFeature,
    Features,
    FusedUnit,
    History,
    IdFeature,
    MultiIdFeature,
    OwnGraph,
    Table,
)
from dinserve.bundle.layout import Layout
from dinserve.bundle.reader import Bundle
from dinserve.bundle.writer import BundleWriter
from dinserve.engines.probes import probes_to_bytes
from dinserve.rows.row_source import Source
from dinserve.rows.tables import special_rows
from dinserve.scoring.model import Preparer
from tests.models import jobs_of

LENGTH, KEY = 6, 20
FEED = Features(
    tables={"user": Table(rows=50, width=3), "item": Table(rows=500, width=KEY), "tag": Table(rows=30, width=2)},
    inputs=(
        IdFeature(name="user_id", table="user", numbered=True),
        IdFeature(name="item_id", table="item"),
        MultiIdFeature(name="tags", table="tag", max_length=3, pooling="none", padding="left", numbered=True),
        MultiIdFeature(name="likes", table="tag", max_length=2, pooling="none"),
        DenseFeature(name="likes_count"),
        DenseFeature(name="slot", whole=True),
    ),
    histories=(
        History(
            name="clicks",
            features=(IdFeature(name="seen", table="item", numbered=True),),
            numbers=(DenseFeature(name="dwell"),),
            max_length=LENGTH,
            padding="left",
        ),
    ),
    lengths_of={"likes_count": "likes"},
    user=("user_id", "likes", "likes_count"),
    graph=OwnGraph(
        units=(
            FusedUnit(
                name="interest",
                history="clicks",
                length=LENGTH,
                entry_width=KEY,
                query=tuple(range(30, 50)),
                interest=(50, 70),
                softmax=True,
            ),
        ),
        queries=(30, 50),
        working_bytes=100_000,
        summary={"once for a request": "one product"},
    ),
)
_LAYOUT = Layout.of(FEED)
_INPUTS = f"float[n,{_LAYOUT.input_width}] inputs, float[u,{_LAYOUT.user_width}] user, int32[n] owners"


def _graph(signature, body, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 20]> graph {signature} {{ {body} }}')
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.asarray(each), name) for name, each in weights.items()
    )
    return model.SerializeToString()


def _dense(output, shape, after, of_inputs, of_user):
    body = f"""a = MatMul(inputs, of_inputs) b = MatMul(user, of_user) c = Gather(b, owners) d = Add(a, c)
        {output} = {after}(d)"""
    return _graph(f"({_INPUTS}) => (float[{shape}] {output})", body, of_inputs=of_inputs, of_user=of_user)


def _entries():
    """An entry's count is its dwell."""
    keys, dwell = _LAYOUT.user["seen"].start, _LAYOUT.user["dwell"].start
    columns = [[*range(keys + KEY * each, keys + KEY * (each + 1)), dwell + each, 0] for each in range(LENGTH)]
    positions = np.zeros((LENGTH, KEY + 2), "f")
    positions[:, -1] = range(LENGTH)
    return _graph(
        f"(float[u,{_LAYOUT.user_width}] user) => (float[u,{LENGTH},{KEY + 2}] entries0)",
        "a = Gather<axis=1>(user, columns) entries0 = Where(is_last, positions, a)",
        columns=columns,
        is_last=np.arange(KEY + 2) > KEY,
        positions=positions,
    )


class Feed(NamedTuple):
    bundle: Bundle
    unit: torch.nn.Module
    tables: dict
    weights: dict

    def _padded(self, table, ids, length, on_left, numbered):
        ids = [*[0] * (length - len(ids)), *ids] if on_left else [*ids, *[0] * (length - len(ids))]
        return [*self.tables[table][ids].ravel(), *ids * numbered]

    def scored(self, request):
        """The scores, and the attention weights of the entries that were kept."""
        count, scores, all_weights = len(request["candidates"]["item_id"]), [], []
        columns = {name: [each] * count for name, each in request["user"].items()} | request["candidates"]
        seen, dwell = (request["history"][name][-LENGTH:] for name in ("seen", "dwell"))
        for row in (dict(zip(columns, each, strict=True)) for each in zip(*columns.values(), strict=True)):
            inputs = np.zeros(_LAYOUT.input_width, "f")
            tags = self._padded("tag", row["tags"], 3, True, True)
            inputs[:30] = [*self.tables["item"][row["item_id"]], *tags, row["slot"]]
            user = np.float32([
                *self._padded("user", [row["user_id"]], 1, False, True),
                *self._padded("tag", row["likes"], 2, False, False), len(row["likes"]),
                *self._padded("item", seen, LENGTH, True, True), *[0] * (LENGTH - len(dwell)), *dwell,
            ])  # fmt: skip
            inputs[30:50] = np.tanh(inputs @ self.weights["query"] + user @ self.weights["user_query"])
            weights = np.zeros(len(seen), "f")
            if any(dwell):
                entries = np.c_[self.tables["item"][seen], dwell, range(LENGTH - len(seen), LENGTH)].astype("f")
                with torch.no_grad():
                    interest, own = self.unit(torch.tensor(inputs[None, None, 30:50]), torch.tensor(entries[None]))
                inputs[50:], weights = interest.numpy().ravel(), own.numpy().ravel()
            scores.append(1 / (1 + np.exp(-inputs @ self.weights["head"] - user @ self.weights["user_head"])))
            all_weights.append(weights)
        return np.float32(scores), np.float32(all_weights)


def feed_request(**changes):
    """Three candidates. A keyword replaces that feature's value."""
    request = {
        "user": {"user_id": 7, "likes": [3]},
        "history": {"seen": [37, 99, 4, 8], "dwell": [1.0, 0.25, 0.0, 3.5]},
        "candidates": {"item_id": [45, 22, 499], "tags": [[1, 2], [], [4, 5, 6]], "slot": [0, 1, 2]},
    }
    return {key: {name: changes.get(name, each) for name, each in part.items()} for key, part in request.items()}


def export_feed(folder, shop):
    random = np.random.default_rng(0)
    tables = {name: random.normal(0, 0.4, (each.rows, each.width)).astype("f") for name, each in FEED.tables.items()}
    shapes = {"query": (70, KEY), "head": (70,), "user_query": (141, KEY), "user_head": (141,)}
    weights = {name: random.normal(0, 0.1, shape).astype("f") for name, shape in shapes.items()}
    weights["query"][30:] = 0  # The columns that are filled later
    for name in ("user_query", "user_head"):
        weights[name][-2 * LENGTH : -LENGTH] /= 100  # Row numbers
    feed = Feed(None, shop.torch_model.units["interest"], tables, weights)
    with BundleWriter(folder) as writer:
        for name, table in tables.items():
            writer.add(f"table/{name}", table)
            writer.add(f"special_rows/{name}", special_rows(FEED.tables[name], table))
        for role in ("attention/interest", "folded/interest"):
            writer.add(role, shop.bundle.read(role))
        writer.add("queries", _dense("queries", f"n,{KEY}", "Tanh", weights["query"], weights["user_query"]))
        writer.add("head", _dense("logits", "n", "Identity", weights["head"], weights["user_head"]))
        writer.add("entries", _entries())
        unproven = writer.seal(FEED, "a feed", None)
        jobs = jobs_of(Preparer(unproven, Source(unproven)), feed_request())
        writer.add("probes", probes_to_bytes(jobs, feed.scored(feed_request())[0]))
        writer.seal(FEED, "a feed", None)
        return feed._replace(bundle=writer.commit())
