"""The finished runs as Markdown tables."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from statistics import fmean, stdev

import numpy as np
from matplotlib.figure import Figure

from loadtest.ablation.rows import DATA_SETS, JUDGED, KUAIRAND, LABELS, MODELS, OPTIONS, PEER, Row, results, winner
from loadtest.ablation.runs import Result, Settings, Store

_COLUMNS = {"auc": "AUC", "frozen_gauc": "Frozen GAUC", "gauc": "GAUC", "logloss": "Log loss"}


def _figures(runs: list[Result], period: str, key: str, of: str = "model", label: str | None = None) -> list[float]:
    """One for each seed, by default of the first label."""
    return [run[period][label or next(iter(run[period]))][of][key] for run in runs]


def _cells(runs: list[Result], period: str, of: str = "model", label: str | None = None) -> Iterator[str]:
    for key in _COLUMNS:
        values = _figures(runs, period, key, of, label)
        has_spread = key in JUDGED and of == "model" and len(values) > 1
        yield f"{fmean(values):.4f}" + (f" ± {stdev(values):.4f}" if has_spread else "")


def _table(titles: list[str], lines: Iterable[list[str]]) -> str:
    return "".join(f"| {' | '.join(cells)} |\n" for cells in (titles, ["---"] * len(titles), *lines))


def _spelt(changes: Settings) -> Iterator[str]:
    for key, value in changes.items():
        if isinstance(value, dict):
            yield from _spelt(value)
        else:
            yield f"no {key}" if value is None else f"`{key} = {json.dumps(value)}`"


def _choice(store: Store, row: Row, data_set: str) -> str:
    """What the grid's winner changes in the example. The first of a grid is the row as its title says."""
    return ", ".join(_spelt(row.grid[place])) if (place := winner(store, row, data_set)) else ""


def _leads(runs: list[Result], peer: list[Result], period: str) -> dict[tuple[str, str], float]:
    rivals = {"popularity": (runs, "popularity"), "the peer": (peer, "model")}
    return {
        (rival, key): fmean(_figures(runs, period, key)) - fmean(_figures(theirs, period, key, of))
        for rival, (theirs, of) in rivals.items()
        for key in JUDGED
    }


def _conclusion(ours: dict[str, list[Result]], peer: list[Result], period: str) -> str:
    """Our best model is the one whose smallest lead on validation, over either rival in either figure, is largest."""
    best = max(ours, key=lambda title: min(_leads(ours[title], peer, "validation").values()))
    leads = _leads(ours[best], peer, period)
    listed = ", ".join(f"{lead:+.4f} {_COLUMNS[key]} over {rival}" for (rival, key), lead in leads.items())
    outcome = "beats" if min(leads.values()) > 0 else "doesn't beat"
    return f"Best on validation: {best}. In the mean it {outcome} both in both figures: {listed}.\n"


def of_models(store: Store, data_set: str, period: str, rows: tuple[Row, ...] = (PEER, *MODELS)) -> str:
    found = [(row, runs) for row in rows if (runs := results(store, row, data_set))]
    if not found:
        return ""
    lines = [["Item popularity", *_cells(found[0][1], period, "popularity"), "", "", ""]]
    for row, runs in found:
        seconds = fmean(run["cpu_seconds"]["training"] for run in runs)
        lines.append(
            [row.title, *_cells(runs, period), str(len(runs)), f"{seconds:.0f}", _choice(store, row, data_set)]
        )
    text = f"### {data_set}\n\n" + _table(["", *_COLUMNS.values(), "Seeds", "CPU seconds", "Chosen"], lines)
    ours = {row.title: runs for row, runs in found if not row.by_peer}
    return f"{text}\n{_conclusion(ours, found[0][1], period)}" if found[0][0].by_peer and ours else text


def of_labels(store: Store, period: str) -> str:
    lines = [
        [label, row.title, *_cells(runs, period, label=label), str(len(runs))]
        for row in LABELS
        if (runs := results(store, row, KUAIRAND))
        for label in runs[0][period]
    ]
    lines.sort(key=lambda cells: cells[0])
    return "### Two labels on kuairand-pure\n\n" + _table(["Label", "Model", *_COLUMNS.values(), "Seeds"], lines)


def plot_regulariser(store: Store, path: Path) -> None:
    figure = Figure((10, 3), layout="constrained")
    for data_set, axes in zip(DATA_SETS, figure.subplots(1, len(DATA_SETS)), strict=True):
        for row in OPTIONS[:2]:
            runs = results(store, row, data_set)
            if losses := [[epoch["validation"]["logloss"] for epoch in run["epochs"]] for run in runs]:
                axes.plot(range(1, 6), np.mean(losses, axis=0), "o-", label=row.title)
                axes.legend()
        axes.set(title=data_set, xlabel="Epoch", xticks=range(1, 6))
    figure.axes[0].set(ylabel="Validation log loss")
    figure.savefig(path, dpi=90)
