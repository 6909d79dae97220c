"""PALM: no wide part and no history, only batch norm and an MLP over the inputs."""

from dinexport.training.models.form import Attending, Needs, Plan
from dinexport.training.models.parts import normalised_head


class Palm(Attending):
    needs = Needs(settings=("width", "head"))

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan, {}, normalised_head(plan, plan.features.input_width))
