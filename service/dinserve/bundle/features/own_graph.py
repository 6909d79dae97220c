"""What the server must know of a network that is the model's own graph."""

from pydantic import Field, NonNegativeInt, PositiveInt

from dinserve.bundle.features.inputs import Frozen


class FusedUnit(Frozen):
    """An attention unit that was found in a model's own graph, and taken out of it."""

    name: str
    history: str | None
    """The one whose padded positions it weighs, if there is just one."""
    length: PositiveInt
    entry_width: PositiveInt
    query: tuple[NonNegativeInt, ...]
    interest: tuple[NonNegativeInt, PositiveInt]
    """Like `query`, columns of a candidate's row."""
    softmax: bool


class OwnGraph(Frozen):
    """The network is the model's own graph, which does its own pooling and masking. See network.py for its parts."""

    units: tuple[FusedUnit, ...] = ()
    queries: tuple[NonNegativeInt, PositiveInt] | None = None
    """The columns of a candidate's row that are computed before attention runs."""
    working_bytes: PositiveInt = 1
    """About how much memory the head needs at once for each candidate."""
    summary: dict[str, str] = Field(default_factory=dict)
    """For people: what runs once for a request, what is fused and what is left."""
