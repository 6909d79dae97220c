"""Our DIN. Like the frameworks it takes one padded row for each candidate, which the server never builds."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from dinexport.nn.layers import AttentionUnit
from dinexport.nn.sequence_encoders import SequenceEncoder
from dinserve.bundle.features import Feature, Features, History, IdFeature, MultiIdFeature

_LOWEST = torch.finfo(torch.float32).min


class Batch(NamedTuple):
    values: dict[str, Tensor]
    """By feature: scaled numbers [rows, width], weights or scaled ages [rows, max_length], or row numbers, [rows] or
    padded to [rows, max_length] on the feature's side. Row -1 is zeros."""
    lengths: dict[str, Tensor]
    """By list feature: [rows]."""


class Embedded(nn.Module):
    """A model's tables, and its look-ups in them."""

    def __init__(self, features: Features, tables: Mapping[str, Tensor]) -> None:
        """`tables` are used without a copy."""
        super().__init__()
        self.features = features
        self.tables = {name: nn.Parameter(table) for name, table in tables.items()}
        self.looked_up: dict[str, list[tuple[Tensor, Tensor]]] = defaultdict(list)
        """In training, each table's row numbers and vectors. These get the gradients, so that updates are sparse."""
        # In a list, because torch refuses many names that are fine for a feature: "items", "user.id".
        self._tables = nn.ParameterList(self.tables.values())

    def vectors(self, batch: Batch) -> dict[str, Tensor]:
        """[rows, width] for each input that has a width. Lists are pooled."""
        return {each.name: self._input(each, batch) for each in self.features.inputs if self.features.width(each)}

    def embed(self, table_name: str, rows: Tensor) -> Tensor:
        if self.training:  # Every id has a row then.
            table = self.tables[table_name]
            vectors = nn.functional.embedding(rows, table.detach()).requires_grad_(table.requires_grad)
            self.looked_up[table_name].append((rows, vectors))
            return vectors
        return nn.functional.embedding(rows.clamp(min=0), self.tables[table_name]) * (rows >= 0)[..., None]

    def _input(self, feature: Feature, batch: Batch) -> Tensor:
        if not isinstance(feature, IdFeature):
            return batch.values[feature.name]
        vectors = self.embed(feature.table, batch.values[feature.name])
        if not isinstance(feature, MultiIdFeature):
            return vectors
        rows = batch.values[feature.name]
        pooled = {
            "sent": _before(batch.lengths[feature.name], rows),
            "nonzero": rows != 0,
            "padded": torch.ones_like(rows, dtype=torch.bool),
        }[feature.pools][..., None]
        if feature.weighted_by:
            weights = batch.values[feature.weighted_by][..., None]
            vectors = vectors * (
                weights.masked_fill(~pooled, _LOWEST).softmax(1) if feature.softmax_weights else weights
            )
        if feature.pooling == "max":
            return torch.where(pooled.any(1), vectors.masked_fill(~pooled, -torch.inf).amax(1), 0)
        total = (vectors * pooled).sum(1)
        if feature.pooling == "mean_of_nonzero":
            pooled = pooled & (vectors.sum(2, keepdim=True) != 0)
        return total if feature.pooling == "sum" else total / pooled.sum(1).clamp(min=1)

    def ragged_keys(self, history: History, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """The attended entries' keys, and each one's row of the batch, and its place in the flattened padded lists."""
        attended = _attended(history, batch)
        places = attended.flatten().nonzero()[:, 0]
        keys = [self.embed(each.table, batch.values[each.name].take(places)) for each in history.features]
        return torch.cat(keys, dim=1), places // attended.shape[1], places


class Din(Embedded):
    def __init__(
        self,
        features: Features,
        tables: Mapping[str, Tensor],
        units: Mapping[str, AttentionUnit],
        head: nn.Module,
        encoders: Mapping[str, SequenceEncoder] | None = None,
    ) -> None:
        """`encoders` are by history, and one unit may have several names."""
        super().__init__(features, tables)
        self.units = dict(units)
        self.encoders = dict(encoders or {})
        self.head = head
        self._units = nn.ModuleList(self.units.values())
        self._encoders = nn.ModuleList(self.encoders.values())

    def forward(self, batch: Batch, ragged: bool = False) -> Tensor:
        """The logits. `ragged` spends nothing on padding, and suits models whose row 0 is zeros and never attended."""
        features, inputs, interests = self.features, self.vectors(batch), {}
        for history in features.histories:
            streams, owners = self._ragged_streams(history, batch) if ragged else (self._streams(history, batch), None)
            for unit in (each for each in features.attention if each.history == history.name):
                query, module = torch.cat([inputs[name] for name in unit.query], dim=1), self.units[unit.name]
                if owners is None:
                    interests[unit.name] = module(query[:, None], streams[unit.stream])[0][:, 0]
                else:
                    interests[unit.name] = module.over_ragged(query, streams[unit.stream], owners)
        logits: Tensor = self.head(
            torch.cat([*inputs.values(), *(interests[each.name] for each in features.attention)], dim=1)
        )
        return logits

    def _streams(self, history: History, batch: Batch) -> list[Tensor]:
        """The padded entries, or what the history's encoder makes of them."""
        attended = _attended(history, batch)
        keys = torch.cat([self.embed(each.table, batch.values[each.name]) for each in history.features], dim=2)
        positions = torch.arange(keys.shape[1], device=keys.device).expand_as(attended)
        ages = [batch.values[history.times.name]] if history.times else []
        extras = torch.stack([*ages, attended.to(keys), positions.to(keys)], dim=2)
        outputs = self.encoders[history.name](keys, attended).unbind() if history.encoder_outputs else [keys]
        return [torch.cat([each, extras], dim=2) for each in outputs]

    def _ragged_streams(self, history: History, batch: Batch) -> tuple[list[Tensor], Tensor]:
        keys, owners, places = self.ragged_keys(history, batch)
        outputs = self.encoders[history.name].over_ragged(keys, owners) if history.encoder_outputs else [keys]
        if history.times:
            ages = batch.values[history.times.name].take(places)[:, None]
            outputs = [torch.cat([each, ages], dim=1) for each in outputs]
        return outputs, owners


def _attended(history: History, batch: Batch) -> Tensor:
    first = history.features[0].name
    attended = _before(batch.lengths[history.length_from or first], batch.values[first])
    if (history.attends == "padded" or history.masked_by) and not history.length_from:
        attended = torch.ones_like(attended)
    for name in history.masked_by:
        attended = attended & (batch.values[name] != 0)
    return attended


def _before(lengths: Tensor, padded: Tensor) -> Tensor:
    return torch.arange(padded.shape[1], device=padded.device) < lengths[:, None]
