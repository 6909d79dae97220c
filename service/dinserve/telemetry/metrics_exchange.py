"""Metrics that are right across workers: each leaves its totals in a shared folder, and a scrape adds them up.

prometheus_client's own way takes a lock and writes to a mapped file for every observation, which costs too much.
"""

import asyncio
import os
import secrets
import time
from collections.abc import Iterator, Mapping
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import orjson
from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from dinserve.telemetry.metrics import FAMILIES, Series

REPORT_SECONDS = 0.25
_GONE_AFTER_SECONDS = 2.0


class _Sum(Collector):
    def __init__(self, totals: Mapping[Series, Any]) -> None:
        self._totals = totals

    def collect(self) -> Iterator[Metric]:
        kinds = {"counter": CounterMetricFamily, "gauge": GaugeMetricFamily, "histogram": HistogramMetricFamily}
        for name, family in FAMILIES.items():
            metric = kinds[family.kind](f"dinserve_{name}", family.description, labels=family.labels)
            for series in sorted(each for each in self._totals if each[0] == name):
                value = self._totals[series]
                if family.buckets:
                    bounds = [*(f"{bound:g}" for bound in family.buckets), "+Inf"]
                    metric.add_metric(series[1:], list(zip(bounds, accumulate(value[:-1]), strict=True)), value[-1])
                else:
                    metric.add_metric(series[1:], value)
            yield metric


class Exchange:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._own = folder / f"{os.getpid()}-{secrets.token_hex(4)}.json"

    def report(self, totals: Mapping[Series, Any]) -> None:
        self._folder.mkdir(mode=0o700, exist_ok=True)  # A cleaner of temporary files may have taken it.
        draft = self._own.with_suffix(".draft")
        draft.write_bytes(orjson.dumps([time.monotonic(), list(totals.items())]))
        draft.replace(self._own)

    async def scrape(self, asked_at: float) -> bytes:
        """Waits for each live worker's next report, so that it counts every request answered before `asked_at`.

        A dead worker's counts stay in the sums, so that they never fall. Its gauges don't.
        """
        while True:
            reports = [orjson.loads(path.read_bytes()) for path in self._folder.glob("*.json")]
            gone_before = time.monotonic() - _GONE_AFTER_SECONDS
            if not any(gone_before < made_at < asked_at for made_at, _ in reports):
                break
            await asyncio.sleep(REPORT_SECONDS / 4)
        sums: dict[Series, Any] = {}
        for made_at, totals in reports:
            for series, value in totals:
                if made_at >= asked_at or FAMILIES[series[0]].kind != "gauge":
                    sums[tuple(series)] = np.add(sums.get(tuple(series), 0), value).tolist()
        return generate_latest(_Sum(sums))
