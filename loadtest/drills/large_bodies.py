"""A model with every kind of feature, and the bodies that take a server longest to read, to look up or to answer."""

import struct
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import orjson
import torch

from dinexport.export.writing import write_bundle
from dinexport.nn.layers import AttentionUnit, Head, MlpConfig
from dinexport.nn.model import Din
from dinexport.tables.items import Items
from dinserve.bundle.features import Catalogue, Features
from dinserve.bundle.reader import Bundle

_ITEMS, _HISTORY, _TAGS, _VECTOR, _WORDS = 20_000, 80, 400, 300, 1000
_ATTRIBUTES = ("cate_id", "brand", "site", "tags", "vector")
_INFER, _SERVING = "/v2/models/din/infer", "/v1/models/din:predict"
_WORD = {"kind": "vocabulary", "name": "words"}
_CLICKS = [
    {"name": "hist_item_id", "table": "item", "attribute": "item_id"},
    {"name": "hist_brand", "table": "word", "coding": _WORD, "attribute": "brand"},
]
_FEATURES = {
    "tables": {name: {"rows": rows, "width": 4} for name, rows in (("item", _ITEMS), ("word", _WORDS + 1))},
    "inputs": [
        {"kind": "id", "name": "item_id", "table": "item"},
        {"kind": "id", "name": "cate_id", "table": "word"},
        {"kind": "id", "name": "brand", "table": "word", "coding": _WORD},
        {"kind": "id", "name": "site", "table": "word", "coding": {"kind": "hash"}},
        {"kind": "multi_id", "name": "tags", "table": "word", "coding": _WORD, "max_length": _TAGS, "keeps": "last"},
        {"kind": "dense", "name": "vector", "width": _VECTOR},
        {"kind": "map", "name": "clicks"},
        {"kind": "dense", "name": "clicked"},
    ],
    "histories": [{"name": "history", "features": _CLICKS, "max_length": _HISTORY}],
    "attention": [{"name": "interest", "history": "history", "query": ["item_id", "brand"]}],
    "hits": {"clicked": {"map": "clicks", "key": "cate_id"}},
    "seen": {"maps": {"clicks": {"characters": "0123456789", "highest_count": 5}}, "ranges": {"vector": [[0, 1]]}},
}


def export_every_kind(out: Path) -> Bundle:
    """Its catalogue has the first 2,000 items."""
    torch.manual_seed(0)
    features, mlp = Features.model_validate(_FEATURES), MlpConfig([8], lambda _: torch.nn.ReLU())
    tables = {name: torch.randn(table.rows, table.width) / 4 for name, table in features.tables.items()}
    unit = AttentionUnit(*features.attention_widths(features.attention[0]), mlp.layers, False, False, False)
    model = Din(features, tables, {"interest": unit}, Head(mlp.layers(features.input_width)))
    entries: dict[int | str, list[Any]] = {
        item: [item % 50, item % _WORDS, f"site {item}", [(item + n) % _WORDS for n in range(100)], [0.5] * _VECTOR]
        for item in range(2000)
    }
    items = Items(Catalogue(key="item_id", attributes=_ATTRIBUTES), entries)
    return write_bundle(model, out, "a drill", (), {"words": {word: word + 1 for word in range(_WORDS)}}, items)


class Case(NamedTuple):
    name: str
    path: str
    body: bytes
    status: int = 200
    headers: Mapping[str, int] = {}


def _request(count: int, more: dict[str, Any] | None = None, **columns: Any) -> dict[str, Any]:
    shared: dict[str, Any] = {"cate_id": 1, "brand": 1, "site": 1, "vector": [0] * _VECTOR, "tags": [1], "clicks": {}}
    user = {name: each for name, each in shared.items() if name not in columns} | (more or {})
    candidates = {"item_id": [each % 2000 for each in range(count)]} | columns
    return {"user": user, "history": {"hist_item_id": [3, 4]}, "candidates": candidates}


def _json(value: Any) -> bytes:
    return orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY)


def _rows(columns: Mapping[str, Any]) -> list[dict[str, Any]]:
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _native(share: float) -> Iterator[Case]:
    def case(name: str, request: Any, status: int = 200, path: str = "/predict") -> Case:
        return Case(name, path, _json(request), status)

    def some(count: int) -> int:
        return round(count * share)

    count, random = some(10_000), np.random.default_rng(0)
    for digits, ids, status in ((4000, some(2000), 422), (100, count, 200)):
        column = [orjson.Fragment(f"{10**5 + each}".ljust(digits, "7")) for each in range(ids)]
        yield case(f"integer ids of {digits} digits", _request(ids, brand=column), status)
    yield case("long text ids", _request(some(8000), site=[f"{each:01000}" for each in range(some(8000))]))
    yield case("long unknown ids", _request(some(8000), brand=[f"{each:é>500}" for each in range(some(8000))]))
    yield case(
        "a flood of ignored keys", _request(1, dict.fromkeys(map(hex, range(max(some(700_000), 20_000))), 0)), 422
    )
    strays = [{"item_id": 1} | {f"{row}.{n}": 0 for n in range(60)} for row in range(count)]
    yield case("other ignored keys in each row", _request(0) | {"candidates": strays}, 422)
    accented = [{"item_id": 1} | {f"é{n}": 0.5 for n in range(60)} for _ in range(count)]
    escaped = _json(_request(0) | {"candidates": accented[: some(8000)]}).replace("é".encode(), b"\\u00e9")
    yield Case("rows with escapes in their keys", "/predict", escaped)
    yield case("ignored numbers", _request(1, {"other": np.full(some(2_000_000), 0.5)}))
    yield case("ignored objects", _request(1, {"other": [{"a": 300, "b": "text"}] * some(290_000)}))
    yield case("too many lists", _request(1, {"other": [[]] * max(some(2_500_000), 300_000)}), 422)
    yield case("one long text", _request(1, {"other": "\n" * some(4_000_000), '"': 0}))
    yield Case("white space", "/predict", _json(_request(1)).ljust(some(2**23)))
    yield case("too many candidates", _request(0, item_id=np.zeros(some(4_000_000), int)), 422)
    yield case("multi-valued ids", _request(count, tags=random.integers(1, 10, (count, _TAGS))))
    yield case("lists to cut", _request(some(200), tags=random.integers(300, 999, (some(200), 10_000))))
    yield case("unknown ids in lists", _request(count, tags=10**6 + np.arange(count * 100).reshape(count, -1)))
    yield case("nulls in lists", _request(count, tags=[[None] * 150] * count))
    vectors = _request(count, vector=random.integers(0, 4, (count, _VECTOR)))
    yield case("wide numbers", vectors)
    yield case("wide numbers in rows", vectors | {"candidates": _rows(vectors["candidates"])})
    yield Case("a fault at the end", "/predict", _json(vectors)[:-1], 422)
    yield Case("a wrong value at the end", "/predict", _json(vectors)[:-5] + b"true]]}}", 422)
    yield case("a large map", _request(count, {"clicks": dict.fromkeys(map(hex, range(some(100_000))), 20)}))
    maps = [{f"{row}.{n}": 20 for n in range(60)} for row in range(count)]
    yield case("a map for each candidate", _request(count, clicks=maps))
    yield case("all from the catalogue", _request(count) | {"user": {"clicks": {}}})
    yield case("one attribute from the catalogue", _request(count, {"site": None}))
    history = {"hist_item_id": list(range(1, 100))}
    yield case("a million weights", _request(count) | {"history": history}, path="/explain")


def _binary(name: str, tensors: Mapping[str, Any]) -> Case:
    inputs, contents = [], []
    for key, values in tensors.items():
        if (datatype := _datatype(values)) == "BYTES":
            contents.append(b"".join(struct.pack("<I", len(each)) + each.encode() for each in values.flat))
        else:
            contents.append(values.tobytes())
        sizes = {"binary_data_size": len(contents[-1])}
        inputs.append({"name": key, "datatype": datatype, "shape": values.shape, "parameters": sizes})
    text = _json({"inputs": inputs})
    return Case(name, _INFER, b"".join([text, *contents]), headers={"Inference-Header-Content-Length": len(text)})


def _datatype(values: Any) -> str:
    return {"i": "INT64", "f": "FP32", "U": "BYTES"}[values.dtype.kind]


def _padded(share: float) -> Iterator[Case]:
    random = np.random.default_rng(0)

    def rows(count: int, distinct: bool = False, **more: Any) -> dict[str, Any]:
        count = max(round(count * share), 1)
        history = random.integers(1, 2000, (count if distinct else 1, _HISTORY)).repeat(1 if distinct else count, 0)
        return {
            "item_id": np.arange(count) % 2000,
            "clicks": np.full(count, "{}"),
            "hist_item_id": history,
            "hist_item_id_length": np.full(count, _HISTORY),
        } | {name: make(count) for name, make in more.items()}

    large_map = _json(dict.fromkeys(map(hex, range(round(100_000 * share))), 1)).decode()
    kinds = {
        "distinct histories": rows(10_000, distinct=True),
        "one history": rows(10_000),
        "lists of text": rows(
            2500,
            tags=lambda n: random.integers(10, 99, (n, _TAGS)).astype(str),
            tags_length=lambda n: np.full(n, _TAGS),
        ),
        "wide numbers": rows(4000, vector=lambda n: random.integers(0, 9, (n, _VECTOR)).astype(np.float32) / 2),
        "large maps": rows(5, clicks=lambda n: np.array([large_map + " " * each for each in range(n)])),
    }
    for kind, tensors in kinds.items():
        lists = {name: each.tolist() for name, each in tensors.items()}
        yield Case(f"{kind}, as inputs", _SERVING, _json({"inputs": lists}))
        yield Case(f"{kind}, as instances", _SERVING, _json({"instances": _rows(lists)}))
        inputs = [
            {"name": name, "datatype": _datatype(each), "shape": each.shape, "data": each.ravel().tolist()}
            for name, each in tensors.items()
        ]
        yield Case(f"{kind}, as JSON tensors", _INFER, _json({"inputs": inputs}))
        yield _binary(f"{kind}, as binary tensors", tensors)
    yield Case("one long row", _SERVING, _json({"inputs": {"item_id": np.full((1, round(2e6 * share)), 300)}}), 400)
    strays = [{f"{row}.{n}": 0 for n in range(60)} for row in range(round(10_000 * share))]
    yield Case("other keys in each instance", _SERVING, _json({"instances": strays}), 400)
    tensor = {"name": "other", "datatype": "INT64", "shape": [1] * 8, "parameters": {}, "data": [1]}
    yield Case("many tensors", _INFER, _json({"inputs": [tensor] * 4096, "outputs": [{"name": "scores"}] * 4096}), 400)


def cases(share: float = 1) -> Iterator[Case]:
    """At a `share` of 1 they are close to the server's default limits."""
    yield from _native(share)
    yield from _padded(share)
