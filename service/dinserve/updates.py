"""Live updates: changing the catalogue and embedding rows of running servers."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import orjson
from pydantic import ValidationError
from pydantic_core import CoreSchema, SchemaValidator
from pydantic_core import core_schema as schema

from dinserve.bundle import Bundle
from dinserve.catalogue import storable
from dinserve.errors import RemoteError, UpdateError, field_path
from dinserve.features import DenseFeature, Features, IdFeature
from dinserve.json_lines import read_json_lines
from dinserve.remote.connection import check_url, connected
from dinserve.remote.layout import DEFAULT_PREFIX, Keys
from dinserve.remote.stream import Streams, count_changes
from dinserve.remote.update_log import UpdateLog
from dinserve.remote.versions import list_versions
from dinserve.request_schema import id_schema, value_schema

__all__ = ["UpdateError", "Updater"]

MAX_CHANGES_PER_UPDATE = 10_000
MAX_CHANGES_PER_VERSION = 1_000_000  # Each worker holds them in memory, and replays them when it starts.


def update_log_for(bundle: Bundle, prefix: str, given: str | os.PathLike[str] | None) -> UpdateLog:
    """By default it lies beside the bundle, where the next version's bundle will find it too."""
    return UpdateLog(Path(given or bundle.path.resolve().parent / f"{prefix}-updates.sqlite"))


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

    `bundle` may be full or thin. Rows go only to its model version; items go to every version.
    """

    def __init__(
        self,
        bundle: str | os.PathLike[str],
        redis_url: str,
        *,
        update_log: str | os.PathLike[str] | None = None,
        redis_prefix: str = DEFAULT_PREFIX,
    ) -> None:
        opened = Bundle.open(Path(bundle))
        self._manifest, self._url, self._keys = opened.manifest, check_url(redis_url), Keys(redis_prefix)
        self._log = update_log_for(opened, redis_prefix, update_log)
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
        return self._send([self._checked(update, label) for label, update in read_json_lines(Path(path), UpdateError)])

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
        if not 0 < count_changes(update) <= MAX_CHANGES_PER_UPDATE:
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
        if not updates:
            raise UpdateError("there are no updates")
        own_version, number = self._manifest.model_version, 0

        def record() -> int:
            return self._log.append(own_version, [orjson.dumps(storable(each)).decode() for each in updates])

        try:
            with connected(self._url) as client:
                streams = Streams(client, self._keys, self._log)
                lasts = {
                    version: streams.last_entry(version)
                    for version in {own_version, *list_versions(client, self._keys)}
                }
                so_far = last.changes if (last := lasts[own_version]) else 0
                if so_far + sum(map(count_changes, updates)) > MAX_CHANGES_PER_VERSION:
                    raise UpdateError(
                        f"over the limit of {MAX_CHANGES_PER_VERSION} changed items and rows for one version: "
                        "export the current items with --items-as-of, and publish that"
                    )
                if not last:
                    raise RemoteError(f"Redis doesn't hold model {own_version}")
                number = record()
                # Listed again: a publish that completes from now on reads this update from the log itself.
                complete = {version for version, each in list_versions(client, self._keys).items() if each.complete}
                if missed := [version for version in sorted({own_version} | complete) if not streams.deliver(version)]:
                    raise RemoteError(f"Redis doesn't hold model {', '.join(missed)}")
        except RemoteError as error:
            if not self._log.path.exists():  # Only Redis could show that this isn't a stray second log.
                raise UpdateError(f"nothing was recorded, as there is no {self._log.path} yet. {error}") from None
            raise UpdateError(
                f"update {number or record()} is recorded in {self._log.path} but hasn't reached every server. "
                f"The next update or publish delivers it. {error}"
            ) from None
        return number


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {_plain(key): _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [each if type(each) is float else _plain(each) for each in value]
    return value.tolist() if hasattr(value, "tolist") else value
