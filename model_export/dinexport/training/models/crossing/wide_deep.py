"""Wide & Deep (Cheng et al., 2016): a linear part with crosses, plus an MLP. FTRL-Proximal trains the crosses."""

from torch import Tensor

from dinexport.training.models.crossing.linear import Wide
from dinexport.training.models.form import Inputs, Needs, Plan
from dinexport.training.models.parts import normalised_head


class WideDeep(Wide):
    needs = Needs(settings=("width", "head", "crosses", "cross_rows", "ftrl"), linear=True)

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self.deep = normalised_head(plan, plan.width)

    def logits(self, inputs: Inputs) -> Tensor:
        logits: Tensor = self.wide(inputs) + self.deep(inputs.joined)
        return logits
