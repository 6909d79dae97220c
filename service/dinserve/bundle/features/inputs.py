"""A model's inputs, and the tables that their ids are looked up in. Row 0 of a table is its padding.

Frameworks pad a list, or cut it, to its `max_length`.
"""

from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, NonNegativeInt, PositiveInt, model_validator

from dinserve.bundle.padding import Keeps, PaddedList, Padding, Reads


class Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class Table(Frozen):
    rows: PositiveInt
    width: PositiveInt
    unknown_row: NonNegativeInt | None = None
    """Stands in for unknown and null ids. Without one they are zeros."""
    max_pooled: tuple[tuple[NonNegativeInt, PositiveInt], ...] = ()
    """Spans of columns into which the export max-pooled a list. One that is all zeros had an empty list."""


class RowNumbers(Frozen):
    """An id is its row's number."""

    kind: Literal["rows"] = "rows"
    through_float32: bool = False
    """The framework passed ids through float32, so above 2^24 it trained and scored a neighbouring row."""


class Vocabulary(Frozen):
    """An id's text is looked up in a vocabulary of the bundle."""

    kind: Literal["vocabulary"] = "vocabulary"
    name: str
    examples: tuple[int | str, ...] = ()
    """Known ids for sample requests. The server shows them to its callers."""
    null_id: str | None = None
    """The id that null is looked up as, where training gave gaps a row of their own."""


class Hashed(Frozen):
    """With h the FarmHash Fingerprint64 of an id's text, its row is h % rows."""

    kind: Literal["hash"] = "hash"
    reserve_padding: bool = False
    """Instead, "0" is row 0 and every other id is h % (rows - 1) + 1."""
    rows: PositiveInt | None = None
    """By default, the table's."""


class Buckets(Frozen):
    """A number is sent in place of an id. Its row is 1 plus how many of the boundaries it has reached."""

    kind: Literal["buckets"] = "buckets"
    boundaries: tuple[FiniteFloat, ...]


class IdFeature(Frozen):
    kind: Literal["id"] = "id"
    name: str
    table: str
    coding: Annotated[RowNumbers | Vocabulary | Hashed | Buckets, Field(discriminator="kind")] = RowNumbers()
    attribute: str | None = None
    """In a history: the input that says the same of a candidate, by which the catalogue can supply this one."""
    numbered: bool = False
    """The model's own graph reads the row numbers too, as a mask does."""


class MultiIdFeature(IdFeature, PaddedList):
    """A list of ids, whose rows are pooled into one."""

    kind: Literal["multi_id"] = "multi_id"  # type: ignore[assignment]
    max_length: PositiveInt
    padding: Padding = "right"
    keeps: Keeps | None = None
    """Which ids of a longer list the framework keeps. If that isn't known, such a list is refused."""
    pooling: Literal["sum", "mean", "max", "mean_of_nonzero", "none"] = "mean"
    """`mean_of_nonzero` divides the sum by the number of rows whose components don't add up to 0. With `none`, the
    model's own graph is given the padded list."""
    pools: Literal["sent", "nonzero", "padded"] = "sent"
    """The first positions of the padded list, as many as ids were sent; the ids that aren't row 0; or all positions."""
    length_name: str | None = None
    """What the framework calls the input that gives the length of a padded list."""
    weighted_by: str | None = None
    """The input whose numbers multiply the rows before they are pooled."""
    softmax_weights: bool = False
    """The weights of the pooled ids first go through a softmax."""

    @property
    def reads(self) -> Reads:
        return self.pools


class WeightsFeature(Frozen):
    """A number for each id of a list. It takes no room in the head's input."""

    kind: Literal["weights"] = "weights"
    name: str
    max_length: PositiveInt


class MapFeature(Frozen):
    """An object from ids to counts, which hits are looked up in. It takes no room in the head's input."""

    kind: Literal["map"] = "map"
    name: str


class Hit(Frozen):
    """The count that a map has for a candidate's id. A miss is 0, and a count of 0 is a miss."""

    map: str
    key: str
    buckets: Buckets | None = None
    """With these, it is that number's row, and a miss is row 0."""


class Scaling(Frozen):
    """From a raw number to the model's: its logarithm if there is one, then (x - subtract) / divide, then `clip`."""

    log: Literal["log1p", "signed_log1p"] | None = None
    subtract: tuple[FiniteFloat, ...] = (0.0,)
    divide: tuple[Annotated[FiniteFloat, Field(gt=0)], ...] = (1.0,)
    """Like `subtract`, one number for all of the feature's columns, or one for each."""
    clip: tuple[FiniteFloat, FiniteFloat] | None = None


class DenseFeature(Frozen):
    kind: Literal["dense"] = "dense"
    name: str
    width: PositiveInt = 1
    fill: FiniteFloat = 0.0
    """The raw number that stands in for null."""
    scaling: Scaling | None = None
    whole: bool = False
    """The model takes integers, so a fraction is refused, and so is what float32 can't hold exactly."""

    @model_validator(mode="after")
    def _check_scaling(self) -> Self:
        if self.scaling and not {len(self.scaling.subtract), len(self.scaling.divide)} <= {1, self.width}:
            raise ValueError(f"{self.name} is {self.width} wide, and its scaling isn't")
        return self


Feature = IdFeature | MultiIdFeature | WeightsFeature | MapFeature | DenseFeature
