"""The four models, as configurations of the one torch model."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from dinexport.nn.activations import BatchNorm, Dice
from dinexport.nn.layers import AttentionUnit, Head, MlpConfig
from dinexport.nn.model import Batch, Din
from dinexport.nn.sequence_encoders import Convolutions, SequenceEncoder, Transformer
from dinexport.training.config import Config
from dinexport.training.data.dataset import Dataset
from dinexport.training.models.form import CROSS

_ACTIVATIONS: dict[str, Callable[[int], nn.Module]] = {"dice": Dice, "prelu": nn.PReLU, "relu": lambda _: nn.ReLU()}
_BATCH_NORM_EPS = 1e-3
_MOMENTUM = 0.02  # Of moving statistics. Torch's 0.1 leaves them noisy enough to shift the predicted rate.
# A common id starts far from the others, so that attention soon learns to match it. A rare one would keep that noise.
_SPREADS, _SPREAD_PER_USE = (0.01, 0.2), 0.0005
_FIRST_WEIGHT = 0.05  # Of each history entry, so that a long history doesn't drown the other inputs at the start
_CATEGORY_SHARE = 0.2


def build_model(config: Config, dataset: Dataset) -> Din:
    features, sizes, is_din = dataset.features, config.network, config.model == "din"
    tables = {}
    for name, each in features.tables.items():
        spread = np.clip(len(dataset.splits.train) / each.rows * _SPREAD_PER_USE, *_SPREADS)
        tables[name] = torch.randn(each.rows, each.width) * spread
    tables |= {name: torch.tensor(rows) for name, rows in dataset.coded.pretrained.items()}
    for table in tables.values():
        table[0] = 0

    attention = MlpConfig(sizes.attention, _ACTIVATIONS[sizes.activation])
    by_history: dict[str, AttentionUnit] = {}  # So the outputs of one history's convolutions share a unit.
    for unit in features.attention:
        if unit.history not in by_history:
            widths, timed = features.attention_widths(unit), bool(features.history_of(unit).times)
            by_history[unit.history] = AttentionUnit(*widths, attention.layers, unit.softmax, not is_din, timed)
            last = by_history[unit.history].mlp.layers[-1].linear
            last.weight.data *= _FIRST_WEIGHT
            last.bias.data.fill_(_FIRST_WEIGHT)
    encoders: dict[str, SequenceEncoder] = {
        each.name: Convolutions(features.key_width(each), sizes.convolutions)
        if each.name == CROSS
        else Transformer(features.key_width(each), sizes.transformer_heads, each.max_length)
        for each in features.histories
        if each.encoder_outputs
    }
    if is_din:
        head = Head(MlpConfig(sizes.head, _ACTIVATIONS[sizes.activation]).layers(features.input_width))
    else:
        layers = MlpConfig(sizes.head, _ACTIVATIONS["relu"], _BATCH_NORM_EPS).layers(features.input_width)
        head = Head(layers, norm=BatchNorm(features.input_width, eps=_BATCH_NORM_EPS))

    model = Din(features, tables, {unit.name: by_history[unit.history] for unit in features.attention}, head, encoders)
    vars(model).update(network=sizes, needs=config.needs)
    for name in dataset.coded.pretrained:
        model.tables[name].requires_grad_(bool(config.item_vectors and config.item_vectors.trainable))
    for module in model.modules():
        if isinstance(module, BatchNorm):
            module.momentum = _MOMENTUM
    return model


class Objective(nn.Module):
    """Log loss, and optionally the category loss, whose head is never exported."""

    def __init__(self, model: Din, category: str | None) -> None:
        super().__init__()
        self.model, self._category = model, category
        if category:
            features = model.features
            classes = next(features.tables[each.table].rows for each in features.id_features if each.name == category)
            self.category_head = nn.Linear(features.key_width(features.histories[0]), classes)

    def forward(self, batch: Batch, labels: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
        """What is minimised, and the log loss alone. `offsets` are added to the logits."""
        logits = self.model(batch, ragged=True).float() + offsets
        log_loss = nn.functional.binary_cross_entropy_with_logits(logits, labels)
        if not self._category:
            return log_loss, log_loss
        category_loss = self._category_loss(self._category, batch, labels)
        return (1 - _CATEGORY_SHARE) * log_loss + _CATEGORY_SHARE * category_loss, log_loss

    def _category_loss(self, category: str, batch: Batch, labels: Tensor) -> Tensor:
        """The clicked category, from the mean of the history. Attention would leak it, through its query."""
        keys, owners, _ = self.model.ragged_keys(self.model.features.histories[0], batch)
        lengths = owners.bincount(minlength=len(labels))
        means = keys.new_zeros(len(labels), keys.shape[1]).index_add(0, owners, keys) / lengths.clamp(min=1)[:, None]
        losses = nn.functional.cross_entropy(
            self.category_head(means).float(), batch.values[category].long(), reduction="none"
        )
        counted = labels * (lengths > 0)
        return (losses * counted).sum() / counted.sum().clamp(min=1)
