"""FTRL (McMahan et al., KDD 2013): a linear model, trained by FTRL-Proximal."""

from torch import Tensor

from dinexport.training.models.crossing.linear import Wide
from dinexport.training.models.form import Inputs, Needs


class Ftrl(Wide):
    needs = Needs(settings=("crosses", "cross_rows", "ftrl"), linear=True, embeddings=False)

    def logits(self, inputs: Inputs) -> Tensor:
        return self.wide(inputs)
