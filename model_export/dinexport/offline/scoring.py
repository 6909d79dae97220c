"""`dinserve score`: scoring a file through the serving engine."""

import logging
import re
import sys
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray
from tqdm import tqdm

from dinexport.evaluation import evaluate, summary
from dinexport.offline.labels import probabilities
from dinexport.offline.logged_requests import is_request_log
from dinexport.offline.periods import Summaries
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
from dinserve.scoring.reply_notes import Notes

log = logging.getLogger(__name__)

NO_LIMITS = Limits(max_candidates=10**9, max_history=10**9)
_NO_CHOICES = Choices()
_DIFFERENCES = (
    "Records whose logged scores differ from these, by up to %.2g: %d. Their server may have had live updates that "
    "weren't applied here (see --updates), stand-ins for rows, or another precision."
)


@dataclass
class Tally:
    """What a model said of a file, besides its scores."""

    notes: Counter[str] = field(default_factory=Counter)
    refusals: Counter[str] = field(default_factory=Counter)
    """By cause."""
    refused: list[int] = field(default_factory=list)
    """The questions' numbers, from 0."""
    seconds: list[float] = field(default_factory=list)
    """Of the processor, for each request that was answered."""
    ids: int = 0
    unknown_ids: int = 0

    def add(self, reply: Mapping[str, Any], notes: Notes, seconds: float) -> None:
        self.notes.update(unknown := {f"unknown:{name}": len(ids) for name, ids in notes.unknown.items()})
        self.notes.update({reason: len(places) for reason, places in notes.degraded.items()})
        self.notes.update(f"ignored:{name}" for name in reply.get("ignored", ()))
        self.seconds.append(seconds)
        self.ids += sum(notes.id_counts)
        self.unknown_ids += sum(unknown.values())


def _placed(error: RequestError, path: Path, question: Question) -> TableError:
    if question.rows and (cell := re.match(r"candidates\.(.+?)\[(\d+)\](.*)", str(error))):
        return TableError(f"{path}, row {question.rows.start + int(cell[2]) + 1}: {cell[1]}{cell[3]}")
    return TableError(f"{path}, {question.place}: {error}")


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


def is_config(path: Path) -> bool:
    return path.suffix.lower() == ".toml"


def files_of(path: Path, choices: Choices) -> list[Path]:
    if not is_config(path):
        return [path]
    from dinexport.training.config import read_config

    return [path, *((choices.data or path.parent) / each for each in read_config(path).files)]


def questions_in(
    path: Path, features: Features, choices: Choices, summaries: Summaries, replay: Replay | None
) -> Questions:
    """A training config needs the `replay` that the model reads. One model counts all of a request log's labels."""
    if is_request_log(path):
        return from_log(path, features, choices, summaries if len(summaries) > 1 else ())
    if not is_config(path):
        return from_table(path, features, choices, summaries)
    from dinexport.offline.impressions import from_config  # It brings torch, which takes seconds.

    assert replay
    questions, in_files = from_config(path, features, choices, summaries)
    replay.source.leave_out(in_files)
    return questions


def scores_of(
    model: Model, path: Path, questions: Questions, replay: Replay | None, may_refuse: bool = False
) -> tuple[Floats, Tally]:
    """[candidates, outputs]. If the model `may_refuse` a request, its candidates have NaN, and else that is raised."""
    answers, tally, gaps, outputs = dict[int, Floats](), Tally(), [], len(model.features.outputs) or 1
    with tqdm(total=questions.candidates, unit=" candidates", leave=False, disable=None) as progress:
        for number, question in _in_turn(questions.each, replay):
            progress.update(question.candidates)
            answers[number], started = np.full((question.candidates, outputs), np.nan, np.float32), time.process_time()
            if question.body is None:
                continue
            try:
                reply, notes = model.answer_here(question.body)
            except RequestError as error:
                if not may_refuse:
                    raise _placed(error, path, question) from None
                tally.refusals[re.sub(r"\[\d+\]", "[]", str(error))] += 1
                tally.refused.append(number)
                continue
            tally.add(reply, notes, time.process_time() - started)
            answers[number] = scores_in(reply).reshape(-1, outputs)
            if (difference := _difference(model, question, reply)) > TOLERANCE:
                gaps.append(difference)
    if not answers:
        raise TableError(f"{path} has nothing to score")
    if gaps:
        log.warning(_DIFFERENCES, max(gaps), len(gaps))
    return np.concatenate(list(map(answers.pop, range(len(answers))))), tally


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


def counted_rows(questions: Questions, place: int) -> pl.Series:
    """Whether each candidate's label for this output counts."""
    counts = questions.labels[place].is_not_null()
    if (weights := questions.weights.get(place)) is not None:
        counts &= weights > 0
    return (counts if questions.counted is None else counts & questions.counted).fill_null(False)


def _labelled(features: Features, questions: Questions, scores: Floats) -> Iterator[Labelled]:
    for place, name in probabilities(features).items():
        if place in questions.labels and (counts := counted_rows(questions, place)).any():
            weights = questions.weights.get(place)
            yield Labelled(
                place,
                f" for {name}" if features.outputs else "",
                questions.labels[place].filter(counts).cast(pl.Int8).to_numpy(),
                scores[counts.to_numpy(), place],
                None if questions.groups is None else questions.groups.filter(counts),
                None if weights is None else weights.filter(counts).to_numpy(),
            )


def _own_columns(features: Features, questions: Questions, scores: Floats) -> dict[str, Any]:
    labels = {place: each.cast(pl.Int8) for place, each in questions.labels.items() if each.count()}
    own: dict[str, Any] = {}
    for kind, values in (("score", dict(enumerate(scores.T))), ("label", labels)):
        names = [(kind, 0), *((f"{kind}_{name}", place) for place, name in enumerate(features.output_names))]
        own |= {name: values[place] for name, place in names if place in values}
    return own


def output_rows(questions: Questions, own: dict[str, Any]) -> pl.DataFrame:
    """The columns that are carried through, and then a command's `own`, in the file's order."""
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
    features = model.features
    questions = questions_in(path, features, choices, [bundle.summary() if bundle else None], replay)
    scores, tally = scores_of(model, path, questions, replay)
    rows = output_rows(questions, _own_columns(features, questions, scores))
    return Scored(rows, list(_labelled(features, questions, scores)), tally.notes)


def stand_ins(notes: Counter[str], title: str = "Stand-ins") -> str:
    return f"{title}: " + ", ".join(f"{reason} {count:,}" for reason, count in notes.most_common())


@logging_to_the_terminal(repeats=False)  # A request log is read twice.
def score_file(bundle: Bundle, path: Path, out: Path | None, choices: Choices, replay: Replay) -> None:
    if out:
        check_is_no_input(out, *files_of(path, choices))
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
