"""Faster forms of the two operations that take most of a training step on one CPU thread."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dinserve.arrays import Floats
from dinserve.kernels.jit import kernel
from dinserve.kernels.product import product
from dinserve.kernels.simd import TILE

_THINNEST = 8
_ROWS_IN_CACHE = 1024
_ONE = np.float32(1)


def applies_to(x: Tensor) -> bool:
    plain = x.is_cpu and x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return plain and len(x) > 1 and torch.get_num_threads() == 1


def _array(tensor: Tensor) -> Floats:
    return tensor.detach().contiguous().numpy()


def _times(left: Tensor, right: Tensor) -> Tensor:
    width = right.shape[1]
    if min(*left.shape, width) < _THINNEST:
        return left @ right
    out = torch.empty(len(left), max(width, TILE))
    strides = left.stride(0), left.stride(1)
    wide = nn.functional.pad(right, (0, TILE - width)) if width < TILE else right
    product(_array(left if left.is_contiguous() else left.T), strides, _array(wide), out.numpy())
    return out[:, :width].contiguous()


class _Product(torch.autograd.Function):
    """Torch's MKL runs these narrow matrices at a fifth of the kernel's speed on AMD processors."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        context.save_for_backward(x := x.contiguous(), weight := weight.contiguous())
        return _times(x, weight.T).add_(bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        above, (x, weight) = gradient.contiguous(), context.saved_tensors
        of_weight = torch.zeros_like(weight)
        for one, other in zip(torch.split(above, _ROWS_IN_CACHE), torch.split(x, _ROWS_IN_CACHE), strict=True):
            of_weight += _times(one.T, other)
        return _times(above, weight), of_weight, above.sum(0)


def linear(x: Tensor, weight: Tensor, bias: Tensor, training: bool) -> Tensor:
    if not (training and applies_to(x)):
        return nn.functional.linear(x, weight, bias)
    result: Tensor = _Product.apply(x.flatten(0, -2), weight, bias)
    return result.view(*x.shape[:-1], -1)


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias, self.training)


@kernel
def _moments(x: Floats) -> tuple[Floats, Floats]:
    sums, squares = np.zeros(x.shape[1]), np.zeros(x.shape[1])
    for row in range(len(x)):
        for unit in range(x.shape[1]):
            value = np.float64(x[row, unit])
            sums[unit] += value
            squares[unit] += value * value
    mean = sums / len(x)
    return mean.astype(np.float32), np.maximum(squares / len(x) - mean * mean, 0).astype(np.float32)


@kernel
def _gated(x: Floats, gates: Floats, alpha: Floats, out: Floats) -> None:
    for row in range(len(x)):
        for unit in range(x.shape[1]):
            out[row, unit] = x[row, unit] * (alpha[unit] + (_ONE - alpha[unit]) * gates[row, unit])


@kernel
def _gradients(
    above: Floats, x: Floats, gates: Floats, alpha: Floats, mean: Floats, scale: Floats, out: Floats
) -> Floats:
    """Writes that of x, and returns that of alpha. `through` is that of the normalised x."""
    rows, units = x.shape
    of_alpha, of_mean, of_spread = np.zeros(units, np.float32), np.zeros(units, np.float32), np.zeros(units, np.float32)
    for row in range(rows):
        for unit in range(units):
            closed = above[row, unit] * x[row, unit] * (_ONE - gates[row, unit])
            through = closed * (_ONE - alpha[unit]) * gates[row, unit]
            of_alpha[unit] += closed
            of_mean[unit] += through
            of_spread[unit] += through * (x[row, unit] - mean[unit])
    for unit in range(units):
        of_mean[unit] /= rows
        of_spread[unit] *= scale[unit] * scale[unit] / rows
    for row in range(rows):
        for unit in range(units):
            opened = (_ONE - alpha[unit]) * gates[row, unit]
            through = above[row, unit] * x[row, unit] * (_ONE - gates[row, unit]) * opened
            centred = through - of_mean[unit] - (x[row, unit] - mean[unit]) * of_spread[unit]
            out[row, unit] = above[row, unit] * (alpha[unit] + opened) + scale[unit] * centred
    return of_alpha


class _Dice(torch.autograd.Function):
    """In a few passes over memory, where autograd makes twenty."""

    @staticmethod
    def forward(context: Any, x: Tensor, alpha: Tensor, mean: Tensor, scale: Tensor) -> Tensor:
        gates, out = torch.addcmul(-mean * scale, x, scale).sigmoid_(), x.new_empty(x.shape)
        _gated(*map(_array, (x, gates, alpha, out)))
        context.save_for_backward(x, gates, alpha, mean, scale)
        return out

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        of_x = gradient.new_empty(gradient.shape)
        of_alpha = _gradients(*map(_array, (gradient, *context.saved_tensors, of_x)))
        return of_x, torch.from_numpy(of_alpha), None, None


def dice(x: Tensor, alpha: Tensor, norm: nn.BatchNorm1d) -> Tensor:
    """By the batch's statistics, which also update those of `norm`. That must not be affine."""
    mean, variance = map(torch.from_numpy, _moments(_array(x)))
    assert norm.running_mean is not None
    assert norm.running_var is not None
    assert norm.momentum is not None
    norm.running_mean.lerp_(mean, norm.momentum)
    norm.running_var.lerp_(variance * len(x) / (len(x) - 1), norm.momentum)
    result: Tensor = _Dice.apply(x, alpha, mean, (variance + norm.eps).rsqrt())
    return result
