"""Jobs stored in a bundle with their torch scores, which an engine must reproduce before it serves."""

import io
from collections.abc import Sequence

import numpy as np

from dinserve.arrays import Floats, archive
from dinserve.bundle import Bundle
from dinserve.engine import Engine
from dinserve.errors import BundleError
from dinserve.job import Job

TOLERANCE = 1e-5


def probes_to_bytes(jobs: Sequence[Job], scores: Floats) -> bytes:
    arrays = {"scores": scores, "jobs": np.array(len(jobs))}
    for index, job in enumerate(jobs):
        arrays[f"inputs{index}"] = job.inputs
        arrays |= {f"history{index}.{number}": entries for number, entries in enumerate(job.histories)}
    return archive(arrays)


def replay_probes(bundle: Bundle, engine: Engine) -> None:
    histories = range(len(bundle.manifest.features.histories))
    with np.load(io.BytesIO(bundle.read("probes"))) as saved:
        jobs = [
            Job(saved[f"inputs{index}"], tuple(saved[f"history{index}.{number}"] for number in histories))
            for index in range(saved["jobs"])
        ]
        difference = np.abs(engine.run(jobs) - saved["scores"]).max()
    if not difference <= TOLERANCE:
        raise BundleError(
            f"the engine's scores for the model's probes are up to {difference:.2g} from the torch model's "
            f"(allowed: {TOLERANCE:g}), with attention {engine.paths}"
        )
