"""How to call a framework's model, and what its own feature columns say of its inputs and outputs."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from dinexport.importers import deepctr_torch, fuxictr, torch_rechub
from dinexport.importers.fuxictr_preprocessing import read_cuts, read_preprocessing, read_processor
from dinexport.importers.interface import SIDES, Config
from dinexport.importers.torch_modules import is_a
from dinexport.tracing.examples import entries_of
from dinexport.tracing.ranker import Lists, Rows
from dinserve.errors import ExportError

_ROWS = 8


class Column(NamedTuple):
    shape: tuple[int, ...] = ()
    """Of one row."""
    ids: int = 0
    """How many it has, or 0 if it takes numbers."""
    is_list: bool = False


class Framework(NamedTuple):
    title: str
    call: Callable[[Any, dict[str, Tensor]], Any]
    columns: Callable[[], Mapping[str, Column]] | None = None
    lists: Lists = Lists()
    names: Sequence[str] = ()
    """Of the outputs."""
    regression: Sequence[int] = ()
    """The places of the outputs that aren't probabilities."""
    settings: Mapping[str, Any] = {}
    """For the `Ranker`."""
    lacks_maxlen: bool = False

    def made_up_rows(self) -> Rows:
        if not self.columns:
            raise ExportError(
                "the model is from none of DeepCTR-Torch, torch-rechub and FuxiCTR, so give example=, one batch of "
                "the dictionary of tensors that its forward takes"
            )
        random, rows, columns = np.random.default_rng(0), dict[str, Any](), self.columns()
        longest = min((each.shape[0] for each in columns.values() if each.is_list), default=1)
        lengths = longest - np.arange(_ROWS) % longest
        for name, (shape, ids, is_list) in columns.items():
            if name in self.lists.lengths:
                rows[name] = lengths.reshape(_ROWS, *shape)
            elif is_list:
                side = self.lists.sides.get(name, {}).get("padding", "right")
                entries = random.integers(min(1, ids - 1), ids, (_ROWS, *shape))
                rows[name] = np.where(
                    entries_of(lengths, shape[0], side), entries, int(self.lists.fillers.get(name, 0))
                )
            elif ids:  # A table of field-aware vectors has several rows for each id.
                rows[name] = random.integers(min(ids, 2), size=(_ROWS, *shape))
            else:
                rows[name] = random.random((_ROWS, *shape), np.float32)
        return rows


def _held(model: nn.Module, *origins: str) -> Iterator[Any]:
    """The objects of these classes in any list that the model or one of its layers keeps."""
    for module in model.modules():
        for value in vars(module).values():
            if type(value) in (list, tuple):
                yield from (each for each in value if any(is_a(each, origin) for origin in origins))


def _with_dictionary(model: Any, inputs: dict[str, Tensor]) -> Any:
    """Or with keywords, if the forward pass has a parameter for each input."""
    parameters = inspect.signature(model.forward).parameters.values()
    if any(each.kind == each.VAR_KEYWORD for each in parameters) and len(parameters) == 1:
        return model(**inputs)
    named = {each.name: inputs[each.name] for each in parameters if each.name in inputs}
    first = next(iter(parameters), None)
    return model(**named) if first and first.name in named and (len(named) > 1 or len(inputs) == 1) else model(inputs)


UNKNOWN = Framework("torch", _with_dictionary)


def _with_matrix(model: Any, inputs: dict[str, Tensor]) -> Any:
    columns = (inputs[name] for name in model.feature_index)
    return model(torch.cat([(each if each.dim() > 1 else each[:, None]).float() for each in columns], dim=1))


def _of_deepctr(model: Any) -> Framework:
    sparse = {each.name: each for each in _held(model, "deepctr_torch.inputs.SparseFeat")}
    lists = {each.name: each for each in _held(model, "deepctr_torch.inputs.VarLenSparseFeat")}
    columns = {
        name: Column((stop - start,), getattr((sparse | lists).get(name), "vocabulary_size", 0), name in lists)
        for name, (start, stop) in model.feature_index.items()
    }
    lengths: dict[str, list[str]] = {}
    for each in lists.values():
        if each.length_name:
            lengths.setdefault(each.length_name, []).append(each.name)
    queries = getattr(model, "history_feature_list", None) or getattr(model, "item_features", ())
    history = [name for name in lists if name in {f"hist_{each}" for each in queries}]
    tasks = [each.task for each in (model.out if isinstance(model.out, nn.ModuleList) else [model.out])]
    if "multiclass" in tasks:
        raise ExportError("task is 'multiclass', and only 'binary' and 'regression' can be served")
    # ESMM checks the names of its tasks, and doesn't keep them.
    default_names = getattr(inspect.signature(type(model)).parameters.get("task_names"), "default", ())
    return Framework(
        deepctr_torch.TITLE,
        _with_matrix,
        lambda: columns,
        Lists([history] * bool(history), lengths, others=list(lists)),
        getattr(model, "task_names", default_names if isinstance(default_names, tuple) else ()),
        [place for place, task in enumerate(tasks) if task == "regression"],
    )


def _of_rechub(model: Any, features: list[Any], config: Config) -> Framework:
    lists = {each.name: each for each in features if hasattr(each, "pooling")}
    histories = [each.name for each in getattr(model, "history_features", ()) if each.name in lists]
    negatives = dict(zip((each.name for each in getattr(model, "neg_history_features", ())), histories, strict=False))

    def column(name: str) -> Column:
        own = [each for each in features if each.name == name]
        if not hasattr(own[0], "vocab_size"):
            return Column((own[0].embed_dim,) if own[0].embed_dim > 1 else ())
        shape = (torch_rechub.padded_length(negatives.get(name, name), config.maxlen),) if name in lists else ()
        return Column(shape, min(each.vocab_size for each in own), name in lists)

    fillers = {name: max(each.padding_idx or 0, 0) for name, each in lists.items() if each.padding_idx is not None}
    return Framework(
        torch_rechub.TITLE,
        _with_dictionary,
        lambda: {each.name: column(each.name) for each in features},
        Lists([[name] for name in histories], others=list(lists), fillers=fillers),
        regression=[place for place, task in enumerate(getattr(model, "task_types", ())) if task == "regression"],
        lacks_maxlen=True,
    )


def _with_labels(model: Any, inputs: dict[str, Tensor]) -> Any:
    result, labels = model(inputs), model.feature_map.labels
    return result["y_pred"] if "y_pred" in result else [result[f"{label}_pred"] for label in labels]


def _of_fuxictr(model: Any, raw_values: bool) -> Framework:
    specs = {name: spec for name, spec in model.feature_map.features.items() if spec["type"] != "meta"}
    lists = [name for name, spec in specs.items() if spec["type"] == "sequence"]

    def column(name: str) -> Column:
        spec = specs[name]
        if spec["type"] == "embedding":
            return Column((spec.get("pretrain_dim") or spec.get("embedding_dim") or model.feature_map.default_emb_dim,))
        return Column((spec["max_len"],) if name in lists else (), spec.get("vocab_size", 0), name in lists)

    fields = [value for name, value in vars(model).items() if name.endswith("sequence_field") and value]
    histories = dict.fromkeys(names for each in fields for names in fuxictr.field_groups(each))
    processor = read_processor(folder := Path(model.feature_map.data_dir))
    cuts = read_cuts(processor, lists, folder)
    sides = {name: cut.sides for name, cut in cuts.items()}
    sides |= {name: fuxictr.history_cut(names, cuts) for names in histories for name in names}
    activations = model.output_activation
    several = isinstance(activations, nn.ModuleList)
    return Framework(
        fuxictr.TITLE,
        _with_labels,
        lambda: {name: column(name) for name in specs},
        Lists(list(histories), others=lists, sides=sides),
        model.feature_map.labels if several else (),
        [at for at, each in enumerate(activations if several else [activations]) if isinstance(each, nn.Identity)],
        {
            "unsure": {*(() if cuts else SIDES), *(() if processor else ["preprocessing"])},
            "preprocessing": partial(read_preprocessing, folder, processor=processor) if raw_values else None,
            "unknown_rows": {name: spec["oov_idx"] for name, spec in specs.items() if spec.get("oov_idx") is not None},
            "separators": {name: cut.separator for name, cut in cuts.items()},
            "cuts_lists": True,
        },
    )


def framework_of(model: nn.Module, config: Config, raw_values: bool) -> Framework:
    if is_a(model, "fuxictr.pytorch.models.rank_model.BaseModel"):
        return _of_fuxictr(model, raw_values)
    if raw_values:
        raise ExportError("raw_values is for FuxiCTR and RecBole, which keep their tokens: give encoders")
    if is_a(model, "deepctr_torch.models.basemodel.BaseModel"):
        return _of_deepctr(model)
    kinds = [f"torch_rechub.basic.features.{kind}Feature" for kind in ("Dense", "Sparse", "Sequence")]
    if features := list(_held(model, *kinds)):
        return _of_rechub(model, features, config)
    return UNKNOWN
