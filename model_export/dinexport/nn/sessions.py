"""DSIN's layers, which never see the candidate."""

from contextlib import nullcontext

import torch
from torch import Tensor, nn

from dinexport.nn.cpu_training import Linear, spread, summed
from dinexport.nn.sequence_encoders import attend, attend_ragged


class SessionMeans(nn.Module):
    """Self-attention within each session, with a residual, and then the session's mean."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, inner = heads, -(-width // heads) * heads
        self.project, self.join = Linear(width, 3 * inner), Linear(inner, width)

    def forward(self, keys: Tensor, members: Tensor) -> Tensor:
        """[rows, sessions, width], from keys [rows, entries, width] and `members` [rows, entries, sessions].

        That is 1 at each real entry's session. A session's entries stand together, and after those of the next.
        """
        sizes = members.sum(1)
        if torch.compiler.is_exporting():
            marks = members.to(keys.dtype)
            attended = attend(self.project(keys), marks @ marks.mT > 0, self.heads)
            totals = marks.mT @ torch.cat([keys, attended], 2)
        else:
            rows, entries, sessions = members.nonzero().unbind(1)
            real = spread(keys.flatten(0, 1), rows * keys.shape[1] + entries)
            attended = attend_ragged(self.project(real), sizes.flip(1).flatten(), self.heads)
            totals = summed(torch.cat([real, attended], 1), rows * sizes.shape[1] + sessions, sizes.numel())
            totals = torch.unflatten(totals, 0, sizes.shape)
        means, width = totals / sizes.clamp(min=1)[..., None], keys.shape[2]
        interests: Tensor = means[..., :width] + self.join(means[..., width:])
        return interests


class BidirectionalLstm(nn.Module):
    """The sum of both directions' states, for [rows, length, width] padded on the right, which reaches neither."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.onwards, self.backwards = (nn.LSTM(width, width, batch_first=True) for _ in range(2))

    def forward(self, x: Tensor, real: Tensor) -> Tensor:
        places = torch.arange(x.shape[1], device=x.device)
        reverse = (places[:, None] + places + 1 == real.sum(1)[:, None, None]).to(x.dtype)
        # Many processors have no LSTM in bfloat16.
        with torch.autocast(x.device.type, enabled=False) if self.training else nullcontext():
            states: Tensor = self.onwards(x)[0] + reverse @ self.backwards(reverse @ x)[0]
        return states
