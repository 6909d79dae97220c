"""Live updates: changing the catalogue and embedding rows of running servers."""

import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import CoreSchema, SchemaValidator
from pydantic_core import core_schema as schema

from dinserve.bundle.features import DenseFeature, Features, IdFeature
from dinserve.bundle.reader import Bundle
from dinserve.errors import RemoteError, UpdateError, field_path
from dinserve.json_lines import read_json_lines
from dinserve.options import DEFAULT_PREFIX
from dinserve.request.schema import id_schema, value_schema
from dinserve.rows.catalogue import storable
from dinserve.rows.remote.connection import connected
from dinserve.rows.remote.connection.urls import check_url
from dinserve.rows.remote.layout import Keys
from dinserve.rows.remote.log_places import LogPlaces
from dinserve.rows.remote.stream import Streams
from dinserve.rows.remote.versions import list_versions
from dinserve.rows.update_log.changes import UpdateLog
from dinserve.rows.update_log.editions import latest_edition
from dinserve.rows.update_log.enrolment import Answer, enrol
from dinserve.rows.update_log.lineage import Lineage
from dinserve.rows.update_log.log_file import opened_log

__all__ = ["UpdateError", "Updater"]

MAX_CHANGES_PER_UPDATE = 10_000
MAX_CHANGES_PER_VERSION = 1_000_000  # Distinct ones. Each worker holds them in memory.


def _count_changes(update: dict[str, Any]) -> int:
    return len(update.get("items", ())) + sum(map(len, update.get("rows", {}).values()))


def _update_schema(features: Features) -> CoreSchema:
    def optional(fields: Mapping[str, CoreSchema]) -> CoreSchema:
        return schema.typed_dict_schema(
            {name: schema.typed_dict_field(each, required=False) for name, each in fields.items()},
            extra_behavior="forbid",
        )

    def by_id(feature: IdFeature, value: CoreSchema) -> CoreSchema:
        return schema.dict_schema(id_schema(feature), schema.nullable_schema(value))

    def vectors(feature: IdFeature) -> CoreSchema:
        number, width = value_schema(DenseFeature(name=feature.name))["schema"], features.width(feature)
        return by_id(feature, schema.list_schema(number, min_length=width, max_length=width))

    sections = {
        "rows": optional(
            {feature.name: vectors(feature) for feature in features.id_features if feature.coding.kind != "buckets"}
        )
    }
    if catalogue := features.catalogue:
        key = next(feature for feature in features.id_features if feature.name == catalogue.key)
        sections["items"] = by_id(
            key, optional({name: value_schema(features.by_name[name]) for name in catalogue.attributes})
        )
    return optional(sections)


class Updater:
    """Sends updates to every server that follows this Redis, and records them in the durable log first.

    `bundle` may be full or thin. Items go to every version of its model, and rows to those with its weights.
    """

    def __init__(
        self,
        bundle: str | os.PathLike[str],
        redis_url: str,
        *,
        update_log: str | os.PathLike[str] | None = None,
        redis_prefix: str = DEFAULT_PREFIX,
    ) -> None:
        self._bundle = opened = Bundle.open(Path(bundle))
        self._manifest, self._url, self._keys = opened.manifest, check_url(redis_url), Keys(redis_prefix)
        self._places = LogPlaces(opened.path, self._url, self._keys, update_log)
        self._validator = SchemaValidator(_update_schema(opened.manifest.features))

    def update(
        self,
        *,
        items: Mapping[Any, Mapping[str, Any] | None] | None = None,
        rows: Mapping[str, Mapping[Any, Sequence[float] | None]] | None = None,
    ) -> int:
        """Makes one update, of which a request sees all or nothing, and returns its number.

        `items` maps an item's id to the attributes that change, and `rows` a feature's name and an id to its
        embedding. None deletes. Numpy values are fine.
        """
        update = {name: part for name, part in {"items": items, "rows": rows}.items() if part}
        return self._send([self._checked(update, "the update")])

    def update_from_file(self, path: str | os.PathLike[str]) -> int:
        """Makes an update of each JSON line, or none if any is invalid. Returns the last one's number."""
        if not (lines := list(read_json_lines(Path(path), UpdateError))):
            raise UpdateError("there are no updates")
        return self._send([self._checked(update, label) for label, update in lines])

    def catch_up(self) -> int:
        """Gives Redis whatever it lacks of the log, as every update does. Returns the number of the model's last."""
        return self._send([])

    def _checked(self, given: Any, label: str) -> dict[str, Any]:
        features = self._manifest.features
        if isinstance(given, dict) and "items" in given and not features.catalogue:
            raise UpdateError(f"{label}: the model has no catalogue; export it with --items")
        try:
            update: dict[str, Any] = self._validator.validate_python(_plain(given))
        except ValidationError as error:
            problem = error.errors()[0]
            message = (
                "the model has no such thing to update" if problem["type"] == "extra_forbidden" else problem["msg"]
            )
            path = field_path(*(str(step) for step in problem["loc"] if step != "[key]"))
            raise UpdateError(f"{label}: {path}: {message}" if path else f"{label}: {message}") from None
        if not 0 < _count_changes(update) <= MAX_CHANGES_PER_UPDATE:
            raise UpdateError(f"{label}: expected 1 to {MAX_CHANGES_PER_UPDATE} items and rows")
        for ids in (update.get("items", {}), *update.get("rows", {}).values()):
            if None in ids:
                raise UpdateError(f"{label}: an id can't be None")
        for feature in features.id_features:
            pads_with_zero = feature.coding.kind == "rows" or getattr(feature.coding, "reserve_padding", False)
            if pads_with_zero and {0, "0"} & update.get("rows", {}).get(feature.name, {}).keys():
                raise UpdateError(f"{label}: rows.{feature.name}.0: id 0 is the padding, which can't be updated")
        return update

    def _send(self, updates: list[dict[str, Any]]) -> int:
        version, path, number = self._manifest.model_version, None, None
        has_rows = any(each.get("rows") for each in updates)
        try:
            with connected(self._url) as client:
                path = self._places.find(client)
                if not path.exists():  # No stray second log may be started.
                    with opened_log(path) as empty:
                        self._check_against_redis(client, empty)
                with opened_log(path, create=True) as log:
                    with log.locked():
                        self._check_against_redis(client, log)
                        recorded = self._record(log, updates)
                    number = recorded
                    self._places.leave_address(path, client)
                    with log.locked():
                        self._deliver(client, log, has_rows)
        except RemoteError as error:
            if not updates:
                raise UpdateError(str(error)) from None
            with opened_log(path := path or self._places.find()) as log, log.locked():
                if not log.lineage(version):
                    raise UpdateError(
                        f"nothing was recorded, as {path} doesn't know model {version}: publish it first. {error}"
                    ) from None
                number = number or self._record(log, updates)
            raise UpdateError(
                f"update {number} is recorded in {path} but hasn't reached every server. "
                f"The next update or publish delivers it. {error}"
            ) from None
        return number

    def _check_against_redis(self, client: Any, log: UpdateLog) -> None:
        Streams(client, self._keys, log).adopt()
        if not log.lineage(self._manifest.model_version):
            raise RemoteError(f"Redis doesn't hold model {self._manifest.model_version}: run dinserve publish")

    def _deliver(self, client: Any, log: UpdateLog, has_rows: bool) -> None:
        """The bundle's own version may have been removed, so long as another takes the updates."""
        own, streams = self._lineage(log), Streams(client, self._keys, log)
        versions = {name for name, each in list_versions(client, self._keys).items() if each.complete}
        others = filter(None, map(log.lineage, versions))
        if not any(each.model == own.model and (each.weights == own.weights or not has_rows) for each in others):
            versions.add(self._manifest.model_version)
        if missed := [each for each in sorted(versions) if not streams.deliver(each)]:
            raise RemoteError(f"Redis doesn't hold model {', '.join(missed)}: run dinserve publish")

    def _lineage(self, log: UpdateLog) -> Lineage:
        """The log may know the version only from Redis or from format 1, and then learns the rest from the bundle."""
        lineage, manifest = log.lineage(self._manifest.model_version), self._manifest
        assert lineage
        has_catalogue = manifest.features.catalogue and not manifest.left_out
        if not lineage.signature or (has_catalogue and not latest_edition(log, lineage.model)):
            lineage, _ = enrol(log, self._bundle, Answer())
        return lineage

    def _record(self, log: UpdateLog, updates: list[dict[str, Any]]) -> int:
        lineage = self._lineage(log)
        before = log.current_changes(lineage.model)
        for update in updates:
            log.record(lineage, storable(update), time.time())
        may_be_over = log.current_changes(lineage.model) > max(before, MAX_CHANGES_PER_VERSION)
        if may_be_over and log.distinct_changes(lineage) > MAX_CHANGES_PER_VERSION:
            raise UpdateError(
                f"over the limit of {MAX_CHANGES_PER_VERSION} different items and rows for one version, so nothing was "
                "recorded: publish a version whose items file has the current values, and name that one"
            )
        log.compact(lineage.model)
        return log.last_number(lineage.model)


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {_plain(key): _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [each if type(each) is float else _plain(each) for each in value]
    return value.tolist() if hasattr(value, "tolist") else value
