"""A hand-written DIN, saved for `dinserve export`: python model.py FOLDER"""

import json
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor, nn


class MyDin(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.users, self.items = nn.Embedding(100, 4), nn.Embedding(500, 8)
        self.score = nn.Sequential(nn.Linear(24, 16), nn.Sigmoid(), nn.Linear(16, 1))
        self.norm = nn.BatchNorm1d(21)
        self.mlp = nn.Sequential(nn.Linear(21, 32), nn.PReLU(), nn.Linear(32, 1))

    def forward(self, user: Tensor, item: Tensor, price: Tensor, clicked: Tensor) -> Tensor:
        """`clicked` is [rows, 20], padded with 0."""
        query, keys = self.items(item), self.items(clicked)
        q = query[:, None].expand_as(keys)
        scores = self.score(torch.cat([keys, q, q * keys], dim=2)) / 8**0.5
        weights = scores.masked_fill(clicked[..., None] == 0, -1e9).softmax(1)
        inputs = torch.cat([(weights * keys).sum(1), query, self.users(user), price[:, None]], dim=1)
        return torch.sigmoid(self.mlp(self.norm(inputs))[:, 0])


@torch.no_grad()
def save(model: MyDin, folder: Path) -> None:
    """The weights, and requests with the model's own scores, which the export must reproduce."""
    folder.mkdir(parents=True, exist_ok=True)
    save_file(model.eval().state_dict(), folder / "weights.safetensors")
    with (folder / "requests.jsonl").open("w") as file:
        for length in (0, 1, 5, 20):
            user, items, prices = torch.randint(100, (1,)), torch.randint(500, (6,)), torch.rand(6)
            clicked = torch.randint(500, (length,))
            scores = model(user.expand(6), items, prices, nn.functional.pad(clicked, (0, 20 - length)).expand(6, -1))
            request = {
                "user": {"user": user.item()},
                "history": {"clicked": clicked.tolist()},
                "candidates": {"item": items.tolist(), "price": prices.tolist()},
            }
            print(json.dumps({"request": request, "scores": scores.tolist()}), file=file)


if __name__ == "__main__":
    save(MyDin(), Path(sys.argv[1]))  # Yours would be trained.
