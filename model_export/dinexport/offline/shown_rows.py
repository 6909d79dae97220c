"""A request log as a row for each candidate that was shown."""

import logging
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Mapping
from itertools import batched
from pathlib import Path
from typing import Any

import polars as pl

from dinexport.offline.clicks import ITEM, PAIR, TIME
from dinexport.offline.logged_requests import Candidates, Record, Whose, cell_text, records_in
from dinexport.tables import joined
from dinexport.tables.columns import plain
from dinexport.tables.table_requests import columns_for
from dinexport.tables.times import SECOND
from dinserve.bundle.features import Features
from dinserve.bundle.reader import checksum
from dinserve.errors import DinserveError

log = logging.getLogger(__name__)

RECORD, LOGGED_AT = "\0record", "\0logged at"
_WHO, _IS_CUT = "\0who", "\0is cut"
_RECORDS_AT_ONCE = 2000
_LONGEST_RETRY = 600 * SECOND
_OF_RECORD = {
    RECORD: pl.Int64, LOGGED_AT: pl.Int64, TIME: pl.Int64, _IS_CUT: pl.Boolean, _WHO: pl.String,
    joined.REQUEST_ID: pl.String, joined.MODEL_VERSION: pl.String, joined.SAMPLED_BY: pl.String,
}  # fmt: skip
_TYPES = _OF_RECORD | {ITEM: pl.String, joined.USER_KEY: pl.String, joined.SCORE: pl.Float32}
SENT = "\0sent "
"""Before the name of each feature of the requests."""


class _Flattener:
    def __init__(
        self, features: Features, item: str, shown: Mapping[str, Container[str]] | None, counts: Counter[str]
    ) -> None:
        self._features, self._item, self._shown, self._counts = features, item, shown, counts

    def _places(self, record: Record, candidates: Candidates) -> list[int]:
        everything = range(candidates.count)
        if self._shown is not None:
            listed = self._shown.get(record["request_id"], ())
            return [at for at, item in enumerate(candidates.cells(self._item, everything)) if item in listed]
        if record["request"].get("top_k") is not None:
            return list(record["order"])
        self._counts["all shown"] += candidates.count > 1
        return list(everything)

    def _cells(self, number: int, record: Record) -> tuple[dict[str, Any], dict[str, list[Any]]]:
        """What its rows share, and what each has."""
        request, candidates = record["request"], Candidates(record["request"], self._features)
        if candidates.count and self._item not in candidates:
            raise DinserveError(f"its request has no {self._item}. Name what identifies a candidate with --item")
        places, user_id = self._places(record, candidates) if candidates.count else [], self._features.user_id
        shared = {SENT + name: cell_text(each) for name, each in candidates.shared.items()} if places else {}
        own: dict[str, list[Any]] = {SENT + name: candidates.cells(name, places) for name in candidates.columns}
        key = cell_text(request.get("user_key"))
        own[joined.USER_KEY] = candidates.cells(user_id, places) if key is None else [key] * len(places)
        own[ITEM], own[joined.SCORE] = (
            candidates.cells(self._item, places),
            [float(record["scores"][at]) for at in places],
        )
        if user_id and user_id not in candidates:
            shared[SENT + user_id] = key
        logged_at, now = round(float(record["time"]) * SECOND), request.get("now")
        return shared | {
            RECORD: number,
            LOGGED_AT: logged_at,
            TIME: logged_at if now is None else round(float(now) * SECOND),
            _IS_CUT: request.get("top_k") is not None,
            _WHO: checksum(repr(sorted(shared.items())).encode()) if None in own[joined.USER_KEY] else None,
            joined.REQUEST_ID: str(record["request_id"]),
            joined.MODEL_VERSION: cell_text(record.get("model_version")),
            joined.SAMPLED_BY: str(record.get("sampled_by", joined.UNKNOWN)),
        }, own

    def rows(self, records: Iterable[tuple[int, Record]], path: Path) -> pl.DataFrame:
        """What a request's rows share is held once, however long its history."""
        of_records, of_rows = defaultdict[str, list[Any]](list), defaultdict[str, list[Any]](list)
        owners, count = list[int](), 0
        for number, record in records:
            if record.get("explained"):
                self._counts["explained"] += 1
                continue
            try:
                shared, own = self._cells(number, record)
            except DinserveError as error:
                raise DinserveError(f"{path} record {number}: {error}") from None
            except (KeyError, TypeError, ValueError, IndexError, AttributeError, OverflowError):
                expected = "a request_id, a time, a request and its reply, as a server logs them"
                raise DinserveError(f"{path} record {number}: expected {expected}") from None
            self._counts["requests"] += 1
            for name, cell in shared.items():
                of_records[name] += [None] * (count - len(of_records[name])) + [cell]
            for name, cells in own.items():
                of_rows[name] += [None] * (len(owners) - len(of_rows[name])) + cells
            owners += [count] * len(own[ITEM])
            count += 1
        rows, by_record = _frame(of_rows, len(owners)), _frame(of_records, count)
        if not owners:
            return pl.DataFrame(schema=_TYPES)
        spread = (each.gather(owners) for each in by_record)
        return rows.with_columns(rows[each.name].fill_null(each) if each.name in rows else each for each in spread)


def _frame(columns: Mapping[str, list[Any]], length: int) -> pl.DataFrame:
    return pl.DataFrame(
        pl.Series(name, cells + [None] * (length - len(cells)), _TYPES.get(name, pl.String))
        for name, cells in columns.items()
    )


def _once_each(rows: pl.DataFrame, counts: Counter[str]) -> pl.DataFrame:
    """Of a request that was retried, the last try counts. Where an id was used again otherwise, no click can be placed.

    The rows of another protocol's request are logged as several records with one id, and all count.
    """
    who, time = pl.coalesce(joined.USER_KEY, _WHO), pl.col(LOGGED_AT)
    rows = rows.sort(LOGGED_AT, RECORD, maintain_order=True).with_columns(who.alias(_WHO))
    is_reused = (time.max() - time.min()).over(joined.REQUEST_ID) > _LONGEST_RETRY
    sure = rows.filter(~is_reused, pl.col(_WHO).n_unique().over(PAIR) == 1)
    last_ranking = time.filter(pl.col(_IS_CUT)).max().over(joined.REQUEST_ID, _WHO)
    once = sure.filter(time >= last_ranking.fill_null(time)).unique(PAIR, keep="last", maintain_order=True)
    counts.update({"reused id": len(rows) - len(sure), "retried": len(sure) - len(once)})
    return once.drop(_WHO, _IS_CUT)


def shown_rows(
    path: Path, whose: Whose, features: Features, item: str, shown: pl.DataFrame | None, counts: Counter[str]
) -> pl.DataFrame:
    """In the order that they were logged, with each PAIR once."""
    listed = None
    if shown is not None:
        listed = defaultdict[str, set[str]](set)
        for request_id, each in shown.select(PAIR).iter_rows():
            listed[request_id].add(each)
    flattener, records = _Flattener(features, item, listed, counts), records_in(path, whose)
    parts = [flattener.rows(each, path) for each in batched(records, _RECORDS_AT_ONCE)]
    if not counts["requests"]:
        raise DinserveError(f"{path} has no requests")
    rows = pl.concat(parts, how="diagonal")
    counts["no item"] += rows[ITEM].null_count()
    return _once_each(rows.drop_nulls(ITEM), counts)


def sent_columns(rows: pl.DataFrame, features: Features, taken: Iterable[str]) -> list[pl.Series]:
    """Under their own names, with all that `score` needs. They must leave the `taken` names to the table."""
    needed = [name for name in columns_for(features)[0] if name != joined.NOW]
    sent = {each.name.removeprefix(SENT): each for each in rows if each.name.startswith(SENT)}
    lists = {name for each in features.histories for name in each.list_names}
    columns = {name: pl.repeat(None, len(rows), dtype=pl.String, eager=True) for name in needed if name in lists} | sent
    used, found = set(map(plain, taken)), []
    for name in sorted(columns, key=lambda name: (name not in features.by_name, name in lists)):
        if plain(name) not in used:
            used.add(plain(name))
            found.append(columns[name].alias(name))
        elif name in features.by_name:
            raise DinserveError(f"the model's feature {name} has the name of one of the table's own columns")
        else:
            log.warning("The requests' %s is left out, since the table has another column of that name", name)
    return found
