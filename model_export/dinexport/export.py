"""Writing our torch model as a bundle, once the bundle has been shown to score as the model does."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple, get_args

import numpy as np
import torch

from dinexport.checks import Expected, check_is_telling, compare, probe_requests
from dinexport.folding import fold
from dinexport.graphs import attention_graph, head_graph
from dinexport.model import Batch, Din
from dinexport.padding import padded_batch
from dinserve.assembly import Assembler, ids_of
from dinserve.bundle import Bundle
from dinserve.bundle_writer import BundleWriter
from dinserve.engine import AttentionChoice
from dinserve.errors import ExportError
from dinserve.model import Model
from dinserve.probes import probes_to_bytes
from dinserve.request import RequestParser
from dinserve.request_schema import Limits
from dinserve.tables import Tables
from dinserve.vocabulary import build_vocabulary


class Original(NamedTuple):
    """The scores of the model as it was trained: stored ones, or a function that gives them for padded rows."""

    name: str
    scores: list[Expected] | Callable[[Batch], torch.Tensor]
    advice: str = ""


def write_bundle(
    model: Din,
    out: Path,
    description: str,
    original: Original | None,
    vocabularies: Mapping[str, Mapping[int | str, int]] | None = None,
) -> Bundle:
    """`model` is on the CPU, and is put in evaluation mode. Without an `original` the bundle is unverified."""
    features = model.eval().features
    arrays = {name: table.detach().contiguous().numpy() for name, table in model.tables.items()}
    for array in arrays.values():
        array.flags.writeable = False  # As when mapped, so that one compiled kernel serves both.
    vocabulary_arrays = {name: build_vocabulary(rows) for name, rows in (vocabularies or {}).items()}
    tables = Tables(features, arrays, vocabulary_arrays)
    parse, assemble = RequestParser(features, Limits()), Assembler(features, tables)
    bodies = list(probe_requests(features))

    @torch.no_grad()
    def on_probes(score: Callable[[Batch], torch.Tensor]) -> list[Expected]:
        batches = [padded_batch(features, tables, parse(body)) for body in bodies]
        scores = [score(batch).double().flatten().cpu().numpy() for batch in batches]
        return [Expected(f"probe {index}", *each) for index, each in enumerate(zip(bodies, scores, strict=True))]

    own = on_probes(lambda batch: model(batch).sigmoid())
    jobs, job_scores = [], []
    for _, body, scores in own:
        if not np.isfinite(scores).all():
            raise ExportError("the model's own scores aren't finite")
        request = parse(body)
        rows = {each.name: tables.look_up(each, ids_of(each, request)) for each in features.id_features}
        assembled = assemble(request, rows)
        jobs += assembled.jobs
        job_scores.append(scores if assembled.order is None else scores[assembled.order])

    with BundleWriter(out) as writer:
        for name, array in arrays.items():
            writer.add(f"table/{name}", array)
        for name, vocabulary in vocabulary_arrays.items():
            writer.add(f"vocabulary/{name}", vocabulary)
        for name, unit in model.units.items():
            writer.add(f"attention/{name}", attention_graph(unit))
            if folded := fold(unit):
                writer.add(f"folded/{name}", folded.to_bytes())
        writer.add("head", head_graph(model.head))
        writer.add("probes", probes_to_bytes(jobs, np.concatenate(job_scores, dtype=np.float32)))
        staged = writer.seal(features, description, original.name if original else None)

        for attention in get_args(AttentionChoice):
            served = Model(staged, attention)
            compare(served, own, "the torch model", f"This is a fault in dinserve's {attention} path.")
            if original:
                expected = on_probes(original.scores) if callable(original.scores) else original.scores
                compare(served, expected, original.name, original.advice)
        if original and not callable(original.scores):
            check_is_telling(served, original.scores, original.name)
        return writer.commit()
