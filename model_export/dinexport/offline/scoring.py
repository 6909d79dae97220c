"""`dinserve score`: scoring a file through the serving engine."""

import logging
import re
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray
from tqdm import tqdm

from dinexport.evaluation import evaluate, summary
from dinexport.offline.labels import probabilities
from dinexport.offline.logged_requests import is_request_log
from dinexport.offline.questions import Choices, Question, Questions, from_log, from_table
from dinexport.offline.replaying import Replay
from dinexport.tables.writing import check_is_no_input, csv_bytes, write_table
from dinexport.terminal import logging_to_the_terminal
from dinserve.arrays import Floats
from dinserve.bundle.features import Features
from dinserve.bundle.reader import Bundle
from dinserve.engines.probes import TOLERANCE, differences
from dinserve.errors import RequestError, TableError
from dinserve.options import Limits
from dinserve.scoring.model import Model, scores_in

log = logging.getLogger(__name__)

NO_LIMITS = Limits(max_candidates=10**9, max_history=10**9)
_NO_CHOICES = Choices()
_DIFFERENCES = (
    "Records whose logged scores differ from these, by up to %.2g: %d. Their server may have had live updates that "
    "weren't applied here (see --updates), stand-ins for rows, or another precision."
)


def _reply(model: Model, path: Path, question: Question) -> Any:
    if question.body is None:
        nothing = np.full(len(question.rows), np.nan, np.float32)
        return {"scores": nothing, "outputs": dict.fromkeys(model.features.output_names, nothing)}
    try:
        return model.predict(question.body)
    except RequestError as error:
        if question.rows and (cell := re.match(r"candidates\.(.+?)\[(\d+)\](.*)", str(error))):
            raise TableError(f"{path}, row {question.rows.start + int(cell[2]) + 1}: {cell[1]}{cell[3]}") from None
        raise TableError(f"{path}, {question.place}: {error}") from None


def _in_turn(questions: Iterable[Question], replay: Replay | None) -> Iterator[tuple[int, Question]]:
    """Each with its place, once the model has its updates. Those only go forward, so a log's are sorted by them."""
    numbered: Iterable[tuple[int, Question]] = enumerate(questions)
    if replay and isinstance(questions, list):
        numbered = sorted(numbered, key=lambda each: replay.place(each[1].last_update))
    for number, question in numbered:
        if replay:
            replay.prepare_for(question.last_update, question.model_version)
        yield number, question


def _difference(model: Model, question: Question, reply: Mapping[str, Any]) -> float:
    """From the outputs that this very model gave when the request was logged."""
    if not question.scores or question.model_version != model.manifest.model_version:
        return 0
    if len(model.engine.network.calibrations) < sum(each.startswith("calibration") for each in model.manifest.files):
        return 0  # As `calibrate` runs it
    logged: Any = question.outputs if isinstance(question.outputs, dict) else {}
    pairs = [
        (reply["scores"], question.scores),
        *((each, logged.get(name)) for name, each in reply.get("outputs", {}).items()),
    ]
    found = (differences(own, np.array(old, float)).max(initial=0) for own, old in pairs if np.shape(old) == own.shape)
    return float(max(found, default=0))


def _is_config(path: Path) -> bool:
    return path.suffix.lower() == ".toml"


def _files_of(path: Path, choices: Choices) -> list[Path]:
    if not _is_config(path):
        return [path]
    from dinexport.training.config import read_config

    return [path, *((choices.data or path.parent) / each for each in read_config(path).files)]


def _questions(model: Model, path: Path, choices: Choices, bundle: Bundle | None, replay: Replay | None) -> Questions:
    if is_request_log(path):
        return from_log(path, model.features, choices)
    if not _is_config(path):
        return from_table(path, model.features, choices, bundle.summary() if bundle else None)
    from dinexport.offline.impressions import from_config  # It brings torch, which takes seconds.

    assert bundle and replay
    questions, in_files = from_config(path, bundle, choices)
    replay.source.leave_out(in_files)
    return questions


def _scores(model: Model, path: Path, questions: Questions, replay: Replay | None) -> tuple[Floats, Counter[str]]:
    """[candidates, outputs], and how often each note was made."""
    answers, notes, gaps = dict[int, Floats](), Counter[str](), []
    with tqdm(total=questions.candidates, unit=" candidates", leave=False, disable=None) as progress:
        for number, question in _in_turn(questions.each, replay):
            answers[number] = scores_in(reply := _reply(model, path, question))
            progress.update(len(answers[number]))
            notes.update({f"unknown:{name}": len(ids) for name, ids in reply.get("unknown", {}).items()})
            notes.update({reason: len(places) for reason, places in reply.get("degraded", {}).items()})
            notes.update(f"ignored:{name}" for name in reply.get("ignored", ()))
            if (difference := _difference(model, question, reply)) > TOLERANCE:
                gaps.append(difference)
    if not answers:
        raise TableError(f"{path} has nothing to score")
    if gaps:
        log.warning(_DIFFERENCES, max(gaps), len(gaps))
    scores = np.concatenate(list(map(answers.pop, range(len(answers)))))
    return scores.reshape(questions.candidates, len(model.features.outputs) or 1), notes


class Labelled(NamedTuple):
    """The rows that count for one output."""

    place: int
    title: str
    """Nothing if the output has no name, and else a few words that say which it is."""
    labels: NDArray[Any]
    scores: NDArray[Any]
    groups: pl.Series | None
    weights: NDArray[Any] | None


class Scored(NamedTuple):
    rows: pl.DataFrame
    """One for each candidate. `score` and `label` are the first output's, and named ones also have `score_NAME` and
    `label_NAME`. A table's row with nothing to score has NaN, so that the rows after it stay in their places."""
    labelled: list[Labelled]
    notes: Counter[str]


def _labelled(features: Features, questions: Questions, scores: Floats) -> Iterator[Labelled]:
    for place, name in probabilities(features).items():
        if (labels := questions.labels.get(place)) is None:
            continue
        counts, weights = labels.is_not_null(), questions.weights.get(place)
        if weights is not None:
            counts &= weights > 0
        if questions.counted is not None:
            counts &= questions.counted
        if counts.any():
            yield Labelled(
                place,
                f" for {name}" if features.outputs else "",
                labels.filter(counts).cast(pl.Int8).to_numpy(),
                scores[counts.fill_null(False).to_numpy(), place],
                None if questions.groups is None else questions.groups.filter(counts),
                None if weights is None else weights.filter(counts).to_numpy(),
            )


def _rows(features: Features, questions: Questions, scores: Floats) -> pl.DataFrame:
    labels = {place: each.cast(pl.Int8) for place, each in questions.labels.items() if each.count()}
    own: dict[str, Any] = {}
    for kind, values in (("score", dict(enumerate(scores.T))), ("label", labels)):
        names = [(kind, 0), *((f"{kind}_{name}", place) for place, name in enumerate(features.output_names))]
        own |= {name: values[place] for name, place in names if place in values}
    carried: dict[str, pl.Series] = {}
    for each in questions.carried:
        name = each.name
        while name in own or name in carried:
            name = f"kept_{name}"
        carried[name] = each
    rows = pl.DataFrame(carried | own)
    return rows if questions.places is None else rows[questions.places.arg_sort()]


def scored(
    model: Model, path: Path, choices: Choices = _NO_CHOICES, bundle: Bundle | None = None, replay: Replay | None = None
) -> Scored:
    """A `replay` must be that of the model's source. A training config needs one, and the model's bundle."""
    questions = _questions(model, path, choices, bundle, replay)
    scores, notes = _scores(model, path, questions, replay)
    return Scored(_rows(model.features, questions, scores), list(_labelled(model.features, questions, scores)), notes)


def stand_ins(notes: Counter[str]) -> str:
    return "Stand-ins: " + ", ".join(f"{reason} {count:,}" for reason, count in notes.most_common())


@logging_to_the_terminal()
def score_file(bundle: Bundle, path: Path, out: Path | None, choices: Choices, replay: Replay) -> None:
    if out:
        check_is_no_input(out, *_files_of(path, choices))
    model = Model(bundle, limits=NO_LIMITS, source=replay.source)
    rows, labelled, notes = scored(model, path, choices, bundle, replay)
    if out:
        write_table(rows, out)
    else:
        print(csv_bytes(rows).decode(), end="", flush=True)
    empty = int(rows["score"].is_nan().sum())
    lines = [f"Scored {len(rows) - empty:,} candidates with model {bundle.manifest.model_version}.", *replay.summary()]
    if empty:
        lines.append(f"Empty rows, whose score is NaN: {empty:,}")
    if notes:
        lines.append(stand_ins(notes))
    for _, title, labels, scores, groups, weights in labelled:
        figures, weighted = summary(evaluate(labels, scores, groups, weights)), ", weighted" * (weights is not None)
        lines.append(f"On the {len(labels):,} with labels{title}{weighted}: {figures}")
    print(*lines, sep="\n", file=sys.stdout if out else sys.stderr)
