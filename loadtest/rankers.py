"""DeepCTR-Torch's rankers through HTTP on one core: us beside each one's stock ONNX export behind the baseline.

    python -m loadtest.rankers [MODEL ...] [--candidates 1 20 200 1000] [--seconds 1] [--rounds 3]

DIEN doesn't export, so it stands beside its framework's forward pass, at 200 candidates and with no HTTP for the
framework. Needs Linux, two idle cores and wrk.
"""

import argparse
import math
import os
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

from dinserve.bundle.reader import Bundle
from dinserve.engines.probes import TOLERANCE
from dinserve.scoring.sampling import RequestSampler
from loadtest.benchmarks.contenders import BASELINE, OURS, Contender, baseline, check_same_scores, in_turns, ours
from loadtest.benchmarks.interfaces import EVERY_OUTPUT, PREDICT, Body
from loadtest.benchmarks.model import BUNDLE
from loadtest.benchmarks.ranking_models import DIEN, HISTORY, RANKERS, build, framework_rows, ranker
from loadtest.benchmarks.reporting import heading, ratio, row, with_range
from loadtest.traffic.driver import CONNECTIONS, replies, seconds_each
from loadtest.traffic.wrk import requests_per_second
from tests.servers import CORES

_DIEN_CANDIDATES = 200
_SLOW_SECONDS = 0.005
_PATIENT = "--max-queue-ms", 60_000  # The baseline refuses nothing either.

Result = tuple[int, Sequence[float], Sequence[float], float]
"""The candidates, each round's requests per second for the peer and for us, and how far the scores differ."""


def traffic(folder: Path, candidates: int) -> list[Body]:
    sampler = RequestSampler(Bundle.open(folder / BUNDLE).manifest.features)
    return [sampler.request(candidates, HISTORY) for _ in range(max(min(40_000 // candidates, 1000), CONNECTIONS))]


def rate(contender: Contender, messages: list[bytes], seconds: int) -> float:
    """wrk leaves out what is unfinished at the end, which wrongs a slow server. So that one gets a fixed number."""
    if (each := seconds_each(contender.server, messages[:CONNECTIONS])) < _SLOW_SECONDS:
        return requests_per_second(contender.server, messages, seconds)
    count = max(math.ceil(seconds / each), CONNECTIONS)
    return 1 / seconds_each(contender.server, list(islice(cycle(messages), count)))


def beside_stock(model: Any, folder: Path, counts: Sequence[int], seconds: int, rounds: int) -> Iterator[Result]:
    with baseline(folder, "--columns", *model.feature_index) as peer, ours(folder / BUNDLE, *_PATIENT) as own:
        servers = {BASELINE: peer._replace(interface=EVERY_OUTPUT), OURS: own._replace(interface=EVERY_OUTPUT)}
        for count in counts:
            difference = check_same_scores(servers, (bodies := traffic(folder, count))[:4])
            measure = partial(rate, messages=own.messages(bodies), seconds=seconds)
            rates = in_turns(servers, rounds, measure)
            yield count, rates[BASELINE], rates[OURS], difference


@torch.inference_mode()
def forward_rate(model: Any, batches: Sequence[torch.Tensor], seconds: int) -> float:
    """On the servers' core."""
    cores, calls = os.sched_getaffinity(0), 0
    os.sched_setaffinity(0, CORES[:1])
    start = time.perf_counter()
    while (taken := time.perf_counter() - start) < seconds:
        model(batches[calls % len(batches)])
        calls += 1
    os.sched_setaffinity(0, cores)
    return calls / taken


def beside_forward_pass(model: Any, folder: Path, seconds: int, rounds: int) -> Iterator[Result]:
    bodies = traffic(folder, _DIEN_CANDIDATES)
    batches = [framework_rows(model, each) for each in bodies[:20]]
    with ours(folder / BUNDLE, *_PATIENT) as own:
        messages = own.messages(bodies)
        scores = [PREDICT.scores(each, _DIEN_CANDIDATES) for each in replies(own.server, messages[:4])]
        expected = [model(each).detach().numpy().ravel() for each in batches[:4]]
        if not (difference := float(np.abs(np.subtract(scores, expected)).max())) <= TOLERANCE:
            sys.exit(f"our scores and the framework's differ by {difference:.2g}")
        rates = [(forward_rate(model, batches, seconds), rate(own, messages, seconds)) for _ in range(rounds)]
    yield _DIEN_CANDIDATES, [theirs for theirs, _ in rates], [our for _, our in rates], difference


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", choices=list(RANKERS), help="by default, all")
    parser.add_argument("--candidates", nargs="+", type=int, default=[1, 20, 200, 1000])
    parser.add_argument("--seconds", type=int, default=1, help="of each round")
    parser.add_argument("--rounds", type=int, default=3, help="with 0, it only exports")
    parser.add_argument("--folder", type=Path, default=Path("build/rankers"), help="keeps the exports between runs")
    parser.add_argument("--export-again", action="store_true", help="after a change to the exporter")
    arguments = parser.parse_args()
    seconds, rounds = arguments.seconds, arguments.rounds
    torch.set_num_threads(1)
    models = {name: ranker(name) for name in arguments.models or RANKERS}
    for name, model in models.items():
        build(name, model, arguments.folder / name, arguments.export_again)
    if not rounds:
        return
    os.sched_setaffinity(0, CORES[1:2])
    columns = "Model", "Candidates", "Peer", OURS, "Gain", "Scores differ by"
    heading("Requests per second: medians, with their range", *columns)
    gains = defaultdict[int, list[float]](list)
    for name, model in models.items():
        folder = arguments.folder / name
        if name == DIEN:
            results = beside_forward_pass(model, folder, seconds, rounds)
        else:
            results = beside_stock(model, folder, arguments.candidates, seconds, rounds)
        for count, theirs, own, difference in results:
            row(name, count, with_range(theirs), with_range(own), f"{ratio(own, theirs):.2f}x", f"{difference:.0e}")
            if name != DIEN:
                gains[count].append(ratio(own, theirs))
    heading("The gain over stock exports", "Candidates", "Least", "Geometric mean")
    for count, each in gains.items():
        row(count, f"{min(each):.2f}x", f"{statistics.geometric_mean(each):.2f}x")


if __name__ == "__main__":
    main()
