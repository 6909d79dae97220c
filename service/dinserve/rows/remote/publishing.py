"""Writing a bundle's rows and catalogue to Redis, and the thin bundle that goes with them."""

from collections.abc import Collection
from datetime import UTC, datetime
from itertools import islice
from typing import Any

from tqdm import tqdm

from dinserve.bundle.reader import Bundle
from dinserve.bundle.writer import BundleWriter
from dinserve.errors import RemoteError, UpdateError
from dinserve.rows.remote.layout import Keys, Store, stores_of
from dinserve.rows.remote.stream import Streams
from dinserve.rows.remote.versions import Published
from dinserve.rows.update_log.changes import UpdateLog
from dinserve.rows.update_log.editions import Outcome
from dinserve.rows.update_log.enrolment import Answer, enrol
from dinserve.rows.update_log.lineage import Lineage

_BATCH = 1000  # Pages. Redis serves nobody else while it takes a batch.


def publish(
    bundle: Bundle, client: Any, keys: Keys, log: UpdateLog, tables: Collection[str], answer: Answer
) -> tuple[Lineage, Outcome]:
    """Rerunning it completes or repairs the version, and disturbs no server."""
    manifest, version, streams = bundle.manifest, bundle.manifest.model_version, Streams(client, keys, log)
    with log.locked():  # With the wrong log, the new version would lack the ads that the others have.
        published = streams.adopt(forget_witnesses=answer.new_model)
        lineage, outcome = enrol(log, bundle, answer)
        if lineage.as_of_update > log.last_number():
            raise UpdateError(
                f"the catalogue is as of update {lineage.as_of_update}, which isn't in {log.path}: "
                "name the log that holds it with --update-log"
            )

    before = published.get(version)
    tables = sorted({*tables, *(before.tables if before else ())})  # Thin bundles in use need the earlier ones.
    time = datetime.now(UTC)
    record = Published(
        complete=False, time=time, description=manifest.description, tables=tuple(tables), lineage=lineage
    )
    client.hsetnx(keys.versions, version, record.model_dump_json())
    stores = list(dict.fromkeys(stores_of(manifest, tables).values()))
    with tqdm(desc="Publishing", total=sum(each.page_count for each in stores), unit=" pages", disable=None) as bar:
        for store in stores:
            _write(client, keys.pages(version, store), store, bundle, bar)
    for store in stores:
        _check_kept(client, keys.pages(version, store), store)
    with log.locked():  # So no update falls between the stream and the record, from which on updaters deliver to it.
        if not streams.deliver(version, create=True):
            raise RemoteError("Redis lost the version's updates during the publish: run it again")
        client.hset(keys.versions, version, record.model_copy(update={"complete": True}).model_dump_json())
        if answer.new_model:
            streams.check_witnesses(forget=True)
        for other in published.keys() - {version}:
            streams.deliver(other)
    return lineage, outcome


def _write(client: Any, key_format: bytes, store: Store, bundle: Bundle, bar: "tqdm[Any]") -> None:
    pages = enumerate(store.pages(bundle))
    set_many = getattr(client, "mset_nonatomic", client.mset)
    while batch := {key_format % number: page for number, page in islice(pages, _BATCH)}:
        set_many(batch)
        bar.update(len(batch))


def _check_kept(client: Any, key_format: bytes, store: Store) -> None:
    for start in range(0, store.page_count, _BATCH):
        batch = [key_format % number for number in range(start, min(start + _BATCH, store.page_count))]
        if client.exists(*batch) < len(batch):
            raise RemoteError(f"Redis has already lost part of {store.name}: is its maxmemory too small?")


def write_thin(bundle: Bundle, tables: Collection[str], writer: BundleWriter) -> None:
    """The same model version, without the catalogue, `tables`, and the vocabularies that only they use."""
    manifest = bundle.manifest
    local = [each.coding for each in manifest.features.id_features if each.table not in tables]
    needed = {f"vocabulary/{coding.name}" for coding in local if coding.kind == "vocabulary"}
    for role, file in manifest.files.items():
        kind, _, name = role.partition("/")
        remote = name in tables if kind == "table" else kind in ("catalogue", "catalogue_index", "vocabulary")
        if remote and role not in needed:
            writer.leave_out(role, file)
        else:
            writer.add(role, bundle.map(role))
    writer.seal_like(bundle)
