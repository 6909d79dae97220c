"""FGCNN (Liu et al., 2019): convolution, pooling and recombination make new fields, which join the old in a PNN."""

from itertools import pairwise

import torch
from torch import Tensor, nn

from dinexport.nn.cpu_training import Linear
from dinexport.training.models.crossing.fields import DotProducts, Fields
from dinexport.training.models.form import Inputs, Model, Needs, Plan
from dinexport.training.models.parts import normalised_head


class Generation(nn.Module):
    """From maps [rows, fields, width, filters] to maps of half the fields, and new fields [rows, new, width]."""

    def __init__(self, plan: Plan, fields: int, before: int, filters: int) -> None:
        super().__init__()
        self.height, width = plan.network.filter_height, plan.network.width
        self.pooled = -(-fields // 2)
        self.new = self.pooled * plan.network.new_maps
        self.convolve = Linear(self.height * before, filters)
        self.recombine = Linear(self.pooled * width * filters, self.new * width)

    def forward(self, maps: Tensor) -> tuple[Tensor, Tensor]:
        count = 2 * self.pooled  # An odd number of fields gains one of zeros.
        above = (self.height - 1) // 2
        padded = nn.functional.pad(maps, (0, 0, 0, 0, above, count + self.height - 1 - above - maps.shape[1]))
        convolved = self.convolve(torch.cat([padded[:, at : at + count] for at in range(self.height)], 3))
        maps = torch.maximum(*convolved.unflatten(1, (-1, 2)).unbind(2)).tanh()
        return maps, self.recombine(maps.flatten(1)).tanh().unflatten(1, (self.new, -1))


class Fgcnn(Model):
    needs = Needs(settings=("width", "head", "filters", "filter_height", "new_maps"))

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self.fields, self.generations = Fields(plan), nn.ModuleList()
        count, new = self.fields.count, 0
        for before, filters in pairwise([1, *plan.network.filters]):
            self.generations.append(generation := Generation(plan, count, before, filters))
            count, new = generation.pooled, new + generation.new
        self.products = DotProducts(self.fields.count + new)
        self.deep = normalised_head(plan, plan.width + new * self.fields.width + self.products.count)

    def logits(self, inputs: Inputs) -> Tensor:
        old = self.fields(inputs)
        maps, generated = old[..., None], []
        for generation in self.generations:
            maps, fields = generation(maps)
            generated.append(fields)
        new = torch.cat(generated, 1)
        products = self.products(torch.cat([old, new], 1))
        logits: Tensor = self.deep(torch.cat([inputs.joined, new.flatten(1), products], 1))
        return logits
