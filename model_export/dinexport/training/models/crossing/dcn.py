"""DCN (Wang et al., 2017 and 2021): layers x0 * (W x + b) + x beside an MLP.

W is a vector in the first version, and a matrix in the second.
"""

from torch import Tensor, nn

from dinexport.nn.cpu_training import Linear
from dinexport.training.models.form import Inputs, Model, Needs, Plan
from dinexport.training.models.parts import normalised_head


class Dcn(Model):
    needs = Needs(settings=("width", "head", "cross_version", "cross_layers"))

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        units = 1 if plan.network.cross_version == 1 else plan.width
        self.crosses = nn.ModuleList(Linear(plan.width, units) for _ in range(plan.network.cross_layers))
        self.output, self.deep = Linear(plan.width, len(plan.labels.names)), normalised_head(plan, plan.width)

    def logits(self, inputs: Inputs) -> Tensor:
        x = x0 = inputs.joined
        for cross in self.crosses:
            x = x0 * cross(x) + x
        logits: Tensor = self.output(x) + self.deep(x0)
        return logits
