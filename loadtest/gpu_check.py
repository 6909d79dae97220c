"""Parity and speed on a GPU, written as a report. It needs only numpy, torch, Triton and ONNX Runtime.

    python -m loadtest.gpu_check [--device cuda:0] [--report FILE]

With `--device cpu` and TRITON_INTERPRET=1, the same code runs on tiny shapes, and its times mean nothing.
"""

import argparse
import statistics
import sys
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import dinserve  # noqa: F401  Turns ONNX Runtime's telemetry off.

# isort: split
import numpy as np
import onnxruntime
import torch
import triton

from dinserve.arrays import Floats
from dinserve.engine import TOLERANCES, AttentionChoice, Precision
from dinserve.gpu.engine import LANES, GpuEngine
from dinserve.gpu.tables import CardTables, Place
from dinserve.job import COUNT, ENTRY_EXTRAS, Job
from dinserve.onnx_session import open_session
from dinserve.probes import probes_from_bytes
from loadtest.gpu_cases import OUTSIDE, SYNTHETIC, Case

_MODES: list[tuple[AttentionChoice, Precision]] = [
    ("fused", "fp32"),
    ("onnx", "fp32"),
    ("fused", "fp16"),
    ("fused", "bf16"),
]
_SHAPES = {"standard": (200, 50), "large": (1000, 200)}
_TARGET_RATIO, _TARGET_MS = 5, 2
_BATCH = 8  # Requests, as many as the HTTP benchmark keeps in flight


def _expected_auc(scores: Floats, probabilities: Floats) -> float:
    """If clicks came with these probabilities. Any change of order can only lower it."""
    pairs = np.outer(probabilities, 1 - probabilities.astype(np.float64))
    np.fill_diagonal(pairs, 0)
    return float((pairs * (np.sign(scores[:, None] - scores) + 1) / 2).sum() / pairs.sum())


def parity(device: torch.device, pattern: str, failures: list[str]) -> Iterator[str]:
    yield "## Largest difference from the framework's scores\n"
    yield "In brackets, the change in expected AUC if clicks followed the framework's scores.\n"
    yield f"| Case | {' | '.join(map(' '.join, _MODES))} |\n|{' --- |' * (len(_MODES) + 1)}"
    if not any(OUTSIDE.glob("*.npz")):
        yield "| kuairand_real | Not checked: it isn't part of the project, and hasn't been prepared |"
    for path in sorted([*SYNTHETIC.glob(f"{pattern}.npz"), *OUTSIDE.glob(f"{pattern}.npz")]):
        case, cells = Case.load(path), []
        jobs, expected = probes_from_bytes(case.probes)
        for attention, precision in _MODES:
            if device.type == "cpu" and case.stock_graph:  # Its probes would take the interpreter minutes.
                jobs, expected = jobs[:3], expected[: sum(len(job.inputs) for job in jobs[:3])]
            engine = GpuEngine(case.network, device, attention, precision)
            with ThreadPoolExecutor(LANES if device.type == "cuda" else 1) as pool:
                runs = [np.concatenate(list(pool.map(engine.run, [[job] for job in jobs]))), engine.run(jobs)]
            difference = np.abs(np.array(runs) - expected).max()
            cells.append(
                f"{difference:.1e} ({_expected_auc(runs[1], expected) - _expected_auc(expected, expected):.0e})"
            )
            if not difference <= TOLERANCES[precision]:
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


def speed(device: torch.device, seconds: float, failures: list[str]) -> Iterator[str]:
    case, random = Case.load(SYNTHETIC / "benchmark.npz"), np.random.default_rng(0)
    network, on_card = case.network, device.type == "cuda"
    query = network.units[0].query_columns
    # Building the engine with a table also proves the tables on the card.
    tables = CardTables(
        {"item": random.random((1000, 16), np.float32)},
        [Place("item", "item", None, 0), Place("seen", "item", 0, 0)],
        device,
    )
    engines = {precision: GpuEngine(network, device, "fused", precision, tables) for precision in TOLERANCES}
    stock = open_session(case.stock_graph, {"device_id": str(device.index), "use_tf32": "0"} if on_card else None)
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
        if on_card and medians["fp32"][0] < _TARGET_RATIO * medians["stock"][0]:
            failures.append(f"{workload}: fp32 is short of its target of {_TARGET_RATIO}x the stock export")
        if workload == "large" and medians["fp32"][1] >= _TARGET_MS:
            failures.append(f"large: one request alone misses the target of {_TARGET_MS} ms, which is for an H100")


def over_http(device: torch.device, failures: list[str]) -> Iterator[str]:
    yield "\n## Over HTTP\n"
    if device.type != "cuda" or not all(map(find_spec, ["fastapi", "numba", "httpx", "uvicorn"])):
        yield "Skipped: it needs a GPU and the server's libraries."
        return
    from loadtest.gpu_http import compare_devices

    yield from compare_devices(["cpu", str(device)], failures)


def _surviving(section: Iterable[str], failures: list[str]) -> Iterator[str]:
    """Time on a card is scarce, so one section's error doesn't cost the others."""
    try:
        yield from section
    except Exception:
        failures.append(traceback.format_exc())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda:0")
    parser.add_argument("--cases", default="*", help="a pattern of the cases' names")
    parser.add_argument("--report", type=Path, default=OUTSIDE / "report.md")
    arguments = parser.parse_args()
    device, name = arguments.device, "the CPU, under Triton's interpreter"
    if device.type == "cuda":
        if not torch.cuda.is_available():
            sys.exit(f"torch {torch.__version__} finds no GPU")
        device, name = torch.device("cuda", device.index or 0), torch.cuda.get_device_name(device)
        onnxruntime.preload_dlls()
    versions = f"torch {torch.__version__}, Triton {triton.__version__}, ONNX Runtime {onnxruntime.__version__}"
    failures: list[str] = []
    seconds = 0.5 if device.type == "cuda" else 0
    arguments.report.parent.mkdir(parents=True, exist_ok=True)
    with arguments.report.open("w") as report:
        title = [f"# GPU check on {name}\n\n{versions}\n"]
        for section in (
            title,
            parity(device, arguments.cases, failures),
            speed(device, seconds, failures),
            over_http(device, failures),
        ):
            for line in _surviving(section, failures):
                for file in (sys.stdout, report):
                    print(line, file=file, flush=True)
        print("\n## Failures\n", *(failures or ["None."]), sep="\n", file=report)
    sys.exit("\n".join(failures) or None)


if __name__ == "__main__":
    main()
