"""Train the model that `dinserve demo` serves, on a seeded synthetic ad log.

    python model_export/train_demo.py [OUT]

Each user favours a few categories, and their history is mostly ads from those. A click is likelier in a
favoured category, for a better ad, for a category that suits the user's gender, and at a lower price.
"""

import sys
from pathlib import Path

import torch
from torch import Tensor, nn

from dinexport.activations import Dice
from dinexport.export import Original, write_bundle
from dinexport.items import Items
from dinexport.layers import MlpConfig
from dinexport.model import Batch, Din
from dinserve.demo import DEMO_BUNDLE
from dinserve.features import Attention, Catalogue, DenseFeature, Features, History, IdFeature, Table

USERS, ITEMS, CATEGORIES, GENDERS, MAX_HISTORY = 1000, 3000, 30, 3, 50
STEPS, BATCH = 4000, 256
NEW_AD_RATE = 0.03  # Ads shown without their id, so that the model learns what an unknown one is worth.

FEATURES = Features(
    tables={
        "user": Table(rows=USERS + 1, width=4),
        "gender": Table(rows=GENDERS, width=2),
        "item": Table(rows=ITEMS + 1, width=8),
        "category": Table(rows=CATEGORIES + 1, width=16),
    },
    inputs=(
        IdFeature(name="user_id", table="user"),
        IdFeature(name="gender", table="gender"),
        IdFeature(name="item_id", table="item"),
        IdFeature(name="cate_id", table="category"),
        DenseFeature(name="price", fill=0.5),
    ),
    histories=(
        History(
            name="clicks",
            features=(
                IdFeature(name="hist_item_id", table="item", attribute="item_id"),
                IdFeature(name="hist_cate_id", table="category", attribute="cate_id"),
            ),
            max_length=MAX_HISTORY,
        ),
    ),
    attention=(Attention(name="interest", history="clicks", query=("item_id", "cate_id")),),
)


def category_of(items: Tensor) -> Tensor:
    return (items - 1) % CATEGORIES + 1


class AdLog:
    def __init__(self) -> None:
        self.gender = torch.randint(GENDERS, (USERS + 1,))
        self.eagerness = 0.3 * torch.randn(USERS + 1)
        self.quality = 0.5 * torch.randn(ITEMS + 1)
        self.price = (0.6 * torch.randn(ITEMS + 1) - 0.8).exp()
        self.appeal = 0.3 * torch.randn(GENDERS, CATEGORIES + 1)

    def items(self) -> Items:
        ids = torch.arange(1, ITEMS + 1)
        rows = zip(ids.tolist(), category_of(ids).tolist(), self.price[1:].tolist(), strict=True)
        catalogue = Catalogue(key="item_id", attributes=("cate_id", "price"))
        return Items(catalogue, {item: [category, round(price, 2)] for item, category, price in rows})

    def impressions(self, count: int) -> tuple[Batch, Tensor]:
        """The rows, and their true click probabilities."""
        users = torch.randint(1, USERS + 1, (count,))
        # Interests drift, so only the history reveals them, and the user's id doesn't.
        favourites = torch.randint(1, CATEGORIES + 1, (count, 3))

        def ads(columns: int, favoured_share: float) -> Tensor:
            favoured = favourites.gather(1, torch.randint(3, (count, columns)))
            favoured = favoured + CATEGORIES * torch.randint(ITEMS // CATEGORIES, (count, columns))
            other = torch.randint(1, ITEMS + 1, (count, columns))
            return torch.where(torch.rand(count, columns) < favoured_share, favoured, other)

        items, history = ads(1, 0.3)[:, 0], ads(MAX_HISTORY, 0.85)
        categories = category_of(items)
        logits = (
            -2.8
            + 2.0 * (favourites == categories[:, None]).any(1)
            + self.quality[items]
            + self.eagerness[users]
            + self.appeal[self.gender[users], categories]
            - 0.8 * self.price[items]
        )
        values = {
            "user_id": users,
            "gender": self.gender[users],
            "item_id": items.masked_fill(torch.rand(count) < NEW_AD_RATE, -1),
            "cate_id": categories,
            "price": self.price[items, None],
            "hist_item_id": history,
            "hist_cate_id": category_of(history),
        }
        lengths = (torch.rand(count) ** 2 * (MAX_HISTORY + 1)).long()
        return Batch(values, {"hist_item_id": lengths, "hist_cate_id": lengths}), logits.sigmoid()


def train(log: AdLog) -> Din:
    model = Din.untrained(FEATURES, attention=MlpConfig([32, 16], Dice), head=MlpConfig([64, 32], Dice))
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=STEPS)
    for _ in range(STEPS):
        batch, probabilities = log.impressions(BATCH)
        optimizer.zero_grad()
        torch.autograd.backward(nn.functional.binary_cross_entropy_with_logits(model(batch), probabilities.bernoulli()))
        optimizer.step()
        schedule.step()

    batch, probabilities = log.impressions(20_000)
    with torch.no_grad():
        scores = model.eval()(batch).sigmoid()
    for name, guess in [("constant", probabilities.mean()), ("model", scores), ("truth", probabilities)]:
        loss = nn.functional.binary_cross_entropy(guess.expand_as(scores), probabilities)
        print(f"Expected log loss on new rows, {name}: {loss:.4f}")
    return model


if __name__ == "__main__":
    torch.manual_seed(0)
    ad_log = AdLog()
    trained = train(ad_log)
    original = Original("the torch model that was trained", lambda batch, _: trained(batch).sigmoid())
    out = Path(sys.argv[1]) if len(sys.argv) > 1 else DEMO_BUNDLE
    write_bundle(trained, out, "a demo DIN trained on synthetic clicks", [original], items=ad_log.items())
