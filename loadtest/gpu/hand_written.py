"""A ranker that no framework has: a user side, an attention unit, a wide part, LayerNorm and two outputs."""

from typing import Any

import torch
from torch import Tensor, nn

USERS, TAGS, ITEMS, CATEGORIES, LENGTH, _WIDTH = 30, 12, 300, 9, 8, 4


class TwoTasks(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.user, self.tag, self.item, self.category = (
            nn.Embedding(rows, _WIDTH) for rows in (USERS, TAGS, ITEMS, CATEGORIES)
        )
        self.wide = nn.Embedding(CATEGORIES, 1)
        self.attention = nn.Sequential(nn.Linear(4 * _WIDTH, 8), nn.ReLU(), nn.Linear(8, 1))
        self.head = nn.Sequential(nn.Linear(5 * _WIDTH + 1, 16), nn.LayerNorm(16), nn.ReLU(), nn.Linear(16, 2))

    def forward(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        item, keys = self.item(batch["item_id"]), self.item(batch["seen"])
        query = (item + self.user(batch["user_id"]))[:, None].expand_as(keys)
        weights = self.attention(torch.cat([query, keys, query - keys, query * keys], dim=2))
        interest = (weights * (batch["seen"] != 0)[..., None] * keys).sum(1)
        tags = (self.tag(batch["tags"]) * (batch["tags"] != 0)[..., None]).sum(1)
        parts = [self.user(batch["user_id"]), tags, item, self.category(batch["cate_id"]), interest]
        logits = self.head(torch.cat([*parts, batch["price"][:, None]], dim=1)) + self.wide(batch["cate_id"])
        return {"click": logits[:, 0].sigmoid(), "buy": logits[:, 1].sigmoid()}


def two_tasks() -> tuple[TwoTasks, dict[str, Any]]:
    """Always with the same weights, and with what `export_model` needs to be told."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = TwoTasks().eval()
    example = {
        "user_id": [1, 2, 3],
        "tags": [[1, 2, 0], [3, 0, 0], [4, 5, 6]],
        "item_id": [4, 5, 6],
        "cate_id": [1, 3, 2],
        "price": [0.1, 0.5, 0.9],
        "seen": [[*range(7, 7 + length), *[0] * (LENGTH - length)] for length in (2, LENGTH, 5)],
    }
    batch = {name: torch.tensor(values) for name, values in example.items()}
    return model, {"example": batch, "user": ["user_id", "tags"], "history": ["seen"], "keeps": "last"}
