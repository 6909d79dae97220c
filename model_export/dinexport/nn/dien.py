"""DIEN (Zhou et al., 2019): a GRU reads the history, and a second, steered by attention, finds the interest.

Lists are padded on the right. Padding never reaches the interest, and an empty history gives zeros.
"""

from typing import Any, Literal

import torch
from torch import Tensor, nn

from dinexport.nn.layers import AttentionUnit

type Kind = Literal["GRU", "AIGRU", "AGRU", "AUGRU"]
"""Where attention comes in: after the second GRU, at its input, in place of its update gate, or on that gate."""

_MASKED_SCORE = -(2.0**32)


class SteeredGru(nn.Module):
    """The gates are reset, update and new state. An update of 1 replaces the state."""

    def __init__(self, width: int, kind: Kind) -> None:
        super().__init__()
        self.kind = kind
        self.of_input = nn.ModuleList(nn.Linear(width, width) for _ in range(3))
        self.of_state = nn.ModuleList(nn.Linear(width, width, bias=gate == 2) for gate in range(3))

    def forward(self, states: Tensor, weights: Tensor, is_entry: Tensor) -> Tensor:
        """The last state. `states` is [rows, length, width], and `weights` covers its first positions."""
        weights, steps = weights.T[..., None], weights.shape[1]
        if self.kind == "AIGRU":
            weighed = weights * states.transpose(0, 1)[:steps]
            shares = [gate(weighed.flatten(0, 1)).view_as(weighed) for gate in self.of_input]
            weights = is_entry.T[:steps, :, None].to(states.dtype)
        else:  # These don't depend on the candidate.
            shares = [gate(states).transpose(0, 1)[:steps] for gate in self.of_input]
        state = [torch.zeros_like(states[:, 0])]
        own = (*(gate.get_parameter("weight").T for gate in self.of_state), self.of_state[2].get_parameter("bias"))
        if torch.compiler.is_exporting():  # One loop in the graph, however long the history is
            state = torch.ops.higher_order.scan(self._step, state, [weights, *shares], own)
        else:
            for each in zip(weights, *shares, strict=True):
                state = self._step(*state, *each, *own)
        return state[0]

    def _step(self, state: Tensor, update: Tensor, *terms: Tensor) -> list[Tensor]:
        for_reset, for_update, for_new, of_reset, of_update, of_new, bias = terms
        reset = torch.addmm(for_reset, state, of_reset).sigmoid()
        if self.kind != "AGRU":
            update = update * torch.addmm(for_update, state, of_update).sigmoid()
        new = (for_new + reset * torch.addmm(bias, state, of_new)).tanh()
        return [state + update * (new - state)]


class InterestEvolution(nn.Module):
    def __init__(self, attention: AttentionUnit, kind: Kind = "AUGRU") -> None:
        super().__init__()
        self.attention, width = attention, attention.key_width
        self.extractor = nn.GRU(width, width, batch_first=True)
        self.evolver = nn.GRU(width, width, batch_first=True) if kind == "GRU" else SteeredGru(width, kind)

    def forward(self, query: Tensor, keys: Tensor, lengths: Tensor) -> Tensor:
        """[rows, width], from `query` of that shape, `keys` [rows, length, width] and `lengths` [rows]."""
        is_entry = torch.arange(keys.shape[1], device=keys.device) < lengths[:, None]
        states, _ = self.extractor(keys)
        if isinstance(self.evolver, nn.GRU):
            return self._pooled(query, self.evolver(states)[0], is_entry)
        steps: Any = (
            lengths.max().clamp(1, keys.shape[1]).item()
        )  # Positions that are padding in every row are skipped.
        torch._check(steps >= 1)
        torch._check(steps <= keys.shape[1])
        weights = self._weights(self._scores(query, states, steps), is_entry[:, :steps])
        interest: Tensor = self.evolver(states, weights, is_entry)
        return interest

    def _scores(self, query: Tensor, states: Tensor, steps: int) -> Tensor:
        """Of the first `steps` states. Given a query, the first layer is one matrix, whose last row is the bias."""
        of_query, of_state, of_product = self.attention.first_layer_terms()
        mlp = self.attention.mlp
        bias = nn.functional.linear(query, of_query, mlp.layers[0].linear.bias)
        matrix = torch.cat([of_state.T + query[:, :, None] * of_product.T, bias[:, None]], 1)
        x = nn.functional.pad(states, (0, 1), value=1)[:, :steps] @ matrix
        return mlp.after_first_product(x.flatten(0, 1)).reshape(x.shape[:2])

    def _pooled(self, query: Tensor, states: Tensor, is_entry: Tensor) -> Tensor:
        """In DIN's own form, which an export recognises and fuses."""
        queries, mlp = query[:, None].expand_as(states), self.attention.mlp
        x = mlp.layers[0].linear(torch.cat([queries, states, queries - states, queries * states], 2).flatten(0, 1))
        weights = self._weights(mlp.after_first_product(x).reshape(is_entry.shape), is_entry)
        return (weights[:, None] @ states)[:, 0]

    def _weights(self, scores: Tensor, is_entry: Tensor) -> Tensor:
        if self.attention.softmax:
            scores = torch.where(is_entry, scores, _MASKED_SCORE).softmax(1)
        return scores * is_entry
