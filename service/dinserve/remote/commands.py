"""`dinserve publish`, `versions` and `update`."""

from argparse import Namespace
from contextlib import nullcontext

from dinserve.bundle import Bundle
from dinserve.bundle_writer import BundleWriter
from dinserve.errors import BundleError
from dinserve.remote.connection import connected
from dinserve.remote.layout import Keys, large_tables
from dinserve.remote.publishing import publish, write_thin
from dinserve.remote.versions import list_versions, remove_version
from dinserve.updates import Updater, update_log_for


def publish_command(arguments: Namespace) -> None:
    bundle, keys, thin = Bundle.open(arguments.bundle), Keys(arguments.redis_prefix), arguments.thin
    if thin and thin.resolve() == bundle.path.resolve():
        raise BundleError("--thin would replace the full bundle, which is needed to refill Redis")
    tables = large_tables(bundle.manifest, arguments.min_rows)
    log = update_log_for(bundle, keys.prefix, arguments.update_log)
    with BundleWriter(thin) if thin else nullcontext() as writer:
        with connected(arguments.redis_url) as client:
            last = publish(bundle, client, keys, log, tables)
        parts = [f"table {name}" for name in tables] + ["the catalogue"] * bool(bundle.manifest.features.catalogue)
        print(f"Published model {bundle.manifest.model_version}: {', '.join(parts) or 'no table is large enough'}.")
        print(
            f"It has the live updates up to {last.number} from {log.path}."
            if last.number
            else f"There are no live updates in {log.path}."
        )
        if writer:
            write_thin(bundle, tables, writer)
            print(f"Wrote the thin bundle {writer.commit().path}.")


def versions_command(arguments: Namespace) -> None:
    keys = Keys(arguments.redis_prefix)
    with connected(arguments.redis_url) as client:
        if arguments.remove:
            remove_version(client, keys, arguments.remove)
        versions = list_versions(client, keys)
    for version, each in versions.items():
        state = "complete  " if each.complete else "incomplete"
        print(f"{version}  {state}  {each.time:%Y-%m-%d %H:%M:%S} UTC  {each.description}")
    if not versions:
        print("No version is published.")


def update_command(arguments: Namespace) -> None:
    options = {"update_log": arguments.update_log, "redis_prefix": arguments.redis_prefix}
    number = Updater(arguments.bundle, arguments.redis_url, **options).update_from_file(arguments.file)
    print(f"Delivered. The last update is number {number}.")
