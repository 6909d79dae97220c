"""The linear part of a model: a weight for each id and number, and for each cross of ids that the config names."""

import torch
from torch import Tensor, nn

from dinexport.graph.lookups import EXACT_IN_FLOAT32
from dinexport.training.architecture import Architecture
from dinexport.training.models.form import Inputs, Model, Plan
from dinserve.bundle.features import IdFeature
from dinserve.errors import TrainingError

_PRIME, _MULTIPLIER = 2**31 - 1, 1_583_458_089  # No product with these overflows 64 bits.


class LinearPart(nn.Module):
    """To [rows, labels]. The components of a pretrained vector count as numbers."""

    def __init__(self, plan: Plan) -> None:
        super().__init__()
        self.numbers = [name for name in plan.widths if name not in plan.weighted]
        labels, width = len(plan.labels.names), sum(plan.widths[name] for name in self.numbers)
        self.weight, self.bias = nn.Parameter(torch.zeros(width, labels)), nn.Parameter(torch.zeros(labels))

    def forward(self, inputs: Inputs) -> Tensor:
        logits = torch.stack(list(inputs.weights.values()), 1).sum(1) + self.bias
        if not self.numbers:
            return logits
        return logits + torch.cat([inputs.vectors[name] for name in self.numbers], 1) @ self.weight


def _table_name(cross: tuple[str, ...]) -> str:
    return f"the cross of {' and '.join(cross)}"


class Wide(Model):
    """A model whose linear part has crosses. Each is a table of weights, indexed by a hash of its ids' row numbers."""

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self.linear = LinearPart(plan)
        for each in self.numbered:
            if (rows := self.features.tables[each.table].rows) > EXACT_IN_FLOAT32:
                raise TrainingError(
                    f"network.crosses: {each.name} has {rows:,} rows, and a served cross can tell only "
                    f"{EXACT_IN_FLOAT32:,} apart: give it a smaller hash or a larger min_count"
                )

    @classmethod
    def own_tables(cls, network: Architecture, labels: int) -> dict[str, Tensor]:
        return {_table_name(each): torch.zeros(1 + network.cross_rows, labels) for each in network.crosses}

    @property
    def numbered(self) -> list[IdFeature]:
        crossed = {name for cross in self.network.crosses for name in cross}
        return [each for each in self.features.id_features if each.name in crossed]

    def wide(self, inputs: Inputs) -> Tensor:
        # An unknown id counts as row 0, since its own row, the last, moves when a warm start grows the table.
        # So does one that a live update added: its number is past the table, and would hit other ids' weights.
        known = {}
        for each in self.numbered:
            rows, unknown = inputs.rows[each.name].long(), self.features.tables[each.table].unknown_row
            known[each.name] = rows if unknown is None else torch.where(rows >= unknown, 0, rows)
        logits: Tensor = self.linear(inputs)
        for cross in self.network.crosses:
            mixed = known[cross[0]]
            for name in cross[1:]:
                mixed = mixed * _MULTIPLIER % _PRIME + known[name]
            logits = logits + self.embed(_table_name(cross), 1 + mixed % self.network.cross_rows)
        return logits
