"""`dinserve publish`, `versions` and `update`."""

import os
from argparse import Namespace
from contextlib import nullcontext

from dinserve.bundle.reader import Bundle
from dinserve.bundle.writer import BundleWriter
from dinserve.errors import BundleError
from dinserve.rows.remote.connection import connected
from dinserve.rows.remote.layout import Keys, large_tables
from dinserve.rows.remote.log_places import LogPlaces
from dinserve.rows.remote.publishing import publish, write_thin
from dinserve.rows.remote.stream import Streams
from dinserve.rows.remote.versions import list_versions, remove_version
from dinserve.rows.update_log.enrolment import Answer
from dinserve.rows.update_log.log_file import opened_log
from dinserve.updates import Updater


def publish_command(arguments: Namespace) -> None:
    bundle, keys, thin = Bundle.open(arguments.bundle), Keys(arguments.redis_prefix), arguments.thin
    if bundle.manifest.left_out:
        raise BundleError(f"{bundle.path} is a thin bundle: publish the full one")
    if thin and thin.resolve() == bundle.path.resolve():
        raise BundleError("--thin would replace the full bundle, which is needed to refill Redis")
    tables, answer = large_tables(bundle.manifest, arguments.min_rows), Answer(arguments.continues, arguments.new_model)
    with BundleWriter(thin) if thin else nullcontext() as writer:
        with connected(arguments.redis_url) as client:
            places = LogPlaces(bundle.path, arguments.redis_url, keys, arguments.update_log)
            path = places.find(client)
            if not path.exists():  # No stray second log may be started.
                with opened_log(path) as empty:
                    Streams(client, keys, empty).adopt(forget_witnesses=answer.new_model)
            # A bundle on a read-only volume can be published, though not updated, without naming a log.
            with opened_log(path, create=bool(arguments.update_log) or os.access(path.parent, os.W_OK)) as log:
                lineage, outcome = publish(bundle, client, keys, log, tables, answer)
                last = log.last_number(lineage.model)
                versions = sum(each.model == lineage.model for each in log.versions().values())
                is_shared = answer.continues or versions < len(log.versions())
            if is_shared and (moved := places.move_above_models(path.resolve())):
                print(f"Moved the update log out of {path.parent}, since it now serves another folder too.")
                path = moved
            places.leave_address(path, client, [thin] if thin else [])
        parts = [f"table {name}" for name in tables] + ["the catalogue"] * bool(bundle.manifest.features.catalogue)
        print(f"Published model {bundle.manifest.model_version}: {', '.join(parts) or 'no table is large enough'}.")
        print(f"It is {'the first' if versions == 1 else 'a'} version of {lineage.model}.")
        print(
            f"It has the live updates up to {last} from {path}."
            if last
            else f"There are no live updates for it in {path}."
        )
        if outcome.overtaken:
            print(f"Updated values that its items file replaces: {outcome.overtaken:,}.")
        if outcome.newer:
            print(f"Values in it that lose to an update made after it was written: {outcome.newer:,}.")
        if outcome.uncompared:
            print(
                f"Updated values that win over its items file, as the log had no earlier one: {outcome.uncompared:,}."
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
        print(f"{version}  {state}  {each.time:%Y-%m-%d %H:%M:%S} UTC  {each.lineage.model}  {each.description}")
    if not versions:
        print("No version is published.")


def update_command(arguments: Namespace) -> None:
    options = {"update_log": arguments.update_log, "redis_prefix": arguments.redis_prefix}
    updater = Updater(arguments.bundle, arguments.redis_url, **options)
    number = updater.update_from_file(arguments.file) if arguments.file else updater.catch_up()
    print(f"Delivered. The last update is number {number}.")
