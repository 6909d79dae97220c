"""A trained model as a bundle, which takes the same requests whatever the model."""

import copy
import json
import math
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dinexport.export.checks import Expected, probe_requests
from dinexport.export.writing import Contents, Original, with_catalogue, write_bundle, write_contents
from dinexport.graph.lifting import lift
from dinexport.graph.rewriting import rewrite
from dinexport.nn.layers import Head
from dinexport.nn.model import Batch, Din
from dinexport.tables.items import Items
from dinexport.tracing.ranker import Rows
from dinexport.tracing.running import Runner
from dinexport.tracing.torch_graph import traced_graph
from dinexport.training.data.dataset import Dataset
from dinexport.training.models.form import Attending, Entries, Model
from dinserve.bundle.features import DenseFeature, Features, History, Output, OwnGraph
from dinserve.bundle.layout import Layout
from dinserve.bundle.reader import Bundle

_OUR_FAULT = "This is a fault in dinserve."
_EXAMPLE_ROWS = 7


def write_trained(
    model: Model,
    dataset: Dataset,
    out: Path,
    description: str,
    requests: Mapping[int, Mapping[str, Any]],
    items: Items | None,
    **options: Any,
) -> Bundle:
    """The server must get the model's scores of some rows from their raw `requests`, by its own reading of them.

    The model is moved to the CPU. The `options` are those of `write_contents`.
    """
    scores = _scores(model.cpu().eval(), dataset.batch(np.array(list(requests)), torch.device("cpu")))
    expected = [
        Expected("a test row", json.dumps(request).encode(), own[None].double().numpy())
        for request, own in zip(requests.values(), scores, strict=True)
    ]
    originals = [Original("the trainer's scores of raw test rows", expected, _OUR_FAULT, may_prove_nothing=True)]
    names, user, vocabularies = model.labels.output_names, dataset.user_features(), dataset.coded.vocabularies
    outputs = tuple(Output(name=name) for name in names if len(names) > 1)
    features = Features(**model.features.model_dump() | {"outputs": outputs})
    if isinstance(model, Attending):
        served = Din(features, model.tables, model.units, _served_head(model), model.encoders)
        return write_bundle(served, out, description, originals, vocabularies, items, user=user, **options)
    contents = _own_graph(model, with_catalogue(_for_own_graph(model, features, user), items))
    return write_contents(contents, out, description, originals, vocabularies, items, **options)


@torch.no_grad()
def _scores(model: Model, batch: Batch) -> Tensor:
    """[rows, outputs], or [rows] if there is one."""
    return model.labels.outputs(model.towers(batch)).sigmoid().squeeze(1)


class _SeveralOutputs(nn.Module):
    def __init__(self, model: Attending) -> None:
        super().__init__()
        self.towers, self.labels = model.head, model.labels

    def forward(self, inputs: Tensor) -> Tensor:
        return self.labels.outputs(self.towers(inputs))


def _served_head(model: Attending) -> nn.Module:
    if not isinstance(model.head, Head):
        return _SeveralOutputs(model)
    head = Head(copy.deepcopy(model.head.layers))
    head.norm = model.head.norm
    head.layers[-1].linear.bias.data += math.log(model.labels.negative_rate)
    return head


def _length_name(history: History) -> str:
    return f"{history.features[0].name}_length"


def _for_own_graph(model: Model, features: Features, user: Collection[str]) -> Features:
    """The graph does its own attention, and so is given each history's length."""
    lengths = {_length_name(each): each.features[0].name for each in features.histories}
    lengths_of = features.lengths_of | lengths
    inputs = [
        each.model_copy(update={"numbered": True}) if each in model.numbered else each for each in features.inputs
    ]
    inputs += [DenseFeature(name=name) for name in lengths]
    queried = {name for unit in features.attention for name in unit.query}
    shared = [name for name in user if name not in queried]
    tells_apart = any(features.width(each) and each.name not in shared for each in features.inputs)
    changes = {
        "inputs": inputs,
        "histories": [each.model_copy(update={"length_name": _length_name(each)}) for each in features.histories],
        "attention": (),
        "lengths_of": lengths_of,
        "user": tuple(dict.fromkeys([*(shared if tells_apart else ()), *lengths_of])),
        "graph": OwnGraph(),
    }
    return Features(**features.model_dump() | changes)


def _example(model: Model, features: Features) -> Rows:
    """Made-up columns of a job's rows, by what stands there."""
    layout, random = Layout.of(features), np.random.default_rng(0)
    example = {
        name: random.normal(scale=0.3, size=(_EXAMPLE_ROWS, span.stop - span.start)).astype(np.float32)
        for name, span in (layout.candidate | layout.user).items()
        if span.stop > span.start
    }
    for each in model.numbered:
        example[each.name][:, -1] = random.integers(features.tables[each.table].rows, size=_EXAMPLE_ROWS)
    for history in features.histories:
        example[_length_name(history)][:, 0] = np.linspace(history.max_length, 1, _EXAMPLE_ROWS).round()
        if history.times and (sessions := history.times.sessions):
            example[sessions.name] = (example[sessions.name] > 0).astype(np.float32)
    return example


def _outputs_from_columns(model: Model, columns: dict[str, Tensor]) -> tuple[Tensor, ...]:
    """The server has looked the ids up, so that no feature's table enters the graph."""
    vectors = {
        each.name: columns[each.name][:, :width]
        for each in model.features.inputs
        if (width := model.features.width(each))
    }
    histories = {
        history.name: Entries(
            torch.cat(
                [torch.unflatten(columns[each.name], 1, (history.max_length, -1)) for each in history.features], 2
            ),
            torch.arange(history.max_length) < columns[_length_name(history)],
            *(columns[name] for name in (history.times.input_names if history.times else [])),
        )
        for history in model.features.histories
    }
    rows = {each.name: columns[each.name][:, -1] for each in model.numbered}
    return model.labels.outputs(model.logits(model.inputs_of(vectors, rows, histories))).unbind(1)


def _own_graph(model: Model, features: Features) -> Contents:
    example = _example(model, features)
    runner = Runner(model, _outputs_from_columns, example, casts=False)
    traced, _ = traced_graph(runner, example, list(model.labels.output_names), {})
    graph, files = rewrite(lift(traced, example), features, logits=True)
    features = Features(**features.model_dump() | {"graph": graph})
    tables = {name: model.tables[name].detach().contiguous().numpy() for name in features.tables}
    return Contents(
        features,
        tables,
        files,
        "the torch model",
        lambda batch, _: _scores(model, batch),
        _OUR_FAULT,
        probe_requests(features),
    )
