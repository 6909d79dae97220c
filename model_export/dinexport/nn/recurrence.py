"""A GRU over histories of any lengths, which spends nothing on padding."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from dinexport.nn.cpu_training import applies_to, gru
from dinserve.kernels.simd import QUAD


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
    sizes: Tensor
    """How many entries each step has."""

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
        return cls(places, owners, positions, previous, positions + 1 == lengths[owners], sizes)


def gru_states(shares: Tensor, weight: Tensor, bias: Tensor, steering: Tensor, steps: Steps) -> Tensor:
    """The state after each entry, [n, width], in float32.

    The gates are reset, update and new state, and an update of 1 replaces the state. `shares` [n, 3 * width] is what
    the input adds to them, `weight` and `bias` give what the state adds, and `steering` [n] scales the update.
    """
    width, sizes = weight.shape[1], steps.sizes.tolist()
    if applies_to(shares) and width >= QUAD:
        return gru(shares, weight, bias, steering, steps.sizes, steps.previous)
    states = [weight.new_zeros(sizes[0], width)]
    for given, steer in zip(torch.split(shares.float(), sizes), torch.split(steering[:, None], sizes), strict=True):
        state = states[-1][: len(given)]
        for_gates, for_new = torch.split(given, 2 * width, 1)
        own_gates, own_new = torch.split(torch.addmm(bias, state, weight.T), 2 * width, 1)
        reset, update = (for_gates + own_gates).sigmoid().chunk(2, 1)
        states.append(state + steer * update * ((for_new + reset * own_new).tanh() - state))
    return torch.cat(states[1:])
