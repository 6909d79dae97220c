"""Many calls of the Python client at once."""

import asyncio
import time
from collections import Counter
from typing import Any

import numpy as np

from dinserve.bundle.reader import Bundle
from dinserve.client import AsyncClient, ClientError
from dinserve.engines.probes import TOLERANCE
from dinserve.scoring.model import Model
from loadtest.drills import Figures
from loadtest.traffic.workloads import WORKLOADS, requests
from tests.servers import DINSERVE, running


async def _calls(url: str, bodies: list[dict[str, Any]], at_once: int, deadline: float) -> tuple[float, list[Any]]:
    """Their seconds, and each one's scores or error."""
    outcomes: list[Any] = [None] * len(bodies)
    remaining = enumerate(bodies)

    async def call_in_turn() -> None:
        for place, body in remaining:
            try:
                outcomes[place] = (await client.predict(**body)).scores
            except ClientError as error:
                outcomes[place] = error

    async with AsyncClient(url, deadline=deadline, trust_env=False) as client:
        start = time.monotonic()
        await asyncio.gather(*(call_in_turn() for _ in range(at_once)))
        return time.monotonic() - start, outcomes


def burst(bundle: Bundle, count: int = 1000, deadline: float = 5) -> Figures:
    """`count` small calls of one AsyncClient, ten at a time and then all at once."""
    bodies, model = requests(bundle.manifest.features, WORKLOADS["small"], count, seed=0), Model(bundle)
    with running([*DINSERVE, "serve", bundle.path, "--workers", 1]) as server:
        (in_tens, _), (at_once, outcomes) = (asyncio.run(_calls(server.url, bodies, n, deadline)) for n in (10, count))
    scored = [(each, body) for each, body in zip(outcomes, bodies, strict=True) if isinstance(each, np.ndarray)]
    return {
        "succeeded": len(scored),
        "errors": dict(Counter(type(each).__name__ for each in outcomes if isinstance(each, ClientError))),
        "wrong": sum(int(abs(scores - model.predict(body)["scores"]).max() > TOLERANCE) for scores, body in scored),
        "seconds, ten at a time and all at once": [round(in_tens, 2), round(at_once, 2)],
        "ratio": round(at_once / in_tens, 2),
    }
