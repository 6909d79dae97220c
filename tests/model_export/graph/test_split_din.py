"""A DIN's own head, with the user's features apart."""

import numpy as np

from dinexport.export.writing import write_bundle
from dinexport.nn.activations import Dice
from dinexport.nn.layers import MlpConfig
from dinserve.bundle.features import Table
from dinserve.scoring.model import Model
from dinserve.scoring.sampling import RequestSampler
from tests.models import BRANDS, SHOP, Exported, randomized, untrained


def test_a_din_with_a_wide_user_scores_as_before_whichever_side_a_feature_is_sent_on(tmp_path):
    features = SHOP.model_copy(update={"tables": SHOP.tables | {"user": Table(rows=50, width=40)}})
    din = randomized(untrained(type(SHOP)(**features.model_dump()), MlpConfig([8], Dice), MlpConfig([24, 12], Dice)))
    bundle = write_bundle(din, tmp_path, "", (), {"brands": BRANDS}, user=["user_id", "site", "item_id"])
    assert bundle.manifest.features.user == ("user_id", "site")  # A query stays with the candidate.
    assert "tiled_head" in bundle.manifest.files
    served, sampler = Model(bundle), RequestSampler(bundle.manifest.features)
    for count in (1, 100):
        request = sampler.request(count, 5)
        moved = request | {"user": {"site": request["user"]["site"]}}
        moved["candidates"] = request["candidates"] | {"user_id": [each % 50 for each in range(count)]}
        for each in (request, moved):
            np.testing.assert_allclose(
                served.predict(each)["scores"], Exported(din, bundle).torch_scores(each), atol=1e-5
            )
