"""Several labels on top of any model: MMoE (Ma et al., KDD 2018) and ESMM (Ma et al., SIGIR 2018)."""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from dinexport.nn.cpu_training import Linear
from dinexport.nn.layers import Head, MlpConfig


class Labels(NamedTuple):
    """What the towers' logits mean."""

    names: tuple[str, ...]
    chained: bool = False
    """As in ESMM, each later tower gives its label's chance once the first label has happened."""
    negative_rate: float = 1
    """The first tower learns from this share of its negatives, which multiplies its odds by the inverse."""

    @property
    def output_names(self) -> tuple[str, ...]:
        first, *later = self.names
        return *self.names, *(f"{name}_given_{first}" for name in later if self.chained)

    def outputs(self, towers: Tensor) -> Tensor:
        """From [rows, labels] to the logits of `output_names`."""
        first, *later = towers.unbind(1)
        if self.negative_rate != 1:
            first = first + math.log(self.negative_rate)
        products = [_logit_of_product(first, each) for each in later if self.chained]
        return torch.stack([first, *products, *later], 1)


def _logit_of_product(one: Tensor, other: Tensor) -> Tensor:
    """Of sigmoid(one) * sigmoid(other), with no probability on the way that could round to 0 or 1."""
    return -torch.stack([-one, -other, -one - other], 1).logsumexp(1)


class OneTower(Head):
    def forward(self, inputs: Tensor) -> Tensor:
        return super().forward(inputs)[:, None]


class Towers(nn.Module):
    """ESMM's: an MLP for each label, and only the inputs shared."""

    def __init__(self, width: int, mlp: MlpConfig, labels: int, norm: nn.Module | None) -> None:
        super().__init__()
        self.norm = norm or nn.Identity()
        self.towers = nn.ModuleList(Head(mlp.layers(width)) for _ in range(labels))

    def forward(self, inputs: Tensor) -> Tensor:
        inputs = self.norm(inputs)
        return torch.stack([tower(inputs) for tower in self.towers], 1)


class _Expert(Head):
    def forward(self, inputs: Tensor) -> Tensor:
        for layer in self.layers:
            inputs = layer.activate(layer.linear(inputs), None)
        return inputs


class MixtureOfExperts(nn.Module):
    """MMoE: shared experts, and for each label a softmax gate over them and a tower.

    An expert is the MLP's first hidden layer, and a tower is the rest.
    """

    def __init__(self, width: int, mlp: MlpConfig, labels: int, experts: int, norm: nn.Module | None) -> None:
        super().__init__()
        expert, tower = replace(mlp, hidden=mlp.hidden[:1]), replace(mlp, hidden=mlp.hidden[1:])
        self.norm = norm or nn.Identity()
        self.experts = nn.ModuleList(_Expert(expert.layers(width)[:-1]) for _ in range(experts))
        self.gates = Linear(width, labels * experts)
        self.towers = nn.ModuleList(Head(tower.layers(mlp.hidden[0])) for _ in range(labels))

    def forward(self, inputs: Tensor) -> Tensor:
        inputs = self.norm(inputs)
        opinions = torch.stack([expert(inputs) for expert in self.experts], 1)
        gates = self.gates(inputs).unflatten(1, (len(self.towers), -1)).softmax(2)
        mixed = (gates @ opinions).unbind(1)
        return torch.stack([tower(each) for tower, each in zip(self.towers, mixed, strict=True)], 1)
