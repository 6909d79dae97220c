"""`dinserve score`: scoring a file through the serving engine."""

import json
import logging
import re
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from io import BytesIO
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray
from tqdm import tqdm

from dinexport.evaluation import evaluate, summary
from dinexport.offline.labels import Labels, default_columns, label_columns, logged_labels, probabilities
from dinexport.offline.replaying import Replay
from dinexport.tables.cells import as_flags, as_ids, refuse
from dinexport.tables.columns import plain
from dinexport.tables.table_file import about, format_of, parts_of, read_every_row
from dinexport.tables.table_requests import columns_for, table_requests
from dinexport.terminal import logging_to_the_terminal
from dinserve.bundle.features import Features
from dinserve.bundle.reader import Bundle
from dinserve.engines.probes import TOLERANCE, differences
from dinserve.errors import DinserveError, RequestError, TableError
from dinserve.json_lines import read_json_lines
from dinserve.options import Limits
from dinserve.outputs import replacing
from dinserve.scoring.model import Model, scores_in
from dinserve.telemetry.request_log import read_request_log

log = logging.getLogger(__name__)

NO_LIMITS = Limits(max_candidates=10**9, max_history=10**9)
_DIFFERENCES = (
    "Records whose logged scores differ from these, by up to %.2g: %d. Their server may have had live updates that "
    "weren't applied here (see --updates), stand-ins for rows, or another precision."
)


class _Question(NamedTuple):
    place: str
    body: bytes | None
    labels: Labels
    groups: list[Any] | None = None
    """One for each candidate."""
    rows: range = range(0)
    """Of a table. Empty ones have no body."""
    last_update: int | None = None
    model_version: str | None = None
    scores: Any = None
    outputs: Any = None
    """Like the three before, what a request log says of the reply."""


def is_request_log(path: Path) -> bool:
    """Its lines have a whole request, where a table's have cells."""
    parts = (each for each in parts_of(path) if format_of(each) == "JSON Lines")
    firsts = (next(read_json_lines(each, TableError, skip_unfinished=True), ("", None))[1] for each in parts)
    return any(isinstance(each, dict) and isinstance(each.get("request"), dict) for each in firsts)


def _from_log(path: Path, features: Features) -> Iterator[_Question]:
    """Of a folder, only the files that a server wrote are read, since others may be copies of them."""
    places = [path] if path.is_dir() and next(read_request_log(path), None) else parts_of(path)
    for number, record in enumerate((each for place in places for each in read_request_log(place)), 1):
        labels = logged_labels(record.get("labels"), features, f"{path} record {number}")
        group, count = record.get("group", f"request {number}"), max(map(len, labels.values()), default=0)
        if not isinstance(last_update := record.get("last_update"), int | None):
            raise DinserveError(f"{path} record {number}: expected last_update to be a number")
        body, groups = json.dumps(record["request"]).encode(), [str(group)] * count
        reply = last_update, record.get("model_version"), record.get("scores"), record.get("outputs")
        yield _Question(f"record {number}", body, labels, groups, range(0), *reply)


def _labels(cells: pl.Series) -> list[Any]:
    refuse(cells, (flags := as_flags(cells)).is_null() & cells.is_not_null(), "0, 1 or an empty cell")
    return flags.to_list()


def _from_table(path: Path, features: Features, asked: Sequence[str], group: str | None) -> Iterator[_Question]:
    required, optional = columns_for(features)
    named = label_columns(asked, features)
    required += filter(None, (*named, group))
    # A feature with such a name is no label or group unless the caller says so.
    taken = {plain(each.name) for each in features.sent_inputs}
    columns = named or {name: output for name, output in default_columns(features).items() if plain(name) not in taken}
    group = group or "group" * ("group" not in taken)
    with about(path):
        table, unread = read_every_row(path, required, [*optional, *filter(None, (*columns, group))])
        if unread:
            log.warning("Columns that the model doesn't use: %s", ", ".join(unread))
        if supplied := [name for name in optional if name not in table]:
            log.warning("Taken from the catalogue, since they have no column: %s", ", ".join(supplied))
        labels = {output: _labels(table[name]) for name, output in columns.items() if name in table}
        groups = as_ids(table[group]).to_list() if group in table else None
        for rows, request in table_requests(table, features):
            part = slice(rows.start, rows.stop)
            place, body = f"the rows from {rows.start + 1}", json.dumps(request).encode() if request else None
            yield _Question(
                place, body, {output: each[part] for output, each in labels.items()}, groups and groups[part], rows
            )


def _reply(model: Model, path: Path, question: _Question) -> Any:
    if question.body is None:
        nothing = np.full(len(question.rows), np.nan, np.float32)
        return {"scores": nothing, "outputs": dict.fromkeys(model.features.output_names, nothing)}
    try:
        return model.predict(question.body)
    except RequestError as error:
        if question.rows and (cell := re.match(r"candidates\.(.+?)\[(\d+)\](.*)", str(error))):
            raise TableError(f"{path}, row {question.rows.start + int(cell[2]) + 1}: {cell[1]}{cell[3]}") from None
        raise TableError(f"{path}, {question.place}: {error}") from None


def _in_turn(questions: Iterable[_Question], replay: Replay | None) -> Iterator[tuple[int, _Question]]:
    """Each with its place, once the model has its updates. Those only go forward, so a log's are sorted by them."""
    numbered: Iterable[tuple[int, _Question]] = enumerate(questions)
    if replay and isinstance(questions, list):
        numbered = sorted(numbered, key=lambda each: replay.place(each[1].last_update))
    for number, question in tqdm(numbered, unit=" requests", leave=False, disable=None):
        if replay:
            replay.prepare_for(question.last_update, question.model_version)
        yield number, question


def _difference(model: Model, question: _Question, reply: Mapping[str, Any]) -> float:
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


def scored(
    model: Model, path: Path, label: Sequence[str] = (), group: str | None = None, replay: Replay | None = None
) -> tuple[pl.DataFrame, Counter[str]]:
    """A row for each candidate, with its labels and group if the file has them. Also how often each note was made.

    The columns `score` and `label` are the first output's. Named outputs also have `score_NAME` and `label_NAME`.
    A table's row with nothing to score gets NaN, so that the rows after it stay in their places. A `replay` must be
    that of the model's source.
    """
    is_log, names = is_request_log(path), model.features.output_names
    questions = list(_from_log(path, model.features)) if is_log else _from_table(path, model.features, label, group)
    answers, notes, gaps = dict[int, Any](), Counter[str](), []
    for number, question in _in_turn(questions, replay):
        count = len((reply := _reply(model, path, question))["scores"])
        if wrong := [len(each) for each in question.labels.values() if len(each) != count]:
            raise TableError(f"{path}, {question.place}: {wrong[0]} labels for {count} candidates")
        lists = question.groups, *map(question.labels.get, range(len(names) or 1))
        answers[number] = scores_in(reply), *(each or [None] * count for each in lists)
        notes.update({f"unknown:{name}": len(ids) for name, ids in reply.get("unknown", {}).items()})
        notes.update({reason: len(places) for reason, places in reply.get("degraded", {}).items()})
        notes.update(f"ignored:{name}" for name in reply.get("ignored", ()))
        if (difference := _difference(model, question, reply)) > TOLERANCE:
            gaps.append(difference)
    if not answers:
        raise TableError(f"{path} has nothing to score")
    if gaps:
        log.warning(_DIFFERENCES, max(gaps), len(gaps))
    scores, *joined = zip(*map(answers.pop, range(len(answers))), strict=True)
    groups, *labels = (list(chain.from_iterable(each)) for each in joined)
    columns: dict[str, Any] = {"record": np.arange(1, len(scores) + 1).repeat(list(map(len, scores)))} if is_log else {}
    by_output: dict[str, list[Any]] = {
        "score": list(np.concatenate(scores).reshape(-1, len(labels)).T),
        "label": [pl.Series(np.array(each, float)).fill_nan(None).cast(pl.Int8) for each in labels],
    }
    for kind, values in by_output.items():
        columns |= {kind: values[0]} | {f"{kind}_{name}": values[place] for place, name in enumerate(names)}
    return pl.DataFrame(columns | {"group": pl.Series(groups, dtype=pl.String)}), notes


class Labelled(NamedTuple):
    """The rows that have a label for one output."""

    place: int
    title: str
    """Nothing if the output has no name, and else a few words that say which it is."""
    labels: NDArray[Any]
    scores: NDArray[Any]
    groups: pl.Series


def labelled_outputs(frame: pl.DataFrame, features: Features) -> Iterator[Labelled]:
    """`frame` is as `scored` gives it."""
    for place, name in probabilities(features).items():
        ending, title = (f"_{name}", f" for {name}") if features.outputs else ("", "")
        if len(rows := frame.drop_nulls(f"label{ending}")):
            yield Labelled(
                place, title, rows[f"label{ending}"].to_numpy(), rows[f"score{ending}"].to_numpy(), rows["group"]
            )


def stand_ins(notes: Counter[str]) -> str:
    return "Stand-ins: " + ", ".join(f"{reason} {count:,}" for reason, count in notes.most_common())


@logging_to_the_terminal()
def score_file(
    bundle: Bundle, path: Path, out: Path | None, label: Sequence[str], group: str | None, replay: Replay
) -> None:
    if out and out.exists() and any(map(out.samefile, parts_of(path))):
        raise DinserveError("--out is the file to be scored")
    frame, notes = scored(Model(bundle, limits=NO_LIMITS, source=replay.source), path, label, group, replay)
    written = frame.drop("group", *(each.name for each in frame.select("^label.*$") if each.is_null().all()))
    if out:
        (written.write_parquet if format_of(out) == "Parquet" else written.write_csv)(content := BytesIO())
        with replacing(out) as file:
            file.write(content.getbuffer())
    else:
        print(written.write_csv(), end="", flush=True)
    empty = int(frame["score"].is_nan().sum())
    lines = [f"Scored {len(frame) - empty:,} candidates with model {bundle.manifest.model_version}.", *replay.summary()]
    if empty:
        lines.append(f"Empty rows, whose score is NaN: {empty:,}")
    if notes:
        lines.append(stand_ins(notes))
    for _, title, labels, scores, groups in labelled_outputs(frame, bundle.manifest.features):
        lines.append(f"On the {len(labels):,} with labels{title}: {summary(evaluate(labels, scores, groups))}")
    print(*lines, sep="\n", file=sys.stdout if out else sys.stderr)
