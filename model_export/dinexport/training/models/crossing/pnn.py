"""PNN (Qu et al., 2016), with inner products: an MLP over the inputs and the fields' pairwise dot products."""

import torch
from torch import Tensor

from dinexport.training.models.crossing.fields import DotProducts, Fields
from dinexport.training.models.form import Inputs, Model, Needs, Plan
from dinexport.training.models.parts import normalised_head


class Pnn(Model):
    needs = Needs(settings=("width", "head"))

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self.fields = Fields(plan)
        self.products = DotProducts(self.fields.count)
        self.deep = normalised_head(plan, plan.width + self.products.count)

    def logits(self, inputs: Inputs) -> Tensor:
        logits: Tensor = self.deep(torch.cat([inputs.joined, self.products(self.fields(inputs))], 1))
        return logits
