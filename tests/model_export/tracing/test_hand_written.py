"""Modules as people write them. Only those in ALWAYS run, unless DINSERVE_SEEDS is set."""

import copy
import os
import runpy
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from dinexport import export_model
from dinserve.bundle.reader import Bundle
from tests.cases import ROOT
from tests.model_export.tracing.traffic import Ids, Numbers, Traffic, assert_serves

L, D = 6, 4
TRAFFIC = Traffic(
    {"user": Ids(40), "age": Numbers()},
    {"item": Ids(70), "cat": Ids(12), "price": Numbers(), "tags": Ids(15, 3)},
    {"hist": Ids(70, L), "hist_cat": Ids(12, L), "dwell": Numbers(1, L)},
)
HISTORY = list(TRAFFIC.history)
CASES = {}


def case(cls):
    CASES[cls.__name__] = cls
    return cls


def mlp(*sizes, activation=nn.ReLU):
    layers = [each for pair in pairwise(sizes) for each in (nn.Linear(*pair), activation())]
    return nn.Sequential(*layers[:-1])


class Base(nn.Module):
    """A subclass makes an interest of the history. Its attributes say how it is called and what must come of it."""

    options, padding, shortest, units = {"history": HISTORY}, {}, 0, None
    sent = None

    def __init__(self, width=D):
        super().__init__()
        sizes = {"user": 40, "item": 70, "cat": 12}
        self.tables = nn.ModuleDict({name: nn.Embedding(size, D) for name, size in sizes.items()})
        self.att, self.head = mlp(4 * D, 8, 1, activation=nn.Sigmoid), mlp(3 * D + 1 + width, 16, 1)

    def inputs(self, rows):
        return {name: each for name, each in rows.items() if not name.endswith("_len")}

    def scores(self, query, keys):
        query = query.unsqueeze(1).expand(-1, keys.size(1), -1)
        return self.att(torch.cat([query, keys, query - keys, query * keys], -1)).squeeze(-1)

    def logit(self, x):
        vectors = {name: table(x[name]) for name, table in self.tables.items()}
        interest = self.interest(x, vectors["item"], self.tables["item"](x["hist"]))
        return self.head(torch.cat([*vectors.values(), x["price"].unsqueeze(1), interest], 1))

    def forward(self, x):
        return torch.sigmoid(self.logit(x)).squeeze()

    def interest(self, x, query, keys):
        return (self.scores(query, keys).masked_fill(x["hist"] == 0, -1e9).softmax(1).unsqueeze(2) * keys).sum(1)

    def served(self, result):
        return result


@case
class MaskedByLength(Base):
    units, sent = 1, "user item cat price hist"

    def inputs(self, rows):
        return super().inputs(rows) | {"seq_len": rows["hist_len"], "label": torch.ones(len(rows["item"]))}

    def interest(self, x, query, keys):
        mask = torch.arange(L, device=keys.device)[None] < x["seq_len"][:, None]
        return torch.bmm((self.scores(query, keys) * mask.float()).unsqueeze(1), keys).squeeze(1)


@case
class FloatMaskAndDwell(Base):
    options = {"history": [*HISTORY, "hist_mask"], "logits": True}  # noqa: RUF012
    units, sent = 1, "user item cat price hist dwell"

    def inputs(self, rows):
        return super().inputs(rows) | {"hist_mask": (rows["hist"] > 0).float()}

    def forward(self, x):
        return self.logit(x)

    def served(self, result):
        return result.sigmoid()

    def interest(self, x, query, keys):
        return torch.einsum("bl,bld->bd", self.scores(query, keys) * x["hist_mask"] * x["dwell"].log1p(), keys)


@case
class MinusInfinity(Base):
    shortest, units = 1, 1

    def interest(self, x, query, keys):
        weights = F.softmax(torch.where(x["hist"] > 0, self.scores(query, keys) / D**0.5, float("-inf")), dim=-1)
        return (weights[..., None] * keys).sum(dim=1)


@case
class MultiheadWithPaddingMask(Base):
    shortest, sent = 1, "user item cat price hist"

    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(D, 2, dropout=0.1, batch_first=True)

    def inputs(self, rows):
        return super().inputs(rows) | {"padding_mask": rows["hist"] == 0}

    def interest(self, x, query, keys):
        return self.attention(query[:, None], keys, keys, key_padding_mask=x["padding_mask"])[0][:, 0]


@case
class MultiheadOverNothing(MultiheadWithPaddingMask):
    shortest = 0

    def interest(self, x, query, keys):
        return self.attention(query[:, None], keys, keys, x["padding_mask"], need_weights=False)[0][:, 0]


@case
class PackedGru(Base):
    shortest = 1

    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(D, D, batch_first=True)

    def interest(self, x, query, keys):
        lengths = (x["hist"] != 0).sum(1).cpu()
        packed = nn.utils.rnn.pack_padded_sequence(keys, lengths, batch_first=True, enforce_sorted=False)
        return self.gru(packed, torch.ones(1, keys.size(0), D))[1].squeeze(0)


@case
class LeftPaddedTransformer(Base):
    padding = {"left": True}  # noqa: RUF012

    def __init__(self):
        super().__init__()
        self.positions = nn.Embedding(L + 1, D)
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(D, 2, 8, batch_first=True), 2)

    def interest(self, x, query, keys):
        steps = torch.cat([keys, query[:, None]], 1) + self.positions(torch.arange(L + 1))
        return self.encoder(steps, src_key_padding_mask=F.pad(x["hist"] == 0, (0, 1)))[:, -1]


@case
class TransformerOverTheHistory(Base):
    shortest = 1

    def __init__(self):
        super().__init__()
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(D, 2, 8, batch_first=True), 1)

    def interest(self, x, query, keys):
        real = (x["hist"] != 0).unsqueeze(-1)
        return (self.encoder(keys, src_key_padding_mask=~real[..., 0]) * real).sum(1) / real.sum(1).clamp(min=1)


@case
class CausalAttention(Base):
    def interest(self, x, query, keys):
        steps = F.scaled_dot_product_attention(keys, keys, keys, is_causal=True)
        last = ((x["hist"] != 0).sum(1) - 1).clamp(min=0)
        return steps[torch.arange(len(steps)), last] * query


@case
class PlainGru(Base):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(2 * D, D, batch_first=True)

    def interest(self, x, query, keys):
        self.gru.flatten_parameters()
        steps, last = self.gru(torch.cat([keys, self.tables["cat"](x["hist_cat"])], -1))
        return super().interest(x, query, steps) + last[-1]


@case
class PackedLstm(Base):
    options = {"history": [*HISTORY, "n"]}  # noqa: RUF012
    sent = "user item cat price hist"

    def __init__(self):
        super().__init__(4 * D)
        self.lstm = nn.LSTM(D, D, num_layers=2, batch_first=True, bidirectional=True)

    def inputs(self, rows):
        return super().inputs(rows) | {"n": rows["hist_len"]}

    def interest(self, x, query, keys):
        packed = pack_padded_sequence(keys, x["n"].clamp(min=1).cpu(), batch_first=True, enforce_sorted=False)
        steps, (hidden, cells) = self.lstm(packed)
        steps, _ = pad_packed_sequence(steps, batch_first=True)
        return torch.cat([steps.sum(1), hidden[-1], cells[0]], 1)


@case
class Bags(Base):
    def __init__(self):
        super().__init__(3 * D)
        self.mean, self.most = (nn.EmbeddingBag(15, D, mode=mode, padding_idx=0) for mode in ("mean", "max"))
        self.weighted = nn.EmbeddingBag(70, D, mode="sum", max_norm=1.0)

    def interest(self, x, query, keys):
        offsets = torch.arange(x["hist"].size(0)) * L
        weighted = self.weighted(x["hist"].flatten(), offsets, x["dwell"].flatten())
        return torch.cat([self.mean(x["tags"]), self.most(x["tags"]), weighted], 1)


@case
class PaddedWithTheLastRow(Base):
    padding = {"filler": 70}  # noqa: RUF012
    options = {"history": ["hist", "dwell"]}  # noqa: RUF012

    def __init__(self):
        super().__init__()
        self.tables["item"] = nn.Embedding(71, D, padding_idx=70)

    def interest(self, x, query, keys):
        return (self.scores(query, keys).masked_fill(~(x["hist"] != 70), -1e9).softmax(1).unsqueeze(2) * keys).sum(1)


@case
class PaddedWithMinusOne(Base):
    padding = {"filler": -1}  # noqa: RUF012

    def logit(self, x):
        mask = (x["hist"] >= 0).unsqueeze(-1)
        keys = self.tables["item"](x["hist"].clamp(min=0)) * mask
        vectors = [table(x[name]) for name, table in self.tables.items()]
        return self.head(torch.cat([*vectors, x["price"][:, None], keys.sum(1) / mask.sum(1).clamp(min=1)], 1))


@case
class OneTableWithOffsets(Base):
    options = {}  # noqa: RUF012

    def __init__(self):
        super().__init__()
        self.table, self.first_order = nn.Embedding(122, D), nn.Embedding(122, 1)
        self.register_buffer("offsets", torch.tensor([0, 40, 110]))
        self.deep = nn.Sequential(nn.Linear(3 * D + 2, 9), nn.BatchNorm1d(9), nn.GELU(), nn.Dropout(), nn.Linear(9, 1))

    def logit(self, x):
        ids = torch.stack([x["user"], x["item"], x["cat"]], 1) + self.offsets
        vectors = self.table(ids) * 0.3
        pairs = 0.5 * (vectors.sum(1).pow(2) - vectors.pow(2).sum(1)).sum(1, keepdim=True)
        numbers = torch.stack([x["age"], x["price"]], dim=-1)
        return self.first_order(ids).mean(1) + pairs + self.deep(torch.cat([vectors.view(-1, 3 * D), numbers], 1))


@case
class BucketsAndOneHot(Base):
    options = {}  # noqa: RUF012

    def __init__(self):
        super().__init__(D + 12)
        self.register_buffer("bounds", torch.tensor([0.25, 0.5, 0.75]))
        self.buckets, self.hashed = nn.Embedding(4, D), nn.Embedding(11, D)

    def interest(self, x, query, keys):
        crossed = self.buckets(torch.bucketize(x["age"], self.bounds)) * self.hashed((x["user"] * 7 + x["cat"]) % 11)
        return torch.cat([crossed, F.one_hot(x["cat"], 12).float()], 1)


@case
class ChecksAndShortcuts(Base):
    def interest(self, x, query, keys):
        assert x["item"].max() < 70, "unknown item"
        if torch.isnan(keys).any():
            raise ValueError("NaN in the table")
        real = x["hist"] != 0
        if not real.any():
            return torch.zeros_like(query)
        weights = self.scores(query, keys)
        weights[~real] = 0
        return (weights.unsqueeze(-1) * keys).sum(1)


@case
class SeveralOutputs(Base):
    options = {"history": HISTORY, "regression": ["stay"]}  # noqa: RUF012

    def __init__(self):
        super().__init__()
        self.towers = nn.ModuleList([mlp(D, 5, 1), mlp(D, 5, 1)])

    def forward(self, x):
        self.last_logit = self.logit(x)
        click, item = self.last_logit.sigmoid().view(-1), self.tables["item"](x["item"])
        buy, stay = (tower(item)[:, 0] for tower in self.towers)
        return {"click": click, "vector": item, "buy": click * buy.sigmoid(), "stay": 100 * stay, "loss": stay.sum()}

    def served(self, result):
        return torch.stack([result[name] for name in ("click", "buy", "stay")], 1)


@case
class TwoClasses(Base):
    options = {"history": HISTORY, "outputs": {"click": 1}}  # noqa: RUF012

    def forward(self, x):
        return torch.cat([x["age"][:, None], self.logit(x)], 1).softmax(-1)

    def served(self, result):
        return result[:, 1]


@case
class ColumnsAndConvolution(Base):
    def __init__(self):
        super().__init__()
        self.convolution = nn.Conv1d(D + 1, D, 3, padding=1)

    def inputs(self, rows):
        columns = {name: each[:, None].int() for name, each in rows.items() if name in self.tables}
        doubles = {"dwell": rows["dwell"][..., None], "hist": rows["hist"]}
        return super().inputs(rows) | columns | {name: each.double() for name, each in doubles.items()}

    def forward(self, x):
        return super().forward(
            x | {name: x[name].squeeze(1) for name in self.tables} | {"hist": x["hist"].long()}
        ), None

    def served(self, result):
        return result[0]

    def interest(self, x, query, keys):
        steps = self.convolution(torch.cat([keys, x["dwell"].float()], 2).permute(0, 2, 1))
        return F.normalize(steps.max(dim=2).values, dim=-1) * F.cosine_similarity(query, keys[:, 0])[:, None]


@case
class TopEntries(Base):
    def interest(self, x, query, keys):
        likeness = (keys @ query.unsqueeze(2)).squeeze(2).masked_fill(x["hist"].eq(0), -1e4)
        top, places = likeness.topk(2, dim=1)
        return (keys.gather(1, places[..., None].expand(-1, -1, D)) * top.softmax(1)[..., None]).sum(1)


@case
class CutToTheLongest(MaskedByLength):
    units, shortest = None, 1

    def interest(self, x, query, keys):
        longest = x["seq_len"].max().item()
        keys, mask = keys[:, :longest], torch.arange(longest)[None] < x["seq_len"][:, None]
        return (keys * mask[..., None]).sum(1)


class Dice(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.alpha = nn.BatchNorm1d(8, affine=False), nn.Parameter(torch.randn(8))

    def forward(self, x):
        gate = self.norm(x.transpose(1, 2)).transpose(1, 2).sigmoid()
        return gate * x + (1 - gate) * self.alpha * x


@case
class KeywordsAndDice(Base):
    units = 1

    def __init__(self):
        super().__init__()
        self.att = mlp(4 * D, 8, 1, activation=Dice)

    def __call__(self, x=None, **named):
        return super().__call__(**named or {name: x[name] for name in ("user", "item", "cat", "price", "hist")})

    def forward(self, user, item, cat, price, hist, label=None):
        return super().forward({"user": user, "item": item, "cat": cat, "price": price, "hist": hist})

    def interest(self, x, query, keys):
        scores = self.scores(query, keys) + (1.0 - x["hist"].bool().float()) * -1e9
        return torch.matmul(scores.softmax(-1).view(len(keys), 1, L), keys).view(len(keys), -1)


@case
class TwoHistories(Base):
    options = {"history": [["hist", "dwell"], ["hist_cat"]]}  # noqa: RUF012
    units = 2

    def interest(self, x, query, keys):
        cats = self.tables["cat"]
        others = super().interest({"hist": x["hist_cat"]}, cats(x["cat"]), cats(x["hist_cat"]))
        return super().interest(x, query, keys) + others


@case
class IndexingAndALogarithm(Base):
    options = {}  # noqa: RUF012

    def logit(self, x):
        ids = torch.stack([x[name] for name in self.tables], 1)
        vectors = [table(ids[:, at]) for at, table in enumerate(self.tables.values())]
        tags = self.tables["item"].weight[x["tags"]].amax(1)
        return self.head(torch.cat([*vectors, torch.log(x["price"] + 0.01).unsqueeze(-1), tags], 1))


ALWAYS = ["FloatMaskAndDwell", "PackedLstm", "PaddedWithTheLastRow", "SeveralOutputs"]
EVERYTHING = bool(os.environ.get("DINSERVE_SEEDS"))


@pytest.mark.parametrize("name", CASES if EVERYTHING else ALWAYS)
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_it_serves_its_own_scores(tmp_path, name):
    torch.manual_seed(0)
    model = CASES[name]()
    before, attributes, random_state = copy.deepcopy(model.state_dict()), dict(vars(model)), torch.get_rng_state()
    example = model.inputs(TRAFFIC.batch(**model.padding))
    export_model(model, tmp_path, example=example, user=list(TRAFFIC.user), **model.options)
    assert vars(model) == attributes and all(each.training for each in model.modules())
    assert all(torch.equal(each, before[name]) for name, each in model.state_dict().items())
    assert torch.equal(torch.get_rng_state(), random_state)

    model.eval()
    features = Bundle.open(tmp_path).manifest.features
    traffic = TRAFFIC if model.options else TRAFFIC._replace(user=TRAFFIC.user | {"hist": Ids(70, L)}, history={})
    assert_serves(
        tmp_path, traffic, lambda rows: model.served(model(model.inputs(rows))), model.shortest, **model.padding
    )
    assert model.units in (None, len(features.graph.units))
    assert all(each.history for each in features.graph.units) or not features.histories  # For /explain
    assert not model.sent or set(model.sent.split()) == features.by_name.keys() - features.lengths_of.keys()


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16][0 if EVERYTHING else 2 :])
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_wrapped_weights_of_any_precision_are_served_in_float32(tmp_path, dtype):
    class Casting(Base):
        def logit(self, x):
            return super().logit(x | {"price": x["price"].to(self.cast)})

        def interest(self, x, query, keys):
            return (keys * (x["hist"] > 0).to(self.cast)[..., None]).mean(1)

    model = Casting().to(dtype)
    model.cast = dtype
    example = {name: each[:1] for name, each in model.inputs(TRAFFIC.batch()).items()} | {"request": ["a1"]}
    export_model(torch.compile(nn.DataParallel(model)), tmp_path, example=example, history=HISTORY)
    assert {each.dtype for each in model.parameters()} == {dtype}
    model.cast = torch.float32
    assert_serves(tmp_path, TRAFFIC, model.float().eval())


def test_the_examples_attention_is_fused(tmp_path):
    model = runpy.run_path(ROOT / "examples" / "any_ranker" / "export.py")["main"](tmp_path).eval()
    traffic = Traffic({"user_id": Ids(100)}, {"item_id": Ids(500), "price": Numbers()}, {"clicked": Ids(500, 20)})
    served = assert_serves(tmp_path, traffic, model)
    assert list(served.engine.paths.values()) == ["fused"]
    assert served.features.histories[0].features[0].attribute == "item_id"
    assert served.manifest.verified_against == "the live torch model"
