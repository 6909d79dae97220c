"""Faster forms, for one CPU thread, of the operations that take most of a training step. Elsewhere torch's run.

Rows of several histories stand one after another, and `owners` gives each row the number of its history.
"""

from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from dinexport.nn import kernels
from dinserve.kernels.simd import TILE

_THINNEST = 8


def applies_to(x: Tensor) -> bool:
    plain = x.is_cpu and x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return plain and len(x) > 1 and torch.get_num_threads() == 1


def _arrays(*tensors: Tensor) -> list[NDArray[Any]]:
    """Inside an autograd function, where torch hands over any tensor's memory."""
    return [each.contiguous().numpy() for each in tensors]


def _widened(x: Tensor) -> Tensor:
    return nn.functional.pad(x, (0, TILE - x.shape[-1])) if x.shape[-1] < TILE else x


def _narrowed(x: Tensor, width: int) -> Tensor:
    return x[:, :width].contiguous() if width < TILE else x


def _one_owner(x: Tensor) -> Tensor:
    return torch.zeros(len(x), dtype=torch.int64)


def _affine(x: Tensor, matrix: Tensor, starts: Tensor, owners: Tensor) -> Tensor:
    out = x.new_empty(len(x), max(matrix.shape[1], TILE))
    kernels.affine(*_arrays(x, _widened(matrix), _widened(starts), owners, out))
    return _narrowed(out, matrix.shape[1])


def _transposed_product(left: Tensor, right: Tensor) -> Tensor:
    """left.T @ right, whichever way round wastes fewer lanes."""
    rows, width = left.shape[1], right.shape[1]
    if -rows % TILE * width < -width % TILE * rows:
        return _transposed_product(right, left).T
    out = left.new_zeros(rows, max(width, TILE))
    kernels.add_transposed_product(*_arrays(left, _widened(right), out))
    return _narrowed(out, width)


def _sums(values: Tensor, owners: Tensor, count: int) -> Tensor:
    out = values.new_zeros(count, values.shape[1])
    kernels.add_rows(*_arrays(values, owners, out))
    return out


class _Linear(torch.autograd.Function):
    """On some AMD processors torch's MKL runs these narrow matrices at a fifth of the kernel's speed."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, starts: Tensor, owners: Tensor) -> Tensor:
        context.save_for_backward(x := x.contiguous(), weight, starts, owners)
        return _affine(x, weight.T, starts, owners)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        above, (x, weight, starts, owners) = gradient.contiguous(), context.saved_tensors
        of_x = _affine(above, weight, weight.new_zeros(1, x.shape[1]), _one_owner(x))
        return of_x, _transposed_product(above, x), _sums(above, owners, len(starts)), None


def ragged_linear(x: Tensor, weight: Tensor, biases: Tensor, owners: Tensor) -> Tensor:
    """x @ weight.T + biases[owners]"""
    if not applies_to(x) or min(len(x), *weight.shape) < _THINNEST:
        return nn.functional.linear(x, weight) + spread(biases, owners)
    result: Tensor = _Linear.apply(x, weight, biases, owners)
    return result


def linear(x: Tensor, weight: Tensor, bias: Tensor, training: bool) -> Tensor:
    """Only in `training` does it use the kernel, which an export can't trace."""
    if not (training and applies_to(x)) or min(weight.shape) < _THINNEST:
        return nn.functional.linear(x, weight, bias)
    if x.dim() > 2:
        return torch.unflatten(linear(x.flatten(0, -2), weight, bias, training), 0, x.shape[:-1])
    return ragged_linear(x, weight, bias[None], _one_owner(x))


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias, self.training)


class _Summed(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, values: Tensor, owners: Tensor, count: int) -> Tensor:
        context.save_for_backward(owners)
        return _sums(values, owners, count)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return gradient.contiguous().index_select(0, *context.saved_tensors), None, None


class _Spread(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, values: Tensor, owners: Tensor) -> Tensor:
        context.save_for_backward(values, owners)
        return values.index_select(0, owners)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        values, owners = context.saved_tensors
        return _sums(gradient, owners, len(values)), None


def summed(values: Tensor, owners: Tensor, count: int) -> Tensor:
    """[count, width]: the sum of each owner's rows. `owners` may be in any order, and must be below `count`."""
    if not applies_to(values):
        return values.new_zeros(count, values.shape[1]).index_add(0, owners, values)
    result: Tensor = _Summed.apply(values, owners, count)
    return result


def spread(values: Tensor, owners: Tensor) -> Tensor:
    """values[owners], of a matrix."""
    result: Tensor = _Spread.apply(values, owners) if applies_to(values) else values.index_select(0, owners)
    return result


class _Pooled(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, values: Tensor, weights: Tensor, owners: Tensor, count: int) -> Tensor:
        context.save_for_backward(values := values.contiguous(), weights, owners)
        kernels.pool_forward(*_arrays(values, weights, owners, out := values.new_zeros(count, values.shape[1])))
        return out

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        of_inputs = [each.new_empty(each.shape) for each in context.saved_tensors[:2]]
        kernels.pool_backward(*_arrays(gradient, *context.saved_tensors, *of_inputs))
        return *of_inputs, None, None


def pooled(values: Tensor, weights: Tensor, owners: Tensor, count: int) -> Tensor:
    """As `summed`, with a weight for each row. `owners` must be in ascending order."""
    if not applies_to(values) or values.shape[1] < TILE:
        return summed(weights[:, None] * values, owners, count)
    result: Tensor = _Pooled.apply(values, weights, owners, count)
    return result


def _by_block(x: Tensor, sums: int) -> Tensor:
    return x.new_empty(-(-len(x) // kernels.ROWS_IN_CACHE), sums, x.shape[1])


class _Dice(torch.autograd.Function):
    """In three passes over memory, where autograd makes twenty."""

    @staticmethod
    def forward(context: Any, x: Tensor, alpha: Tensor, mean: Tensor, scale: Tensor) -> Tensor:
        gates, out = x.new_empty(x.shape), x.new_empty(x.shape)
        kernels.dice_forward(*_arrays(x, alpha, mean, scale, gates, out))
        context.save_for_backward(x, gates, alpha, mean, scale)
        return out

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        above, (x, gates, alpha, mean, scale) = gradient.contiguous(), context.saved_tensors
        sums, of_x = _by_block(x, 3), x.new_empty(x.shape)
        kernels.dice_sums(*_arrays(above, x, gates, mean, sums))
        (of_alpha, of_mean, of_spread), share = sums.sum(0), (1 - alpha) * scale / len(x)
        by_unit = torch.stack([alpha, mean, scale, of_mean * share, of_spread * share * scale * scale])
        kernels.dice_backward(*_arrays(above, x, gates, by_unit, of_x))
        return of_x, of_alpha, None, None


def dice(x: Tensor, alpha: Tensor, norm: nn.BatchNorm1d) -> Tensor:
    """By the batch's statistics, which also update those of `norm`. That must not be affine."""
    units, sums = x.shape[1], _by_block(x := _widened(x).contiguous(), 2)
    kernels.dice_moments(*_arrays(x.detach(), sums))
    offset, squares = sums.sum(0) / len(x)
    mean, variance = x.detach()[0] + offset, (squares - offset * offset).clamp(min=0)
    assert norm.running_mean is not None
    assert norm.running_var is not None
    assert norm.momentum is not None
    norm.running_mean.lerp_(mean[:units], norm.momentum)
    norm.running_var.lerp_(variance[:units] * (len(x) / (len(x) - 1)), norm.momentum)
    result: Tensor = _Dice.apply(x, _widened(alpha), mean, (variance + norm.eps).rsqrt())
    return _narrowed(result, units)


def _with_overrun(x: Tensor) -> Tensor:
    return torch.cat([x, x.new_zeros(kernels.OVERRUN, x.shape[1])])


class _SelfAttention(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, projected: Tensor, lengths: Tensor, heads: int) -> Tensor:
        out, lanes = projected.new_empty(len(projected), projected.shape[1] // 3), int(lengths.max()) + TILE
        context.heads, room = heads, projected.new_zeros(3, lanes * max(lanes, out.shape[1]))
        context.save_for_backward(projected := _with_overrun(projected), lengths, room)
        kernels.attention_forward(projected.numpy(), lengths.numpy(), heads, room.numpy(), out.numpy())
        return out

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        projected, lengths, room = _arrays(*context.saved_tensors)
        above, out = _with_overrun(gradient).numpy(), gradient.new_empty(len(gradient), projected.shape[1])
        kernels.attention_backward(above, projected, lengths, context.heads, room, out.numpy())
        return out, None, None


def self_attention(projected: Tensor, lengths: Tensor, heads: int) -> Tensor:
    """[n, inner], from queries, keys and values side by side. The n entries attend within runs of these lengths."""
    result: Tensor = _SelfAttention.apply(projected, lengths, heads)
    return result


class _Gru(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, *inputs: Tensor) -> Tensor:
        shares, weight, bias, steering, sizes, previous = inputs
        kept = [shares.new_zeros(len(shares) + kernels.OVERRUN, each * weight.shape[1]) for each in (1, 2, 1, 1)]
        kernels.gru_forward(tuple(_arrays(*kept)), *_arrays(shares, _widened(weight.T), bias, steering, sizes))
        context.save_for_backward(weight, steering, sizes, previous, *kept)
        return kept[-1][: len(shares)]

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (weight, steering, sizes, previous, *kept, states), (rows, width) = context.saved_tensors, gradient.shape
        earlier = torch.cat([states.new_zeros(rows - len(previous), width), states.index_select(0, previous)])
        of_shares, of_steering = gradient.new_empty(rows, 3 * width), gradient.new_empty(rows, width)
        of_own = gradient.new_zeros(rows + kernels.OVERRUN, 3 * width)
        gradients = tuple(_arrays(gradient.clone(), of_shares, of_own, of_steering))
        kernels.gru_backward(tuple(_arrays(*kept, earlier)), gradients, *_arrays(_widened(weight), steering, sizes))
        of_weight = _transposed_product(of_own[:rows], earlier)
        return of_shares, of_weight, _sums(of_own, _one_owner(earlier), 1)[0], of_steering.sum(1), None, None


def gru(shares: Tensor, weight: Tensor, bias: Tensor, steering: Tensor, sizes: Tensor, previous: Tensor) -> Tensor:
    """See recurrence.py. The state must be at least QUAD wide."""
    result: Tensor = _Gru.apply(shares, weight, bias, steering, sizes, previous)
    return result
