"""The benchmark's DIN, as a dinserve bundle and as a stock ONNX export."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from dinexport import export_model
from dinexport.export.graphs import quiet_exporter
from loadtest.peers.baseline import CATEGORIES
from loadtest.peers.deepctr import DIN, DenseFeat, SparseFeat, VarLenSparseFeat, randomize

ITEMS, USERS, WIDTH, MAX_HISTORY = 1_000_000, 100_000, 16, 1000
FOLDER, BUNDLE, STOCK_GRAPH = Path("build/benchmark"), "bundle", "stock.onnx"


def benchmark_din(items: int = ITEMS, max_history: int = MAX_HISTORY, width: int = WIDTH) -> Any:
    def history(name: str, size: int) -> Any:
        column = SparseFeat(f"hist_{name}", size, width, embedding_name=name)
        return VarLenSparseFeat(column, max_history, length_name="length")

    columns = [
        SparseFeat("user_id", USERS, width),
        SparseFeat("item_id", items, width),
        SparseFeat("cate_id", CATEGORIES, width),
        DenseFeat("price"),
        history("item_id", items),
        history("cate_id", CATEGORIES),
    ]
    model = DIN(columns, ["item_id", "cate_id"], dnn_hidden_units=(200, 80), att_hidden_size=(80, 40))
    randomize(model)
    with torch.no_grad():  # Keeps the sum over a long history from saturating the score.
        for tensor in model.attention.local_att.dense.parameters():
            tensor *= 0.2
    return model.eval()


def stock_interest(din: Any, query: Tensor, keys: Tensor) -> Tensor:
    """The framework's own layers, spared its padding, its mask and its look-up of the history per candidate."""
    weights: Tensor = din.attention.local_att(query[:, None], keys.expand(query.shape[0], -1, -1))
    return weights[..., 0] @ keys


def stock_scores(din: Any, user: Tensor, query: Tensor, price: Tensor, keys: Tensor) -> Tensor:
    inputs = torch.cat([user, query, stock_interest(din, query, keys), price], dim=1)
    scores: Tensor = din.out(din.dnn_linear(din.dnn(inputs)))[:, 0]
    return scores


class _HistorySentOnce(nn.Module):
    def __init__(self, din: Any) -> None:
        super().__init__()
        self.din = din

    def forward(
        self,
        user_id: Tensor,
        item_id: Tensor,
        cate_id: Tensor,
        price: Tensor,
        hist_item_id: Tensor,
        hist_cate_id: Tensor,
    ) -> Any:
        din, tables, count = self.din, self.din.embedding_dict, item_id.shape[0]
        query = torch.cat([tables["item_id"](item_id), tables["cate_id"](cate_id)], dim=1)
        keys = torch.cat([tables["item_id"](hist_item_id), tables["cate_id"](hist_cate_id)], dim=1)
        return stock_scores(din, tables["user_id"](user_id).expand(count, -1), query, price[:, None], keys)


def build(folder: Path, model: Any = None) -> None:
    model = model or benchmark_din()
    export_model(model, folder / BUNDLE)
    sizes = {"user_id": 1, "item_id": 3, "cate_id": 3, "price": 3, "hist_item_id": 5, "hist_cate_id": 5}
    examples = [
        torch.ones(size, dtype=torch.float32 if name == "price" else torch.int64) for name, size in sizes.items()
    ]
    with quiet_exporter():
        torch.onnx.export(
            _HistorySentOnce(model).eval(),
            tuple(examples),
            folder / STOCK_GRAPH,
            input_names=list(sizes),
            dynamic_shapes=tuple({0: torch.export.Dim.DYNAMIC} if size > 1 else None for size in sizes.values()),
            verbose=False,
        )
