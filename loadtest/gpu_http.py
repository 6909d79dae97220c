"""The part of the GPU check that goes through a real server."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from dinserve.bundle import Bundle
from dinserve.demo import DEMO_BUNDLE
from dinserve.probes import TOLERANCE
from loadtest.servers import DINSERVE, running
from loadtest.workloads import WORKLOADS, request_bodies


def compare_devices(devices: Sequence[str], failures: list[str]) -> Iterator[str]:
    """The demo model's scores on each device, under concurrent mixed traffic."""
    features = Bundle.open(DEMO_BUNDLE).manifest.features
    bodies = [body for workload in WORKLOADS.values() for body in request_bodies(features, workload, 40, seed=0)]
    scores = []
    for device in devices:
        with running([*DINSERVE, "serve", DEMO_BUNDLE, "--device", device]) as server, ThreadPoolExecutor(8) as pool:
            replies = pool.map(lambda body: server.client.post("/predict", content=body).json(), bodies)
            scores.append(np.concatenate([reply["scores"] for reply in replies]))
            yield f"On {device} the server was ready in {server.seconds_to_ready:.1f} s."
    difference = np.ptp(scores, axis=0).max()
    yield f"Their scores for {len(bodies)} concurrent requests differ by at most {difference:.1e}."
    if not difference <= TOLERANCE:
        failures.append(f"over HTTP: {difference:.1e}")
