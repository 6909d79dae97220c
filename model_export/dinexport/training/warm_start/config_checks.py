"""Whether an earlier run's weights mean the same under today's config."""

import json
from collections.abc import Iterator
from typing import Any

from dinexport.training.config import Config
from dinexport.training.schedule import Training
from dinserve.bundle.features import Features
from dinserve.errors import TrainingError

_FILE = {"file", "header", "key"}
_MAY_CHANGE: Any = {
    **dict.fromkeys(["name", "description", "split", "events", "items", "users"], True),
    "log": {*_FILE, "time", "time_format", "weight", "sequence", "id", "joined", "drop", "train_on"},
    "labels": {"__all__": {"loss_weight"}},
    "item_vectors": _FILE,
    "features": {"__all__": {"min_count", "regularise", "separator", "log_only"}},
    "training": set(Training.model_fields) - {"negative_rate"},
}
_IN_ORDER = ("features", "hits", "labels")
_ADVICE = "A warm start keeps the model as it is built, so undo the change, or train without --from"


def _differences(before: Any, now: Any, path: tuple[str, ...] = ()) -> Iterator[str]:
    name = ".".join(path)
    if isinstance(before, dict) and isinstance(now, dict):
        yield from (f"{'.'.join([*path, key])} is new" for key in now if key not in before)
        yield from (f"{'.'.join([*path, key])} is gone" for key in before if key not in now)
        for key in (key for key in now if key in before):
            yield from _differences(before[key], now[key], (*path, key))
        if name in _IN_ORDER and before.keys() == now.keys() and list(before) != list(now):
            yield f"[{name}] had the order {', '.join(before)}"
    elif before != now:
        was, has = ("not set" if each is None else json.dumps(each, ensure_ascii=False) for each in (before, now))
        yield f"{name} was {was} and is now {has}"


def check_config(before: Config, now: Config) -> None:
    """A setting that isn't listed here as free to change must stay."""
    old, new = (each.model_dump(mode="json", exclude=_MAY_CHANGE) for each in (before, now))
    if found := list(_differences(old, new)):
        raise TrainingError(f"the config doesn't fit the earlier run: {'; '.join(found)}. {_ADVICE}")


def outline(features: Features) -> dict[str, str]:
    """What also depends on the files, as on which of them has a column."""
    lists = {"inputs": features.inputs} | {f"history {each.name}": each.features for each in features.histories}
    return {f"the model's {name}": ", ".join(each.name for each in members) for name, members in lists.items()}


def check_outline(before: dict[str, str], features: Features) -> None:
    if found := list(_differences(before, outline(features))):
        raise TrainingError(f"the files no longer give the earlier run's features: {'; '.join(found)}. {_ADVICE}")
