"""The commands, each from start to end on one core, at a hundredth of a usual size, at that, and at ten times it."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import orjson
import polars as pl
import torch

from dinserve.bundle.reader import Bundle
from loadtest.benchmarks.contenders import ours
from loadtest.benchmarks.model import benchmark_din
from loadtest.benchmarks.reporting import figure, heading, row
from loadtest.traffic.workloads import WORKLOADS, requests
from loadtest.training_scale import demo_config
from loadtest.wide.models import write_items
from loadtest.wide.shapes import between
from tests.redis_servers import RedisServer
from tests.servers import DINSERVE, measured, on_core


def _write_questions(folder: Path, candidates: int) -> None:
    workload = WORKLOADS["standard"]
    bodies = requests(Bundle.open(folder / "bundle").manifest.features, workload, candidates // workload.candidates, 0)
    (folder / "log.jsonl").write_bytes(b"\n".join(orjson.dumps({"request": body}) for body in bodies))
    lists = [{name: "|".join(map(str, ids)) for name, ids in body["history"].items()} for body in bodies]
    rows = [body["user"] | body["candidates"] | history for body, history in zip(bodies, lists, strict=True)]
    pl.DataFrame(rows).explode(list(bodies[0]["candidates"])).write_parquet(folder / "table.parquet")


def _seconds(folder: Path, size: int) -> Iterator[tuple[str, float]]:
    def command(*words: object) -> float:
        return measured([*on_core(0), *DINSERVE, *words], str(folder))[0]

    torch.save(benchmark_din(size), folder / "model.pt")
    yield "`export`, by items", command("export", "model.pt", "--out", "bundle")
    items = write_items(folder / "items.csv", size)
    yield "`export --items`", command("export", "model.pt", "--items", items, "--out", "stocked")
    with RedisServer(launcher=on_core(1)) as redis:
        yield "`publish`, with the catalogue", command("publish", "stocked", "--redis-url", redis.url)
    with ours(folder / "stocked") as own:
        yield "`serve`, until ready", own.server.seconds_to_ready
    yield "`train`, one epoch, by rows", command("train", demo_config(folder, size), "--out", "run")
    _write_questions(folder, size)
    yield "`score`, a request log, by candidates", command("score", "bundle", "log.jsonl", "--out", "scores.csv")
    yield "`score`, a table", command("score", "bundle", "table.parquet", "--out", "scores.csv")


def measure(folder: Path, random: np.random.Generator) -> None:
    usual = 1000 * between(random, 200, 400)
    sizes, seconds = (usual // 100, usual, 10 * usual), defaultdict(list)
    for size in sizes:
        (own := folder / str(size)).mkdir()
        for title, each in _seconds(own, size):
            seconds[title].append(each)
    heading("Seconds", "", *(f"{size:,}" for size in sizes), "Ten times the size costs")
    for title, times in seconds.items():
        row(title, *map(figure, times), f"{times[2] / times[1]:.1f}x")
