"""Where each feature stands in a job's two kinds of row.

An id takes its vector's columns, then one for its row number if it is `numbered`. A list that isn't pooled takes its
padded vectors one after another, then their row numbers.
"""

from collections.abc import Iterable
from typing import NamedTuple, Self

from dinserve.bundle.features import Feature, Features, IdFeature, MultiIdFeature


class Layout(NamedTuple):
    candidate: dict[str, slice]
    """The inputs that aren't the user's, then the interest of each unit in `Features.attention`."""
    user: dict[str, slice]
    """The user's inputs and then, for a model's own graph, each list of each history."""
    input_width: int
    """Of a candidate's row. That of an own graph ends in the queries and interests of its units."""
    user_width: int

    @classmethod
    def of(cls, features: Features) -> Self:
        def span(feature: Feature, length: int = 1) -> tuple[str, int]:
            if isinstance(feature, MultiIdFeature) and feature.pooling == "none":
                length = feature.max_length
            return feature.name, length * (
                features.width(feature) + (isinstance(feature, IdFeature) and feature.numbered)
            )

        candidate = [span(each) for each in features.inputs if each.name not in features.user]
        candidate += [(unit.name, features.key_width(features.history_of(unit))) for unit in features.attention]
        user = [span(each) for each in features.inputs if each.name in features.user]
        ends = [sum(width for _, width in candidate)]
        if graph := features.graph:
            user += [span(each, one.max_length) for one in features.histories for each in (*one.features, *one.numbers)]
            ends += [unit.interest[1] for unit in graph.units]
        return cls(_in_a_row(candidate), _in_a_row(user), max(ends), sum(width for _, width in user))


def _in_a_row(widths: Iterable[tuple[str, int]]) -> dict[str, slice]:
    end = 0
    return {name: slice(end, end := end + width) for name, width in widths}
