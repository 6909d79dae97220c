"""What the engine is given to score: numbers only, with nothing left of ids or of the request's form."""

from typing import NamedTuple, Self

import numpy as np

from dinserve.arrays import Floats, Ints

# The last two columns of a history's entries.
COUNT = -2  # How many equal entries this one stands for. Attended padding is one entry with a count.
POSITION = -1  # Its index in the padded history.
ENTRY_EXTRAS = 2

REFERENCE_WIDTH = 2
NO_USER: Floats = np.zeros((1, 0), np.float32)


class Job(NamedTuple):
    """Candidates that share their histories."""

    inputs: Floats
    """[candidates, input width]: the features, then each unit's interest, which the engine fills in. Where a
    history has no entries, the interest is already there."""

    histories: tuple[Floats, ...]
    """For each history, [attended entries, key width + 1 if it has ages + ENTRY_EXTRAS]. A model's own graph has none
    until the job is encoded, and then one for each of its units."""

    user: Floats = NO_USER
    """[1, user width], or a row for each candidate if the user's features differ among them."""

    def part(self, candidates: slice | list[int]) -> Self:
        user = self.user if len(self.user) == 1 else self.user[candidates]
        return type(self)(self.inputs[candidates], self.histories, user)


def references(numbers: Ints, width: int) -> Floats:
    """Vectors that stand for rows which the engine holds: a NaN, which no row has, then the number as an int32."""
    vectors = np.zeros((len(numbers), width), np.float32)
    vectors[:, 0], vectors.view(np.int32)[:, 1] = np.nan, numbers
    return vectors
