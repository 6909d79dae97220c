"""Deciding which model a bundle is a version of, among those that a Redis and its update log know."""

import re
import secrets
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from dinserve.bundle.reader import MANIFEST, Bundle, model_version
from dinserve.errors import BundleError, UpdateError
from dinserve.rows.update_log.changes import UpdateLog
from dinserve.rows.update_log.editions import Outcome, has_same_items, latest_edition, take_edition, withdraw_edition
from dinserve.rows.update_log.lineage import EARLIER_MODEL, Lineage

_NUMBER = re.compile("[0-9]+")


class Answer(NamedTuple):
    """What the operator says."""

    continues: str | None = None
    """A version, or a model."""
    new_model: bool = False


class _Verdict(NamedTuple):
    is_same: bool | None
    """None if that can't be told."""
    doubt: str = ""


def enrol(log: UpdateLog, bundle: Bundle, answer: Answer) -> tuple[Lineage, Outcome]:
    """Notes the bundle in the log, and lets its items file overtake what it has changed."""
    unidentified = {version for version, each in log.versions().items() if not each.signature}
    if not bundle.manifest.left_out:
        unidentified.discard(bundle.manifest.model_version)
    for each in _bundles_around(log, bundle) if unidentified else ():
        if each.manifest.model_version in unidentified:
            unidentified.remove(each.manifest.model_version)
            _note(log, each, Answer())
    return _note(log, bundle, answer)


def _note(log: UpdateLog, bundle: Bundle, answer: Answer) -> tuple[Lineage, Outcome]:
    manifest, versions = bundle.manifest, log.versions()
    version, known = manifest.model_version, versions.get(manifest.model_version)
    model = _answered(versions, version, manifest.model, answer) or (known.model if known else _deduced(log, bundle))
    folder = (known and known.folder) or str(bundle.path.resolve().parent)
    lineage = Lineage.of(manifest, model).model_copy(update={"folder": folder})
    if known and known.model == model:  # The same files may have been exported again, or long before.
        kept = {"items_time": max(known.items_time, lineage.items_time), "choice": known.choice}
        lineage = lineage.model_copy(update=kept)
        log.identify_rows(model, version, lineage.weights)
    elif any(answer):
        lineage = lineage.model_copy(update={"choice": secrets.token_hex(4)})
    if known and known.model != model:
        withdraw_edition(log, known)
    as_of = _as_of_update(lineage, [each for each in versions.values() if each.model == model])
    lineage = lineage.model_copy(update={"as_of_update": as_of})
    outcome = take_edition(log, lineage, bundle)
    if known:
        is_revised = (known.model, known.weights, known.as_of_update) != (model, lineage.weights, as_of)
        is_revised |= log.was_overtaken(model, known.items_time, lineage.items_time)
        lineage = lineage.model_copy(update={"revision": known.revision + is_revised})
    for other, each in versions.items():
        gains_rows = known and not known.signature and each.weights == lineage.weights
        may_lose_items = outcome.overtaken and each.items_time > lineage.items_time
        if each.model == model and (gains_rows or may_lose_items):
            log.note_version(other, each.model_copy(update={"revision": each.revision + 1}))
    log.note_version(version, lineage)
    return lineage, outcome


def _bundles_at(manifests: Iterable[Path]) -> Iterator[Bundle]:
    for path in sorted(manifests):
        with suppress(BundleError, OSError):
            yield Bundle.open(path.parent)


def _bundles_around(log: UpdateLog, bundle: Bundle) -> Iterator[Bundle]:
    """Format 1 knew a version only by its digest, and kept the log beside its bundles, which say the rest.

    A calibrated copy also has all that is needed to describe its original.
    """
    for folder in dict.fromkeys([log.path.parent, bundle.path.resolve().parent]):
        yield from (each for each in _bundles_at(folder.glob(f"*/{MANIFEST}")) if not each.manifest.left_out)
    manifest = bundle.manifest
    files = {role: each for role, each in manifest.files.items() if not role.startswith("calibration")}
    version = model_version(bundle.stored_features, files, manifest.name)
    if version != manifest.model_version:
        yield replace(bundle, manifest=manifest.model_copy(update={"files": files, "model_version": version}))


def _as_of_update(own: Lineage, others: list[Lineage]) -> int:
    """What one items file was said to replace stays replaced in those that follow. A copy is like its original."""
    earlier = [
        each
        for each in others
        if own.items_time and each.items_time <= own.items_time and each.as_of_update >= own.as_of_update
    ]
    originals = [each for each in earlier if (each.weights, each.items_time) == (own.weights, own.items_time)]
    if originals:
        return min(each.as_of_update for each in originals)
    return max(each.as_of_update for each in (own, *earlier))


def _new_model(versions: dict[str, Lineage], version: str, wanted: str) -> str:
    return f"{wanted}-{version}" if any(each.model == wanted for each in versions.values()) else wanted


def _answered(versions: dict[str, Lineage], version: str, own_name: str, answer: Answer) -> str | None:
    if answer.continues:
        for other, each in reversed(versions.items()):
            if answer.continues in (other, each.model, each.name):
                return each.model
        raise UpdateError(
            f"--continues is {answer.continues!r}: expected one of the versions {', '.join(list(versions)[-5:])}"
            if versions
            else "--continues names a version, and none has been published"
        )
    if not answer.new_model:
        return None
    if known := versions.get(version):  # So that the same command can be run again
        first = next(other for other, each in versions.items() if each.model == known.model)
        if first == version and known.model != EARLIER_MODEL:
            return known.model
    return _new_model(versions, version, own_name)


def _deduced(log: UpdateLog, bundle: Bundle) -> str:
    manifest, versions = bundle.manifest, log.versions()
    own, by_model = Lineage.of(manifest, ""), defaultdict[str, dict[str, Lineage]](dict)
    for version, each in versions.items():
        by_model[each.model][version] = each
    verdicts = {model: _verdict(log, bundle, own, list(each.values())) for model, each in by_model.items()}
    if not own.name:
        verdicts |= _told_apart_by_folder(
            bundle, own, versions, [key for key, each in verdicts.items() if each.is_same]
        )
    same = [model for model, each in verdicts.items() if each.is_same]
    if len(same) == 1 or (same and own.name):
        return same[-1]
    doubts = dict.fromkeys(same, "it resembles more than one")
    doubts = doubts or {model: each.doubt for model, each in verdicts.items() if each.is_same is None}
    if not doubts:
        return _new_model(versions, manifest.model_version, manifest.model)
    latest = {model: list(by_model[model])[-1] for model in doubts}
    choices = "".join(f"\n  --continues {latest[model]}  ({model}: {doubt})" for model, doubt in doubts.items())
    raise UpdateError(
        f"can't tell whether {bundle.path} is a new version of a model that was published before, and should share its "
        f"live updates. Nothing was published. Run the command again with one of:{choices}\n  --new-model\n"
        "A model that is given a name when it is trained or exported is recognised by that."
    )


def _told_apart_by_folder(
    bundle: Bundle, own: Lineage, versions: dict[str, Lineage], alike: list[str]
) -> dict[str, _Verdict]:
    """Those that it merely resembles, and that have another folder beside its own, as models/ctr is to models/cvr."""
    path = bundle.path.resolve()
    if not alike or not _NUMBER.search(path.name):  # As in runs/monday/bundle, whose folder is a version's.
        return {}
    homes = defaultdict[str, set[Path]](set)
    for each in _bundles_at(path.parent.parent.glob(f"*/*/{MANIFEST}")):
        if known := versions.get(each.manifest.model_version):
            homes[known.model].add(each.path.parent)
    for known in versions.values():
        if known.folder and Path(known.folder).parent == path.parent.parent:
            homes[known.model].add(Path(known.folder))
    kind = _NUMBER.split(path.parent.name)  # Folders that differ only in a number are days or runs.
    ours = {model for model, folders in homes.items() if any(_NUMBER.split(each.name) == kind for each in folders)}
    ours |= {each.model for each in versions.values() if each.weights == own.weights}
    return {
        model: _Verdict(
            False if ours & {*alike} else None, f"it looks alike, but its versions are in the folder {folder.name}"
        )
        for model in set(alike) - ours
        if (folder := min(homes[model], default=None))
    }


def _verdict(log: UpdateLog, bundle: Bundle, own: Lineage, others: list[Lineage]) -> _Verdict:
    model, names = others[0].model, {each.name for each in others} - {None}
    uncompared = (
        "the update log lacks its catalogue: publish its latest full bundle first, so that the two are compared"
        if log.path.exists()
        else f"no update log can be made at {log.path}, so its catalogue wasn't kept. --update-log names another place"
    )
    if own.name and names:
        lacks_catalogue = own.name in names and own.attributes and not latest_edition(log, model)
        if lacks_catalogue and log.item_changes(model, own.items_time):
            return _Verdict(None, uncompared)
        return _Verdict(own.name in names)
    if not (known := [each for each in others if each.signature]):
        is_new = own.name and not log.last_number(model)  # As when only one of two has a name
        return _Verdict(False if is_new else None, f"it is from release 0.1.0, and {uncompared}")
    one_is_named = bool(own.name or names)
    if any(each.weights == own.weights for each in known):
        if not one_is_named:
            return _Verdict(True)
        if log.last_number(model):
            return _Verdict(None, "it has the same weights, and only one of the two has a name")
    if not any(each.item_key == own.item_key and {*each.attributes} & {*own.attributes} for each in known):
        # No item update of one could mean anything to the other.
        return _Verdict(not one_is_named and not own.attributes and known[-1].signature == own.signature)
    if (same_items := has_same_items(log, model, bundle, own.attributes)) is None:
        return _Verdict(None, uncompared)
    if one_is_named:
        is_at_stake = same_items and log.last_number(model)
        return _Verdict(None if is_at_stake else False, "it has the same items, and only one of the two has a name")
    if not same_items:
        return _Verdict(None, "its catalogue has other items, or other values for them")
    if all(each.signature != own.signature for each in known):
        return _Verdict(None, "it has the same items, and other features")
    if own.purpose and (purposes := {each.purpose for each in known} - {None}) and own.purpose not in purposes:
        return _Verdict(None, "it has the same items, and its config has another label or description")
    return _Verdict(True)
