"""KuaiRand's held-out days through a server in order of time, as they were and with faults, judged by the alert rules.

    python -m loadtest.skew RUN... --data DIR [--days validation]

Each RUN is an --out of `dinserve train` for din-with-numbers.toml or fb-palm.toml in examples/kuairand-pure. It fails
unless each fault raises the alert, and honest traffic doesn't. Needs promtool.
"""

import argparse
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from dinexport.tables.times import SECOND
from dinexport.training.config import Config
from dinexport.training.data.dataset import Dataset
from dinexport.training.data.events import Ids
from dinexport.training.data.raw_rows import raw_request
from dinserve.arrays import Ints
from dinserve.bundle.reader import Bundle
from dinserve.bundle.writer import BundleWriter
from loadtest.benchmarks.reporting import heading, row
from loadtest.by_user.replay import read_run
from loadtest.skew.judging import STEP_MINUTES, judge, play
from tests.servers import DINSERVE, running

type Columns = dict[str, list[Any]]

_OF_THE_ITEM = ("video_id", "category", "duration_ms")
_CANDIDATES = 50
_STEPS_IN_AN_HOUR = 60 // STEP_MINUTES
_EVENING = slice(17 * _STEPS_IN_AN_HOUR, 20 * _STEPS_IN_AN_HOUR)  # Of the first day. A fault begins an hour into it.


def _swapped(one: str, other: str) -> Callable[[Columns], Columns]:
    return lambda columns: columns | {one: columns[other], other: columns[one]}


FAULTS: dict[str, Callable[[Columns], Columns]] = {
    "`duration_ms` times 100": lambda sent: sent | {"duration_ms": [100 * each for each in sent["duration_ms"]]},
    "`category` and `tab` swapped": _swapped("category", "tab"),
    "`register_days` and `follow_user_num` swapped": _swapped("register_days", "follow_user_num"),
}


class Days:
    def __init__(self, config: Config, dataset: Dataset, rows: Ints, most: int) -> None:
        """A step that has more than `most` rows keeps that many, evenly spread."""
        self._config, self._dataset, self._random = config, dataset, np.random.default_rng(0)
        rows = rows[np.argsort(dataset.events.times[rows], kind="stable")]
        steps = (dataset.events.times[rows] - dataset.events.times[rows[0]]) // (60 * STEP_MINUTES * SECOND)
        self.steps = [
            each[np.linspace(0, len(each), min(most, len(each)), endpoint=False, dtype=int)]
            for each in np.split(rows, steps.searchsorted(np.arange(1, steps[-1] + 1)))
        ]
        self._row_of_each_item = rows[np.unique(dataset.events.ids("video_id").codes[rows], return_index=True)[1]]

    def requests(self, steps: list[Ints], candidates: int, fault: str | None) -> Iterator[list[dict[str, Any]]]:
        for number, rows in enumerate(steps):
            requests = [self._request(each, candidates) for each in rows.tolist()]
            if fault and number >= _STEPS_IN_AN_HOUR:
                requests = [each | {"candidates": FAULTS[fault](each["candidates"])} for each in requests]
            yield requests

    def _request(self, shown: int, candidates: int) -> dict[str, Any]:
        """Beside the video that was shown are others, each as likely as any."""
        request, events = raw_request(self._config, self._dataset, shown), self._dataset.events
        rows = np.r_[shown, self._random.choice(self._row_of_each_item, candidates - 1)]
        columns = {name: values * candidates for name, values in request["candidates"].items()}
        for name in _OF_THE_ITEM:
            values = events.columns[name]
            columns[name] = (
                list(map(values.text, values.codes[rows])) if isinstance(values, Ids) else values[rows].tolist()
            )
        return request | {"user_key": events.users.text(events.users.codes[shown]), "candidates": columns}


def _without_its_test_period(bundle: Bundle, out: Path) -> Path:
    """Or the test days would be compared with themselves."""
    summary = bundle.summary()
    assert summary
    assert not bundle.calibrations()
    with BundleWriter(out) as writer:
        for role in bundle.roles:
            writer.add(role, bundle.read(role))
        writer.add("summary", summary.model_copy(update={"test": None}).to_bytes())
        writer.seal_like(bundle)
        return writer.commit().path


def _try(model: str, bundle: Path, days: Days, trials: list[tuple[str, slice, int, str | None]]) -> bool:
    is_right = True
    with running([*DINSERVE, "serve", bundle, "--workers", 1, "--skew-time", 1]) as server:
        for title, period, candidates, fault in trials:
            steps = days.steps[period]
            verdict = judge(play(server, days.requests(steps, candidates, fault)))
            highest = sorted(verdict.highest.items(), key=lambda each: -each[1])[:2]
            minutes = STEP_MINUTES * (len(steps) + 1) - 60 - max(verdict.firing.values(), default=0)
            row(
                *(model, title, candidates, f"{sum(map(len, steps)):,}", f"{verdict.sampled:,.0f}"),
                f"{verdict.minutes_judged / 60:.0f} of {len(steps) / _STEPS_IN_AN_HOUR:.0f}",
                ", ".join(f"{value:.2f} {name}" for name, value in highest),
                (f"after {minutes:.0f} min" if fault else "yes") if verdict.firing else "no",
            )
            is_right &= bool(verdict.firing) == bool(fault) and bool(verdict.minutes_judged)
    return is_right


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", type=Path, nargs="+", metavar="RUN")
    parser.add_argument("--data", type=Path, required=True, help="where the files of the runs' configs are")
    parser.add_argument("--days", choices=("test", "validation"), default="test")
    parser.add_argument("--most", type=int, default=30, help="requests in each five minutes")
    arguments, is_right = parser.parse_args(), True
    heading("Skew", "Model", "Traffic", "Candidates", "Requests", "Sampled", "Hours judged", "Highest", "Alert")
    for run in arguments.runs:
        _, config, dataset = read_run(run, arguments.data)
        days = Days(config, dataset, getattr(dataset.splits, arguments.days), arguments.most)
        faults = [(each, _EVENING, candidates, each) for each in FAULTS for candidates in (1, _CANDIDATES)]
        honest = [("As it was", slice(None), 1, None), ("As it was", _EVENING, _CANDIDATES, None)]
        with tempfile.TemporaryDirectory() as folder:
            blind = _without_its_test_period(Bundle.open(run / "bundle"), Path(folder, "bundle"))
            is_right &= _try(config.model, blind, days, list(honest))
        is_right &= _try(config.model, run / "bundle", days, list(faults))
    if not is_right:
        sys.exit("A fault raised no alert, or honest traffic raised one")


if __name__ == "__main__":
    main()
