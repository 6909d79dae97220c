"""Adam with warm-up and decay, or FTRL-Proximal. Both touch only the tables' rows that a batch used."""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dinexport.nn.cpu_training import summed
from dinexport.training.data.dataset import MANY_ROWS
from dinexport.training.ftrl import DenseFtrl, proximal_step
from dinexport.training.models.form import Model
from dinexport.training.processes import RowGradients
from dinexport.training.schedule import Training
from dinexport.training.warm_start.learnt import with_rows
from dinserve.arrays import Floats

_BETAS, _EPS = (0.9, 0.999), 1e-8
_COUNTED_SPAN = 4  # Row numbers that span up to so many times their count are found faster without sorting.


def _distinct(rows: Tensor, on_cpu: bool) -> tuple[Tensor, ...]:
    """Also where each of `rows` stands among them. On a CPU, NumPy sorts several times faster."""
    if not on_cpu:
        return tuple(torch.unique(rows, return_inverse=True))
    if (numbers := rows.numpy()).max(initial=0) > _COUNTED_SPAN * len(numbers):
        return tuple(map(torch.from_numpy, np.unique(numbers, return_inverse=True)))
    is_used = np.bincount(numbers) > 0
    return torch.from_numpy(np.flatnonzero(is_used)), torch.from_numpy((is_used.cumsum() - 1)[numbers])


class Optimiser:
    def __init__(
        self,
        objective: nn.Module,
        model: Model,
        counts: Mapping[str, Floats],
        settings: Training,
        history_share: float = 1,
        on_cpu: bool = True,
    ) -> None:
        """`history_share` scales the gradients of a large table's look-ups after the first, the candidate's."""
        self._history_share, self._on_cpu = history_share, on_cpu
        self._settings, self._looked_up = settings, model.looked_up
        self._tables = {name: table for name, table in model.tables.items() if table.requires_grad}
        self._moments = {name: each.new_zeros(len(each), 2, each.shape[1]) for name, each in self._tables.items()}
        self._pulls: dict[str, Tensor] = {}
        for name, each in counts.items():
            pulls = 2 * settings.regularisation / torch.tensor(each, device=model.tables[name].device).clamp(min=1)
            pulls[model.features.tables[name].unknown_row] = 0  # It is trained on hidden ids, which its count lacks.
            self._pulls[name] = pulls[:, None]
        others = [each for each in objective.parameters() if all(each is not table for table in model.tables.values())]
        self.dense_parameters = others
        self._ftrl, has_embeddings = model.network.ftrl, model.needs.embeddings
        self._by_adam = set(model.features.tables if has_embeddings else ())
        self._dense = (
            torch.optim.Adam(others, betas=_BETAS, eps=_EPS, fused=True)
            if has_embeddings
            else DenseFtrl(others, self._ftrl, settings.batch_size)
        )

    @torch.no_grad()
    def row_gradients(self) -> dict[str, RowGradients]:
        """By table, for each distinct row that the last batch used, with the regulariser's."""
        found = {}
        for name, table in self._tables.items():
            share = self._history_share if len(table) > MANY_ROWS else 1
            used = [
                (numbers.flatten(), each.grad.flatten(0, -2) * share if at and share != 1 else each.grad.flatten(0, -2))
                for at, (numbers, each) in enumerate(self._looked_up[name])
                if each.grad is not None
            ]
            if used:  # An encoder takes nothing from a batch with no history.
                rows, gradients = found[name] = self._summed(*map(torch.cat, zip(*used, strict=True)))
                if name in self._pulls and name in self._by_adam:  # That of lambda |w|^2 / n, once for each id
                    gradients.addcmul_(table.index_select(0, rows), self._pulls[name].index_select(0, rows))
        self._looked_up.clear()
        return found

    def mean(self, by_row: Mapping[str, RowGradients], batches: int) -> Mapping[str, RowGradients]:
        """Of so many batches' gradients, which stand one after another."""
        if batches == 1:
            return by_row
        return {name: self._summed(rows, gradients / batches) for name, (rows, gradients) in by_row.items()}

    def _summed(self, numbers: Tensor, gradients: Tensor) -> RowGradients:
        rows, places = _distinct(numbers.long(), self._on_cpu)
        return RowGradients(rows, summed(gradients, places, len(rows)))

    @torch.no_grad()
    def step(self, steps: int, epochs: float, by_row: Mapping[str, RowGradients]) -> None:
        """Applies these and the dense gradients, which it clears. The numbers say how much has been trained before."""
        share = min((steps + 1) / (self._settings.warmup_steps + 1), 1) * self._settings.decay**epochs
        self._dense.param_groups[0]["lr"] = share * self._settings.learning_rate
        self._dense.step()
        self._dense.zero_grad()
        unbiased = (1 - _BETAS[1] ** (steps + 1)) ** 0.5 / (1 - _BETAS[0] ** (steps + 1))
        for name, each in by_row.items():
            self._step_rows(name, *each, share * unbiased * self._settings.embedding_learning_rate)

    def _step_rows(self, name: str, rows: Tensor, gradient: Tensor, rate: float) -> None:
        table, moments = self._tables[name], self._moments[name].index_select(0, rows)
        if name in self._by_adam:  # As torch's SparseAdam, at a third of its cost
            first = moments[:, 0].lerp_(gradient, 1 - _BETAS[0])
            second = moments[:, 1].lerp_(gradient * gradient, 1 - _BETAS[1])
            table.index_add_(0, rows, -rate * first / (second.sqrt() + _EPS))
        else:
            weights, total = table.index_select(0, rows), gradient * self._settings.batch_size
            table.index_copy_(0, rows, proximal_step(weights, total, moments[:, 0], moments[:, 1], self._ftrl))
        self._moments[name].index_copy_(0, rows, moments)
        table[0] = 0  # The padding

    def state_dict(self) -> dict[str, Any]:
        return {"adam": self._dense.state_dict(), "moments": self._moments}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Tables may have grown since, and so may a layer with a unit for each id. New rows have no moments."""
        self._dense.load_state_dict(copy.deepcopy(state["adam"]))
        for parameter, own in self._dense.state.items():
            for name in own.keys() & {"exp_avg", "exp_avg_sq"}:
                own[name] = with_rows(own[name], len(parameter)) if parameter.ndim else own[name]
        for name, each in self._moments.items():
            each.copy_(with_rows(state["moments"][name], len(each)))
