"""The form of a model: what it needs of the data, and its logits as a function of the embedded inputs."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, ClassVar, Literal, NamedTuple

import torch
from torch import Tensor, nn

from dinexport.nn.layers import AttentionUnit
from dinexport.nn.model import Batch, Din, Embedded
from dinexport.nn.sequence_encoders import SequenceEncoder
from dinexport.training.architecture import Architecture
from dinexport.training.models.multi_task import Labels
from dinserve.bundle.features import Features, History, IdFeature

CLICKS, SKIPS, CROSS = "hist", "skipped", "cross"
"""The histories, whose names start their features' names."""


class HistoryNeed(NamedTuple):
    name: str
    of: Literal["clicked", "not_clicked", "everything"]
    """Which of the user's events it has. With everything, an entry also says what its action was."""
    items: Literal["shared", "own", "none"]
    """Whether its item ids are looked up in the candidate's table, in another, or left out."""
    outcomes: bool = False
    """Its entries also have the `history_only` features."""
    counted: bool = False
    """Its length is an input."""
    sessions: bool = False
    """Pauses cut it into sessions, so it has times even without `history.time_aware`."""
    encoded: Callable[[Architecture], Sequence[object]] = lambda _: ()
    """For an encoder that the server runs, something to call each of its outputs by."""


class Needs(NamedTuple):
    settings: tuple[str, ...]
    """Those of `[network]` that the model reads."""
    histories: tuple[HistoryNeed, ...] = ()
    linear: bool = False
    """Each id has a weight for each label, in the last columns of its table."""
    embeddings: bool = True
    """Without them a table has only those weights, and all of the model is trained by FTRL-Proximal."""
    regularises_all: bool = False
    """By default only item ids and large tables are regularised."""
    reads_order: bool = False
    """The order of a history's entries changes its score."""
    learns_users: bool = False
    """It comes to know users by their histories, which `training.for_new_users` prevents."""

    @property
    def averaged(self) -> bool:
        """An average over time would undo FTRL's zeros."""
        return self.embeddings

    def table_width(self, embedding: int, labels: int) -> int:
        return embedding * self.embeddings + labels * self.linear


class Plan(NamedTuple):
    """What a model is built from."""

    features: Features
    tables: Mapping[str, Tensor]
    network: Architecture
    labels: Labels
    weighted: Collection[str]
    """The inputs whose columns end in a weight for each label."""
    time_aware: bool

    @property
    def widths(self) -> dict[str, int]:
        """Of `Inputs.vectors`."""
        features, weights = self.features, len(self.labels.names)
        widths = {each.name: features.width(each) - weights * (each.name in self.weighted) for each in features.inputs}
        return {name: width for name, width in widths.items() if width}

    @property
    def width(self) -> int:
        """Of `Inputs.joined`."""
        return sum(self.widths.values())

    def history(self, name: str) -> History:
        return next(each for each in self.features.histories if each.name == name)


class Entries(NamedTuple):
    """A history for each row, padded on the right."""

    keys: Tensor
    """[rows, length, width], with zeros for the padding."""
    real: Tensor
    """[rows, length], and false at the padding."""
    ages: Tensor | None = None
    """[rows, length], scaled."""
    session_starts: Tensor | None = None
    """[rows, length], 1 where an entry begins a session."""


class Inputs(NamedTuple):
    vectors: dict[str, Tensor]
    """By input, [rows, width]: an id's embedding, a list's pooled one, or a scaled number."""
    weights: dict[str, Tensor]
    """By input that has them, [rows, labels]."""
    rows: Mapping[str, Tensor]
    """The row numbers of the model's `numbered` inputs."""
    histories: dict[str, Entries]

    @property
    def joined(self) -> Tensor:
        return torch.cat(list(self.vectors.values()), 1)


class Model(Embedded):
    """A subclass states its `needs`, builds its layers from a plan, and gives `logits`."""

    needs: ClassVar[Needs]

    def __init__(self, plan: Plan, **parts: Any) -> None:
        super().__init__(plan.features, plan.tables, **parts)
        self.labels, self.network = plan.labels, plan.network
        self._widths, self._weighted = plan.widths, plan.weighted

    @classmethod
    def own_tables(cls, network: Architecture, labels: int) -> dict[str, Tensor]:
        """Those that no feature indexes. They are updated sparsely too, and stay inside the served graph."""
        return {}

    @property
    def numbered(self) -> list[IdFeature]:
        """The inputs whose row numbers it reads."""
        return []

    def logits(self, inputs: Inputs) -> Tensor:
        """Of each label's tower, [rows, labels]. This is what a bundle's graph is traced from."""
        raise NotImplementedError

    def in_training(self, batch: Batch) -> tuple[Tensor, Tensor | float]:
        """The towers' logits, and any loss of the model's own."""
        return self.towers(batch), 0

    def towers(self, batch: Batch) -> Tensor:
        return self.logits(self.inputs(batch))

    def forward(self, batch: Batch, ragged: bool = True) -> Tensor:
        """The logit of each label's probability, [rows, labels]."""
        return self.labels.outputs(self.towers(batch))[:, : len(self.labels.names)]

    def inputs(self, batch: Batch) -> Inputs:
        columns = self.vectors(batch)  # The optimiser takes a table's first look-up for the candidate's.
        histories = {each.name: self._entries(each, batch) for each in self.features.histories}
        return self.inputs_of(columns, batch.values, histories)

    def inputs_of(
        self, columns: Mapping[str, Tensor], rows: Mapping[str, Tensor], histories: dict[str, Entries]
    ) -> Inputs:
        """`columns` are by input, as its table has them."""
        labels = len(self.labels.names)
        vectors = {name: columns[name][:, :width] for name, width in self._widths.items()}
        return Inputs(vectors, {name: columns[name][:, -labels:] for name in self._weighted}, rows, histories)

    def _entries(self, history: History, batch: Batch) -> Entries:
        keys, _, places = self.ragged_keys(history, batch)
        first = history.features[0].name
        rows, length = batch.values[first].shape
        padded = keys.new_zeros(rows * length, keys.shape[1]).index_copy(0, places, keys).view(rows, length, -1)
        real = torch.arange(length, device=keys.device) < batch.lengths[first][:, None]
        timed = history.times.input_names if history.times else []
        return Entries(padded, real, *(batch.values[name] * real for name in timed))


class Attending(Model, Din):
    """A head over the inputs and over each history's interest. The server has a form of its own for these."""

    def __init__(
        self,
        plan: Plan,
        units: Mapping[str, AttentionUnit],
        head: nn.Module,
        encoders: Mapping[str, SequenceEncoder] | None = None,
    ) -> None:
        """`units` and `encoders` are by history, so all the outputs of an encoder share a unit."""
        by_name = {each.name: units[each.history] for each in plan.features.attention}
        super().__init__(plan, units=by_name, head=head, encoders=encoders)

    def towers(self, batch: Batch) -> Tensor:
        return Din.forward(self, batch, ragged=True)
