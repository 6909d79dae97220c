"""Writing our torch model as a bundle, once the bundle has been shown to score as the model does."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, get_args

import numpy as np
import torch

from dinexport.exactness import exact_float32
from dinexport.export.checks import Expected, Witness, compare, probe_requests
from dinexport.export.doubts import Doubt, refusal
from dinexport.export.evidence import Evidence
from dinexport.export.folding import fold
from dinexport.export.graphs import attention_graph, encoder_graph, head_graph
from dinexport.export.standalone import Standalone
from dinexport.negative_rates import NegativeRate, corrections
from dinexport.nn.model import Batch, Din
from dinexport.nn.padding import padded_batch
from dinexport.tables.items import Items
from dinserve.bundle.features import Features
from dinserve.bundle.reader import Bundle
from dinserve.bundle.writer import BundleWriter
from dinserve.engines.cpu.engine import CpuEngine
from dinserve.engines.probes import probes_to_bytes
from dinserve.errors import ExportError
from dinserve.options import AttentionChoice, Limits
from dinserve.request.parsing import Request, RequestParser
from dinserve.rows.catalogue import build_catalogue
from dinserve.rows.row_source import Source
from dinserve.rows.tables import Tables
from dinserve.rows.vocabulary import build_vocabulary
from dinserve.scoring.model import Model, Preparer, without_waiting

Score = Callable[[Batch, Request], torch.Tensor]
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


class _Probes:
    def __init__(self, features: Features, tables: Tables) -> None:
        self._features, self._tables = features, tables
        self._parse = RequestParser(features, Limits())
        self._bodies = list(probe_requests(features))

    @torch.no_grad()
    def scored_by(self, score: Score) -> list[Expected]:
        batches = [(padded_batch(self._features, self._tables, each), each) for each in map(self._parse, self._bodies)]
        scores = [score(*each).double().flatten().cpu().numpy() for each in batches]
        return [Expected(f"probe {index}", *each) for index, each in enumerate(zip(self._bodies, scores, strict=True))]

    def to_bytes(self, expected: list[Expected], preparer: Preparer) -> bytes:
        jobs, job_scores = [], []
        for _, body, scores in expected:
            if not np.isfinite(scores).all():
                raise ExportError("the model's own scores aren't finite")
            assembled, _ = without_waiting(preparer.prepare(self._parse(body)))
            jobs += assembled.jobs
            job_scores.append(scores if assembled.order is None else scores[assembled.order])
        return probes_to_bytes(jobs, np.concatenate(job_scores, dtype=np.float32))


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
    model_name: str | None = None,
    purpose: str | None = None,
    assurance: Assurance | None = None,
) -> Bundle:
    """`model` is on the CPU, and is put in evaluation mode. Only stored scores can confirm what is in doubt."""
    doubts, may_stay_in_doubt, read_from = assurance or Assurance()
    if doubts and not may_stay_in_doubt and all(callable(each.scores) for each in originals):
        raise refusal(doubts, model.features)
    identity = {"name": model_name, "purpose": purpose, "items_time": items and items.time}
    features = with_catalogue(model.eval().features, items)
    arrays = {name: table.detach().contiguous().numpy() for name, table in model.tables.items()}
    for array in arrays.values():
        array.flags.writeable = False  # As when mapped, so that one compiled kernel serves both.
    vocabulary_arrays = {name: build_vocabulary(rows) for name, rows in (vocabularies or {}).items()}
    tables = Tables(features, arrays, vocabulary_arrays)
    probes = _Probes(features, tables)
    own = probes.scored_by(lambda batch, _: model(batch).sigmoid())

    calibrations = corrections(negative_rate, features.outputs)
    shift = sum(each.shifts[0] for each in calibrations.values())
    standalone = Standalone(model, vocabularies or {}, shift) if onnx else None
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
        for name, encoder in model.encoders.items():
            writer.add(f"encoder/{name}", encoder_graph(encoder))
        graphs = {unit: attention_graph(unit) for unit in dict.fromkeys(model.units.values())}
        for name, unit in model.units.items():
            writer.add(f"attention/{name}", graphs[unit])
            if folded := fold(unit):
                writer.add(f"folded/{name}", folded.to_bytes())
        writer.add("head", head_graph(model.head, features.input_width))
        unproven = writer.seal(features, description, None)
        writer.add("probes", probes.to_bytes(own, Preparer(unproven, Source(unproven))))

        staged = writer.seal(features, description, None)
        paths = {
            attention: Model(staged, CpuEngine(staged.network(), attention)) for attention in get_args(AttentionChoice)
        }
        for attention, served in paths.items():
            compare(served, own, "the torch model", f"This is a fault in dinserve's {attention} path.")
        verified, witnesses = _verify(list(paths.values()), probes, originals)
        evidence = Evidence(model, paths["onnx"], tables, witnesses)
        if (doubts := [each for each in doubts if each.lacking(evidence)]) and not may_stay_in_doubt:
            raise refusal(doubts, features, evidence)
        unverified = tuple(each.setting for each in doubts)
        if read_from and originals and not verified and not unverified:
            unverified = ("the model's own scores, which are all 0 or 1 where they were compared",)
        for role, calibration in calibrations.items():  # Only now, since the framework's own scores are the raw ones.
            writer.add(role, calibration.to_bytes())
        against = None if unverified else verified or read_from
        staged = writer.seal(features, description, against, unverified=unverified, **identity)
        if standalone and onnx:
            compare(Model(staged), probes.scored_by(standalone.score), "the ONNX file", "This is a fault in dinserve.")
            standalone.save(onnx)
        return writer.commit()


def _verify(paths: list[Model], probes: _Probes, originals: Sequence[Original]) -> tuple[str, list[Witness]]:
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
            claims += [original.name] * bool(lengths)
        elif lengths:
            claims.append(f"{original.name}, with histories of up to {max(lengths)} entries")
        else:
            raise ExportError(
                f"{original.name} can't show a wrong export: no request has both a history of two or more entries "
                "and a score between 0.0001 and 0.9999"
            )
    return " and ".join(claims), real
