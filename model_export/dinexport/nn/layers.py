"""The two parts of a DIN: a plain MLP, and the attention unit built on one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import cast

import torch
from torch import Tensor, nn

from dinexport.nn.activations import BatchNorm, PositionalPReLU
from dinexport.nn.cpu_training import Linear, linear, pooled, ragged_linear, spread
from dinserve.bundle.job import COUNT, ENTRY_EXTRAS, POSITION
from dinserve.errors import ExportError

_MASKED_SCORE = -(2.0**32)


class Layer(nn.Module):
    def __init__(self, inputs: int, units: int, norm: BatchNorm | None, activation: nn.Module) -> None:
        super().__init__()
        self.linear = Linear(inputs, units)
        self.norm = norm or nn.Identity()
        self.activation = activation

    def activate(self, x: Tensor, positions: Tensor | None) -> Tensor:
        extra = (positions,) if isinstance(self.activation, PositionalPReLU) else ()
        activated: Tensor = self.activation(self.norm(x), *extra)
        return activated


class Mlp(nn.Module):
    """Its last layer has one unit."""

    def __init__(self, layers: Sequence[Layer]) -> None:
        super().__init__()
        self.stack = nn.ModuleList(layers)

    @property
    def layers(self) -> list[Layer]:
        return cast(list[Layer], list(self.stack))

    def after_first_product(self, x: Tensor, positions: Tensor | None = None) -> Tensor:
        x = self.layers[0].activate(x, positions)
        for layer in self.layers[1:]:
            x = layer.activate(layer.linear(x), positions)
        return x.squeeze(1)


@dataclass(frozen=True)
class MlpConfig:
    hidden: Sequence[int]
    activation: Callable[[int], nn.Module]
    """Makes a hidden layer's activation, given its number of units."""
    batch_norm_eps: float | None = None
    """None for no batch norm."""
    output_activation: Callable[[], nn.Module] = nn.Identity

    def layers(self, inputs: int) -> list[Layer]:
        widths, eps = [inputs, *self.hidden], self.batch_norm_eps
        hidden = [
            Layer(before, units, None if eps is None else BatchNorm(units, eps=eps), self.activation(units))
            for before, units in pairwise(widths)
        ]
        return [*hidden, Layer(widths[-1], 1, None, self.output_activation())]


class Head(Mlp):
    """[rows, inputs] to logits. After the inputs, its first layer takes the products of these pairs of columns."""

    def __init__(
        self, layers: Sequence[Layer], products: Sequence[tuple[slice, slice]] = (), norm: BatchNorm | None = None
    ) -> None:
        super().__init__(layers)
        self.products, self.norm = products, norm or nn.Identity()

    def forward(self, inputs: Tensor) -> Tensor:
        if self.products:
            inputs = torch.cat([inputs, *(inputs[:, one] * inputs[:, other] for one, other in self.products)], dim=1)
        x: Tensor = self.layers[0].linear(self.norm(inputs))
        logits = self.after_first_product(x)
        if isinstance(self.layers[0].activation, nn.ReLU):
            return logits
        # A huge input can overflow here, and a sigmoid would turn that into a plausible score. This makes it NaN.
        return logits + (x - x).sum(1)


class AttentionUnit(nn.Module):
    """Weighs each key k against the query q by an MLP over [q, k, q-k, q*k], or over [q, k] if `additive`.

    With `timed`, an entry's age follows its key, and is the MLP's last input.
    """

    def __init__(
        self,
        query_width: int,
        key_width: int,
        layers: Callable[[int], list[Layer]],
        softmax: bool,
        additive: bool,
        timed: bool = False,
    ) -> None:
        """`layers` makes the MLP's, given the width of its input."""
        super().__init__()
        if not additive and query_width != key_width:
            raise ExportError(f"the attention query is {query_width} wide, and its keys are {key_width}")
        self.query_width, self.key_width, self.entry_width = query_width, key_width, key_width + timed
        self.softmax, self.additive = softmax, additive
        self.mlp = Mlp(layers((query_width + key_width if additive else 4 * key_width) + timed))

    def first_layer_terms(self) -> tuple[Tensor, Tensor, Tensor]:
        """The first layer's weights for q, for the entry and for q*k, each [units, width]."""
        weight = self.mlp.layers[0].linear.weight
        if self.additive:
            return weight[:, : self.query_width], weight[:, self.query_width :], weight[:, :0]
        width = self.key_width
        of_query, of_key, of_difference, of_product = (weight[:, i * width : (i + 1) * width] for i in range(4))
        return of_query + of_difference, torch.cat([of_key - of_difference, weight[:, 4 * width :]], dim=1), of_product

    def forward(self, query: Tensor, entries: Tensor) -> tuple[Tensor, Tensor]:
        """The interest [users, candidates, key width] and its weights [users, candidates, entries].

        `query` is [users, candidates, query width]. `entries` is [users, entries, entry width + ENTRY_EXTRAS],
        and one whose count is 0 is masked.
        """
        keys, counts = entries[..., : self.key_width], entries[:, None, :, COUNT]
        of_query, of_entry, of_product = self.first_layer_terms()
        by_entry = entries[..., :-ENTRY_EXTRAS] @ of_entry.T + self.mlp.layers[0].linear.bias
        x = (query @ of_query.T)[:, :, None] + by_entry[:, None]
        if not self.additive:
            x = x + (query[:, :, None] * keys[:, None]) @ of_product.T
        pairs = x.shape[:3]
        positions = entries[:, None, :, POSITION].long().expand(pairs)
        scores = self.mlp.after_first_product(x.flatten(0, 2), positions.flatten()).reshape(pairs)
        if self.softmax:
            weights = torch.where(counts > 0, scores + counts.clamp(min=1e-30).log(), _MASKED_SCORE).softmax(2)
        else:
            weights = scores * counts
        return weights @ keys, weights

    def over_padded(self, query: Tensor, entries: Tensor, real: Tensor) -> Tensor:
        """The interest of each row of `query`, in the `real` ones of its `entries` [rows, length, entry width]."""
        if torch.compiler.is_exporting():
            return self.as_published(query, entries, real)
        places = real.flatten().nonzero()[:, 0]
        return self.over_ragged(query, spread(entries.flatten(0, 1), places), places // real.shape[1])

    def as_published(self, query: Tensor, entries: Tensor, real: Tensor) -> Tensor:
        """As `over_padded`, in DIN's own form, which an export recognises and fuses."""
        keys, ages = entries[..., : self.key_width], [entries[..., -1:]] * (self.entry_width > self.key_width)
        queries = query[:, None].expand(-1, real.shape[1], -1)
        terms = [queries, keys] + ([] if self.additive else [queries - keys, queries * keys])
        scores = self.mlp.after_first_product(self.mlp.layers[0].linear(torch.cat(terms + ages, 2).flatten(0, 1)))
        return (self.padded_weights(scores.reshape(real.shape), real)[:, None] @ keys)[:, 0]

    def padded_weights(self, scores: Tensor, real: Tensor) -> Tensor:
        if self.softmax:
            scores = torch.where(real, scores, _MASKED_SCORE).softmax(1)
        return scores * real

    def over_ragged(self, query: Tensor, entries: Tensor, owners: Tensor) -> Tensor:
        """The interest of each row of `query`, in the `entries` [n, entry width] that `owners` gives to it.

        With no padding, no work is wasted and none enters Dice's statistics. A row that owns nothing gets zeros.
        `owners` is in ascending order.
        """
        return pooled(entries, self.ragged_weights(query, entries, owners), owners, len(query))[:, : self.key_width]

    def ragged_weights(self, query: Tensor, entries: Tensor, owners: Tensor) -> Tensor:
        """[n], in float32, for `owners` in any order."""
        of_query, weight, of_product = self.first_layer_terms()
        if not self.additive:
            entries = torch.cat([entries, spread(query, owners) * entries[:, : self.key_width]], dim=1)
            weight = torch.cat([weight, of_product], dim=1)
        by_query = linear(query, of_query, self.mlp.layers[0].linear.bias, self.training)
        scores = self.mlp.after_first_product(ragged_linear(entries, weight, by_query, owners)).float()
        if not self.softmax:
            return scores
        zeros = scores.new_zeros(len(query))
        highest = zeros.scatter_reduce(0, owners, scores.detach(), "amax", include_self=False)
        scores = (scores - highest[owners]).exp()
        return scores / zeros.index_add(0, owners, scores).index_select(0, owners)
