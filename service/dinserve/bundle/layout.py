"""Where each feature stands in a job's two kinds of row.

An id takes its vector's columns, then one for its row number if it is `numbered`. A list that isn't pooled takes its
padded vectors one after another, then their row numbers.
"""

from typing import NamedTuple, Self

from dinserve.bundle.features import Features, in_a_row


class Layout(NamedTuple):
    candidate: dict[str, slice]
    """The inputs that aren't the user's, then the interest of each unit in `Features.attention`."""
    user: dict[str, slice]
    """The user's inputs and then, for a model's own graph, each list of each history, and what its times give."""
    input_width: int
    """Of a candidate's row. That of an own graph ends in the queries and interests of its units."""
    user_width: int

    @classmethod
    def of(cls, features: Features) -> Self:
        candidate = {name: span for name, span in features.spans.items() if name not in features.user}
        user = {name: span for name, span in features.spans.items() if name in features.user}
        ends = [sum(candidate.values())]
        if graph := features.graph:
            for history in features.histories:
                user |= {each.name: history.max_length * features.span(each) for each in history.lists}
                user |= dict.fromkeys(history.times.input_names if history.times else (), history.max_length)
            ends += [end for _, end in filter(None, (graph.queries, *(unit.interest for unit in graph.units)))]
        return cls(in_a_row(candidate), in_a_row(user), max(ends), sum(user.values()))

    def column_numbers(self, names: tuple[str, ...]) -> list[int]:
        """In a candidate's row."""
        return [number for name in names for number in range(self.input_width)[self.candidate[name]]]
