"""FTRL-Proximal (McMahan et al., KDD 2013), with a learning rate for each weight, and L1 and L2."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from dinexport.training.architecture import FtrlSettings


def proximal_step(weights: Tensor, gradient: Tensor, z: Tensor, n: Tensor, settings: FtrlSettings) -> Tensor:
    """The new weights. It updates the paper's sums `z` and `n` in place."""
    alpha, beta, l1, l2 = settings.alpha, settings.beta, settings.l1, settings.l2
    # The weights follow from the sums alone, so sums that are new must stand for the weights that they find.
    z.copy_(torch.where(n == 0, -weights * (beta / alpha + l2) - weights.sign() * l1, z))
    before, after = n.sqrt(), n.addcmul_(gradient, gradient).sqrt()
    z += gradient - (after - before) / alpha * weights
    return (z.clamp(-l1, l1) - z) / ((beta + after) / alpha + l2)


class DenseFtrl(torch.optim.Optimizer):
    """For parameters of which every batch uses all. Gradients are means over `rows` rows."""

    def __init__(self, parameters: Iterable[Tensor], settings: FtrlSettings, rows: int) -> None:
        super().__init__(parameters, {})
        self._settings, self._rows = settings, rows

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for each in self.param_groups[0]["params"]:
            if each.grad is not None:
                z, n = self.state[each].setdefault("sums", each.new_zeros(2, *each.shape))
                each.copy_(proximal_step(each, each.grad * self._rows, z, n, self._settings))
