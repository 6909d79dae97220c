"""A request as the padded rows that a framework scores."""

from typing import Any

import torch

from dinexport.nn.model import Batch
from dinserve.bundle.features import DenseFeature, Features, IdFeature, MultiIdFeature
from dinserve.bundle.padding import Padding
from dinserve.request.parsing import Request
from dinserve.rows.tables import Tables
from dinserve.rows.vocabulary import Id
from dinserve.scoring.dense import dense_values, sent_time_inputs
from dinserve.scoring.derived_inputs import derive
from dinserve.scoring.reply_notes import Notes


def padded(lists: list[list[Any]], max_length: int, side: Padding = "right") -> list[list[Any]]:
    if side == "left":
        return [[0] * (max_length - len(each)) + each for each in lists]
    return [each + [0] * (max_length - len(each)) for each in lists]


def padded_batch(features: Features, tables: Tables, request: Request) -> Batch:
    batch = Batch({}, {})
    derive(features, request)

    def add_padded(
        name: str, lists: list[list[Any]], max_length: int, dtype: torch.dtype, side: Padding = "right"
    ) -> None:
        rows = torch.tensor(padded(lists, max_length, features.padding_of.get(name, side)), dtype=dtype)
        batch.values[name] = rows.expand(request.count, -1)

    def add_lists(feature: IdFeature, lists: list[list[Id]], max_length: int) -> None:
        numbers = [tables.look_up(feature, ids).numbers.tolist() for ids in lists]
        add_padded(feature.name, numbers, max_length, torch.int64)
        batch.lengths[feature.name] = torch.tensor([len(ids) for ids in lists]).expand(request.count)

    for feature in features.inputs:
        column = request.columns[feature.name]
        if isinstance(feature, DenseFeature):
            numbers = dense_values(feature, column, Notes(features, request))
            batch.values[feature.name] = torch.from_numpy(numbers).expand(request.count, -1)
        elif feature.kind == "weights":
            add_padded(feature.name, column, feature.max_length, torch.float32)
        elif isinstance(feature, MultiIdFeature):
            add_lists(feature, column, feature.max_length)
        elif isinstance(feature, IdFeature):
            batch.values[feature.name] = torch.tensor(tables.look_up(feature, column).numbers).expand(request.count)
    for history in features.histories:
        for each in history.features:
            add_lists(each, [request.columns[each.name]], history.max_length)
        for numeric in history.numbers:
            entries = dense_values(numeric, request.columns[numeric.name], Notes(features, request))
            add_padded(numeric.name, [entries[:, 0].tolist()], history.max_length, torch.float32)
        if history.times:
            for name, values in sent_time_inputs(history.times, request).items():
                add_padded(name, [values.tolist()], history.max_length, torch.float32, history.padding)
    return batch
