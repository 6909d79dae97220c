"""AutoInt (Song et al., 2019): multi-head self-attention across fields, beside an MLP as in the paper's AutoInt+."""

from torch import Tensor, nn

from dinexport.nn.cpu_training import Linear
from dinexport.training.models.crossing.fields import Fields
from dinexport.training.models.form import Inputs, Model, Needs, Plan
from dinexport.training.models.parts import normalised_head


class InteractingLayer(nn.Module):
    def __init__(self, inputs: int, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.project, self.residual = heads, Linear(inputs, 3 * width), Linear(inputs, width)

    def forward(self, fields: Tensor) -> Tensor:
        query, key, value = self.project(fields).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = ((query @ key.mT).softmax(3) @ value).transpose(1, 2).flatten(2)
        result: Tensor = (attended + self.residual(fields)).relu()
        return result


class AutoInt(Model):
    needs = Needs(settings=("width", "head", "interacting_layers", "transformer_heads"))

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self.fields, self.deep = Fields(plan), normalised_head(plan, plan.width)
        heads, layers = plan.network.transformer_heads, plan.network.interacting_layers
        width = -(-self.fields.width // heads) * heads
        self.layers = nn.Sequential(
            *(InteractingLayer(width if at else self.fields.width, width, heads) for at in range(layers))
        )
        self.output = Linear(self.fields.count * width, len(plan.labels.names))

    def logits(self, inputs: Inputs) -> Tensor:
        logits: Tensor = self.output(self.layers(self.fields(inputs)).flatten(1)) + self.deep(inputs.joined)
        return logits
