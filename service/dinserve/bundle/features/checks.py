"""That the parts of a description agree with each other."""

from collections import Counter
from collections.abc import Container, Iterable
from typing import TYPE_CHECKING

from dinserve.bundle.features.inputs import Buckets, DenseFeature, MultiIdFeature
from dinserve.bundle.padding import Keeps, Padding

if TYPE_CHECKING:
    from dinserve.bundle.features.description import Features


def check_features(features: "Features") -> None:
    """Raises a ValueError for the first thing that is wrong."""
    _check_names(features)
    _check_tables(features)
    _check_lists(features)
    _check_supplied(features)
    _check_ranges(features)
    _check_attention(features)
    _check_graph(features)
    _check_recall(features)


def _require(names: Iterable[str], known: Container[str], kind: str) -> None:
    for name in names:
        if name not in known:
            raise ValueError(f"{name!r} is not {kind}")


def _check_names(features: "Features") -> None:
    named = [each.name for each in (*features.inputs, *features.history_lists, *features.attention)]
    named += [name for each in features.histories if each.times for name in each.times.input_names]
    for names in (named, [history.name for history in features.histories], [each.name for each in features.outputs]):
        if repeated := [name for name, times in Counter(names).items() if times > 1]:
            raise ValueError(f"the name {repeated[0]!r} is used twice")


def _check_lists(features: "Features") -> None:
    multi_valued = {each.name for each in features.inputs if isinstance(each, MultiIdFeature)}
    lists = multi_valued | {each.name for each in features.history_features}
    _require([name for group in features.same_length for name in group], lists, "a list of ids")
    _require(list(features.lengths_of.values()), lists, "a list of ids")
    layouts: dict[str, tuple[Padding, Keeps | None]] = {}
    for each in features.inputs:
        if isinstance(each, MultiIdFeature) and each.weighted_by:
            _require(
                [each.weighted_by], {one.name for one in features.inputs if one.kind == "weights"}, "of kind weights"
            )
            if each.pools == "padded":
                raise ValueError(f"{each.name} can't have weights and pool its padding")
            if layouts.setdefault(each.weighted_by, layout := (each.padding, each.keeps)) != layout:
                raise ValueError(f"the lists that {each.weighted_by} weighs must be padded and cut alike")
    for history in features.histories:
        _require(list(history.masked_by), {each.name for each in history.features}, f"in {history.name}")
        _require([history.length_from] if history.length_from else [], multi_valued, "multi-valued")


def _check_tables(features: "Features") -> None:
    _require([feature.table for feature in features.id_features], set(features.tables), "a table")
    for feature in features.id_features:
        if feature.coding.kind == "hash" and (feature.coding.rows or 0) > features.tables[feature.table].rows:
            raise ValueError(f"{feature.name} is hashed into more rows than table {feature.table!r} has")
    for name, table in features.tables.items():
        if table.unknown_row is not None and table.unknown_row >= table.rows:
            raise ValueError(f"table {name!r} has no row {table.unknown_row}")


def _check_supplied(features: "Features") -> None:
    """The inputs that the server derives, or takes from the catalogue."""
    single_ids = {each.name for each in features.sent_inputs if each.kind == "id"}
    _require([*features.copies.values(), *(hit.key for hit in features.hits.values())], single_ids, "a single id")
    _require(
        [hit.map for hit in features.hits.values()],
        {each.name for each in features.inputs if each.kind == "map"},
        "a map",
    )
    if features.catalogue:
        _require([features.catalogue.key], {each.name for each in features.inputs if each.kind == "id"}, "a single id")
        others = {each.name for each in features.inputs} - {features.catalogue.key}
        _require(list(features.catalogue.attributes), others, "an input besides the catalogue's key")


def _check_recall(features: "Features") -> None:
    said = features.recall
    single_ids = {each.name for each in features.sent_inputs if each.kind == "id"}
    _require(filter(None, (said.user, said.item)), single_ids, "a single id")
    _require(said.actions, {each.name for each in features.histories}, "a history")
    _require(said.counted, {hit.map for hit in features.hits.values()}, "a map of hits")
    lists = {each.name for each in features.history_lists}
    _require([*said.item_lists, *said.action_lists, *said.values], lists, "a list of a history")


def _check_ranges(features: "Features") -> None:
    for name, ranges in features.seen.ranges.items():
        numeric = features.by_name.get(name)
        if not isinstance(numeric, DenseFeature) and not isinstance(getattr(numeric, "coding", None), Buckets):
            raise ValueError(f"{name!r} is not a feature that takes numbers")
        if len(ranges) not in (1, getattr(numeric, "width", 1)):
            raise ValueError(f"{name} has {len(ranges)} ranges: expected one, or one for each column")


def _check_attention(features: "Features") -> None:
    _require(features.user, {each.name for each in features.inputs}, "an input")
    for unit in features.attention:
        _require([unit.history], {history.name for history in features.histories}, "a history")
        if unit.stream >= features.history_of(unit).streams:
            raise ValueError(f"{unit.history} has no stream {unit.stream}")
        _require(list(unit.query), {feature.name for feature in features.inputs}, "an input")
    for unit in features.attention:
        _require(unit.query, features.spans.keys() - set(features.user), "a candidate's input, as a query must be")


def _check_graph(features: "Features") -> None:
    lists = [each for each in features.inputs if isinstance(each, MultiIdFeature)]
    if not features.graph:
        names = [each.name for each in features.id_features if each.numbered]
        names += [each.name for history in features.histories for each in history.numbers]
        if names := names + [each.name for each in lists if each.pooling == "none"]:
            raise ValueError(f"only a model's own graph can read {names[0]} as it is described")
        return
    if features.attention or any(each.encoder_outputs for each in features.histories):
        raise ValueError("a model's own graph has its attention and encoders inside it")
    for each in lists:
        if each.weighted_by if each.pooling == "none" else each.numbered:
            raise ValueError(f"{each.name} can have weights only if it is pooled, and row numbers only if not")
    lengths = {each.name: each.max_length for each in features.histories}
    for fused in features.graph.units:
        if fused.history and lengths.get(fused.history, 0) < fused.length:
            raise ValueError(f"{fused.history!r} is not a history of {fused.length} entries")
