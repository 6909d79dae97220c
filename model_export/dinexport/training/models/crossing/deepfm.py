"""DeepFM (Guo et al., 2017): linear, plus the sum of all pairwise dot products of fields, plus an MLP."""

import torch
from torch import Tensor, nn

from dinexport.training.models.crossing.fields import Fields
from dinexport.training.models.crossing.linear import LinearPart
from dinexport.training.models.form import Inputs, Model, Needs, Plan
from dinexport.training.models.parts import normalised_head


class DeepFm(Model):
    needs = Needs(settings=("width", "head"), linear=True)

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self.linear, self.fields, self.deep = LinearPart(plan), Fields(plan), normalised_head(plan, plan.width)
        # The products count in full for the first label. Each other label learns how much they matter to it.
        self.for_later_labels = nn.Parameter(torch.ones(len(plan.labels.names) - 1))

    def logits(self, inputs: Inputs) -> Tensor:
        fields = self.fields(inputs)
        total = fields.sum(1)
        products = (total * total - (fields * fields).sum(1)).sum(1, keepdim=True) / 2
        if len(self.for_later_labels):
            products = torch.cat([products, products * self.for_later_labels], 1)
        logits: Tensor = self.linear(inputs) + products + self.deep(inputs.joined)
        return logits
