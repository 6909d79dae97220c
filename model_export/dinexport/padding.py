"""A request as the padded rows that a framework scores."""

from typing import Any

import numpy as np
import torch
from torch.nn.functional import pad

from dinexport.model import Batch
from dinserve.dense import ages, dense_values
from dinserve.deriving import derive
from dinserve.features import DenseFeature, Features, IdFeature, MultiIdFeature
from dinserve.notes import Notes
from dinserve.request import Request
from dinserve.tables import Tables
from dinserve.vocabulary import Id


def padded(lists: list[list[Any]], max_length: int) -> list[list[Any]]:
    return [each + [0] * (max_length - len(each)) for each in lists]


def padded_batch(features: Features, tables: Tables, request: Request) -> Batch:
    batch = Batch({}, {})
    derive(features, request)

    def add_lists(feature: IdFeature, lists: list[list[Id]], max_length: int) -> None:
        rows = np.zeros((len(lists), max_length), np.int64)
        for row, ids in zip(rows, lists, strict=True):
            row[: len(ids)] = tables.look_up(feature, ids).numbers
        batch.values[feature.name] = torch.from_numpy(rows).expand(request.count, -1)
        batch.lengths[feature.name] = torch.tensor([len(ids) for ids in lists]).expand(request.count)

    for feature in features.inputs:
        column = request.columns[feature.name]
        if isinstance(feature, DenseFeature):
            numbers = dense_values(feature, column, Notes(features, request))
            batch.values[feature.name] = torch.from_numpy(numbers).expand(request.count, -1)
        elif feature.kind == "weights":
            weights = torch.tensor(padded(column, feature.max_length), dtype=torch.float32)
            batch.values[feature.name] = weights.expand(request.count, -1)
        elif isinstance(feature, MultiIdFeature):
            add_lists(feature, column, feature.max_length)
        elif isinstance(feature, IdFeature):
            batch.values[feature.name] = torch.tensor(tables.look_up(feature, column).numbers).expand(request.count)
    for history in features.histories:
        for each in history.features:
            add_lists(each, [request.columns[each.name]], history.max_length)
        if history.times:
            known = torch.from_numpy(ages(history.times, request, Notes(features, request)))[:, 0]
            batch.values[history.times.name] = pad(known, (0, history.max_length - len(known))).expand(
                request.count, -1
            )
    return batch
