"""A GRU over histories of any lengths, which spends nothing on padding."""

from typing import Any, NamedTuple, Self

import torch
from torch import Tensor


class Steps(NamedTuple):
    """The entries of several histories in the order of a recurrence: every history's first, then every second one.

    Within a step the longer histories come first, so those that go on are the start of the step before.
    """

    places: Tensor
    """Where each entry stood when the histories were one after another."""
    owners: Tensor
    positions: Tensor
    previous: Tensor
    """For each entry after the first step, the one before it in its history."""
    is_last: Tensor
    sizes: list[int]

    @classmethod
    def of(cls, owners: Tensor) -> Self:
        """`owners` numbers the histories in ascending order."""
        lengths, numbers = owners.bincount(), torch.arange(len(owners), device=owners.device)
        positions = numbers - (lengths.cumsum(0) - lengths)[owners]
        sizes, ranks = positions.bincount(minlength=1), lengths.argsort(descending=True, stable=True).argsort()
        targets = (sizes.cumsum(0) - sizes)[positions] + ranks[owners]
        places = torch.empty_like(numbers).index_copy_(0, targets, numbers)
        owners, positions = owners[places], positions[places]
        previous = targets[places[int(sizes[0]) :] - 1]
        return cls(places, owners, positions, previous, positions + 1 == lengths[owners], sizes.tolist())


class _Gru(torch.autograd.Function):
    """Only what must be is done step by step. Autograd would run five times as many small operations."""

    @staticmethod
    def forward(context: Any, shares: Tensor, weight: Tensor, bias: Tensor, steering: Tensor, steps: Steps) -> Tensor:
        width, matrix = weight.shape[1], weight.T.contiguous()
        own, gates, new, states = (shares.new_empty(len(shares), each * width) for each in (3, 2, 1, 1))
        columns = (own, *own.split(2 * width, 1), *shares.split(2 * width, 1), gates, *gates.split(width, 1))
        state = shares.new_zeros(steps.sizes[0], width)
        for step in zip(*(each.split(steps.sizes) for each in (*columns, new, steering, states)), strict=True):
            all_own, own_gates, own_new, for_gates, for_new, both, reset, update, fresh, steer, out = step
            torch.addmm(bias, state := state[: len(out)], matrix, out=all_own)
            torch.add(for_gates, own_gates, out=both).sigmoid_()
            torch.addcmul(for_new, reset, own_new, out=fresh).tanh_()
            state = torch.lerp(state, fresh, steer * update, out=out)
        context.steps = steps
        context.save_for_backward(weight, steering, own, gates, new, states)
        return states

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        steps, (weight, steering, own, gates, new, states) = context.steps, context.saved_tensors
        width = weight.shape[1]
        (reset, update), total = gates.split(width, 1), gradient.clone(memory_format=torch.contiguous_format)
        before = torch.cat([states.new_zeros(steps.sizes[0], width), states.index_select(0, steps.previous)])
        # Each of these is a gradient once it is multiplied by the state's, which is `total`.
        by_steering, replaced = (new - before) * update, steering * update
        by_new = replaced * (1 - new * new)
        by_own_new = by_new * reset
        by_gates = by_own_new * own[:, 2 * width :] * (1 - reset), by_steering * (steering - replaced)
        of_own = torch.stack([*by_gates, by_own_new], 1)
        parts = (total, total[:, None], 1 - replaced, of_own, of_own.flatten(1))
        later = None
        for state, as_row, kept, terms, flat in list(zip(*(x.split(steps.sizes) for x in parts), strict=True))[::-1]:
            if later:
                state[: len(later[0])].addcmul_(later[0], later[1]).addmm_(later[2], weight)
            terms.mul_(as_row)
            later = state, kept, flat
        of_own = of_own.flatten(1)
        of_shares = torch.cat([of_own[:, : 2 * width], total * by_new], 1)
        return of_shares, of_own.T @ before, of_own.sum(0), (total * by_steering).sum(1, keepdim=True), None


def gru_states(shares: Tensor, weight: Tensor, bias: Tensor, steering: Tensor, steps: Steps) -> Tensor:
    """The state after each entry, [n, width], in float32.

    The gates are reset, update and new state, and an update of 1 replaces the state. `shares` [n, 3 * width] is what
    the input adds to them, `weight` and `bias` give what the state adds, and `steering` [n] scales the update.
    """
    with torch.autocast(shares.device.type, enabled=False):
        states: Tensor = _Gru.apply(shares.float(), weight, bias, steering[:, None].float(), steps)
    return states
