"""Encoders, which rewrite a history before attention reads it. They never see the candidate."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from dinexport.nn.cpu_training import Linear, applies_to, linear, self_attention, spread

_MASKED_SCORE = -1e9


def attend(projected: Tensor, allowed: Tensor, heads: int) -> Tensor:
    """Self-attention, from [users, entries, 3 * inner], with `allowed` [users, 1 or queries, keys]."""
    query, key, value = torch.unflatten(projected, 2, (3, heads, -1)).permute(2, 0, 3, 1, 4)
    scores = (query * query.shape[3] ** -0.5) @ key.mT + torch.where(allowed, 0, _MASKED_SCORE)[:, None]
    attended: Tensor = (scores.softmax(3) @ value).transpose(1, 2).flatten(2)
    return attended


def attend_ragged(projected: Tensor, lengths: Tensor, heads: int) -> Tensor:
    """As `attend`, within runs of these lengths.

    Without the kernel they go through in logarithmic length buckets, so that none is padded to over twice its length.
    """
    if applies_to(projected):
        return self_attention(projected, lengths, heads)
    starts, buckets = lengths.cumsum(0) - lengths, lengths.log2().ceil()
    places, outputs = [lengths[:0]], [projected[:0, : projected.shape[1] // 3]]
    for bucket in torch.unique(buckets[lengths > 0]):
        members = buckets == bucket
        steps = torch.arange(int(lengths[members].max()), device=lengths.device)
        real, padded = steps < lengths[members, None], (starts[members, None] + steps).clamp(max=len(projected) - 1)
        attended = attend(projected.index_select(0, padded.flatten()).view(*padded.shape, -1), real[:, None], heads)
        places.append(padded[real])
        outputs.append(attended.flatten(0, 1).index_select(0, real.flatten().nonzero()[:, 0]))
    return torch.cat(outputs).index_select(0, torch.cat(places).argsort())


class SequenceEncoder(nn.Module):
    """From keys [users, entries, width], padded on the right, and which are real, to [outputs, users, entries, width].

    Padding never reaches a real entry, and comes out as zeros.
    """

    def __init__(self, width: int, outputs: int) -> None:
        super().__init__()
        self.width, self.outputs = width, outputs

    def over_ragged(self, keys: Tensor, owners: Tensor) -> list[Tensor]:
        """Each output, [n, width], for the n keys of several histories, which `owners` numbers in ascending order."""
        raise NotImplementedError


class Transformer(SequenceEncoder):
    """One layer, normalised before each part. Positions count back from the newest entry."""

    def __init__(self, width: int, heads: int, max_length: int) -> None:
        super().__init__(width, 1)
        self.heads, inner = heads, -(-width // heads) * heads
        self.positions = nn.Parameter(torch.zeros(max_length, width))
        self.project, self.join = (nn.Sequential(nn.LayerNorm(width), Linear(width, 3 * inner)), Linear(inner, width))
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width), Linear(width, 2 * width), nn.ReLU(), last := Linear(2 * width, width)
        )
        for tensor in (*self.join.parameters(), *last.parameters()):  # So it starts as no encoder at all.
            nn.init.zeros_(tensor)

    def forward(self, keys: Tensor, real: Tensor) -> Tensor:
        counted = real.long()
        x = keys + nn.functional.embedding(counted.sum(1, keepdim=True) - counted.cumsum(1), self.positions)
        return (self.layer(x, partial(attend, allowed=real[:, None])) * real[..., None])[None]

    def over_ragged(self, keys: Tensor, owners: Tensor) -> list[Tensor]:
        lengths = owners.bincount()
        newer = lengths.cumsum(0)[owners] - torch.arange(1, len(keys) + 1, device=keys.device)
        return [self.layer(keys + spread(self.positions, newer), partial(attend_ragged, lengths=lengths))]

    def layer(self, x: Tensor, attention: Callable[..., Tensor]) -> Tensor:
        """Of keys that have their positions in them."""
        x = x + self.join(attention(self.project(x), heads=self.heads))
        encoded: Tensor = x + self.feed_forward(x)
        return encoded


class Convolutions(SequenceEncoder):
    """An output for each size of window, as long and as wide as the input."""

    def __init__(self, width: int, windows: Sequence[int]) -> None:
        super().__init__(width, len(windows))
        self.windows = windows
        self.filters = nn.ModuleList(nn.Conv1d(width, width, window) for window in windows)

    def forward(self, keys: Tensor, real: Tensor) -> Tensor:
        channels = (keys * real[..., None]).mT
        outputs = [
            convolve(nn.functional.pad(channels, (window // 2, (window - 1) // 2))).mT
            for window, convolve in zip(self.windows, self.filters, strict=True)
        ]
        return torch.stack(outputs) * real[..., None]

    def over_ragged(self, keys: Tensor, owners: Tensor) -> list[Tensor]:
        with_zeros, outputs = nn.functional.pad(keys, (0, 0, 0, 1)), []
        for window, convolve in zip(self.windows, self.filters, strict=True):
            places = torch.arange(len(keys), device=keys.device)[:, None]
            places = places + torch.arange(window, device=keys.device) - window // 2
            inside = places.clamp(0, len(keys) - 1)
            places = torch.where((places == inside) & (owners[inside] == owners[:, None]), places, len(keys))
            around = spread(with_zeros, places.flatten()).view(len(keys), window * self.width) if window > 1 else keys
            weight, bias = map(convolve.get_parameter, ("weight", "bias"))
            outputs.append(linear(around, weight.mT.flatten(1), bias, self.training))
        return outputs


class OneHistory(nn.Module):
    """An encoder as the server calls it."""

    def __init__(self, encoder: SequenceEncoder) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, keys: Tensor) -> Tensor:
        encoded: Tensor = self.encoder(keys[None], torch.ones_like(keys[None, :, 0], dtype=torch.bool))
        return encoded[:, 0]
