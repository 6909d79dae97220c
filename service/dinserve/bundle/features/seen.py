"""The record of the training data by which a reply notes odd values. The server shows it to its callers."""

from pydantic import Field, FiniteFloat, PositiveInt

from dinserve.bundle.features.inputs import Frozen


class SeenMap(Frozen):
    keys: tuple[str, ...] = ()
    """Every key, unless there were too many."""
    characters: str = Field(min_length=1)
    """All that its keys were spelt with."""
    highest_count: PositiveInt


class Seen(Frozen):
    """What is known of the data that the model was trained on. It decides what a reply notes, and never a score."""

    ranges: dict[str, tuple[tuple[FiniteFloat, FiniteFloat], ...]] = Field(default_factory=dict)
    """By feature that takes numbers: the lowest and the highest raw value, of all its columns or of each."""
    lacked: tuple[str, ...] = ()
    """The features that had nulls or empty lists, whose stand-ins the model has learnt."""
    maps: dict[str, SeenMap] = Field(default_factory=dict)
    filler_runs: dict[str, PositiveInt] = Field(default_factory=dict)
    """By history: the most entries in a row whose real id looks like padding, as 0 does."""
    period: tuple[FiniteFloat, FiniteFloat] | None = None
    """The times of the first event and of the last, in seconds."""
