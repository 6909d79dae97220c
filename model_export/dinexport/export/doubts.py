"""The settings that change a model's scores and rest on the user's word or our guess, and what confirms each."""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dinexport.export.check_rows import score_columns
from dinexport.export.evidence import Evidence
from dinexport.export.sides import IdList, lists_of, names_of
from dinexport.importers.interface import Setting
from dinexport.nn.activations import PositionalPReLU
from dinexport.nn.model import Din
from dinexport.tables.table_requests import columns_for
from dinserve.bundle.features import DenseFeature, Features, History, IdFeature, MultiIdFeature, Scaling
from dinserve.errors import ExportError
from dinserve.scoring.dense import scaled


class Doubt(NamedTuple):
    setting: str
    lacking: Callable[[Evidence], str | None]
    """The rows that a check still needs before its matching scores confirm the setting."""


def _doubt(setting: str, rows: str, reached: Callable[[Evidence], bool]) -> Doubt:
    return Doubt(setting, lambda evidence: None if reached(evidence) else rows)


class ListFacts(NamedTuple):
    """What a model shows of how it reads a list."""

    side_matters: bool
    """Scores would differ if the list were padded on the other side, and this side can't be assumed."""
    has_length: bool
    """Its weights fit only one padded length."""
    padding_adds: bool
    """Scores depend on how much padding there is."""
    cut_by_framework: bool


def facts_about(model: Din, cut_by_framework: bool, listed: IdList) -> ListFacts:
    units = [each for each in model.features.attention if isinstance(listed, History) and each.history == listed.name]
    by_position = any(_has_slopes_by_position(model, each.name) for each in units)
    # Code that masks by a length expects its padding on the right, so only the other side needs proof.
    side_matters = by_position or (listed.padding == "left" and listed.reads_by_length)
    return ListFacts(side_matters, by_position, _padding_adds(model, listed), cut_by_framework)


def doubts_about(
    features: Features, unsure: Collection[Setting], preprocessed: Collection[str], facts: Callable[[IdList], ListFacts]
) -> list[Doubt]:
    """`preprocessed` are the features that go through preprocessing which isn't known to be training's."""
    doubts = list[Doubt]()
    if "layout" in unsure:
        doubts.append(Doubt("the config's column order and activations", _lacking_for_order))
    for listed in lists_of(features):
        doubts += _about_list(features, unsure, listed, facts(listed))
    if "preprocessing" in unsure:
        preprocessed = [*preprocessed, *(each.name for each in features.inputs if isinstance(each, DenseFeature))]
    for name in dict.fromkeys(preprocessed):
        doubts += _about_preprocessing(features, name)
    return doubts


def _lacking_for_order(evidence: Evidence) -> str | None:
    """Two columns that always have the same vector could be in either order."""
    owners: dict[tuple[object, int], str] = {}
    for each in evidence.features.by_name.values():
        if isinstance(each, IdFeature):
            marks: list[tuple[object, int]] = [((each.table, each.coding), hash(str(list(evidence.values(each.name)))))]
        elif isinstance(each, DenseFeature):
            marks = [(each.scaling, hash(column.tobytes())) for column in evidence.numbers(each).T]
        else:
            continue
        for mark in marks:
            if (other := owners.setdefault(mark, each.name)) != each.name:
                return f"rows where {other} and {each.name} differ"
    return None if evidence.has_rows else "any row"


def _about_list(features: Features, unsure: Collection[Setting], listed: IdList, facts: ListFacts) -> Iterator[Doubt]:
    name, is_history, longest = names_of(listed)[0], isinstance(listed, History), listed.max_length
    units = [each for each in features.attention if is_history and each.history == listed.name]

    def with_ids(setting: str, fewest: int, most: int = longest) -> Doubt:
        count = f"{fewest} or more" if most == longest else f"{fewest} to {most}"
        return _doubt(
            setting,
            f"a row whose {name} has {count} known ids",
            lambda evidence: any(fewest <= real and length <= most for length, real in evidence.sizes(name)),
        )

    if "layout" in unsure and units:
        state = "on" if units[0].softmax else "off"
        yield with_ids(f"softmax ({state}) over {name}", min(2, longest))
    if "pooling" in unsure and isinstance(listed, MultiIdFeature):
        yield with_ids(f"the pooling ({listed.pooling}) of {name}", min(2, longest))
    if longest > 1 and "masks" in unsure:
        yield with_ids(f"whether the padding of {name} counts", 1, longest - 1)
    if longest > 1 and "filling" in unsure:
        yield with_ids(f"how {name} is padded (on the {listed.padding})", 1, longest - 1)
    elif longest > 1 and "padding" in unsure and facts.side_matters:
        yield with_ids(f"the padding side ({listed.padding}) of {name}", 1, longest - 1)
    # A longer list with no `keeps` is refused, and not cut.
    if "maxlen" in unsure and not facts.has_length and (listed.keeps or facts.padding_adds):
        yield _doubt(
            f"the maxlen ({longest}) of {name}",
            f"a row whose {name} has {longest} ids or more",
            lambda evidence: (
                any(length == longest for length, _ in evidence.sizes(name))
                or (listed.reads == "padded" and evidence.moves_with_more_padding(names_of(listed)))
            ),
        )
    # Where the framework never sees a longer history, keeping the newest is the server's own rule.
    if "keeps" in unsure and listed.keeps and (facts.cut_by_framework or not is_history or listed.keeps == "first"):
        yield _doubt(
            f"the cut of a long {name} (it keeps the {listed.keeps} ids)",
            f"a row whose {name} has over {longest} ids",
            lambda evidence: evidence.shows_cut(name, longest),
        )


def _has_slopes_by_position(model: Din, unit: str) -> bool:
    slopes = [each.weight for each in model.units[unit].modules() if isinstance(each, PositionalPReLU)]
    return any(bool((each != each[0]).any()) for each in slopes)


def _padding_adds(model: Din, listed: IdList) -> bool:
    """Whether a pooled vector depends on how much padding there is."""
    if not isinstance(listed, MultiIdFeature) or listed.reads != "padded":
        return False
    return listed.pooling == "mean" or bool(model.tables[listed.table][0].any())


def _about_preprocessing(features: Features, name: str) -> Iterator[Doubt]:
    """The stand-ins for null and unknown values aren't in doubt, since a reply says where it used one."""
    if isinstance(feature := features.by_name[name], IdFeature):
        yield _doubt(
            f"the vocabulary of {name}",
            f"a row whose {name} has an id from it",
            lambda evidence: any(real for _, real in evidence.sizes(name)),
        )
    elif isinstance(feature, DenseFeature) and (scaling := feature.scaling):
        yield _doubt(
            f"the scaling of {name}",
            f"a row whose {name} isn't null, 0 or clipped",
            lambda evidence: _shows_scaling(scaling, evidence.numbers(feature)),
        )


def _shows_scaling(scaling: Scaling, raw: NDArray[np.float64]) -> bool:
    """0, the mean and a clipped value come out the same under other settings too."""
    numbers, (low, high) = scaled(scaling, raw), scaling.clip or (-np.inf, np.inf)
    return bool(((raw != 0) & (numbers != 0) & (low < numbers) & (numbers < high)).any(axis=0).all())


def refusal(doubts: Sequence[Doubt], features: Features, evidence: Evidence | None = None) -> ExportError:
    """Without evidence, there was no check."""
    if evidence:
        lacks = "; ".join(f"{each.setting}, without {each.lacking(evidence)}" for each in doubts)
        problem = f"the check's scores match, but it can't confirm {lacks}. Add such rows, with unsaturated scores"
    else:
        settings = "; ".join(each.setting for each in doubts)
        columns = ", ".join(name for names in columns_for(features) for name in names)
        scores = ", ".join(f'"{name}"' for name in score_columns(features))
        problem = (
            f"these settings change scores, and the model can't confirm them: {settings}. "
            f"Give a check: a few hundred real rows with the columns {columns}, as a caller would send them and with "
            f"lists unpadded, and the framework's prediction as {scores}. That is check=rows.assign(score=predictions) "
            "in Python, or --check rows.parquet"
        )
    return ExportError(f"nothing was written: {problem}. Or export with --unverified (unverified=True)")
