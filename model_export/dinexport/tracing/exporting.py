"""From a ranker's graph to a bundle."""

from collections.abc import Collection
from functools import partial
from pathlib import Path

import numpy as np
import torch
from pydantic import ValidationError

from dinexport.export.checks import Mismatch
from dinexport.export.doubts import ListFacts, doubts_about
from dinexport.export.importing import Options
from dinexport.export.preprocessing import preprocessed_features, with_examples, with_preprocessing
from dinexport.export.sides import IdList, names_of, with_sides
from dinexport.export.writing import Assurance, Contents, Original, with_catalogue, write_contents
from dinexport.graph.lifting import Program, lift
from dinexport.graph.rewriting import rewrite
from dinexport.nn.model import Batch
from dinexport.tracing.derived import with_lengths_only
from dinexport.tracing.describing import features_of
from dinexport.tracing.examples import entries_of, matrix, telling_rows
from dinexport.tracing.padding_side import padding_side
from dinexport.tracing.probe_bodies import probe_bodies
from dinexport.tracing.ranker import Ranker, Rows
from dinserve.bundle.features import Features
from dinserve.bundle.padding import Padding
from dinserve.bundle.reader import Bundle
from dinserve.engines.probes import TOLERANCE, differences
from dinserve.errors import ExportError, first_problem
from dinserve.request.parsing import Request


def export_ranker(ranker: Ranker, out: Path, options: Options) -> Bundle:
    """Raises `ExportError`, and writes nothing, unless the bundle scores as `ranker.score` does."""
    if options.onnx:
        raise ExportError("--onnx (onnx=) is for a DIN that dinserve rebuilds. This model keeps its own graph")
    options.check_user(ranker.example)
    ranker = ranker._replace(example=telling_rows(ranker.example, ranker.lists, ranker.score))
    ranker = with_lengths_only(ranker, {name: padding_side(ranker, name) for name in ranker.example})
    try:
        program = lift(ranker.graph, ranker.example)
    except ExportError as error:
        raise ExportError(". ".join([str(error).rstrip(". "), *ranker.suspects])) from None
    for name in sorted(program.cut.packed.intersection(ranker.unpacked))[:1]:
        raise needs_columns(name)
    try:
        return _export(ranker, program, out, options)
    except ValidationError as error:
        raise ExportError(first_problem(error)) from None


def needs_columns(name: str) -> ExportError:
    return ExportError(
        f"the input {name} holds several features, with ids among them. Say in the config which has which columns, "
        f'as in "columns": {{"{name}": {{"user_id": 1, "item_id": 1, "hist_item_id": 50}}}}'
    )


def _export(ranker: Ranker, program: Program, out: Path, options: Options) -> Bundle:
    own = with_sides(features_of(ranker, program, options.user), ranker.config, partial(_is_open, ranker))
    _check_numbers(own, options)
    (given, folder), stored = options.given_encoders(), ranker.preprocessing(own) if ranker.preprocessing else {}
    features, vocabularies = with_preprocessing(own, {**stored, **given}, folder)
    features = with_examples(features, vocabularies)
    preprocessed = preprocessed_features(own, [*given, *(stored if "preprocessing" in ranker.unsure else ())], stored)
    doubts = doubts_about(features, ranker.unsure, preprocessed, partial(_facts, ranker))
    items = options.given_items(features)
    features, score = with_catalogue(features, items), partial(_scores, ranker, program.unused)
    originals = [Original(ranker.title, score), *options.given_checks(features, doubts)]
    advice = " ".join(ranker.suspects) or "Its graph doesn't compute what the model does."

    write = partial(
        write_contents,
        out=out,
        description=ranker.description,
        originals=originals,
        vocabularies=vocabularies,
        items=items,
        negative_rate=options.negative_rate,
        model_name=options.name,
        assurance=Assurance(doubts, options.unverified, ranker.title),
        recall=options.given_recall(features),
    )
    fuse = True
    while True:
        graph, files = rewrite(program, features, ranker.logits, fuse)
        described = Features(**features.model_dump() | {"graph": graph})
        probes = probe_bodies(described, ranker.example)
        contents = Contents(described, program.tables, files, ranker.title, score, advice, probes)
        try:
            return write(contents)
        except Mismatch as mismatch:
            if not graph.units or mismatch.original != ranker.title:
                raise
        fuse = False


def _check_numbers(features: Features, options: Options) -> None:
    for name in options.given_encoders()[0]:
        if getattr(features.by_name.get(name), "whole", False):
            raise ExportError(
                f"the encoder of {name}: it can have none, since its whole numbers don't index a table as they are"
            )


def _is_open(ranker: Ranker, setting: str, name: str) -> bool:
    return not ranker.lists.sides.get(name, {}).get(setting)


def _as_served(ranker: Ranker, rows: Rows) -> np.ndarray:
    """[rows, outputs], with probabilities in place of logits."""
    scores = ranker.score(rows)
    are_probabilities = np.array([each.is_probability for each in ranker.outputs] or [True])
    if ranker.logits:
        return np.where(are_probabilities, torch.from_numpy(scores).sigmoid().numpy(), scores)
    for row, place in np.argwhere(are_probabilities & (np.abs(scores - 0.5) > 0.5 + TOLERANCE / 10))[:1]:
        what = f"its output {ranker.outputs[place].name}" if len(ranker.outputs) > 1 else "it"
        raise ExportError(
            f"the model should give probabilities, and {what} gave {scores[row, place]:.3g}. If those are logits, "
            "say so with logits=True. Name a predicted amount in regression=, and what to serve in outputs="
        )
    return scores


def _scores(ranker: Ranker, unused: Collection[str], batch: Batch, request: Request) -> torch.Tensor:
    rows = {}
    for name, like in ranker.example.items():
        if name in unused or name not in batch.values:
            rows[name] = like[:1].repeat(request.count, 0)
        else:
            values = batch.values[name].numpy().astype(like.dtype)
            rows[name] = values.reshape(
                request.count, *like.shape[1:] if values.size == like[0].size * request.count else (-1,)
            )
    return torch.from_numpy(_as_served(ranker, rows))


def _facts(ranker: Ranker, listed: IdList) -> ListFacts:
    """Found by trying the example with its lists padded otherwise."""
    example, name = ranker.example, names_of(listed)[0]
    names = next((each for each in ranker.lists.histories if name in each), [name])
    count = len(example[name])
    lengths = np.arange(count) % max(listed.max_length - 1, 1) + 1

    def padded(side: Padding, max_length: int) -> Rows:
        rows = {listed.length_name: lengths.reshape(example[listed.length_name].shape)} if listed.length_name else {}
        for each in names:
            values = matrix(example[each])
            rows[each] = np.zeros((count, max_length), values.dtype)
            rows[each][entries_of(lengths, max_length, side)] = np.resize(values[values != 0], lengths.sum())
        return {**example, **rows}

    def changes(side: Padding, max_length: int) -> bool:
        one, other = (
            ranker.score(each) for each in (padded(listed.padding, listed.max_length), padded(side, max_length))
        )
        return not (differences(one, other) <= TOLERANCE / 10).all()

    # Nearly all code pads on the right, so the user's word is enough for that side.
    side_matters = (
        listed.padding == "left" and _is_open(ranker, "padding", name) and changes("right", listed.max_length)
    )
    padding_adds = "maxlen" in ranker.unsure and changes(listed.padding, listed.max_length + 1)
    return ListFacts(side_matters, False, padding_adds, ranker.cuts_lists)
