"""Metrics that are right across workers: each adds what it has counted to a ledger that they share.

prometheus_client's own way takes a lock and writes to a mapped file for every observation, which costs too much.
"""

import asyncio
import logging
import operator
import secrets
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple, Self

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from dinserve.sharing.ledger import Ledger
from dinserve.telemetry.metrics import FAMILIES, Series

log = logging.getLogger(__name__)

REPORT_SECONDS = 0.25
_GONE_AFTER_SECONDS = 2.0
_RETIRED_VERSIONS_KEPT = 3  # So that Prometheus sees their last counts


class _Sum(Collector):
    def __init__(self, totals: Mapping[Series, Any]) -> None:
        self._totals = totals

    def collect(self) -> Iterator[Metric]:
        kinds = {"counter": CounterMetricFamily, "gauge": GaugeMetricFamily, "histogram": HistogramMetricFamily}
        for name, family in FAMILIES.items():
            # A series without a model has one value fewer, and so doesn't get that label.
            metric = kinds[family.kind](f"dinserve_{name}", family.description, labels=(*family.labels, "model"))
            for series in sorted(each for each in self._totals if each[0] == name):
                value = self._totals[series]
                if family.buckets:
                    bounds = [*(f"{bound:g}" for bound in family.buckets), "+Inf"]
                    metric.add_metric(series[1:], list(zip(bounds, accumulate(value[:-1]), strict=True)), value[-1])
                elif family.is_packed:
                    last = len(family.labels)
                    for label, count in zip(series[last].split(","), value, strict=True):
                        metric.add_metric((*series[1:last], label, *series[last + 1 :]), count)
                else:
                    metric.add_metric(series[1:], value)
            yield metric


def _add(sums: dict[Series, Any], gains: Iterable[tuple[Iterable[str], Any]]) -> None:
    for names, gain in gains:
        if (before := sums.get(series := tuple(names))) is not None:
            gain = list(map(operator.add, before, gain)) if isinstance(gain, list) else before + gain
        sums[series] = gain


def _version_of(series: Series) -> str | None:
    return series[1] if FAMILIES[series[0]].labels[:1] == ("version",) else None


class _Report(NamedTuple):
    made_at: float
    gauges: list[tuple[Series, float]]
    versions: list[str]


class _Totals(NamedTuple):
    """What the ledger holds."""

    sums: dict[Series, Any]
    """Of every worker that there has been, so that they never fall."""
    reports: dict[str, _Report]
    """Each live worker's last."""
    versions: list[str]
    """Those that have series, the last one reported first."""

    @classmethod
    def read(cls, ledger: Ledger) -> Self:
        sums, reports, versions = ledger.read() or ([], {}, [])
        gone_before = time.monotonic() - _GONE_AFTER_SECONDS
        live = {worker: _Report(*each) for worker, each in reports.items() if each[0] > gone_before}
        return cls({tuple(series): value for series, value in sums}, live, versions)

    def write(self, ledger: Ledger) -> None:
        """Without the series of versions that were retired long ago."""
        loaded = {version: None for each in self.reports.values() for version in each.versions}
        retired = [each for each in self.versions if each not in loaded]
        versions = [*loaded, *retired[:_RETIRED_VERSIONS_KEPT]]
        sums = [each for each in self.sums.items() if _version_of(each[0]) in (None, *versions)]
        ledger.write([sums, {worker: tuple(each) for worker, each in self.reports.items()}, versions])


class Exchange:
    def __init__(self, server_folder: Path) -> None:
        self._ledger, self._worker = Ledger(server_folder), secrets.token_hex(8)
        self._unreported: dict[Series, Any] = {}
        self._is_failing = False

    def report(self, values: Mapping[Series, Any]) -> None:
        """Gauges as they are, and the gains of the rest. If another worker has the ledger, the gains wait."""
        gauges = {series: value for series, value in values.items() if FAMILIES[series[0]].kind == "gauge"}
        _add(self._unreported, (each for each in values.items() if each[0] not in gauges))
        versions = list(dict.fromkeys(filter(None, map(_version_of, self._unreported))))
        try:
            with self._ledger.held():
                totals = _Totals.read(self._ledger)
                _add(totals.sums, self._unreported.items())
                self._unreported = {}
                totals.reports[self._worker] = _Report(time.monotonic(), list(gauges.items()), versions)
                totals.write(self._ledger)
            self._is_failing = False
        except BlockingIOError:
            pass
        except OSError as error:
            if not self._is_failing:
                log.error("Can't share this worker's metrics: %s", error)
            self._is_failing = True

    async def scrape(self, asked_at: float) -> bytes:
        """Waits for each live worker's next report, so that it counts every request answered before `asked_at`."""
        while True:
            with suppress(BlockingIOError):
                with self._ledger.held():
                    sums, reports, _ = _Totals.read(self._ledger)
                is_heard = self._worker in reports or self._is_failing
                if is_heard and all(each.made_at >= asked_at for each in reports.values()):
                    break
            await asyncio.sleep(REPORT_SECONDS / 4)
        for report in reports.values():
            _add(sums, report.gauges)
        return generate_latest(_Sum(sums))

    def close(self) -> None:
        self._ledger.close()
