"""The DIN of FuxiCTR's model zoo."""

from pathlib import Path
from typing import Any, Literal

import torch
from pydantic import BaseModel, NonNegativeInt, PositiveInt
from torch import Tensor

from dinexport.importers.fuxictr_preprocessing import Cut, read_cuts, read_preprocessing, read_processor
from dinexport.importers.interface import SIDES, Imported, Setting, Trained
from dinexport.importers.recipe import Activation, Dense, HeadRecipe, Part, Recipe, UnitRecipe
from dinexport.importers.tensors import Tensors
from dinexport.importers.torch_modules import batch_norm, linear, torch_activation, unwrapped
from dinexport.nn.model import Batch
from dinexport.readers.pickles import Inert, class_name
from dinexport.tables.json_files import read_json
from dinserve.bundle.features import Attention, DenseFeature, Features, History, IdFeature, MultiIdFeature, Table
from dinserve.errors import ExportError
from dinserve.request.parsing import Request

TITLE = "FuxiCTR"
_DICE_EPS = 1e-9
_EMBEDDINGS = "embedding_layer.embedding_layers"
_POOLINGS: dict[str, Any] = {"layers.MaskedAveragePooling()": "mean_of_nonzero", "layers.MaskedSumPooling()": "sum"}
_OVERRIDES: dict[str, Setting] = {"max_len": "maxlen", "feature_encoder": "pooling"}
"""What the feature map fixes, unless the config's `feature_specs` change it."""

Activations = str | list[str | None] | None
Fields = str | list[str | list[str]]


class Args(BaseModel):
    """Like the framework, it passes over the many other keys of an experiment's config."""

    model: Literal["DIN"] = "DIN"
    task: Literal["binary_classification"] = "binary_classification"
    embedding_dim: PositiveInt = 10
    dnn_hidden_units: list[PositiveInt] = [512, 128, 64]
    dnn_activations: Activations = "ReLU"
    net_dropout: float | list[float] = 0
    batch_norm: bool = False
    attention_hidden_units: list[PositiveInt] = [64]
    attention_hidden_activations: Activations = "Dice"
    attention_output_activation: str | None = None
    attention_dropout: float | list[float] = 0
    din_target_field: Fields = [["item_id", "cate_id"]]
    din_sequence_field: Fields = [["click_history", "cate_history"]]
    din_use_softmax: bool = False
    use_features: list[str] | None = None
    feature_specs: list[dict[str, Any]] | None = None


class Spec(BaseModel):
    type: Literal["meta", "numeric", "embedding", "categorical", "sequence"]
    vocab_size: NonNegativeInt = 0
    embedding_dim: PositiveInt | None = None
    max_len: NonNegativeInt = 0
    oov_idx: NonNegativeInt | None = None
    share_embedding: str | None = None
    feature_encoder: str | list[str] | None = None
    pretrained_emb: str | None = None
    pretrain_dim: PositiveInt | None = None
    pretrain_usage: Literal["init", "sum", "concat"] = "init"
    freeze_emb: bool = True


class _FeatureMap(BaseModel):
    features: list[dict[str, dict[str, Any]]]


def _specs(path: Path, args: Args) -> dict[str, Spec]:
    specs = {name: spec for each in read_json(path, _FeatureMap).features for name, spec in each.items()}
    for changes in args.feature_specs or ():
        for name in changes["name"] if isinstance(changes["name"], list) else [changes["name"]]:
            specs[name] |= changes
    return {name: Spec.model_validate(specs[name]) for name in args.use_features or specs}


def _owners(specs: dict[str, Spec]) -> dict[str, str]:
    """Whose weights each feature uses. It shares only with one that comes before it."""
    owners: dict[str, str] = {}
    for name, spec in specs.items():
        if spec.type != "meta":
            owners[name] = owners.get(spec.share_embedding or "", name)
    return owners


def _layers(
    prefix: str, sizes: list[int], names: Activations, dropout: float | list[float], norm: bool, last: str | None = None
) -> tuple[Dense, ...]:
    places = (f"{prefix}.{number}" for number in range(4 * len(sizes) + 2))

    def activation(name: str | None) -> Activation:
        at = next(places) if name else ""
        if name and name.lower() == "dice":
            return Activation(kind="Dice", alpha=f"{at}.alpha", batch_norm=batch_norm(f"{at}.bn", _DICE_EPS, False))
        return torch_activation(name or "linear", at)

    layers = []
    for index, units in enumerate(sizes):
        name = names[index] if isinstance(names, list) else names
        layers.append(linear(next(places), units, batch_norm(next(places)) if norm else None, activation(name)))
        if (dropout[index] if isinstance(dropout, list) else dropout) > 0:
            next(places)
    return (*layers, linear(next(places), 1, None, activation(last)))


def field_groups(fields: Fields) -> list[tuple[str, ...]]:
    return [
        (each,) if isinstance(each, str) else tuple(each) for each in ([fields] if isinstance(fields, str) else fields)
    ]


def _pooling(name: str, spec: Spec) -> Any:
    """A feature_encoder is Python that the framework evaluates. Only the known ones are matched."""
    texts = [spec.feature_encoder] if isinstance(spec.feature_encoder, str) else spec.feature_encoder or []
    if not texts:
        return None
    if spec.type == "sequence" and len(texts) == 1 and (pooling := _POOLINGS.get(texts[0].replace(" ", ""))):
        return pooling
    raise ExportError(f"{name} has the feature_encoder {spec.feature_encoder!r}, which can't be reproduced")


def history_cut(keys: tuple[str, ...], cuts: dict[str, Cut]) -> dict[str, Any]:
    """Without its tokenizers, nothing says how a long history was cut."""
    if not cuts:
        return {"keeps": None}
    if len({cuts[name].padding for name in keys}) > 1:
        raise ExportError(f"{', '.join(keys)} differ in padding, so their entries didn't line up in training")
    return cuts[keys[0]].sides


def _recipe(args: Args, specs: dict[str, Spec], cuts: dict[str, Cut]) -> Recipe:
    owners, width = _owners(specs), args.embedding_dim
    targets, sequences = field_groups(args.din_target_field), field_groups(args.din_sequence_field)
    if len(targets) != len(sequences):
        raise ExportError("din_target_field and din_sequence_field differ in length")
    histories, units, parts = [], [], dict[str, Part]()
    for query, keys in zip(targets, sequences, strict=True):
        for name in (*query, *keys):
            spec = specs.get(name, Spec(type="meta"))
            kind = "categorical" if _pooling(name, spec) else spec.type
            if kind != (expected := "sequence" if name in keys else "categorical"):
                raise ExportError(
                    f"attention takes {name}, which the feature map doesn't have as a plain {expected} feature"
                )
        if len({specs[name].max_len for name in keys}) > 1:
            raise ExportError(f"{', '.join(keys)} differ in max_len")
        attributes = dict(zip(keys, query, strict=False))
        features = tuple(IdFeature(name=name, table=owners[name], attribute=attributes.get(name)) for name in keys)
        sides = history_cut(keys, cuts)
        histories.append(
            History(name=keys[0], features=features, max_length=specs[keys[0]].max_len, masked_by=keys[:1], **sides)
        )
        units.append(
            Attention(name=f"attention to {keys[0]}", history=keys[0], query=query, softmax=args.din_use_softmax)
        )
        parts |= {name: Part(of=units[-1].name, columns=(at * width, (at + 1) * width)) for at, name in enumerate(keys)}

    inputs: list[IdFeature | DenseFeature] = []
    for name, owner in owners.items():
        spec = specs[name]
        if pooling := _pooling(name, spec):
            rules = {"pooling": pooling, "pools": "padded"} | (cuts[name].sides if cuts else {})
            inputs.append(MultiIdFeature(name=name, table=owner, max_length=spec.max_len, **rules))
        elif spec.type == "categorical":
            inputs.append(IdFeature(name=name, table=owner))
        elif spec.type == "numeric":
            inputs.append(DenseFeature(name=name))
            parts[name] = Part(of=name, through=f"{_EMBEDDINGS}.{owner}.weight")
        elif spec.type == "embedding":
            inputs.append(DenseFeature(name=name, width=spec.pretrain_dim or spec.embedding_dim or width))
            parts[name] = Part(of=name, through=f"embedding_layer.feature_encoders.{name}.weight")
        elif name not in parts:
            raise ExportError(f"the sequence {name} is neither pooled nor in din_sequence_field")

    tables = {
        name: Table(rows=spec.vocab_size, width=spec.embedding_dim or width, unknown_row=spec.oov_idx)
        for name, spec in specs.items()
        if owners.get(name) == name and spec.type in ("categorical", "sequence")
    }
    attention = (args.attention_hidden_units, args.attention_hidden_activations, args.attention_dropout, False)
    return Recipe(
        features=Features(
            tables=tables,
            inputs=tuple(inputs),
            histories=tuple(histories),
            attention=tuple(units),
            separators={name: cut.separator for name, cut in cuts.items()},
        ),
        tables={name: f"{_EMBEDDINGS}.{name}.weight" for name in tables},
        attention={
            unit.name: UnitRecipe(
                layers=_layers(
                    f"attention_layers.{index}.attention_layer.mlp", *attention, args.attention_output_activation
                )
            )
            for index, unit in enumerate(units)
        },
        head=HeadRecipe(
            inputs=tuple(parts.get(name, Part(of=name)) for name in owners),
            layers=_layers("dnn.mlp", args.dnn_hidden_units, args.dnn_activations, args.net_dropout, args.batch_norm),
        ),
    )


def _drop_repeats(tensors: Tensors, owners: dict[str, str]) -> None:
    """A state_dict has shared weights under each feature's name, and safetensors under any one of them."""
    for name, owner in owners.items():
        for repeat in tensors.names(f"{_EMBEDDINGS}.{name}.") if name != owner else ():
            original = repeat.replace(f"{_EMBEDDINGS}.{name}.", f"{_EMBEDDINGS}.{owner}.")
            tensor = tensors.remove(repeat)
            if tensors.shape(original) is None:
                tensors.add(original, tensor)
            elif not torch.equal(tensors.take(original, *tensor.shape), tensor.to("cpu", torch.float32)):
                raise ExportError(f"{name} shares the table of {owner} by the feature map, and not in the checkpoint")


def _join_pretrained(tensors: Tensors, name: str, spec: Spec, table: Table) -> None:
    """Makes one table of what the framework computes from pretrained vectors."""
    prefix, width = f"{_EMBEDDINGS}.{name}", spec.pretrain_dim or table.width
    trained = (torch.arange(table.rows) <= (spec.oov_idx or 0))[:, None]
    rows = tensors.take(f"{prefix}.pretrain_embedding.weight", table.rows, width)
    rows = rows if spec.freeze_emb else rows * trained
    if spec.pretrain_usage != "init":
        own = tensors.take(f"{prefix}.id_embedding.weight", table.rows, table.width) * trained
        rows = torch.cat([rows, own], dim=1) if spec.pretrain_usage == "concat" else rows
    if rows.shape[1] != table.width:
        rows = rows @ tensors.take(f"{prefix}.proj.weight", table.width, rows.shape[1]).T
    tensors.add(f"{prefix}.weight", rows + own if spec.pretrain_usage == "sum" else rows)


def _args_of(model: Any) -> Args:
    def hidden(block: Any) -> tuple[list[int], list[str | None], list[float], bool, str | None]:
        layers: list[list[Any]] = []
        for module in unwrapped(block).mlp:
            if class_name(module) == "Linear":
                layers.append([])
            layers[-1].append(module)
        kinds = [[class_name(module) for module in layer[1:]] for layer in layers]
        names = [next((kind for kind in each if kind not in ("BatchNorm1d", "Dropout")), None) for each in kinds]
        sizes, dropout = [layer[0].out_features for layer in layers], [float("Dropout" in each) for each in kinds]
        return sizes[:-1], names[:-1], dropout[:-1], "BatchNorm1d" in kinds[0], names[-1]

    head, unit = hidden(model.dnn), hidden(model.attention_layers[0].attention_layer)
    if head[4] != "Sigmoid":
        raise ExportError("the model's task isn't binary_classification, so it gives no click probability")
    return Args(
        embedding_dim=model.embedding_dim,
        dnn_hidden_units=head[0], dnn_activations=head[1], net_dropout=head[2], batch_norm=head[3],
        attention_hidden_units=unit[0], attention_hidden_activations=unit[1], attention_dropout=unit[2],
        attention_output_activation=unit[4], din_use_softmax=model.attention_layers[0].use_softmax,
        din_target_field=model.din_target_field, din_sequence_field=model.din_sequence_field,
    )  # fmt: skip


def describes_itself(content: Any) -> bool:
    """The zoo's models are copied and edited, so only a live one, whose scores can be compared, is trusted."""
    from_fuxictr = any(kind.__module__.startswith("fuxictr.") for kind in type(content).__mro__)
    return from_fuxictr and not isinstance(content, Inert) and hasattr(content, "din_sequence_field")


def load(trained: Trained) -> Imported:
    unsure = set[Setting]()
    if describes_itself(model := trained.content):
        args, folder = _args_of(model), Path(model.feature_map.data_dir)
        specs = {name: Spec.model_validate(spec) for name, spec in model.feature_map.features.items()}
    else:
        args, path = trained.required_args(Args), trained.locate(trained.config.feature_map, "the feature map")
        folder, specs = path.parent, _specs(path, args)
        unsure.add("layout")
        for key, setting in _OVERRIDES.items():
            if any(key in each for each in args.feature_specs or ()):
                unsure.add(setting)
    processor = read_processor(folder)
    cuts = read_cuts(processor, [name for name, spec in specs.items() if spec.type == "sequence"], folder)
    if not cuts:
        unsure |= SIDES
    if not processor:  # Only it says whether code prepared a column.
        unsure.add("preprocessing")
    recipe = _recipe(args, specs, cuts)
    tensors = trained.tensors(recipe)
    _drop_repeats(tensors, _owners(specs))
    for name, table in recipe.features.tables.items():
        if specs[name].pretrained_emb:
            _join_pretrained(tensors, name, specs[name], table)
    preprocessing = read_preprocessing(folder, recipe.features, processor) if trained.raw_values else {}
    return Imported(recipe, tensors, unsure, cuts_lists=True, preprocessing=preprocessing)


def live_scores(model: Any, features: Features, batch: Batch, request: Request) -> Tensor:
    scores: Tensor = model({name: values.contiguous() for name, values in batch.values.items()})["y_pred"]
    return scores
