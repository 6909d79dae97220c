"""GLA: FB-PALM with a transformer layer on each history, and convolutions over a third of all the user's actions."""

from dinexport.nn.sequence_encoders import Convolutions, SequenceEncoder, Transformer
from dinexport.training.models.fb_palm import FbPalm
from dinexport.training.models.form import CLICKS, CROSS, SKIPS, Attending, HistoryNeed, Needs, Plan
from dinexport.training.models.parts import activation_unit, normalised_head


class Gla(Attending):
    needs = Needs(
        settings=(*FbPalm.needs.settings, "transformer_heads", "convolutions"),
        histories=(
            *(each._replace(encoded=lambda _: ["a transformer"]) for each in FbPalm.needs.histories),
            HistoryNeed(
                CROSS, "everything", items="none", outcomes=True, counted=True, encoded=lambda sizes: sizes.convolutions
            ),
        ),
        reads_order=True,
    )

    def __init__(self, plan: Plan) -> None:
        features, sizes = plan.features, plan.network
        units = {name: activation_unit(plan, name, additive=True) for name in (CLICKS, SKIPS, CROSS)}
        encoders: dict[str, SequenceEncoder] = {
            each.name: Transformer(features.key_width(each), sizes.transformer_heads, each.max_length)
            for each in map(plan.history, (CLICKS, SKIPS))
        }
        encoders[CROSS] = Convolutions(features.key_width(plan.history(CROSS)), sizes.convolutions)
        super().__init__(plan, units, normalised_head(plan, features.input_width), encoders)
