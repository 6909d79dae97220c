"""Batch norm, and the activations that DINs use and torch lacks. Each takes [rows, units]."""

import torch
from torch import Tensor, nn

from dinexport.nn.cpu_training import applies_to, dice


class BatchNorm(nn.BatchNorm1d):
    """At inference a plain scale and shift, so that no graph depends on cuDNN's limits on epsilon and on rows."""

    def scale_and_shift(self) -> tuple[Tensor, Tensor]:
        assert self.running_mean is not None
        assert self.running_var is not None
        scale = (self.running_var + self.eps).rsqrt() * (self.weight if self.affine else 1)
        return scale, (self.bias if self.affine else 0) - self.running_mean * scale

    def forward(self, x: Tensor) -> Tensor:
        if self.training and len(x) > 1:
            return super().forward(x)
        scale, shift = self.scale_and_shift()
        return x * scale + shift


class Dice(nn.Module):
    """p x + (1 - p) alpha x, where p is the sigmoid of the batch-normalised x."""

    def __init__(self, units: int, eps: float = 1e-8, affine: bool = False) -> None:
        super().__init__()
        self.bn = BatchNorm(units, eps=eps, affine=affine)
        self.alpha = nn.Parameter(torch.zeros(units))

    def forward(self, x: Tensor) -> Tensor:
        if self.training and not self.bn.affine and applies_to(x):
            return dice(x, self.alpha, self.bn)
        return x * torch.addcmul(self.alpha, 1 - self.alpha, torch.sigmoid(self.bn(x)))


class RowDice(nn.Module):
    """Dice that normalises over one row's units, by their summed squares, and so keeps no statistics."""

    def __init__(self, eps: float = 1e-3) -> None:
        super().__init__()
        self.eps = eps
        self.alpha = nn.Parameter(torch.zeros(1))

    def forward(self, x: Tensor) -> Tensor:
        centred = x - x.mean(1, keepdim=True)
        gate = torch.sigmoid(centred / (centred * centred + self.eps).sum(1, keepdim=True).sqrt())
        return x * torch.addcmul(self.alpha, 1 - self.alpha, gate)


class PositionalPReLU(nn.Module):
    """PReLU with a slope for each unit at each position of the history."""

    def __init__(self, positions: int, units: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(positions, units))

    def forward(self, x: Tensor, positions: Tensor) -> Tensor:
        return torch.where(x > 0, x, x * nn.functional.embedding(positions, self.weight))


class KerasHardSigmoid(nn.Module):
    """Steeper than torch's, whose slope is 1/6."""

    def forward(self, x: Tensor) -> Tensor:
        return (0.2 * x + 0.5).clamp(0, 1)


class Exponential(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.exp()
