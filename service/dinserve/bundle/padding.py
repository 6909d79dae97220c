"""The rules of padding and masks: which positions of a padded list a model reads, and what stands in them.

For a DIN the server never builds the padded list. Our torch model does, with rules of its own, and so is the oracle for
these. A model's own graph is given the padded list, and needs only to know its side and where it is cut.
"""

from typing import TYPE_CHECKING, Literal

import numpy as np

from dinserve.arrays import Floats, Ints

Padding = Literal["left", "right"]
"""The side of a list on which the model was given its padding. Scores are the framework's for such rows.

A framework that masks by a length reads the first `length` positions, whatever is there. Of a left-padded row those are
padding, then as many of the first ids as fit, and it is the same here. One that masks by id reads all the ids.
"""
Keeps = Literal["first", "last"]
Reads = Literal["sent", "borrowed", "nonzero", "padded"]
"""The first positions, as many as ids were sent or as another list has; the ids that aren't row 0; or all positions."""


class PaddedList:
    """What a history and a multi-valued feature have in common."""

    if TYPE_CHECKING:
        max_length: int
        padding: Padding
        keeps: Keeps | None

    @property
    def reads(self) -> Reads:
        raise NotImplementedError

    @property
    def reads_by_length(self) -> bool:
        return self.reads in ("sent", "borrowed")

    @property
    def reads_what_was_sent(self) -> bool:
        return self.reads == "sent" and self.padding == "right"

    @property
    def reads_padding(self) -> bool:
        return self.reads != "nonzero" and not self.reads_what_was_sent

    @property
    def kept_part(self) -> slice:
        return slice(self.max_length) if self.keeps == "first" else slice(-self.max_length, None)

    def first_position(self, entries: int) -> int:
        """Where the first of so many entries stands in the padded list."""
        return self.max_length - entries if self.padding == "left" else 0

    def extent(self, sent: int, borrowed: int | None) -> tuple[int, int]:
        """How many of the entries are read, from the first on and unless they are row 0, and how much padding."""
        length = borrowed if borrowed is not None else sent if self.reads == "sent" else self.max_length
        entries = min(max(length - self.first_position(sent), 0), sent)
        return entries, 0 if self.reads == "nonzero" else min(length, self.max_length) - entries

    def as_read(self, values: Floats, lengths: Ints, padding: Floats | float) -> Floats:
        """In place of each run of `lengths` values, what a mask by length reads of it once it is padded."""
        if self.padding == "right" or self.reads != "sent":
            return values
        places = np.arange(len(values)) - (self.max_length - lengths).repeat(lengths)
        shifted: Floats = values[places.clip(min=0)]
        shifted[places < (lengths.cumsum() - lengths).repeat(lengths)] = padding
        return shifted
