"""Compares the models on real data, and prints the tables of docs/results.md from the runs that are finished.

Several of these commands may share a folder of results: each takes the next run that no other has.
"""

import argparse
import logging
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from dinserve.errors import DinserveError
from loadtest.ablation import tables
from loadtest.ablation.rows import (
    DATA_SETS,
    EVERYWHERE,
    KUAIRAND,
    LABELS,
    MODELS,
    OPTIONS,
    PEER,
    SEEDS,
    Row,
    best_few,
    grid_runs,
    seed_runs,
)
from loadtest.ablation.runs import Run, Store

log = logging.getLogger("ablation")
_SECONDS_BETWEEN_LOOKS = 3


def _cells(store: Store, options: bool) -> Iterator[tuple[Row, str]]:
    if options:
        yield from ((row, data_set) for row in OPTIONS for data_set in DATA_SETS)
        return
    yield from ((row, KUAIRAND) for row in (PEER, *LABELS, *MODELS))
    yield from ((row, data_set) for row in (PEER, *EVERYWHERE) for data_set in DATA_SETS[1:])
    yield from ((row, data_set) for row in best_few(store) for data_set in DATA_SETS[1:])


def _wanted(store: Store, arguments: argparse.Namespace) -> Iterator[Run]:
    """Lazily, since which runs are wanted depends on how earlier ones came out."""
    for row, data_set in _cells(store, arguments.options):
        if data_set in arguments.sets and (not arguments.only or row.name in arguments.only):
            yield from grid_runs(row, data_set)
            yield from seed_runs(store, row, data_set)[: arguments.seeds]


def _run_all(store: Store, arguments: argparse.Namespace) -> set[str]:
    """Gives the runs that failed, which don't stop the others."""
    failed, is_pending = set[str](), True
    while is_pending:
        is_pending = False
        for run in _wanted(store, arguments):
            if run.file_name not in failed and not store.get(run):
                is_pending = True
                try:
                    if store.make(run, arguments.data):
                        log.info("Finished %s", run.file_name)
                except (DinserveError, ValueError, RuntimeError):
                    log.exception("%s failed", run.file_name)
                    failed.add(run.file_name)
        time.sleep(_SECONDS_BETWEEN_LOOKS * is_pending)  # Another process has some, and may be killed.
    return failed


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m loadtest.ablation", description=__doc__)
    parser.add_argument("data", type=Path, nargs="?", help="has a folder for each data set. Without it, nothing is run")
    parser.add_argument("--results", type=Path, default=Path("build/ablation"), help="(default: %(default)s)")
    parser.add_argument("--sets", nargs="+", choices=DATA_SETS, default=DATA_SETS, help="run only on these")
    names = list(dict.fromkeys(row.name for row in (PEER, *MODELS, *LABELS)))
    parser.add_argument("--only", nargs="+", choices=names, help="run only the rows of these examples")
    parser.add_argument("--seeds", type=int, choices=range(1, SEEDS + 1), default=SEEDS, help="run only so many")
    parser.add_argument("--options", action="store_true", help="compare DIN's options, and not the models")
    parser.add_argument("--validation", action="store_true", help="print the validation's figures, and not the test's")
    arguments = parser.parse_args()
    logging.basicConfig(format="%(asctime)s %(message)s")
    log.setLevel(logging.INFO)

    store, period = Store(arguments.results), "validation" if arguments.validation else "test"
    store.folder.mkdir(parents=True, exist_ok=True)
    failed = _run_all(store, arguments) if arguments.data else set()
    if arguments.options:
        print(*(tables.of_models(store, each, period, OPTIONS) for each in DATA_SETS), sep="\n")
        tables.plot_regulariser(store, store.folder / "regulariser.png")
    else:
        print(*(tables.of_models(store, each, period) for each in DATA_SETS), tables.of_labels(store, period), sep="\n")
    if failed:
        sys.exit(f"These runs failed: {', '.join(sorted(failed))}")


if __name__ == "__main__":
    main()
