"""Encoders, which rewrite a history before attention reads it. They never see the candidate."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from dinexport.nn.cpu_training import Linear

_MASKED_SCORE = -1e9


class SequenceEncoder(nn.Module):
    """From keys [users, entries, width], padded on the right, and which are real, to [outputs, users, entries, width].

    Padding never reaches a real entry, and comes out as zeros.
    """

    def __init__(self, width: int, outputs: int) -> None:
        super().__init__()
        self.width, self.outputs = width, outputs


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
        query, key, value = self.project(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        scores = (query * query.shape[3] ** -0.5) @ key.mT + torch.where(real, 0, _MASKED_SCORE)[:, None, None]
        x = x + self.join((scores.softmax(3) @ value).transpose(1, 2).flatten(2))
        encoded: Tensor = (x + self.feed_forward(x)) * real[..., None]
        return encoded[None]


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


class OneHistory(nn.Module):
    """An encoder as the server calls it."""

    def __init__(self, encoder: SequenceEncoder) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, keys: Tensor) -> Tensor:
        encoded: Tensor = self.encoder(keys[None], torch.ones_like(keys[None, :, 0], dtype=torch.bool))
        return encoded[:, 0]


def encode_ragged(encoder: SequenceEncoder, keys: Tensor, owners: Tensor) -> Tensor:
    """[outputs, n, width] for the n keys of several histories, which `owners` numbers in ascending order.

    They go through in logarithmic length buckets, so that none is padded to more than twice its length.
    """
    lengths = owners.bincount()
    starts, buckets = lengths.cumsum(0) - lengths, lengths.log2().ceil()
    places, outputs = [owners[:0]], [keys.new_zeros(encoder.outputs, 0, encoder.width)]
    for bucket in torch.unique(buckets[lengths > 0]):
        members = buckets == bucket
        steps = torch.arange(int(lengths[members].max()), device=keys.device)
        real, padded = steps < lengths[members, None], (starts[members, None] + steps).clamp(max=len(keys) - 1)
        encoded = encoder(keys.index_select(0, padded.flatten()).view(*padded.shape, -1), real)
        places.append(padded[real])
        outputs.append(encoded.flatten(1, 2).index_select(1, real.flatten().nonzero()[:, 0]))
    return torch.cat(outputs, dim=1).index_select(1, torch.cat(places).argsort())
