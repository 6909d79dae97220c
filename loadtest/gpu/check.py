"""Parity, speed and the real commands on a GPU, written as a report.

    python -m loadtest.gpu.check [--card 0] [--rehearse] [--parts parity speed commands] [--report FILE]

Parity and speed need only numpy, torch, Triton and ONNX Runtime. With `--rehearse` a stand-in takes the card's place:
the same code runs, but speed is tried on tiny shapes, and its times mean nothing.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from dinserve import cuda  # The package turns ONNX Runtime's telemetry off.

# isort: split
import numpy as np
import onnxruntime
import torch
import triton

from dinserve.arrays import Floats
from dinserve.bundle.job import COUNT, ENTRY_EXTRAS, Job
from dinserve.engines.cuda.engine import LANES, GpuEngine, runs_triton
from dinserve.engines.cuda.tables import CardTables, Place
from dinserve.engines.engine import TOLERANCES
from dinserve.engines.probes import probes_from_bytes
from dinserve.options import AttentionChoice, Precision
from loadtest.gpu import stand_in_card
from loadtest.gpu.cases import BENCHMARK, FOLDER, Case, case_file, reference_folders

_MODES: list[tuple[AttentionChoice, Precision]] = [
    ("fused", "fp32"),
    ("onnx", "fp32"),
    ("fused", "fp16"),
    ("fused", "bf16"),
]
_PARTS = ["parity", "speed", "commands"]
_SHAPES = {"standard": (200, 50), "large": (1000, 200)}
_TARGET_RATIO, _TARGET_MS = 5, 2
_H100 = 9, 0
_BATCH = 8  # Requests, as many as the HTTP benchmark keeps in flight


def _expected_auc(scores: Floats, probabilities: Floats) -> float:
    """If clicks came with these probabilities. Any change of order can only lower it. Of the first output."""
    scores, probabilities = (each.reshape(len(each), -1)[:, 0] for each in (scores, probabilities))
    pairs = np.outer(probabilities, 1 - probabilities.astype(np.float64))
    np.fill_diagonal(pairs, 0)
    return float((pairs * (np.sign(scores[:, None] - scores) + 1) / 2).sum() / pairs.sum())


def parity(card: cuda.Card, folder: Path, pattern: str, failures: list[str]) -> Iterator[str]:
    yield "## Largest difference from the framework's scores\n"
    yield "In brackets, the change in expected AUC if clicks followed the framework's scores.\n"
    yield f"| Case | {' | '.join(map(' '.join, _MODES))} |\n|{' --- |' * (len(_MODES) + 1)}"
    known = {case_file(folder, each) for each in reference_folders(pattern)}
    for path in sorted(known.union(folder.glob(f"{pattern}.npz"))):
        case, cells = Case.load(path), []
        jobs, expected = probes_from_bytes(case.probes)
        for attention, precision in _MODES:
            if stand_in_card.is_installed() and case.stock_graph:  # Its probes would take the interpreter minutes.
                jobs, expected = jobs[:3], expected[: sum(len(job.inputs) for job in jobs[:3])]
            engine = GpuEngine(case.network, card, attention, precision)
            jobs = list(map(engine.encode, jobs))
            with ThreadPoolExecutor(LANES) as pool:
                runs = [np.concatenate(list(pool.map(engine.run, [[job] for job in jobs]))), engine.run(jobs)]
            difference = np.abs(np.array(runs) - expected).max()
            auc_change = _expected_auc(runs[1], expected) - _expected_auc(expected, expected)
            fell_back = " in ONNX" * (attention == "fused" and "onnx" in engine.paths.values())
            cells.append(f"{difference:.1e} ({auc_change:.0e}){fell_back}")
            if not difference <= TOLERANCES[engine.precision]:
                failures.append(f"{path.stem}, {attention} {precision}: {difference:.1e}")
        yield f"| {path.stem} | {' | '.join(cells)} |"


def _per_second(call: Callable[[], object], threads: int, seconds: float) -> float:
    def repeat(_: int) -> int:
        calls = 0
        while not calls or time.perf_counter() < start + seconds:
            call()
            calls += 1
        return calls

    call()
    start = time.perf_counter()
    with ThreadPoolExecutor(threads) as pool:
        return sum(pool.map(repeat, range(threads))) / (time.perf_counter() - start)


def speed(card: cuda.Card, folder: Path, failures: list[str]) -> Iterator[str]:
    case, random = Case.load(case_file(folder, BENCHMARK)), np.random.default_rng(0)
    network, on_card = case.network, not stand_in_card.is_installed()
    seconds = 0.5 if on_card else 0
    query = network.units[0].query_columns
    # Building the engine with a table also proves the tables on the card.
    tables = CardTables(
        {"item": random.random((1000, 16), np.float32)},
        [Place("item", "item", None, 0), Place("seen", "item", 0, 0)],
        card,
    )
    engines = {precision: GpuEngine(network, card, "fused", precision, tables) for precision in TOLERANCES}
    stock = cuda.open_provider_session(case.stock_graph, {"device_id": str(card.index), "use_tf32": "0"})
    threads = LANES if on_card else 1
    yield "\n## Speed of the engine\n"
    yield f"From rows on the host to scores on the host, on {threads} threads. Ours takes {_BATCH} requests a call;"
    yield "the stock export takes one, since its history has no batch axis. Medians of three rounds.\n"
    yield "| Workload | Engine | Candidates per second | Against stock fp32 | One request alone |\n|" + " --- |" * 5
    for workload, (count, length) in (_SHAPES if on_card else {"tiny": (3, 4)}).items():
        shapes = (count, network.input_width), (length, len(query) + ENTRY_EXTRAS)
        inputs, entries = (random.normal(0, 0.3, shape).astype(np.float32) for shape in shapes)
        entries[:, COUNT] = 1
        job = Job(inputs, (entries,))
        parts = {
            "user": inputs[:, : query[0]],
            "query": inputs[:, query],
            "price": inputs[:, [query[-1] + 1]],
            "keys": entries[:, :-ENTRY_EXTRAS],
        }
        feed = {name: np.ascontiguousarray(each) for name, each in parts.items()}

        def run(name: str, requests: int, job: Job = job, feed: dict[str, Floats] = feed) -> Floats:
            return stock.run(None, feed)[0] if name == "stock" else engines[name].run([job] * requests)  # type: ignore[index]

        if not (difference := np.abs(run("stock", 1) - run("fp32", 1)).max()) <= TOLERANCES["fp32"]:
            failures.append(f"{workload}: the stock export's scores differ by {difference:.1e}")
        rates: dict[str, list[tuple[float, float]]] = {name: [] for name in ("stock", *engines)}
        for _ in range(3):
            for name, rounds in rates.items():
                batch = 1 if name == "stock" else _BATCH if on_card else 2
                together = _per_second(partial(run, name, batch), threads, seconds) * batch * count
                rounds.append((together, 1000 / _per_second(partial(run, name, 1), 1, seconds)))
        medians = {
            name: [statistics.median(each) for each in zip(*rounds, strict=True)] for name, rounds in rates.items()
        }
        for name, (rate, alone) in medians.items():
            yield f"| {workload} | {name} | {rate:,.0f} | {rate / medians['stock'][0]:.1f}x | {alone:.2f} ms |"
        if on_card and runs_triton(card) and medians["fp32"][0] < _TARGET_RATIO * medians["stock"][0]:
            failures.append(f"{workload}: fp32 is short of its target of {_TARGET_RATIO}x the stock export")
        if workload == "large" and card.capability == _H100 and medians["fp32"][1] >= _TARGET_MS:
            failures.append(f"large: one request alone misses the target of {_TARGET_MS} ms, which is for an H100")


def commands(card: cuda.Card, pattern: str, failures: list[str]) -> Iterator[str]:
    yield "\n## The commands\n"
    from loadtest.gpu.commands import live_updates, own_models, reference_cases  # These need the `dev` extra.

    with tempfile.TemporaryDirectory() as name:
        for steps in (partial(reference_cases, pattern=pattern), own_models, live_updates):
            yield from _surviving(steps(card.index, scratch=Path(name)), failures)


def _surviving(section: Iterable[str], failures: list[str]) -> Iterator[str]:
    """Time on a card is scarce, so one section's error doesn't cost the others."""
    try:
        yield from section
    except Exception:
        failures.append(traceback.format_exc())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--card", type=int, default=0)
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("--parts", nargs="+", choices=_PARTS, help="by default all, but a rehearsal leaves out parity")
    parser.add_argument("--cases", default="*", help="a pattern of the cases' names")
    parser.add_argument("--report", type=Path, default=FOLDER / "report.md")
    parser.add_argument("--folder", type=Path, default=FOLDER, help="of the prepared cases")
    arguments = parser.parse_args()
    if arguments.rehearse and not stand_in_card.is_installed():
        os.execve(sys.executable, sys.orig_argv, stand_in_card.environment())
    if not cuda.torch_has_a_card():
        sys.exit(f"torch {torch.__version__} finds no GPU. To go without one: make gpu-check ARGS=--rehearse")
    card, parts = cuda.Card(arguments.card), arguments.parts or _PARTS[arguments.rehearse :]
    versions = f"torch {torch.__version__}, Triton {triton.__version__}, ONNX Runtime {onnxruntime.__version__}"
    failures: list[str] = []
    sections = {
        "parity": parity(card, arguments.folder, arguments.cases, failures),
        "speed": speed(card, arguments.folder, failures),
        "commands": commands(card, arguments.cases, failures),
    }
    arguments.report.parent.mkdir(parents=True, exist_ok=True)
    with arguments.report.open("w") as report:
        for section in ([f"# GPU check on {card.name}\n\n{versions}\n"], *map(sections.__getitem__, parts)):
            for line in _surviving(section, failures):
                for file in (sys.stdout, report):
                    print(line, file=file, flush=True)
        print("\n## Failures\n", *(failures or ["None."]), sep="\n", file=report)
    sys.exit("\n".join(failures) or None)


if __name__ == "__main__":
    main()
