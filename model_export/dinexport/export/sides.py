"""The side on which each list is padded, and the part of a long one that is kept, as the user gives them."""

from collections.abc import Callable
from typing import Any

from dinexport.importers.interface import Config
from dinserve.bundle.features import Features, History, MultiIdFeature
from dinserve.errors import ExportError

IdList = History | MultiIdFeature


def lists_of(features: Features) -> list[IdList]:
    return [*features.histories, *(each for each in features.inputs if isinstance(each, MultiIdFeature))]


def names_of(listed: IdList) -> list[str]:
    """As a request has them."""
    return [each.name for each in listed.features] if isinstance(listed, History) else [listed.name]


def with_sides(features: Features, config: Config, is_open: Callable[[str, str], bool]) -> Features:
    """With the config's `padding` and `keeps`, which may differ from a list's own if that setting of it `is_open`."""
    known = [name for each in lists_of(features) for name in names_of(each)]
    for setting in ("padding", "keeps"):
        if isinstance(given := getattr(config, setting), dict) and (others := given.keys() - known):
            raise ExportError(f"{setting} names {min(others)}, and the model's lists are {', '.join(known)}")

    def settled(listed: Any) -> Any:
        if not isinstance(listed, IdList):
            return listed
        changes = {}
        for setting in ("padding", "keeps"):
            own = getattr(listed, setting)
            changes[setting] = config.side(setting, names_of(listed)) or own
            if changes[setting] != own and not is_open(setting, names_of(listed)[0]):
                raise ExportError(
                    f"{setting} is {changes[setting]!r}, and the model's own for {names_of(listed)[0]} is {own!r}"
                )
        return listed.model_copy(update=changes)

    changed = {name: tuple(map(settled, getattr(features, name))) for name in ("inputs", "histories")}
    return Features(**{name: getattr(features, name) for name in Features.model_fields} | changed)
