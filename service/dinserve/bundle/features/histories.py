"""A model's histories, and the attention that pools them."""

from typing import Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from dinserve.bundle.features.inputs import DenseFeature, Frozen, IdFeature, Scaling
from dinserve.bundle.padding import Keeps, PaddedList, Padding, Reads


class Sessions(Frozen):
    """For a model's own graph: a list that is 1 where an entry begins a session, and else 0. Callers don't send it."""

    name: str
    pause: PositiveFloat
    """In seconds. A longer gap between two entries ends a session."""


class Times(Frozen):
    """A list of each entry's time. Its age in seconds, scaled, informs attention and isn't part of its key."""

    name: str
    scaling: Scaling
    ties: Literal["as_sent", "by_value"] = "as_sent"
    """The order of entries with one time. By value, the history's features decide in turn: null is first, then ids by
    their text and numbers by their size."""
    sessions: Sessions | None = None

    @property
    def input_names(self) -> list[str]:
        """The lists that the model is given. That with the times' own name has the ages."""
        return [each.name for each in (self, self.sessions) if each]


class History(Frozen, PaddedList):
    """Equally long lists of ids. An entry's key joins its features' rows, in this order."""

    name: str
    features: tuple[IdFeature, ...] = Field(min_length=1)
    max_length: PositiveInt
    padding: Padding = "right"
    keeps: Keeps | None = "last"
    """Which entries of a longer history the framework keeps. If that isn't known, the last, with a note."""
    length_name: str | None = None
    """As for a multi-valued feature."""
    attends: Literal["sent", "padded"] = "sent"
    """The first positions of the padded lists, as many as entries were sent, or all. `masked_by` replaces this."""
    length_from: str | None = None
    """A multi-valued feature whose length says how many positions are attended, padding included."""
    masked_by: tuple[str, ...] = ()
    """An entry isn't attended if any of these features has row 0 there."""
    times: Times | None = None
    numbers: tuple[DenseFeature, ...] = ()
    """Lists with a number for each entry, for the model's own graph. They are padded with 0."""
    encoder_outputs: NonNegativeInt = 0
    """If not 0, the attended keys pass through an encoder, which gives so many sequences of the same shape."""

    @property
    def lists(self) -> tuple[IdFeature | DenseFeature, ...]:
        """All but the times."""
        return *self.features, *self.numbers

    @property
    def list_names(self) -> list[str]:
        return [each.name for each in (*self.lists, self.times) if each]

    @property
    def streams(self) -> int:
        return self.encoder_outputs or 1

    @property
    def reads(self) -> Reads:
        return "nonzero" if self.masked_by else "borrowed" if self.length_from else self.attends

    @model_validator(mode="after")
    def _check_encoder(self) -> Self:
        if self.encoder_outputs and self.padding == "left":
            raise ValueError(f"{self.name} has an encoder, which takes only lists that are padded on the right")
        return self


class Attention(Frozen):
    """A unit that pools a history into an interest vector, against the joined `query` features."""

    name: str
    history: str
    stream: NonNegativeInt = 0
    """Which of the outputs of the history's encoder."""
    query: tuple[str, ...] = Field(min_length=1)
    softmax: bool = False
    """With it, a history with nothing attended gives the mean of its padded keys. Without it, zeros."""
