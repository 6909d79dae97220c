"""The heads and the attention unit that several models have."""

from collections.abc import Callable

from torch import nn

from dinexport.nn.activations import BatchNorm, Dice
from dinexport.nn.layers import AttentionUnit, MlpConfig
from dinexport.training.models.form import Plan
from dinexport.training.models.multi_task import MixtureOfExperts, OneTower, Towers

_ACTIVATIONS: dict[str, Callable[[int], nn.Module]] = {"dice": Dice, "prelu": nn.PReLU, "relu": lambda _: nn.ReLU()}
_BATCH_NORM_EPS = 1e-3
_FIRST_WEIGHT = 0.05  # Of each history entry, so that a long history doesn't drown the other inputs at the start


def activation_unit(plan: Plan, history: str, additive: bool) -> AttentionUnit:
    """It weighs the history's entries against the candidate's item and attributes."""
    features, mlp = plan.features, MlpConfig(plan.network.attention, _ACTIVATIONS[plan.network.activation])
    described = next(each for each in features.attention if each.history == history)
    unit = AttentionUnit(
        *features.attention_widths(described), mlp.layers, described.softmax, additive, plan.time_aware
    )
    last = unit.mlp.layers[-1].linear
    last.weight.data *= _FIRST_WEIGHT
    last.bias.data.fill_(_FIRST_WEIGHT)
    return unit


def dice_head(plan: Plan, width: int) -> nn.Module:
    """DIN's, from [rows, width] to [rows, labels]. `network.activation` may take Dice's place."""
    return _head(plan, width, MlpConfig(plan.network.head, _ACTIVATIONS[plan.network.activation]), None)


def normalised_head(plan: Plan, width: int) -> nn.Module:
    """PALM's, likewise: batch norm on the input, then layers of linear, batch norm and ReLU."""
    mlp = MlpConfig(plan.network.head, _ACTIVATIONS["relu"], _BATCH_NORM_EPS)
    return _head(plan, width, mlp, BatchNorm(width, eps=_BATCH_NORM_EPS))


def _head(plan: Plan, width: int, mlp: MlpConfig, norm: BatchNorm | None) -> nn.Module:
    if (labels := len(plan.labels.names)) == 1:
        return OneTower(mlp.layers(width), norm=norm)
    if plan.labels.chained or not mlp.hidden:
        return Towers(width, mlp, labels, norm)
    return MixtureOfExperts(width, mlp, labels, plan.network.experts, norm)
