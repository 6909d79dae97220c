"""Us and the peers, on one core with one model."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dinserve.engines.probes import TOLERANCE
from loadtest.benchmarks.interfaces import PREDICT, STOCK_TENSORS, Body, Interface
from loadtest.benchmarks.model import BUNDLE, STOCK_GRAPH
from loadtest.traffic.driver import replies
from tests.servers import DINSERVE, Server, on_core, running

OURS, BASELINE, TRITON = "dinserve", "Baseline", "Triton"
# Huge pages gain the peers up to 3%.
_PEER = [*on_core(0), "env", "GLIBC_TUNABLES=glibc.malloc.hugetlb=1", sys.executable, "-m"]


class Contender(NamedTuple):
    server: Server
    interface: Interface = PREDICT

    def messages(self, bodies: Sequence[Body]) -> list[bytes]:
        return list(map(self.interface.message, bodies))


@contextmanager
def ours(bundle: Path, *options: object) -> Iterator[Contender]:
    with running([*on_core(0), *DINSERVE, "serve", bundle, "--device", "cpu", *options]) as server:
        yield Contender(server)


@contextmanager
def baseline(folder: Path, *options: object) -> Iterator[Contender]:
    with running([*_PEER, "loadtest.peers.baseline", folder / STOCK_GRAPH, *options]) as server:
        yield Contender(server)


@contextmanager
def contenders(folder: Path, triton_environment: Path) -> Iterator[dict[str, Contender]]:
    command = [*_PEER, "loadtest.peers.triton_server", triton_environment, folder / STOCK_GRAPH]
    with (
        baseline(folder) as first,
        running(command, health="/v2/health/ready") as triton,
        ours(folder / BUNDLE) as last,
    ):
        yield {BASELINE: first, TRITON: Contender(triton, STOCK_TENSORS), OURS: last}


def in_turns(
    all_: Mapping[str, Contender], rounds: int, measure: Callable[[Contender], float]
) -> dict[str, list[float]]:
    results = [[measure(each) for each in all_.values()] for _ in range(rounds)]
    return {name: [each[index] for each in results] for index, name in enumerate(all_)}


def check_same_scores(all_: Mapping[str, Contender], bodies: Sequence[Body], tolerance: float = TOLERANCE) -> float:
    """Returns the largest difference."""
    counts = [len(next(iter(body["candidates"].values()))) for body in bodies]
    scores = [
        np.concatenate(list(map(each.interface.scores, replies(each.server, each.messages(bodies)), counts)))
        for each in all_.values()
    ]
    if not (difference := float(np.ptp(scores, axis=0).max())) <= tolerance:
        sys.exit(f"the scores of {', '.join(all_)} differ by {difference:.2g}")
    return difference
