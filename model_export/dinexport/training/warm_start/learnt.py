"""What a trainer has learnt, and how it passes to a model whose vocabularies have grown."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Learnt(NamedTuple):
    """As of the epoch that was kept."""

    weights: dict[str, Tensor]
    """The objective's."""
    optimiser: dict[str, Any]
    steps: int
    for_new_users: bool
    user_offsets: dict[str, float]
    """By the user's id."""


def with_rows(earlier: Tensor, rows: int, like_unknown: bool = False) -> Tensor:
    """Old ids keep their rows, and the unknown row stays last. New ids get a copy of it, or zeros."""
    if len(earlier) == rows:
        return earlier
    new = earlier[-1:] if like_unknown else torch.zeros_like(earlier[-1:])
    return torch.cat([earlier[:-1], new.expand(rows - len(earlier), *new.shape[1:]), earlier[-1:]])


def grown_weights(earlier: Mapping[str, Tensor], now: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """So a new id starts with the very scores that it had while it was unknown."""
    return {
        name: with_rows(each, len(now[name]), like_unknown=True) if each.ndim else each
        for name, each in earlier.items()
    }
