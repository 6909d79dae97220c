"""RecBole's DIN. It looks an item's attributes up itself, so they are joined into one table of item vectors."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dinexport.importers.interface import Imported, Trained
from dinexport.importers.recipe import HeadRecipe, Part, Recipe, UnitRecipe
from dinexport.importers.tensors import Tensors
from dinexport.importers.torch_modules import batch_norm, is_a, linear
from dinexport.nn.model import Batch
from dinexport.readers.pickles import origin_of
from dinserve.bundle.features import Attention, Features, History, IdFeature, Table
from dinserve.errors import ExportError
from dinserve.request.parsing import Request

TITLE = "RecBole"
_DIN = "recbole.model.sequential_recommender.din.DIN"
_UNIT, _VECTORS = "attention to history", "item vectors"
_SETTINGS = ("embedding_size", "mlp_hidden_size", "pooling_mode", "MAX_ITEM_LIST_LENGTH")
_FIRST_WEIGHT = "dnn_mlp_layers.mlp_layers.1.weight"
_ITEMS_AT_ONCE = 2**16


def _embedded(table: Tensor, values: Tensor, mode: str | None) -> Tensor:
    """A numeric value is a factor and a row. `mode` is how lists are pooled, and None for single values."""
    rows, factors = (values[..., 1].long(), values[..., :1]) if values.is_floating_point() else (values, 1)
    vectors, real = table[rows] * factors, (rows != 0)[..., None]
    if mode is None:
        return vectors
    if mode == "max":
        return torch.where(real.any(1), vectors.masked_fill(~real, -torch.inf).amax(1), 0)
    return (vectors * real).sum(1) / (real.sum(1).clamp(min=1) if mode == "mean" else 1)


def _fields(layer: Any, tensors: Tensors) -> Iterator[tuple[Tensor, Tensor, bool]]:
    """For each part of an item's vector, in order: its table, each item's values, and whether they are lists."""
    values = layer.item_feat.interaction
    for kind in ("token", "token_seq", "float", "float_seq"):
        names, sizes = (getattr(layer, f"{kind}_field_{what}")["item"] for what in ("names", "dims"))
        prefix, width, is_list = f"embedding_layer.{kind}_embedding_table.item", layer.embedding_size, "seq" in kind
        if is_list:
            tables = [tensors.take(f"{prefix}.{at}.weight", size, width) for at, size in enumerate(sizes)]
        else:
            tables = (
                list(torch.split(tensors.take(f"{prefix}.embedding.weight", sum(sizes), width), sizes)) if names else []
            )
        for name, table in zip(names, tables, strict=True):
            yield table, values[name].cpu(), is_list


def _item_vectors(layer: Any, tensors: Tensors) -> Table:
    fields, width = list(_fields(layer, tensors)), layer.embedding_size
    table, ids, _ = fields[0]
    if len(fields) > 1 or not torch.equal(ids, torch.arange(len(table))):
        table = torch.empty(len(ids), len(fields) * width)
        for columns, (own, values, is_list) in zip(torch.split(table, width, dim=1), fields, strict=True):
            for out, part in zip(
                torch.split(columns, _ITEMS_AT_ONCE), torch.split(values, _ITEMS_AT_ONCE), strict=True
            ):
                out[:] = _embedded(own, part, layer.pooling_mode if is_list else None)
    tensors.add(_VECTORS, table)
    lists = [at for at, (*_, is_list) in enumerate(fields) if is_list and layer.pooling_mode == "max"]
    return Table(
        rows=len(table), width=table.shape[1], max_pooled=tuple((at * width, (at + 1) * width) for at in lists)
    )


def _recipe(settings: dict[str, Any], table: Table) -> Recipe:
    item, sizes = settings["ITEM_ID_FIELD"], list(enumerate(settings["mlp_hidden_size"]))
    listed = item + settings["LIST_SUFFIX"]
    history = History(
        name="history",
        features=(IdFeature(name=listed, table=item, attribute=item),),
        max_length=settings["MAX_ITEM_LIST_LENGTH"],
        length_name=settings["ITEM_LIST_LENGTH_FIELD"],
    )
    attention = [
        linear(f"attention.att_mlp_layers.mlp_layers.{3 * at + 1}", units, None, "sigmoid") for at, units in sizes
    ]
    # Its Dice has no batch norm of its own and an alpha of 0, which makes it SiLU.
    stack = "dnn_mlp_layers.mlp_layers"
    head = [linear(f"{stack}.{4 * at + 1}", units, batch_norm(f"{stack}.{4 * at + 2}"), "SiLU") for at, units in sizes]
    return Recipe(
        features=Features(
            tables={item: table},
            inputs=(IdFeature(name=item, table=item),),
            histories=(history,),
            attention=(Attention(name=_UNIT, history=history.name, query=(item,)),),
            separators={listed: settings["seq_separator"]},
        ),
        tables={item: _VECTORS},
        attention={_UNIT: UnitRecipe(layers=(*attention, linear("attention.dense")), divide_by=table.width**0.5)},
        head=HeadRecipe(
            inputs=(Part(of=_UNIT), Part(of=item), Part(of=_UNIT, times=item)),
            layers=(*head, linear("dnn_predict_layers")),
        ),
    )


def describes_itself(content: Any) -> bool:
    if isinstance(content, dict):
        return origin_of(content.get("config")).startswith("recbole.")
    return isinstance(content, torch.nn.Module) and is_a(content, _DIN)


def load(trained: Trained) -> Imported:
    if not describes_itself(content := trained.content):
        raise ExportError(
            "a RecBole model needs the checkpoint that its trainer saved, which has the items' attributes"
        )
    if isinstance(content, dict):
        settings, weights = content["config"].final_config_dict, content["state_dict"]
        if (origin := getattr(content["config"].model_class, "origin", None)) != _DIN:
            raise ExportError(f"the RecBole model is {origin}, and not its DIN")
        layer = content["other_parameter"]["embedding_layer"]
    else:
        layer, weights = content.embedding_layer, content
        settings = layer.dataset.config.final_config_dict | {"mlp_hidden_size": content.mlp_hidden_size}
    for key, value in (trained.config.args or {}).items():
        if key in _SETTINGS and value != settings[key]:
            raise ExportError(
                f"the config doesn't fit the checkpoint, which needs none: {key} is {settings[key]!r} there"
            )

    tensors = Tensors.find(weights, _FIRST_WEIGHT)
    for name in tensors.names("embedding_layer."):
        if name.split(".")[2] == "user":  # They never reach the score.
            tensors.remove(name)
    recipe, preprocessing = _recipe(settings, _item_vectors(layer, tensors)), {}
    if trained.raw_values:
        tokens = np.asarray(layer.dataset.field2id_token[settings["ITEM_ID_FIELD"]]).tolist()
        preprocessing[settings["ITEM_ID_FIELD"]] = {"vocabulary": tokens[1:], "first_row": 1}
    return Imported(recipe, tensors, unsure=(), cuts_lists=True, preprocessing=preprocessing)


def live_scores(model: Any, features: Features, batch: Batch, request: Request) -> Tensor:
    inputs = {model.USER_ID: torch.zeros(request.count).long(), model.ITEM_SEQ_LEN: batch.lengths[model.ITEM_SEQ]}
    scores: Tensor = model.predict({name: each.to(model.device) for name, each in (inputs | batch.values).items()})
    return scores
