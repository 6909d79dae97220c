"""/predict beside the baseline, over widths, candidates and histories: the ends of each range, and points between."""

import math
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np

from dinserve.bundle.reader import Bundle
from dinserve.scoring.sampling import RequestSampler
from loadtest.benchmarks.contenders import BASELINE, OURS, baseline, ours
from loadtest.benchmarks.model import BUNDLE, benchmark_din, build
from loadtest.benchmarks.reporting import heading, row
from loadtest.wide.timing import Cost, cost

_ITEMS = 200_000
_BASELINE_BYTES = 6 * 2**30  # It holds several tensors with a row for every pair.


def between(random: np.random.Generator, low: int, high: int) -> int:
    """Evenly over the logarithm."""
    return round(low * math.pow(high / low, random.random()))


def _grid(folder: Path, width: int, random: np.random.Generator) -> dict[tuple[int, int], Cost]:
    counts = [1, between(random, 3, 50), 100, between(random, 200, 5000), 10_000]
    lengths = [0, between(random, 1, 10), 20, between(random, 40, 500), 1000]
    build(folder, benchmark_din(_ITEMS, width=width))
    sampler, costs = RequestSampler(Bundle.open(folder / BUNDLE).manifest.features, int(random.integers(2**32))), {}
    heading(f"Milliseconds at width {width}, and our gain", "Candidates", *(f"History {each:,}" for each in lengths))
    with ours(folder / BUNDLE) as own, baseline(folder) as peer:
        for count in counts:
            for length in lengths:
                fits = count * length * (16 * width + 400) * 4 < _BASELINE_BYTES
                servers = {OURS: own} | ({BASELINE: peer} if fits else {})
                costs[count, length] = cost(servers, partial(sampler.request, count, length))
            row(f"{count:,}", *(costs[count, length] for length in lengths))
    return costs


def _steepest(costs: dict[tuple[int, int], Cost]) -> float:
    """The most that the cost of a pair rises from one shape to the next larger."""
    per_pair = {shape: each.milliseconds / shape[0] / shape[1] for shape, each in costs.items() if shape[1]}
    counts, lengths = (sorted(set(each)) for each in zip(*per_pair, strict=True))
    steps = [((count, one), (count, other)) for count in counts for one, other in pairwise(lengths)]
    steps += [((one, length), (other, length)) for length in lengths for one, other in pairwise(counts)]
    return max(per_pair[larger] / per_pair[smaller] for smaller, larger in steps)


def measure(folder: Path, random: np.random.Generator) -> None:
    grids = [_grid(folder, width, random) for width in (4, between(random, 8, 64), 128)]
    gains = [(shape, each.gain) for grid in grids for shape, each in grid.items() if each.gain]
    big = [gain for (count, length), gain in gains if count >= 100 and length >= 20]
    print(f"\nThe least gain is {min(gain for _, gain in gains):.2f}x, and {min(big):.2f}x from 100 x 20 up.")
    print(f"A pair costs at most {max(map(_steepest, grids)):.2f} times what it does in the next smaller shape.")
