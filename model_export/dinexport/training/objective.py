"""The config's model at its first weights, and what training minimises."""

import logging

import numpy as np
import torch
from torch import Tensor, nn

from dinexport.nn.activations import BatchNorm
from dinexport.nn.layers import Head
from dinexport.nn.model import Batch
from dinexport.training.config import Config
from dinexport.training.data.blank_labels import click_weights
from dinexport.training.data.dataset import Dataset
from dinexport.training.models import MODELS
from dinexport.training.models.form import Model, Plan
from dinexport.training.models.multi_task import Labels, MixtureOfExperts, OneTower, Towers
from dinserve.bundle.features import IdFeature

log = logging.getLogger(__name__)

_MOMENTUM = 0.02  # Of moving statistics. Torch's 0.1 leaves them noisy enough to shift the predicted rate.
# A common id starts far from the others, so that attention soon learns to match it. A rare one would keep that noise.
_SPREADS, _SPREAD_PER_USE = (0.01, 0.2), 0.0005
_CATEGORY_SHARE = 0.2


def build_model(config: Config, dataset: Dataset) -> Model:
    kind, features, pretrained = MODELS[config.model], dataset.features, dataset.coded.pretrained
    labels, tables = len(config.label_names), {}
    for name, each in features.tables.items():
        spread = np.clip(len(dataset.splits.train) / each.rows * _SPREAD_PER_USE, *_SPREADS)
        tables[name] = torch.randn(each.rows, each.width) * spread
        if kind.needs.linear:
            tables[name][:, -labels:] = 0
    tables |= {name: torch.tensor(rows) for name, rows in pretrained.items()}
    for table in tables.values():
        table[0] = 0
    tables |= kind.own_tables(config.network, labels)

    ids = [each for each in features.inputs if isinstance(each, IdFeature)]
    weighted = [each.name for each in ids if kind.needs.linear and each.table not in pretrained]
    model = kind(Plan(features, tables, config.network, config.tasks, weighted, config.history.time_aware))
    for name in pretrained:
        model.tables[name].requires_grad_(bool(config.item_vectors and config.item_vectors.trainable))
    for top in model.modules():
        if isinstance(top, OneTower | Towers | MixtureOfExperts):
            towers = [each for each in top.modules() if isinstance(each, Head)][-labels:]
            for tower, logit in zip(towers, _mean_logits(model.labels, dataset), strict=True):
                nn.init.constant_(tower.layers[-1].linear.bias, logit)
    return model


def _mean_logits(labels: Labels, dataset: Dataset) -> list[float]:
    """Of the rate that each tower is trained on. From a half, a rare label's would take many steps to come down."""
    targets = dataset.targets(dataset.splits.train)
    if labels.chained:
        targets[targets[:, 0] == 0, 1:] = np.nan
    odds = ((targets == 1).sum(0) + 1) / ((targets == 0).sum(0) + 1)
    odds[0] /= labels.negative_rate
    return list(np.log(odds).tolist())


def _note_broken_chains(model: Model, dataset: Dataset) -> None:
    (first, *later), targets = model.labels.names, dataset.targets(dataset.splits.train)
    for name, count in zip(later, (targets[targets[:, 0] == 0, 1:] == 1).sum(0).tolist(), strict=True):
        if count:
            log.warning(
                "ESMM takes it that %s comes only with %s, and in %s training rows it doesn't. MMoE allows for that",
                name, first, f"{count:,}",
            )  # fmt: skip


class Objective(nn.Module):
    """The labels' log losses, any loss of the model's own, and the category loss, whose head is never exported."""

    def __init__(self, model: Model, config: Config, dataset: Dataset) -> None:
        super().__init__()
        self.model, self._category, self._loss_weights = model, config.network.category_loss, config.loss_weights
        if category := self._category:
            features = model.features
            classes = next(features.tables[each.table].rows for each in features.id_features if each.name == category)
            self.category_head = nn.Linear(features.key_width(features.histories[0]), classes)
        train = dataset.splits.train
        self._per_click = click_weights(dataset.targets(train), dataset.weights(train))[1:].tolist()
        if model.labels.chained:
            _note_broken_chains(model, dataset)
        self._norms = [each for each in model.modules() if isinstance(each, BatchNorm)]

    def begin_step(self, steps: int) -> None:
        """Moving statistics begin as a plain mean over the `steps`, or a short run would keep their first values."""
        for norm in self._norms:
            norm.momentum = max(_MOMENTUM, 1 / (steps + 1))

    def forward(self, batch: Batch, targets: Tensor, weights: Tensor | None, offsets: Tensor) -> tuple[Tensor, Tensor]:
        """What is minimised, and the first label's log loss alone. `offsets` are added to that label's logits.

        `targets` are [rows, labels], with NaN where a later label is unknown. `weights` are by row, and 1 on average.
        """
        towers, own_loss = self.model.in_training(batch)
        first, clicks = towers[:, 0].float() + offsets, targets[:, 0]
        loss = log_loss = nn.functional.binary_cross_entropy_with_logits(first, clicks, weights)
        if targets.shape[1] > 1:
            loss = loss + self._later_loss(torch.cat([first[:, None], towers[:, 1:].float()], 1), targets, weights)
        if self._category:
            counted = clicks if weights is None else clicks * weights
            loss = (1 - _CATEGORY_SHARE) * loss + _CATEGORY_SHARE * self._category_loss(self._category, batch, counted)
        return loss + own_loss, log_loss

    def _later_loss(self, towers: Tensor, targets: Tensor, weights: Tensor | None) -> Tensor:
        """Rows were sampled by the first label, which no shift of a later one's logit could undo.

        So here a negative of the first label stands for those that were dropped too.
        """
        labels, later = self.model.labels, targets[:, 1:]
        stands_for = torch.where(targets[:, :1] == 0, 1 / labels.negative_rate, towers.new_tensor(self._per_click))
        counted = stands_for * ~later.isnan() * towers.new_tensor(self._loss_weights[1:])
        counted = counted if weights is None else counted * weights[:, None]
        logits = labels.outputs(towers)[:, 1 : targets.shape[1]]
        losses = nn.functional.binary_cross_entropy_with_logits(logits, later.nan_to_num(), counted, reduction="sum")
        return losses / len(targets)

    def _category_loss(self, category: str, batch: Batch, clicks: Tensor) -> Tensor:
        """The clicked category, from the mean of the history. Attention would leak it, through its query."""
        keys, owners, _ = self.model.ragged_keys(self.model.features.histories[0], batch)
        lengths = owners.bincount(minlength=len(clicks))
        means = keys.new_zeros(len(clicks), keys.shape[1]).index_add(0, owners, keys) / lengths.clamp(min=1)[:, None]
        losses = nn.functional.cross_entropy(
            self.category_head(means).float(), batch.values[category].long(), reduction="none"
        )
        counted = clicks * (lengths > 0)
        return (losses * counted).sum() / counted.sum().clamp(min=1)
