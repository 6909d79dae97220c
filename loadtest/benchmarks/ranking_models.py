"""The ranking workload: DeepCTR-Torch's models with their default networks, on 12 user ids, 5 item ids and a number."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dinexport import export_model
from dinexport.export.graphs import quiet_exporter
from loadtest.benchmarks.interfaces import Body
from loadtest.benchmarks.model import BUNDLE, STOCK_GRAPH, WIDTH
from loadtest.peers.deepctr import DenseFeat, SparseFeat, VarLenSparseFeat, models

USER = {"user_id": 100_000} | {f"user_{number}": 10 ** (1 + number % 3) for number in range(1, 12)}
ITEM = {"item_id": 100_000, "cate_id": 2000, "brand_id": 10_000, "shop_id": 10_000, "format_id": 10}
"""Like `USER`, the rows of each id's table."""
DIEN, HISTORY = "DIEN", 50
_SEEN = ["item_id", "cate_id"]


def _dien(columns: list[Any]) -> Any:
    for name in _SEEN:
        entry = SparseFeat(f"hist_{name}", ITEM[name], WIDTH, embedding_name=name)
        columns.append(VarLenSparseFeat(entry, HISTORY, length_name="length"))
    return models.DIEN(columns, _SEEN)


def _with_linear_part(kind: Any, columns: list[Any], **options: Any) -> Any:
    return kind(columns, columns, **options)


RANKERS: dict[str, Callable[[list[Any]], Any]] = {
    "DeepFM": partial(_with_linear_part, models.DeepFM),
    "DCN": partial(_with_linear_part, models.DCN),
    "DCNv2": partial(_with_linear_part, models.DCN, cross_parameterization="matrix"),
    "xDeepFM": partial(_with_linear_part, models.xDeepFM),
    "PNN": models.PNN,
    "AutoInt": partial(_with_linear_part, models.AutoInt),
    "MMoE": models.MMOE,
    DIEN: _dien,
}


@torch.no_grad()
def ranker(name: str) -> Any:
    """Always with the same weights, which all matter to the score and don't saturate it."""
    model = RANKERS[name]([*(SparseFeat(*each, WIDTH) for each in (USER | ITEM).items()), DenseFeat("price")])
    random = torch.Generator().manual_seed(0)
    for title, tensor in model.named_parameters():
        is_matrix = tensor.dim() > 1 and "embedding_dict" not in title and "bias" not in title
        tensor.normal_(0, max(tensor.shape[1:]) ** -0.5 if is_matrix else 0.1, generator=random)
    return model.eval()


def framework_rows(model: Any, body: Body) -> Tensor:
    """What the framework's forward pass takes. A history must be of the full length."""
    count, values = len(body["candidates"]["price"]), body["user"] | body["history"] | {"length": HISTORY}
    columns = {name: [value] * count for name, value in values.items()} | body["candidates"]
    return torch.cat([torch.tensor(columns[name]).float().reshape(count, -1) for name in model.feature_index], dim=1)


def build(name: str, model: Any, folder: Path, again: bool) -> None:
    """What the folder lacks. DIEN has no stock export, because of its packed sequences."""
    folder.mkdir(parents=True, exist_ok=True)
    if again or not (folder / BUNDLE).exists():
        export_model(model, folder / BUNDLE, user=list(USER))
    if name != DIEN and not (folder / STOCK_GRAPH).exists():
        example, shapes = torch.ones(3, len(model.feature_index)), ({0: torch.export.Dim.DYNAMIC},)
        with quiet_exporter():
            torch.onnx.export(
                model, (example,), folder / STOCK_GRAPH, input_names=["rows"], dynamic_shapes=shapes, verbose=False
            )
