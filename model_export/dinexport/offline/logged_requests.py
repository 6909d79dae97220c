"""The records of a request log, and their requests as rows."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from dinexport.tables.table_file import format_of, parts_of
from dinserve.bundle.features import Features
from dinserve.bundle.reader import Bundle
from dinserve.errors import DinserveError, TableError
from dinserve.json_lines import read_json_lines
from dinserve.telemetry.request_log import read_request_log

type Record = dict[str, Any]


def is_request_log(path: Path) -> bool:
    """Its lines have a whole request, where a table's have cells."""
    parts = (each for each in parts_of(path) if format_of(each) == "JSON Lines")
    firsts = (next(read_json_lines(each, TableError, skip_unfinished=True), ("", None))[1] for each in parts)
    return any(isinstance(each, dict) and isinstance(each.get("request"), dict) for each in firsts)


class Whose(NamedTuple):
    """What tells which model's records are meant, in the log of a server with several."""

    name: str | None = None
    bundle: Path | None = None

    def among(self, path: Path, versions: Mapping[str, set[str]]) -> str:
        """Of the `versions` that each model has in the log."""
        clues = [{self.name}] if self.name else [set(versions)]
        if self.bundle and not self.name:
            manifest = Bundle.open(self.bundle).manifest
            clues += [{name for name, own in versions.items() if manifest.model_version in own}]
            clues += [{manifest.name or "", self.bundle.absolute().parent.name}]
        for clue in clues:
            if len(found := versions.keys() & clue) == 1:
                return found.pop()
        raise DinserveError(f"{path} has records of the models {', '.join(sorted(versions))}: name one with --model")


def records_in(path: Path, whose: Whose) -> Iterator[tuple[int, Record]]:
    """One model's, with their numbers among all.

    Records that name no model are from when the server had only one. They count, unless a version shows it was another.
    """
    versions = defaultdict[str, set[str]](set)
    for record in _all_records(path):
        versions[str(record.get("model", ""))].add(str(record.get("model_version")))
    unnamed = versions.pop("", set[str]())
    wanted = {whose.among(path, versions)} if versions else set[str]()
    heirs = {name for name, own in versions.items() if own & unnamed}
    if not heirs or heirs & wanted:
        wanted.add("")
    for number, record in enumerate(_all_records(path), 1):
        if str(record.get("model", "")) in wanted:
            yield number, record


def _all_records(path: Path) -> Iterator[Record]:
    """Of a folder, only the files that a server wrote are read, since others may be copies of them."""
    places = [path] if path.is_dir() and next(read_request_log(path), None) else parts_of(path)
    for place in places:
        yield from read_request_log(place)


def cell_text(value: Any) -> str | None:
    """One id has one spelling, as in a request: 52, "52" and 52.0 are all 52."""
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        value = int(value)
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


class Candidates:
    """A request's values, whichever way it sent them. A malformed request has none, and is the model's to refuse."""

    def __init__(self, request: Any, features: Features) -> None:
        request = request if isinstance(request, dict) else {}
        sections = (request.get(name) for name in ("history", "user"))
        self.shared = {name: each for part in sections if isinstance(part, dict) for name, each in part.items()}
        sent = request.get("candidates")
        self.columns: dict[str, list[Any]] = {}
        if isinstance(sent, list) and all(isinstance(each, dict) for each in sent):
            names = dict.fromkeys(name for each in sent for name in each)
            self.columns, self.count = {name: [each.get(name) for each in sent] for name in names}, len(sent)
        else:
            lists = (
                {name: each for name, each in sent.items() if isinstance(each, list)} if isinstance(sent, dict) else {}
            )
            used = [each for name, each in lists.items() if name in features.by_name]
            self.count = len(next(iter(used or lists.values()), ()))
            self.columns = {name: each for name, each in lists.items() if len(each) == self.count}
        if isinstance(bids := request.get("bids"), list) and len(bids) == self.count:
            self.columns.setdefault("bids", bids)

    def __contains__(self, name: str | None) -> bool:
        return name in self.columns or name in self.shared

    def cells(self, name: str | None, places: range | list[int]) -> list[str | None]:
        if name in self.columns:
            return [cell_text(self.columns[name][at]) for at in places]
        return [cell_text(self.shared.get(name))] * len(places)
