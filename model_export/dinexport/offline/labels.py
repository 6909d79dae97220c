"""Which of a file's labels belong to which of a model's outputs. Only a probability has any."""

from collections.abc import Sequence
from typing import Any

from dinserve.bundle.features import Features
from dinserve.errors import DinserveError
from dinserve.request.ranking import FIRST_OUTPUT

type Labels = dict[int, list[Any]]
"""By the output's place: 0, 1 or None for each candidate."""


def probabilities(features: Features) -> dict[int, str]:
    """Their names, by their places."""
    named = {place: each.name for place, each in enumerate(features.outputs) if each.is_probability}
    return named if features.outputs else {0: FIRST_OUTPUT}


def _place(name: str | None, features: Features, where: str) -> int:
    """With no name, the first output's."""
    places = {each: place for place, each in probabilities(features).items()}
    if (name := next(iter(features.output_names), FIRST_OUTPUT) if name is None else name) not in places:
        known = ", ".join(places) or "none"
        raise DinserveError(f"{where}: {name!r} is not one of the model's probabilities, which are: {known}")
    return places[name]


def default_columns(features: Features) -> dict[str, int]:
    """Each column with its output's place. Of two for one output, the later counts."""
    named = {f"label_{name}": place for place, name in probabilities(features).items() if features.outputs}
    return ({"label": 0} if 0 in probabilities(features) else {}) | named


def label_columns(asked: Sequence[str], features: Features) -> dict[str, int]:
    """Like `default_columns`, from each COLUMN or OUTPUT=COLUMN."""
    columns: dict[str, int] = {}
    for each in asked:
        name, column = each.split("=", 1) if features.outputs and "=" in each else (None, each)
        if (place := _place(name, features, f"--label {each}")) in columns.values() or column in columns:
            raise DinserveError(f"--label {each}: expected one column for each output, and one output for each column")
        columns[column] = place
    return columns


def logged_labels(given: Any, features: Features, where: str) -> Labels:
    """A record's `labels`: a list for the first output, or an object of lists."""
    lists: dict[Any, Any] = {} if given is None else given if isinstance(given, dict) else {None: given}
    for labels in lists.values():
        if not isinstance(labels, list) or any(each not in (0, 1, None) for each in labels):
            raise DinserveError(f"{where}: expected labels to be a list of 0 and 1, or such a list for each output")
    return {_place(name, features, where): labels for name, labels in lists.items()}
