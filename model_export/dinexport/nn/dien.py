"""DIEN (Zhou et al., 2019): a GRU reads the history, and a second, steered by attention, finds the interest.

Lists are padded on the right. Padding never reaches the interest, and an empty history gives zeros.
"""

from typing import Any, Literal

import torch
from torch import Tensor, nn

from dinexport.nn.cpu_training import linear, summed
from dinexport.nn.layers import AttentionUnit
from dinexport.nn.recurrence import Steps, gru_states

type Kind = Literal["GRU", "AIGRU", "AGRU", "AUGRU"]
"""Where attention comes in: after the second GRU, at its input, in place of its update gate, or on that gate."""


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

    def over_steps(self, states: Tensor, weights: Tensor, steps: Steps) -> Tensor:
        """An AUGRU's state after each of the `states` [n, width], which are in the order of `steps`."""
        of_input, bias = (
            torch.cat([each.get_parameter(name) for each in self.of_input]) for name in ("weight", "bias")
        )
        of_state = torch.cat([each.get_parameter("weight") for each in self.of_state])
        state_bias = nn.functional.pad(self.of_state[2].get_parameter("bias"), (2 * states.shape[1], 0))
        return gru_states(linear(states, of_input, bias, self.training), of_state, state_bias, weights, steps)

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

    def forward(self, query: Tensor, keys: Tensor, lengths: Tensor, ages: Tensor | None = None) -> Tensor:
        """[rows, width], from `query` of that shape, `keys` [rows, length, width] and `lengths` [rows].

        `ages`, [rows, length], are for an attention unit that takes them.
        """
        is_entry = torch.arange(keys.shape[1], device=keys.device) < lengths[:, None]
        states, _ = self.extractor(keys)
        if isinstance(self.evolver, nn.GRU):
            return self.attention.as_published(query, _with_ages(self.evolver(states)[0], ages), is_entry)
        steps: Any = (
            lengths.max().clamp(1, keys.shape[1]).item()
        )  # Positions that are padding in every row are skipped.
        torch._check(steps >= 1)
        torch._check(steps <= keys.shape[1])
        weights = self.attention.padded_weights(
            self._scores(query, _with_ages(states, ages), steps), is_entry[:, :steps]
        )
        interest: Tensor = self.evolver(states, weights, is_entry)
        return interest

    def _scores(self, query: Tensor, states: Tensor, steps: int) -> Tensor:
        """Of the first `steps` states. Given a query, the first layer is one matrix, whose last row is the bias."""
        of_query, of_state, of_product = self.attention.first_layer_terms()
        mlp = self.attention.mlp
        bias = nn.functional.linear(query, of_query, mlp.layers[0].linear.bias)
        width = self.attention.key_width
        of_age = [of_state.T[width:].expand(query.shape[0], -1, -1)] if states.shape[2] > width else []
        matrix = torch.cat([of_state.T[:width] + query[:, :, None] * of_product.T, *of_age, bias[:, None]], 1)
        x = nn.functional.pad(states, (0, 1), value=1)[:, :steps] @ matrix
        return mlp.after_first_product(x.flatten(0, 1)).reshape(x.shape[:2])

    def over_steps(self, query: Tensor, keys: Tensor, steps: Steps, ages: Tensor | None) -> tuple[Tensor, Tensor]:
        """The first GRU's states and the interest, for `keys` [n, width] in the order of `steps`. Only with AUGRU."""
        evolver = self.evolver
        assert isinstance(evolver, SteeredGru)
        assert evolver.kind == "AUGRU"
        # Torch's update gate says how much of the state to keep, and ours how much to replace.
        signs = keys.new_tensor([1, -1, 1]).repeat_interleave(keys.shape[1])
        of_input, of_state, bias, state_bias = self.extractor.parameters()
        shares = linear(keys, of_input * signs[:, None], bias * signs, self.training)
        states = gru_states(shares, of_state * signs[:, None], state_bias * signs, keys.new_ones(len(keys)), steps)
        weights = self.attention.ragged_weights(query, _with_ages(states, ages), steps.owners)
        last = evolver.over_steps(states, weights, steps)[steps.is_last]
        return states, summed(last, steps.owners[steps.is_last], len(query))


def _with_ages(states: Tensor, ages: Tensor | None) -> Tensor:
    return states if ages is None else torch.cat([states, ages[..., None]], -1)
