"""Fields: the embeddings of ids, at one width."""

import torch
from torch import Tensor, nn

from dinexport.training.models.form import Inputs, Plan
from dinserve.bundle.features import IdFeature
from dinserve.errors import TrainingError


class Fields(nn.Module):
    """To [rows, fields, `network.width`]. An embedding of another width is projected to that."""

    def __init__(self, plan: Plan) -> None:
        super().__init__()
        self.names = [each.name for each in plan.features.inputs if isinstance(each, IdFeature)]
        self.count, self.width = len(self.names), plan.network.width
        if self.count < 2:
            raise TrainingError(
                f"this model crosses ids with each other, and {self.names[0]} is the only one: "
                "add a feature of the kind id, ids or buckets, or use palm"
            )
        self.projections = nn.ModuleList(
            nn.Identity() if width == self.width else nn.Linear(width, self.width, bias=False)
            for width in map(plan.widths.__getitem__, self.names)
        )

    def forward(self, inputs: Inputs) -> Tensor:
        pairs = zip(self.projections, self.names, strict=True)
        return torch.stack([project(inputs.vectors[name]) for project, name in pairs], 1)


class DotProducts(nn.Module):
    """From [rows, fields, width] to the `count` products of each field with each later one."""

    places: Tensor

    def __init__(self, fields: int) -> None:
        super().__init__()
        one, other = torch.triu_indices(fields, fields, 1)
        self.count = len(one)
        self.register_buffer("places", one * fields + other, persistent=False)

    def forward(self, fields: Tensor) -> Tensor:
        return (fields @ fields.mT).flatten(1).index_select(1, self.places)
