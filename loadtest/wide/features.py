"""Each way to ask for scores, at five sizes."""

import statistics
import subprocess
import timeit
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path

import numpy as np
import torch

from dinexport import export_model
from dinserve.bundle.reader import Bundle
from dinserve.client import Client
from dinserve.scoring.sampling import RequestSampler
from loadtest.benchmarks import interfaces
from loadtest.benchmarks.contenders import BASELINE, OURS, Contender, baseline, ours
from loadtest.benchmarks.interfaces import Body
from loadtest.benchmarks.model import BUNDLE, benchmark_din, build
from loadtest.benchmarks.reporting import heading, row
from loadtest.peers.baseline import item_name
from loadtest.wide import models
from loadtest.wide.shapes import between
from loadtest.wide.timing import Cost, cost
from tests.redis_servers import RedisServer
from tests.servers import DINSERVE, on_core

_ITEMS, _MAX_HISTORY, _LONG_PADDING = 200_000, 250, 1000
_ROOMY = ("--max-body-bytes", 2**26)

Draw = Callable[[], Body]
Row = tuple[str, Path, Callable[[Draw], Cost]]
"""Its title, the bundle that requests are drawn for, and how they are timed while the row is the latest."""


def _through(interface: interfaces.Interface, servers: Mapping[str, Contender]) -> Callable[[Draw], Cost]:
    return partial(cost, {name: each._replace(interface=interface) for name, each in servers.items()})


def _with_client(url: str, draw: Draw) -> Cost:
    """One call at a time, from NumPy arrays, so this includes the server's time."""
    body = draw()
    candidates, history = (
        {name: np.array(each) for name, each in body[key].items()} for key in ("candidates", "history")
    )
    with Client(url) as client:
        seconds = timeit.repeat(
            lambda: client.predict(candidates, user=body["user"], history=history), number=1, repeat=50
        )
    return Cost(1000 * statistics.median(seconds))


def _forms(folder: Path) -> Iterator[Row]:
    din, bundle = benchmark_din(_ITEMS, _MAX_HISTORY), folder / BUNDLE
    build(folder, din)
    torch.save(din, checkpoint := folder / "model.pt")
    export_model(
        din, folder / "text", encoders={"item_id": {item_name(row): row for row in range(_ITEMS)}}, unverified=True
    )
    export_model(din, folder / "stocked", items=models.write_items(folder / "items.csv", _ITEMS))
    for title, served, reading, interface in [
        ("/predict", bundle, "columns", interfaces.PREDICT),
        ("Candidates as rows", bundle, "rows", interfaces.ROWS),
        ("Text ids", folder / "text", "text", interfaces.TEXT_IDS),
        ("Hashed ids", models.hashed(checkpoint, folder / "hashed"), "hashed", interfaces.TEXT_IDS),
        ("Catalogue", folder / "stocked", "catalogue", interfaces.ITEMS_ONLY),
    ]:
        with ours(served) as own, baseline(folder, "--reading", reading, "--items", _ITEMS) as peer:
            yield title, bundle, _through(interface, {OURS: own, BASELINE: peer})


def _interfaces(folder: Path) -> Iterator[Row]:
    bundle, long = folder / BUNDLE, folder / "long"
    with ours(bundle) as own:
        yield "Bids and `top_k`", bundle, _through(interfaces.RANKING, {OURS: own})
        yield "/explain", bundle, _through(interfaces.EXPLAIN, {OURS: own})
        yield "The client, one call at a time", bundle, partial(_with_client, own.server.url)
    export_model(benchmark_din(_ITEMS, _LONG_PADDING), long)
    for served, length in ((bundle, _MAX_HISTORY), (long, _LONG_PADDING)):
        with ours(served, *_ROOMY) as own:
            for title, interface in (
                ("Open Inference, binary", interfaces.open_inference),
                ("TensorFlow Serving", interfaces.tensorflow_serving),
            ):
                yield f"{title}, padded to {length:,}", bundle, _through(interface(length), {OURS: own})


def _redis(folder: Path) -> Iterator[Row]:
    bundle, thin = folder / BUNDLE, folder / "thin"
    with RedisServer(launcher=on_core(1)) as redis:
        subprocess.run(
            [*DINSERVE, "publish", bundle, "--redis-url", redis.url, "--thin", thin], check=True, capture_output=True
        )
        for title, rows in (("Redis, cold", 0), ("Redis, warm", _ITEMS)):
            with ours(thin, "--redis-url", redis.url, "--cache-rows", rows) as own:
                yield title, bundle, partial(cost, {OURS: own})


def _other_models(folder: Path) -> Iterator[Row]:
    bundles = {f"{name}'s DIN": models.of_framework(name, _MAX_HISTORY, folder / name) for name in models.FRAMEWORKS}
    bundles |= {kind.upper(): models.trained(kind, _MAX_HISTORY, folder / kind) for kind in ("fb-palm", "gla")}
    for title, bundle in bundles.items():
        with ours(bundle) as own:
            yield title, bundle, partial(cost, {OURS: own})


def measure(folder: Path, random: np.random.Generator) -> None:
    draw = partial(between, random)
    small, usual, large = (
        (draw(10, 30), draw(10, 30)),
        (draw(150, 250), draw(40, 60)),
        (draw(800, 1200), draw(150, 250)),
    )
    shapes = [small, (100, 20), usual, (10 * usual[0], usual[1]), large]
    columns = [f"{count:,} x {length}" for count, length in shapes]
    heading("Milliseconds, and our gain over the baseline", "", *columns, "Ten times the candidates cost")
    for rows in (_forms, _interfaces, _redis, _other_models):
        for title, bundle, timed in rows(folder):
            sampler = RequestSampler(Bundle.open(bundle).manifest.features, int(random.integers(2**32)))
            costs = [timed(partial(sampler.request, *shape)) for shape in shapes]
            row(title, *costs, f"{costs[3].milliseconds / costs[2].milliseconds:.1f}x")
