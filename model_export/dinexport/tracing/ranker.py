"""A model as its own graph, with all that the graph doesn't say about its inputs and outputs."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from dinexport.importers.interface import SIDES, Config, Setting
from dinserve.bundle.features import Features, Output

Rows = Mapping[str, NDArray[Any]]
"""By input, one padded row for each candidate, with the graph's own types and shapes."""
Score = Callable[[Rows], NDArray[np.float64]]
"""[rows, outputs], as the graph gives them. NaN where the model has no score, as some have none for an empty list."""


class Mask(NamedTuple):
    of: str
    marks_padding: bool = False
    """It is 1 at the list's padding, and not at its entries."""


class Lists(NamedTuple):
    """Any other input that has several ids in a row is a list too, and a feature like the rest."""

    histories: Sequence[Sequence[str]] = ()
    """The lists of each, whether of ids or of numbers."""
    lengths: Mapping[str, Sequence[str]] = {}
    """The inputs that give a length, with the lists of ids that have it. Callers don't send them."""
    masks: Mapping[str, Mask] = {}
    """Callers don't send these either."""
    others: Collection[str] = ()
    """Known to be lists, though they may have room for only one id."""
    fillers: Mapping[str, float] = {}
    """What a list is padded with, where that isn't 0."""
    sides: Mapping[str, Mapping[str, Any]] = {}
    """By list: its `padding` and `keeps`, where the framework or an example shows them."""


class Ranker(NamedTuple):
    title: str
    """What `score` runs, as in "the live DeepCTR-Torch model"."""
    description: str
    graph: ir.Model
    """As `lifting.lift` takes it. It may be changed. Inputs that no output depends on are left out of the bundle."""
    example: Rows
    """Valid rows. One will do."""
    score: Score
    lists: Lists = Lists()
    outputs: tuple[Output, ...] = ()
    """One for each of the graph's, or none if there is one probability."""
    logits: bool = False
    """The outputs that stand for probabilities are logits."""
    config: Config = Config()
    """The user's `padding` and `keeps`."""
    unsure: Collection[Setting] = SIDES
    preprocessing: Callable[[Features], Mapping[str, Any]] | None = None
    """The framework's own, if raw values were asked for."""
    unknown_rows: Mapping[str, int] = {}
    """By feature: the row that the framework gives an unknown id."""
    separators: Mapping[str, str] = {}
    cuts_lists: bool = False
    """The framework itself cuts a long list, so a score depends on which part it keeps."""
    unpacked: Collection[str] = ()
    """Inputs that are taken to be one feature, and are refused if they turn out to hold the ids of several."""
    suspects: Sequence[str] = ()
    """Sentences on why the graph may not score as the model does."""
