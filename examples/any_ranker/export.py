"""A hand-written DIN with LayerNorm and a cross layer, exported as its own graph: python export.py FOLDER"""

import sys

import torch
from torch import Tensor, nn

import dinexport


class MyRanker(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.users, self.items = nn.Embedding(100, 8), nn.Embedding(500, 8, padding_idx=0)
        self.attention = nn.Sequential(nn.Linear(32, 16), nn.PReLU(), nn.Linear(16, 1))
        self.norm, self.cross = nn.LayerNorm(25), nn.Linear(25, 25)
        self.mlp = nn.Sequential(nn.Linear(25, 32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 1))

    def forward(self, batch: dict[str, Tensor]) -> Tensor:
        item, keys = self.items(batch["item_id"]), self.items(batch["clicked"])
        query = item[:, None].expand_as(keys)
        scores = self.attention(torch.cat([query, keys, query - keys, query * keys], dim=2))
        weights = scores.masked_fill(batch["clicked"][..., None] == 0, -1e9).softmax(1)
        interest = (weights * keys).sum(1)
        x = self.norm(torch.cat([self.users(batch["user_id"]), item, interest, batch["price"][:, None]], dim=1))
        return self.mlp(x * self.cross(x) + x).sigmoid()


def main(folder: str) -> MyRanker:
    model = MyRanker()  # Train it here.
    batch = {
        "user_id": torch.tensor([7, 31]),
        "item_id": torch.tensor([45, 260]),
        "price": torch.tensor([0.2, 0.7]),
        "clicked": torch.tensor([[37, 99, 4] + [0] * 17, [212] + [0] * 19]),
    }
    dinexport.export_model(model, folder, example=batch, user=["user_id"], history=["clicked"])
    return model


if __name__ == "__main__":
    main(sys.argv[1])
