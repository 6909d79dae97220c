"""Our DIN. Like the frameworks it takes one padded row for each candidate, which the server never builds."""

from collections.abc import Mapping
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from dinexport.layers import AttentionUnit, Head, MlpConfig
from dinserve.features import Feature, Features, History, IdFeature, MultiIdFeature

_LOWEST = torch.finfo(torch.float32).min


class Batch(NamedTuple):
    values: dict[str, Tensor]
    """By feature: scaled numbers [rows, width], weights [rows, max_length], or row numbers, [rows] or padded to
    [rows, max_length]. Row -1 is zeros."""
    lengths: dict[str, Tensor]
    """By list feature: [rows]."""


class Din(nn.Module):
    def __init__(
        self, features: Features, tables: Mapping[str, Tensor], units: Mapping[str, AttentionUnit], head: Head
    ) -> None:
        """`tables` are used without a copy."""
        super().__init__()
        self.features = features
        self.tables = {name: nn.Parameter(table) for name, table in tables.items()}
        self.units = dict(units)
        self.head = head
        # In lists, because torch refuses many names that are fine for a feature: "items", "user.id".
        self._tables = nn.ParameterList(self.tables.values())
        self._units = nn.ModuleList(self.units.values())

    @classmethod
    def untrained(cls, features: Features, attention: MlpConfig, head: MlpConfig, additive: bool = False) -> Self:
        tables = {name: torch.randn(table.rows, table.width) * 0.05 for name, table in features.tables.items()}
        units = {
            unit.name: AttentionUnit(*features.attention_widths(unit), attention.layers, unit.softmax, additive)
            for unit in features.attention
        }
        return cls(features, tables, units, Head(head.layers(features.input_width)))

    def forward(self, batch: Batch) -> Tensor:
        """The logits."""
        inputs = {each.name: self._input(each, batch) for each in self.features.inputs if each.kind != "weights"}
        interests = []
        for unit in self.features.attention:
            query = torch.cat([inputs[name] for name in unit.query], dim=1)
            interest, _ = self.units[unit.name](query[:, None], self._entries(self.features.history_of(unit), batch))
            interests.append(interest[:, 0])
        logits: Tensor = self.head(torch.cat([*inputs.values(), *interests], dim=1))
        return logits

    def _embed(self, feature: IdFeature, batch: Batch) -> Tensor:
        rows = batch.values[feature.name]
        return nn.functional.embedding(rows.clamp(min=0), self.tables[feature.table]) * (rows >= 0)[..., None]

    def _input(self, feature: Feature, batch: Batch) -> Tensor:
        if not isinstance(feature, IdFeature):
            return batch.values[feature.name]
        vectors = self._embed(feature, batch)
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

    def _entries(self, history: History, batch: Batch) -> Tensor:
        first = history.features[0].name
        attended = _before(batch.lengths[history.length_from or first], batch.values[first])
        if history.attends == "padded" and not history.length_from:
            attended = torch.ones_like(attended)
        for name in history.masked_by:
            attended = attended & (batch.values[name] != 0)
        keys = torch.cat([self._embed(feature, batch) for feature in history.features], dim=2)
        positions = torch.arange(keys.shape[1], device=keys.device).expand_as(attended)
        return torch.cat([keys, torch.stack([attended.to(keys), positions.to(keys)], dim=2)], dim=2)


def _before(lengths: Tensor, padded: Tensor) -> Tensor:
    return torch.arange(padded.shape[1], device=padded.device) < lengths[:, None]
