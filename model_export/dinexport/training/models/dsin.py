"""DSIN (Feng et al., IJCAI 2019): self-attention sums up each session, an LSTM relates them, and attention pools both.

Sessions are numbered back from the newest. All that are older than `network.sessions` join the last of those.
"""

import torch
from torch import Tensor, nn

from dinexport.nn.sessions import BidirectionalLstm, SessionMeans
from dinexport.training.models.form import CLICKS, HistoryNeed, Inputs, Model, Needs, Plan
from dinexport.training.models.parts import activation_unit, dice_head


class Dsin(Model):
    needs = Needs(
        settings=(
            *("width", "head", "attention", "activation", "softmax"),
            *("transformer_heads", "sessions", "session_minutes"),
        ),
        histories=(HistoryNeed(CLICKS, of="clicked", items="shared", sessions=True),),
        regularises_all=True,
        learns_users=True,
    )

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        history, sizes, self._time_aware = plan.history(CLICKS), plan.network, plan.time_aware
        width = plan.features.key_width(history)
        self.session_bias = nn.Parameter(torch.zeros(sizes.sessions))
        self.position_bias = nn.Parameter(torch.zeros(history.max_length, 1))
        self.unit_bias = nn.Parameter(torch.zeros(width))
        self.extractor, self.interaction = SessionMeans(width, sizes.transformer_heads), BidirectionalLstm(width)
        self.to_interests, self.to_states = (activation_unit(plan, CLICKS, additive=False) for _ in range(2))
        self.head = dice_head(plan, plan.width + 2 * width)

    def logits(self, inputs: Inputs) -> Tensor:
        keys, real, ages, starts = inputs.histories[CLICKS]
        assert ages is not None
        assert starts is not None
        sessions = (starts.sum(1, keepdim=True) - starts.cumsum(1)).clamp(max=self.network.sessions - 1)
        numbers = torch.arange(self.network.sessions, device=keys.device)
        members = ((sessions[..., None] == numbers) & real[..., None]).long()  # [rows, entries, sessions]
        sizes = members.sum(1)
        positions = ((sizes[:, None] - members.cumsum(1)) * members).sum(2)
        bias = (members * self.session_bias).sum(2, keepdim=True)
        bias = bias + nn.functional.embedding(positions, self.position_bias)

        interests = self.extractor(keys + bias + self.unit_bias, members)
        sequences = [interests, self.interaction(interests, sizes > 0)]
        if self._time_aware:
            mean_ages = (members * ages[..., None]).sum(1) / sizes.clamp(min=1)
            sequences = [torch.cat([each, mean_ages[..., None]], 2) for each in sequences]
        query = torch.cat([inputs.vectors[name] for name in self.features.attention[0].query], 1)
        units = self.to_interests, self.to_states
        pooled = [unit.over_padded(query, each, sizes > 0) for unit, each in zip(units, sequences, strict=True)]
        towers: Tensor = self.head(torch.cat([inputs.joined, *pooled], 1))
        return towers
