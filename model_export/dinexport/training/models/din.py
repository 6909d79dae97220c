"""DIN (Zhou et al., KDD 2018): attention over [q, k, q-k, q*k] pools the clicks, and an MLP with Dice follows."""

from dinexport.training.models.form import CLICKS, Attending, HistoryNeed, Needs, Plan
from dinexport.training.models.parts import activation_unit, dice_head


class Din(Attending):
    needs = Needs(
        settings=("width", "head", "attention", "activation", "softmax"),
        histories=(HistoryNeed(CLICKS, of="clicked", items="shared"),),
        regularises_all=True,
        learns_users=True,
    )

    def __init__(self, plan: Plan) -> None:
        units = {CLICKS: activation_unit(plan, CLICKS, additive=False)}
        super().__init__(plan, units, dice_head(plan, plan.features.input_width))
