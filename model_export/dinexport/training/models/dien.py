"""DIEN (Zhou et al., AAAI 2019): a GRU extracts interests from the clicks, and an AUGRU follows the candidate's."""

import torch
from torch import Tensor, nn

from dinexport.nn.cpu_training import spread
from dinexport.nn.dien import InterestEvolution
from dinexport.nn.model import Batch
from dinexport.nn.recurrence import Steps
from dinexport.training.models.form import CLICKS, HistoryNeed, Inputs, Model, Needs, Plan
from dinexport.training.models.parts import activation_unit, dice_head


class Dien(Model):
    needs = Needs(
        settings=("width", "head", "attention", "activation", "auxiliary_loss"),
        histories=(HistoryNeed(CLICKS, of="clicked", items="shared"),),
        regularises_all=True,
        reads_order=True,
        learns_users=True,
    )

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        attention = activation_unit(plan, CLICKS, additive=False)
        attention.softmax = True
        self.evolution = InterestEvolution(attention, "AUGRU")
        self.head = dice_head(plan, plan.width + attention.key_width)

    def logits(self, inputs: Inputs) -> Tensor:
        keys, real, ages, _ = inputs.histories[CLICKS]
        return self._head(inputs, self.evolution(self._query(inputs), keys, real.sum(1), ages))

    def in_training(self, batch: Batch) -> tuple[Tensor, Tensor | float]:
        """As `logits`, without padding, and with the auxiliary loss."""
        inputs, (history,) = self.inputs_of(self.vectors(batch), batch.values, {}), self.features.histories
        keys, owners, places = self.ragged_keys(history, batch)
        query, steps = self._query(inputs), Steps.of(owners)
        keys = spread(keys, steps.places)
        ages = batch.values[history.times.name].take(places[steps.places]) if history.times else None
        states, interest = self.evolution.over_steps(query, keys, steps, ages)
        share = self.network.auxiliary_loss * self.training
        return self._head(inputs, interest), share and share * _auxiliary_loss(states, keys, query, steps)

    def towers(self, batch: Batch) -> Tensor:
        return self.in_training(batch)[0]

    def _query(self, inputs: Inputs) -> Tensor:
        return torch.cat([inputs.vectors[name] for name in self.features.attention[0].query], 1)

    def _head(self, inputs: Inputs, interest: Tensor) -> Tensor:
        towers: Tensor = self.head(torch.cat([inputs.joined, interest], 1))
        return towers


def _auxiliary_loss(states: Tensor, keys: Tensor, candidates: Tensor, steps: Steps) -> Tensor:
    """Each state must tell the next click from a sampled item.

    That item is the candidate of a later row of the batch. Batches are shuffled, so no other chance is needed.
    """
    later, before = slice(int(steps.sizes[0]), None), spread(states, steps.previous)
    sampled = spread(candidates, (steps.owners + steps.positions)[later] % len(candidates))
    margins = torch.cat([(before * keys[later]).sum(1), -(before * sampled).sum(1)])
    return -nn.functional.logsigmoid(margins).sum() / max(len(before), 1)
