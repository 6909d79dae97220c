"""FB-PALM: PALM with what was clicked and what was passed over, each pooled by additive attention of its own."""

from dinexport.training.models.form import CLICKS, SKIPS, Attending, HistoryNeed, Needs, Plan
from dinexport.training.models.parts import activation_unit, normalised_head


class FbPalm(Attending):
    needs = Needs(
        settings=("width", "head", "attention", "activation", "softmax"),
        histories=(  # They are counted, since additive attention has no sure way to count.
            HistoryNeed(CLICKS, of="clicked", items="own", outcomes=True, counted=True),
            HistoryNeed(SKIPS, of="not_clicked", items="own", outcomes=True, counted=True),
        ),
    )

    def __init__(self, plan: Plan) -> None:
        units = {name: activation_unit(plan, name, additive=True) for name in (CLICKS, SKIPS)}
        super().__init__(plan, units, normalised_head(plan, plan.features.input_width))
