"""Python's, NumPy's and dataframes' values as a request's body."""

from collections.abc import Iterable, Iterator, Mapping, Set
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from typing import Any

import numpy as np
from pydantic_core import PydanticSerializationError, to_json

from dinserve.client.results import RequestRejected

Body = dict[str, Any]
_AS_IS = {int, float, str, type(None)}


def _plain(value: Any) -> Any:
    """An array or a series as a list. In one, NaN means a missing value."""
    if isinstance(value, Decimal):
        return int(value) if value.is_finite() and value == value.to_integral_value() else float(value)
    if type(value).__name__ in ("NAType", "NaTType"):  # Pandas's, which can't be imported here
        return None
    if isinstance(value, range):
        return list(value)
    kind = getattr(getattr(value, "dtype", None), "kind", "")
    if kind == "m" or isinstance(value, timedelta | time):
        raise RequestRejected("a duration or a time of day could be in any unit: send a number, or a whole date")
    if kind == "M" and isinstance(value, np.ndarray | np.generic) and not np.can_cast(value.dtype, "M8[us]"):
        value = value.astype("M8[us]")  # Finer units would become integers.
    convert = next(filter(None, (getattr(value, name, None) for name in ("tolist", "to_list", "to_pylist"))), None)
    if not convert:
        raise RequestRejected(f"can't send a value of type {type(value).__name__}")
    return convert() if kind in ("i", "u") and not hasattr(value, "isna") else _with_nulls(convert())


def _with_nulls(value: Any) -> Any:
    if isinstance(value, list):
        return [each if type(each) in (int, str) else _with_nulls(each) for each in value]
    if isinstance(value, float):
        return None if value != value else value
    if value is None or isinstance(value, int | str | bytes | dict) or (isinstance(value, date) and value == value):
        return value
    return _plain(value)


def _seconds(value: Any) -> Any:
    """A date as Unix time. As in training, one without a zone is in UTC."""
    if not isinstance(value, int | float | str) and isinstance(value := _with_nulls(value), date):
        moment = value if isinstance(value, datetime) else datetime.combine(value, time())
        return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
    return value


def _moment(value: Any, name: str) -> Any:
    """`datetime.now()` has no zone, and isn't in UTC unless the machine is."""
    if isinstance(value, datetime) and not value.tzinfo and datetime.now().astimezone().utcoffset():
        message = "has no zone, so it could be in UTC or in this machine's local time; expected one with a zone"
        raise RequestRejected(f"{name}: {message}, as datetime.now(UTC) gives", field=name)
    return _seconds(value)


def _is_series(value: Any) -> bool:
    return hasattr(value, "to_frame") and hasattr(value, "name")


def _row(row: Any) -> Any:
    """A series of pandas that is labelled with features' names, as `users.loc[7]` is."""
    if _is_series(row) and hasattr(row, "items"):
        if not row.index.is_unique:
            raise RequestRejected("a series has a label twice; expected one value for each feature")
        return {str(name): _with_nulls(each) for name, each in row.items()}
    return row


def _from_series(series: Any) -> Any:
    """One column under its name, unless it holds the rows, or is itself a row that holds the columns."""
    values = _plain(series)
    if values and all(isinstance(each, dict) for each in values):
        return values
    labels = list(getattr(series, "index", ()))
    if labels and all(isinstance(each, str) for each in labels) and any(isinstance(each, list) for each in values):
        return _row(series)
    if not series.name or not isinstance(series.name, str):
        raise RequestRejected("a series has no name; expected it to be named after its feature")
    return {series.name: values}


def _columns(section: Any) -> Any:
    if _is_series(section):
        return _from_series(section)
    if isinstance(section, list | tuple):
        return list(map(_row, section)) if section and _is_series(section[0]) else section
    names = getattr(section, "column_names", None)
    names = getattr(section, "columns", None) if names is None else names
    if names is None and not isinstance(section, Mapping):
        return _plain(section)
    columns = {str(name): section[name] for name in (section if names is None else names)}
    return {
        name: each if each is None or isinstance(each, list | tuple) else _with_nulls(each)
        for name, each in columns.items()
    }


def _history(history: Any) -> Any:
    """Only here is a date a time. Elsewhere it goes as text, which a feature that takes numbers refuses."""
    if not isinstance(columns := _columns(history), dict):
        return columns
    return {
        name: list(map(_seconds, each)) if isinstance(each, list | tuple) and {*map(type, each)} - _AS_IS else each
        for name, each in columns.items()
    }


def request_body(candidates: Any, options: Mapping[str, Any]) -> Body:
    body = {key: each for key, each in options.items() if key != "deadline" and each is not None}
    if "user" in body:
        body["user"] = _row(body["user"])
    if "powers" in body:
        body["powers"] = _row(body["powers"])
    if "now" in body:
        body["now"] = _moment(body["now"], "now")
    if "history" in body:
        body["history"] = _history(body["history"])
    if "bids" in body:
        if isinstance(bids := body["bids"], Mapping | Set) or not isinstance(bids, Iterable):
            raise RequestRejected("bids: expected a list, in the order of the candidates")
        body["bids"] = [_with_nulls(each) for each in bids]
    return body | {"candidates": _columns(candidates)}


def event_rows(events: Any) -> Iterator[Any]:
    """Of a dataframe, a mapping of columns, or any iterable of mappings. A null is left out of its event."""
    if isinstance(events, Mapping) or any(hasattr(events, name) for name in ("columns", "column_names")):
        columns = _columns(events)
        lengths = {len(each) if isinstance(each, list | tuple) else None for each in columns.values()}
        if len(lengths) > 1 or None in lengths:
            raise RequestRejected("events: expected a list of events, or columns of one length", field="events")
        if "time" in columns:
            columns["time"] = list(map(_seconds, columns["time"]))
        events = (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
    return map(_event, events)


def _event(given: Any) -> Any:
    if not isinstance(row := _row(given), Mapping):
        raise RequestRejected(f"events: expected a mapping for each event, got {type(row).__name__}", field="events")
    event = {name: each for name, each in row.items() if each is not None}
    return event | {"time": _moment(event["time"], "time")} if "time" in event else event


def user_text(key: Any) -> str:
    """52 and "52" are one id."""
    key = key if isinstance(key, int | float | str | None) else _plain(key)
    if isinstance(key, bool) or not isinstance(key, int | str) or key == "":
        raise RequestRejected("user_key: expected an integer or text", field="user_key")
    return str(key)


def as_json(body: Body) -> bytes:
    """A NaN that is left is sent as such, for the server to refuse."""
    try:
        return to_json(body, fallback=_plain)
    except PydanticSerializationError as error:
        raise RequestRejected(str(error).rpartition("RequestRejected: ")[2]) from None


def _lists(body: Body) -> list[Any]:
    candidates = body["candidates"]
    columns = list(candidates.values()) if isinstance(candidates, dict) else [candidates]
    return [each for each in (*columns, body.get("bids")) if isinstance(each, list | tuple)]


def candidate_count(body: Body) -> int:
    """0 if its lists disagree, so that it goes whole to the server, which says how."""
    lengths = set(map(len, _lists(body)))
    return lengths.pop() if len(lengths) == 1 else 0


def part_of(body: Body, part: slice) -> Body:
    def cut(value: Any) -> Any:
        return value[part] if isinstance(value, list | tuple) else value

    candidates = body["candidates"]
    own = {name: cut(each) for name, each in candidates.items()} if isinstance(candidates, dict) else cut(candidates)
    return body | {"candidates": own, "bids": cut(body.get("bids"))}
