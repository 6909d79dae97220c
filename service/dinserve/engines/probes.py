"""Jobs stored with their expected scores, which an engine must reproduce before it serves."""

import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dinserve.arrays import Floats, archive
from dinserve.bundle.job import NO_USER, Job
from dinserve.engines.engine import TOLERANCES, Engine
from dinserve.errors import DinserveError

TOLERANCE = TOLERANCES["fp32"]


def differences(scores: NDArray[Any], expected: NDArray[Any]) -> NDArray[Any]:
    """To be held against a tolerance. Both are [candidates] or [candidates, outputs].

    For probabilities they are absolute. A plain value's is relative to its size, or to its output's mean size if that
    is larger, since a value near 0 may be what is left of large terms.
    """
    sizes = np.abs(expected, dtype=np.float64)
    typical = np.nansum(sizes, 0) / max(len(sizes), 1)
    return np.asarray(np.abs(scores - expected) / np.maximum(sizes, np.maximum(typical, 1)))


def probes_to_bytes(jobs: Sequence[Job], scores: Floats) -> bytes:
    arrays = {"scores": scores, "counts": np.array([len(jobs), len(jobs[0].histories)])}
    for index, job in enumerate(jobs):
        arrays[f"inputs{index}"] = job.inputs
        if job.user.size:
            arrays[f"user{index}"] = job.user
        arrays |= {f"history{index}.{number}": entries for number, entries in enumerate(job.histories)}
    return archive(arrays)


def probes_from_bytes(data: bytes) -> tuple[list[Job], Floats]:
    with np.load(io.BytesIO(data)) as saved:
        jobs, histories = map(range, saved["counts"])
        return [
            Job(
                saved[f"inputs{index}"],
                tuple(saved[f"history{index}.{number}"] for number in histories),
                saved.get(f"user{index}", NO_USER),
            )
            for index in jobs
        ], saved["scores"]


def replay_probes(data: bytes, engine: Engine) -> None:
    jobs, expected = probes_from_bytes(data)
    scores = engine.run([engine.encode(job) for job in jobs], calibrated=False)
    difference, tolerance = differences(scores, expected).max(), TOLERANCES[engine.precision]
    if not difference <= tolerance:
        raise DinserveError(
            f"the engine's scores for the model's probes are up to {difference:.2g} from the exported model's "
            f"(allowed in {engine.precision}: {tolerance:g}), with attention {engine.paths}"
        )
