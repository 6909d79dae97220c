"""The part of the GPU check that runs what users run: `serve`, `train`, `publish`, `update` and a live export.

Each step yields lines of the report, and raises if the command fails or a score is wrong.
"""

import json
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch

from dinexport import export_model
from dinexport.export.checkpoint import export_checkpoint
from dinexport.export.checks import Expected, read_expected
from dinserve import cuda
from dinserve.bundle.reader import Bundle
from dinserve.cli.demo import DEMO_BUNDLE
from dinserve.engines.probes import TOLERANCE
from dinserve.runtime.version_folder import VersionFolder
from dinserve.scoring.model import Model
from loadtest.benchmarks.model import benchmark_din
from loadtest.gpu import stand_in_card
from loadtest.gpu.cases import reference_folders
from loadtest.gpu.hand_written import two_tasks
from loadtest.traffic.workloads import Workload, request_bodies
from tests.redis_servers import RedisServer
from tests.servers import DINSERVE, Server, running, wait_for

_ROOT = Path(__file__).parents[2]
_DEMO = _ROOT / "examples" / "demo"
_PATIENCE_SECONDS = 900  # A first compilation may take minutes.
_SHORT_WARM_UP = "--max-candidates", 40  # The largest request here. The interpreter takes seconds over a larger one.


def _require(condition: object, problem: str) -> None:
    if not condition:
        raise RuntimeError(problem)


def _dinserve(*arguments: object) -> None:
    ended = subprocess.run([*DINSERVE, *map(str, arguments)], capture_output=True, text=True)
    _require(not ended.returncode, f"dinserve {arguments[0]} failed:\n{ended.stderr}")


def _gauge(server: Server, series: str) -> float:
    lines = server.client.get("/metrics").text.splitlines()
    return next((float(line.split()[-1]) for line in lines if line.startswith(f"dinserve_{series} ")), 0)


def _wait_until_on_the_card(server: Server, bundle: Path) -> str:
    """Until every worker serves it. Returns how its attention runs."""
    version = Bundle.open(bundle).manifest.model_version

    def has_arrived() -> bool:
        _require(not _gauge(server, "refused_versions"), f"a version was refused:\n{server.log}")
        return _gauge(server, f'serving_workers{{version="{version}"}}') == server.log.count("Started server process")

    wait_for(has_arrived, _PATIENCE_SECONDS)
    model = server.client.get("/model").json()
    on_the_card = model["device"].startswith("cuda") and not _gauge(server, "gpu_fallback_workers")
    _require(on_the_card, f"the server isn't on the card:\n{server.log}")
    return ", ".join(sorted(set(model["attention"].values())))


def _swap_to(server: Server, bundle: Path) -> str:
    """By a pin, since the gate holds back a model with other features."""
    VersionFolder(bundle.parent).pin(bundle.name)
    return _wait_until_on_the_card(server, bundle)


def _replies(server: Server, bodies: Sequence[bytes]) -> list[dict[str, Any]]:
    def post(body: bytes) -> dict[str, Any]:
        reply = server.client.post("/predict", content=body, headers={"X-Deadline-Ms": "100000"})
        _require(reply.is_success, reply.text)
        return dict(reply.json())

    with ThreadPoolExecutor(4) as pool:
        return list(pool.map(post, bodies))


def _difference(server: Server, expected: Sequence[Expected]) -> str:
    """Frameworks saturate on an empty max-pooled list, where we depart from them and say so."""
    replies, differences = _replies(server, [each.body for each in expected]), []
    for reply, (label, _, scores) in zip(replies, expected, strict=True):
        if not any(reason.startswith("empty:") for reason in reply.get("degraded", ())):
            differences.append(np.abs(reply["scores"] - scores).max())
            _require(differences[-1] <= TOLERANCE, f"{label}: a score is off by {differences[-1]:.1e}")
    return f"{len(differences)} requests within {max(differences):.1e}"


def _scored_on_the_cpu(bundle: Path, bodies: Sequence[bytes], *options: object) -> list[Expected]:
    with running([*DINSERVE, "serve", bundle, "--device", "cpu", "--workers", 1, *options]) as server:
        return [
            Expected(f"request {index}", body, np.array(reply["scores"]))
            for index, (body, reply) in enumerate(zip(bodies, _replies(server, bodies), strict=True))
        ]


def reference_cases(index: int, pattern: str, scratch: Path) -> Iterator[str]:
    """One server with the default workers, to which each case comes as a new version."""
    configs = {name: each / "model.json" for name, each in reference_folders(pattern).items()}
    names = list(configs)

    def export(name: str) -> Path:
        config, out = configs[name], scratch / "versions" / str(names.index(name))
        checkpoint = config.with_name(json.loads(config.read_bytes())["checkpoints"][0])
        return export_checkpoint(checkpoint, config, out, unverified=True).path

    first = export(names[0])
    command = [*DINSERVE, "serve", first.parent, "--device", f"cuda:{index}", *_SHORT_WARM_UP]
    with running(command, seconds=_PATIENCE_SECONDS) as server:
        for name in names:
            attention = _swap_to(server, first if name == names[0] else export(name))
            expected = read_expected(configs[name].with_name("requests.jsonl"))
            yield f"- `serve --device cuda`, {name} ({attention}): {_difference(server, expected)}"
        yield f"- That was one server of {_gauge(server, 'workers'):.0f} workers, and {len(names) - 1} swaps."


def _train(out: Path, settings: str) -> str:
    """The demo's config with these `settings`."""
    config = out.with_suffix(".toml")
    config.write_text(f"extends = {json.dumps(str(_DEMO / 'din.toml'))}\n{settings}")
    _dinserve("train", config, "--data", _DEMO, "--out", out)
    report = json.loads((out / "report.json").read_bytes())
    _require(report["device"] == "cuda", "training didn't use the card")
    _require(report["test"]["auc"] > report["popularity"]["auc"], "the model has learnt less than item popularity")
    return f"- `train`, {report['model']} in {report['precision']}: test AUC {report['test']['auc']:.4f}"


def _live_export(index: int, out: Path) -> str:
    model = benchmark_din(items=1000, max_history=20).to(cuda.Card(index).device)
    torch.backends.cuda.matmul.allow_tf32 = True
    try:
        export_model(model, out)
        _require(torch.backends.cuda.matmul.allow_tf32, "the export left TF32 off")
    finally:
        torch.backends.cuda.matmul.allow_tf32 = False
    return f"- `export_model`, with the model on the card and TF32 on: {Bundle.open(out).manifest.verification}"


def _traffic(bundle: Path) -> list[bytes]:
    features, each = Bundle.open(bundle).manifest.features, 1 if stand_in_card.is_installed() else 4
    return [
        body for shape in [(1, 1), (7, 5), (20, 20)] for body in request_bodies(features, Workload(*shape), each, 0)
    ]


def _own_graph(index: int, server: Server, out: Path) -> str:
    """Exported from the card, as the running server's next version."""
    model, options = two_tasks()
    export_model(model.to(cuda.Card(index).device), out, **options, unverified=True)
    on_the_cpu, bodies = Model(Bundle.open(out)), _traffic(out)
    expected = [np.array([*on_the_cpu.predict(body)["outputs"].values()]) for body in bodies]
    attention = _swap_to(server, out)
    replies = zip(_replies(server, bodies), expected, strict=True)
    difference = max(np.abs([*reply["outputs"].values()] - outputs).max() for reply, outputs in replies)
    _require(difference <= TOLERANCE, f"an output of the model's own graph is off by {difference:.1e}")
    return f"- A model's own graph with two outputs ({attention}), against the CPU: within {difference:.1e}"


def own_models(index: int, scratch: Path) -> Iterator[str]:
    """Models that were trained or held on the card, on servers that find the card themselves."""
    din, gla, versions = scratch / "din", scratch / "gla", scratch / "own"
    rehearses = stand_in_card.is_installed()  # Many CPUs take minutes over an epoch of GLA in bfloat16.
    yield _train(din, "training.epochs = 1" * rehearses)
    with running([*DINSERVE, "serve", din / "bundle"], seconds=_PATIENCE_SECONDS) as server:
        _wait_until_on_the_card(server, din / "bundle")
        samples = read_expected(din / "test_sample.jsonl")[:: 100 if rehearses else 10]
        yield f"- `serve` with no flags, against the trainer's scores: {_difference(server, samples)}"
    brief = "model = 'gla'\ntraining.epochs = 1\nhistory = {max_length = 8, cross_max_length = 8}\n"
    yield _train(gla, brief + "training.precision = 'fp32'" * rehearses)
    shutil.copytree(gla / "bundle", versions / "1")
    with running([*DINSERVE, "serve", versions, *_SHORT_WARM_UP], seconds=_PATIENCE_SECONDS) as server:
        _wait_until_on_the_card(server, versions / "1")
        samples = read_expected(gla / "test_sample.jsonl")[:: 100 if rehearses else 10]
        yield f"- Served, against the trainer's scores: {_difference(server, samples)}"
        yield _live_export(index, versions / "2")
        expected = _scored_on_the_cpu(versions / "2", _traffic(versions / "2"))
        _swap_to(server, versions / "2")
        yield f"- Swapped in, against the CPU: {_difference(server, expected)}"
        yield _own_graph(index, server, versions / "3")


def live_updates(index: int, scratch: Path) -> Iterator[str]:
    """Tables on the card, and a catalogue and updates from Redis."""
    bundle, update = scratch / "models" / "demo", scratch / "update.jsonl"
    shutil.copytree(DEMO_BUNDLE, bundle)
    changes = {"items": {"90210": {"cate_id": 4, "price": 0.3}}, "rows": {"item_id": {"90210": [0.3] * 8, "34": None}}}
    update.write_text(json.dumps(changes))
    request = {"user": {"user_id": 52, "gender": 2}, "history": {"hist_item_id": [34, 64, 90210]}}
    bodies = [json.dumps(request | {"candidates": {"item_id": [90210, 34, 154]}}).encode(), *_traffic(bundle)]
    with RedisServer() as redis:
        options = "--redis-url", redis.url
        _dinserve("publish", bundle, *options)
        command = [*DINSERVE, "serve", bundle, "--device", f"cuda:{index}", *_SHORT_WARM_UP, *options]
        with running(command, seconds=_PATIENCE_SECONDS) as server:
            _wait_until_on_the_card(server, bundle)
            (before,) = _replies(server, bodies[:1])
            _dinserve("update", bundle, update, *options)
            expected = _scored_on_the_cpu(bundle, bodies, *options)
            _require(np.abs(expected[0].scores - before["scores"]).min() > TOLERANCE, "the update changed no score")
            yield f"- `serve --redis-url` after an `update`, against the CPU: {_difference(server, expected)}"
