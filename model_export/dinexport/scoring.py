"""`dinserve score`: scoring a file through the serving engine."""

import json
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from tqdm import tqdm

from dinexport.cells import as_flags, as_ids, refuse
from dinexport.evaluation import evaluate, summary
from dinexport.table_file import about, plain, read_table
from dinexport.table_requests import columns_for, table_requests
from dinserve.bundle import Bundle
from dinserve.errors import DinserveError, RequestError, TableError
from dinserve.features import Features
from dinserve.model import Model
from dinserve.request_log import read_request_log
from dinserve.request_schema import Limits

NO_LIMITS = Limits(max_candidates=10**9, max_history=10**9)


class _Question(NamedTuple):
    place: str
    request: Any
    labels: Any = None
    groups: list[Any] | None = None
    """Like `labels`, one for each candidate."""
    empty_rows: int = 0
    """Of a table. They stand in place of a request."""


def _from_log(path: Path) -> Iterator[_Question]:
    for number, record in enumerate(read_request_log(path), 1):
        labels, group = record.get("labels"), record.get("group", f"request {number}")
        if labels is not None and (not isinstance(labels, list) or any(each not in (0, 1) for each in labels)):
            raise DinserveError(f"{path} record {number}: expected labels to be a list of 0 and 1")
        yield _Question(f"record {number}", record["request"], labels, labels and [str(group)] * len(labels))


def _labels(cells: pl.Series) -> list[Any]:
    refuse(cells, (flags := as_flags(cells)).is_null() & cells.is_not_null(), "0, 1 or an empty cell")
    return flags.to_list()


def _from_table(path: Path, features: Features, label: str | None, group: str | None) -> Iterator[_Question]:
    required, optional = columns_for(features)
    required += filter(None, (label, group))
    # A feature with such a name is no label or group unless the caller says so.
    taken = {plain(each.name) for each in features.sent_inputs}
    label, group = label or "label" * ("label" not in taken), group or "group" * ("group" not in taken)
    with about(path):
        table = read_table(path, required, [*optional, *filter(None, (label, group))], keep_empty=True)
        labels = _labels(table[label]) if label in table else None
        groups = as_ids(table[group]).to_list() if group in table else None
        for rows, request in table_requests(table, features):
            part = slice(rows.start, rows.stop)
            if request is None:
                yield _Question("", None, empty_rows=len(rows))
            else:
                place = f"the rows from {rows.start + 1}"
                yield _Question(place, request, labels and labels[part], groups and groups[part])


def scored(
    model: Model, path: Path, label: str | None = None, group: str | None = None
) -> tuple[pl.DataFrame, Counter[str]]:
    """A row for each candidate, with its label and group if the file has them. Also how often each note was made.

    A table's row with nothing to score gets NaN, so that the rows after it stay in their places.
    """
    is_log = path.is_dir() or path.suffix.lower() in (".jsonl", ".ndjson")
    questions = _from_log(path) if is_log else _from_table(path, model.features, label, group)
    scores, notes, labels, groups = [], Counter[str](), list[Any](), list[Any]()
    for question in tqdm(questions, unit=" requests", leave=False, disable=None):
        try:
            reply: Any = (
                {"scores": np.full(question.empty_rows, np.nan, np.float32)}
                if question.empty_rows
                else model.predict(json.dumps(question.request).encode())
            )
        except RequestError as error:
            raise TableError(f"{path}, {question.place}: {error}") from None
        scores.append(reply["scores"])
        if question.labels is not None and len(question.labels) != len(scores[-1]):
            raise TableError(
                f"{path}, {question.place}: {len(question.labels)} labels for {len(scores[-1])} candidates"
            )
        labels += question.labels or [None] * len(scores[-1])
        groups += question.groups or [None] * len(scores[-1])
        notes.update({f"unknown:{name}": len(ids) for name, ids in reply.get("unknown", {}).items()})
        notes.update({reason: len(places) for reason, places in reply.get("degraded", {}).items()})
    if not scores:
        raise TableError(f"{path} has nothing to score")
    counts = list(map(len, scores))
    columns = {"record": np.arange(1, len(counts) + 1).repeat(counts)} if is_log else {}
    frame = pl.DataFrame(columns | {"score": np.concatenate(scores)})
    return frame.with_columns(
        label=pl.Series(np.array(labels, float)).fill_nan(None).cast(pl.Int8), group=pl.Series(groups, dtype=pl.String)
    ), notes


def score_file(bundle: Bundle, path: Path, out: Path | None, label: str | None, group: str | None) -> None:
    if out and out.exists() and out.samefile(path):
        raise DinserveError("--out is the file to be scored")
    frame, notes = scored(Model(bundle, limits=NO_LIMITS), path, label, group)
    labelled = frame.drop_nulls("label")
    written = frame.drop("group", *["label"] * labelled.is_empty())
    if out and out.suffix.lower() in (".parquet", ".pq"):
        written.write_parquet(out)
    else:
        written.write_csv(out or sys.stdout)
    empty = int(frame["score"].is_nan().sum())
    lines = [f"Scored {len(frame) - empty:,} candidates with model {bundle.manifest.model_version}."]
    if empty:
        lines.append(f"Empty rows, whose score is NaN: {empty:,}")
    if notes:
        lines.append("Stand-ins: " + ", ".join(f"{reason} {count:,}" for reason, count in notes.most_common()))
    if not labelled.is_empty():
        metrics = evaluate(labelled["label"].to_numpy(), labelled["score"].to_numpy(), labelled["group"])
        lines.append(f"On the {len(labelled):,} with labels: {summary(metrics)}")
    print(*lines, sep="\n", file=sys.stdout if out else sys.stderr)
