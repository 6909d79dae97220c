"""Versions of the demo model that say what a test wants in their manifests."""

import numpy as np

from dinserve.bundle.reader import Bundle
from dinserve.bundle.writer import BundleWriter
from dinserve.cli.demo import DEMO_BUNDLE

DEMO = Bundle.open(DEMO_BUNDLE)


def relabelled(out, number, verified_against="torch", **described):
    with BundleWriter(out) as writer:
        for role in DEMO.manifest.files:
            data = DEMO.read(role)
            scale = np.float32(1 + number / 50)
            writer.add(role, np.frombuffer(data, np.float32) * scale if role == "table/item_id" else data)
        writer.seal(DEMO.manifest.features, f"variant {number}", verified_against, **described)
        return writer.commit()
