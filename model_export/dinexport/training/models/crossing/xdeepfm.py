"""xDeepFM (Lian et al., KDD 2018): linear, plus a compressed interaction network, plus an MLP."""

from itertools import pairwise

import torch
from torch import Tensor, nn

from dinexport.nn.cpu_training import Linear
from dinexport.training.models.crossing.fields import Fields
from dinexport.training.models.crossing.linear import LinearPart
from dinexport.training.models.form import Inputs, Model, Needs, Plan
from dinexport.training.models.parts import normalised_head


class XDeepFm(Model):
    needs = Needs(settings=("width", "head", "maps"), linear=True)

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self.linear, self.fields, self.deep = LinearPart(plan), Fields(plan), normalised_head(plan, plan.width)
        count, maps = self.fields.count, plan.network.maps
        self.compressions = nn.ModuleList(Linear(before * count, after) for before, after in pairwise([count, *maps]))
        self.output = Linear(sum(maps), len(plan.labels.names))

    def logits(self, inputs: Inputs) -> Tensor:
        maps = fields = self.fields(inputs).mT.contiguous()  # [rows, width, fields]
        pooled, (*inner, last) = [], self.compressions
        for compress in inner:  # A new map is a weighted sum of each map's product with each field.
            maps = compress((maps[..., None] * fields[:, :, None]).flatten(2))
            pooled.append(maps.sum(1))
        pooled.append(last((maps.mT @ fields).flatten(1)))  # Only its sums over the width are used, so sum first.
        logits: Tensor = self.linear(inputs) + self.output(torch.cat(pooled, 1)) + self.deep(inputs.joined)
        return logits
