"""Python's, NumPy's and dataframes' values as a request's body."""

from collections.abc import Iterable, Mapping, Set
from decimal import Decimal
from typing import Any

from pydantic_core import PydanticSerializationError, to_json

from dinserve.client.results import RequestRejected

Body = dict[str, Any]


def _plain(value: Any) -> Any:
    """An array or a series as a list. In one, NaN means a missing value."""
    if isinstance(value, Decimal):
        return int(value) if value.is_finite() and value == value.to_integral_value() else float(value)
    if type(value).__name__ in ("NAType", "NaTType"):  # Pandas's, which can't be imported here
        return None
    kind = getattr(getattr(value, "dtype", None), "kind", "")
    if kind in ("M", "m"):
        raise RequestRejected("a value is a date or a duration: send Unix seconds")
    convert = next(filter(None, (getattr(value, name, None) for name in ("tolist", "to_list", "to_pylist"))), None)
    if not convert:
        raise RequestRejected(f"can't send a value of type {type(value).__name__}")
    return convert() if kind in ("i", "u") and not hasattr(value, "isna") else _with_nulls(convert())


def _with_nulls(value: Any) -> Any:
    if isinstance(value, list):
        return [each if type(each) in (int, str) else _with_nulls(each) for each in value]
    if isinstance(value, float):
        return None if value != value else value
    return value if value is None or isinstance(value, int | str | bytes | dict) else _plain(value)


def _columns(section: Any) -> Any:
    names = getattr(section, "column_names", None)
    names = getattr(section, "columns", None) if names is None else names
    if names is None and not isinstance(section, Mapping):
        return section if isinstance(section, list | tuple) else _plain(section)
    columns = {str(name): section[name] for name in (section if names is None else names)}
    return {
        name: each if each is None or isinstance(each, list | tuple) else _with_nulls(each)
        for name, each in columns.items()
    }


def request_body(candidates: Any, options: Mapping[str, Any]) -> Body:
    body = {key: each for key, each in options.items() if key != "deadline" and each is not None}
    if "history" in body:
        body["history"] = _columns(body["history"])
    if "bids" in body:
        if isinstance(bids := body["bids"], Mapping | Set) or not isinstance(bids, Iterable):
            raise RequestRejected("bids: expected a list, in the order of the candidates")
        body["bids"] = [_with_nulls(each) for each in bids]
    return body | {"candidates": _columns(candidates)}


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
