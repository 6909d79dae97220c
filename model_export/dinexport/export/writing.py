"""Writing a model as a bundle, once the bundle has been shown to score as the model does."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, get_args

import numpy as np

from dinexport.exactness import exact_float32
from dinexport.export.checks import Expected, Mismatch, Witness, compare, probe_requests
from dinexport.export.doubts import Doubt, refusal
from dinexport.export.evidence import Evidence
from dinexport.export.folding import fold
from dinexport.export.graphs import attention_graph, encoder_graph, head_graph
from dinexport.export.probing import Probes, Score
from dinexport.export.standalone import Standalone
from dinexport.graph.rewriting import split_head
from dinexport.negative_rates import NegativeRate, corrections
from dinexport.nn.model import Din
from dinexport.tables.items import Items
from dinserve.arrays import Floats
from dinserve.bundle.features import Features, Recall
from dinserve.bundle.reader import Bundle
from dinserve.bundle.summary import Summary
from dinserve.bundle.writer import BundleWriter
from dinserve.engines.cpu.engine import CpuEngine
from dinserve.engines.probes import TOLERANCE
from dinserve.errors import DinserveError, ExportError
from dinserve.options import AttentionChoice
from dinserve.rows.catalogue import build_catalogue
from dinserve.rows.row_source import Source
from dinserve.rows.tables import Tables
from dinserve.rows.vocabulary import build_vocabulary
from dinserve.scoring.model import Model, Preparer

_WORTH_A_USER_ROW = 32  # Columns. Fewer cost less to repeat than to keep apart.

Vocabularies = Mapping[str, Mapping[int | str, int]]


class Original(NamedTuple):
    """The scores of the model as it was trained: stored ones, or a function that gives them for padded rows."""

    name: str
    scores: list[Expected] | Score
    advice: str = ""
    may_prove_nothing: bool = False
    """Then the bundle is unverified, and not refused. That is always so for a function."""


class Assurance(NamedTuple):
    """What is known of the model's settings before any scores are compared."""

    doubts: Sequence[Doubt] = ()
    may_stay_in_doubt: bool = False
    read_from: str | None = None
    """What the bundle is verified against if there are no doubts, and no scores to compare."""


class Contents(NamedTuple):
    """What a bundle is made of, and the model whose scores it must have."""

    features: Features
    tables: Mapping[str, Floats]
    files: Mapping[str, bytes]
    """The network's, by role."""
    title: str
    score: Score
    advice: str
    """For when the bundle scores otherwise."""
    probes: Iterable[bytes]


def with_catalogue(features: Features, items: Items | None) -> Features:
    return Features(**features.model_dump() | {"catalogue": items and items.catalogue})


@exact_float32()
def write_bundle(
    model: Din,
    out: Path,
    description: str,
    originals: Sequence[Original] = (),
    vocabularies: Vocabularies | None = None,
    items: Items | None = None,
    onnx: Path | None = None,
    negative_rate: NegativeRate = 1,
    user: Collection[str] = (),
    **options: Any,
) -> Bundle:
    """`model` is on the CPU, and is put in evaluation mode. The `options` are those of `write_contents`."""
    features = with_catalogue(model.eval().features, items)
    files = {f"encoder/{name}": encoder_graph(encoder) for name, encoder in model.encoders.items()}
    graphs = {unit: attention_graph(unit) for unit in dict.fromkeys(model.units.values())}
    for name, unit in model.units.items():
        files[f"attention/{name}"] = graphs[unit]
        if folded := fold(unit):
            files[f"folded/{name}"] = folded.to_bytes()
    files["head"] = head_graph(model.head, features.input_width)
    queried = {name for unit in features.attention for name in unit.query}
    apart = [each for each in features.inputs if each.name in user and each.name not in queried]
    if _WORTH_A_USER_ROW <= sum(map(features.width, apart)) < features.input_width:
        features = Features(**features.model_dump() | {"user": [each.name for each in apart]})
        files |= split_head(files["head"], features)
    contents = Contents(
        features,
        {name: table.detach().contiguous().numpy() for name, table in model.tables.items()},
        files,
        "the torch model",
        lambda batch, _: model(batch).sigmoid(),
        "This is a fault in dinserve.",
        probe_requests(features),
    )
    shift = sum(each.shifts[0] for each in corrections(negative_rate, features.outputs).values())
    standalone = (Standalone(model, vocabularies or {}, shift), onnx) if onnx else None
    return write_contents(
        contents, out, description, originals, vocabularies, items, negative_rate, standalone=standalone, **options
    )


def write_contents(
    contents: Contents,
    out: Path,
    description: str,
    originals: Sequence[Original] = (),
    vocabularies: Vocabularies | None = None,
    items: Items | None = None,
    negative_rate: NegativeRate = 1,
    model_name: str | None = None,
    purpose: str | None = None,
    assurance: Assurance | None = None,
    standalone: tuple[Standalone, Path] | None = None,
    summary: Summary | None = None,
    recall: Recall | None = None,
) -> Bundle:
    """The features describe the `items` already. Only stored scores can confirm what is in doubt."""
    features, (doubts, may_stay_in_doubt, read_from) = contents.features, assurance or Assurance()
    if recall:
        features = Features(**features.model_dump() | {"recall": recall})
    if doubts and not may_stay_in_doubt and all(callable(each.scores) for each in originals):
        raise refusal(doubts, features)
    identity = {"name": model_name, "purpose": purpose, "items_time": items and items.time}
    calibrations = corrections(negative_rate, features.outputs)
    arrays = {name: array.view() for name, array in contents.tables.items()}
    for array in arrays.values():
        array.flags.writeable = False  # As when mapped, so that one compiled kernel serves both.
    vocabulary_arrays = {name: build_vocabulary(rows) for name, rows in (vocabularies or {}).items()}
    tables = Tables(features, arrays, vocabulary_arrays)
    probes = Probes(features, tables, contents.probes)
    if features.graph:
        # It may have no score for an empty list, or one of 0 or 1 that rounding decides, as after a maximum of nothing.
        probes.keep(contents.score, lambda scores: np.isfinite(scores).all(1))
        probes.keep(contents.score, lambda scores: (np.abs(np.abs(scores - 0.5) - 0.5) > TOLERANCE / 100).all(1))
    own = probes.scored_by(contents.score)

    with BundleWriter(out) as writer:
        for name, array in arrays.items():
            writer.add(f"table/{name}", array)
            writer.add(f"special_rows/{name}", tables.special[name])
        for name, vocabulary in vocabulary_arrays.items():
            writer.add(f"vocabulary/{name}", vocabulary)
        if items:
            lines, index = build_catalogue(items.entries)
            writer.add("catalogue", lines)
            writer.add("catalogue_index", index)
        for role, data in contents.files.items():
            writer.add(role, data)
        if summary:
            writer.add("summary", summary.to_bytes())
        unproven = writer.seal(features, description, None)
        writer.add("probes", probes.to_bytes(own, Preparer(unproven, Source(unproven))))

        paths = _proven_paths(writer.seal(features, description, None), contents, own)
        verified, witnesses = _verify(paths, probes, originals)
        evidence = Evidence(contents.score, paths[-1], tables, witnesses)
        if (doubts := [each for each in doubts if each.lacking(evidence)]) and not may_stay_in_doubt:
            raise refusal(doubts, features, evidence)
        unverified = tuple(each.setting for each in doubts)
        if read_from and originals and not verified and not unverified:
            scores = "all alike, or 0 or 1," if features.graph else "all 0 or 1"
            unverified = (f"the model's own scores, which are {scores} where they were compared",)
        for role, calibration in calibrations.items():  # Only now, since the framework's own scores are the raw ones.
            writer.add(role, calibration.to_bytes())
        against = None if unverified else verified or read_from
        staged = writer.seal(features, description, against, unverified=unverified, **identity)
        if standalone:
            whole, path = standalone
            compare(Model(staged), probes.scored_by(whole.score), "the ONNX file", "This is a fault in dinserve.")
            whole.save(path)
        return writer.commit()


def _proven_paths(staged: Bundle, contents: Contents, own: list[Expected]) -> list[Model]:
    """The bundle as it is served, on each path that its attention can take."""
    network, paths = staged.network(), []
    for attention in get_args(AttentionChoice)[: None if network.units or network.tiled_head else 1]:
        advice = f"That is with {attention} attention. " * bool(network.units) + contents.advice
        try:
            paths.append(Model(staged, CpuEngine(network, attention)))  # This runs all the probes in one call.
        except DinserveError as error:
            raise Mismatch(f"{error}. {contents.advice}", contents.title) from None
        compare(paths[-1], own, contents.title, advice)
    return paths


def _verify(paths: list[Model], probes: Probes, originals: Sequence[Original]) -> tuple[str, list[Witness]]:
    """What the bundle may claim to match, and the real requests that showed it.

    A model that saturates on made-up numbers proves nothing, through no fault.
    """
    claims, real = [], []
    for original in originals:
        expected = probes.scored_by(original.scores) if callable(original.scores) else original.scores
        witnesses, *_ = [compare(served, expected, original.name, original.advice) for served in paths]
        real += [] if callable(original.scores) else witnesses
        lengths = [each.longest_history for each in witnesses if each.longest_history is not None]
        if callable(original.scores) or original.may_prove_nothing:
            claims += [original.name] * (bool(lengths) and (not paths[0].features.graph or _vary(expected)))
        elif lengths:
            claims.append(original.name + f", with histories of up to {max(lengths)} entries" * bool(max(lengths)))
        else:
            raise ExportError(
                f"{original.name} can't show a wrong export: no request has both a history of two or more entries "
                "and a score between 0.0001 and 0.9999"
            )
    return " and ".join(claims), real


def _vary(expected: Sequence[Expected]) -> bool:
    """An untrained model gives every row about the same score, and so would a wrong graph."""
    return bool((np.ptp(np.concatenate([each.scores for each in expected]), axis=0) > 10 * TOLERANCE).all())
