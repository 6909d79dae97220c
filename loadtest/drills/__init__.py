"""What a server goes through in production, each as a drill that returns its figures, and what the drills share.

    python -m loadtest.drills NAME [--seconds N]

A drill is a public function that returns `Figures`, in any module of this folder. Its parameter `bundle` is given the
benchmark's model, and its other parameters are flags. Drills need Linux and two idle cores. The tests run short forms
on the demo model. They may use `benchmarks` and the layers below.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from dinserve.bundle.reader import Bundle
from dinserve.bundle.writer import BundleWriter
from loadtest.traffic.driver import Outcome
from loadtest.traffic.workloads import WORKLOADS, request_bodies
from tests.servers import DINSERVE, Server, running, wait_for

Figures = dict[str, Any]


def variant(bundle: Bundle, number: int, out: Path) -> Bundle:
    """Another version of the model, whose embeddings are scaled."""
    manifest = bundle.manifest
    with BundleWriter(out) as writer:
        for role in manifest.files:
            scaled = role.startswith(("table/", "special_rows/"))
            data = bundle.read(role)
            writer.add(role, np.frombuffer(data, np.float32) * np.float32(1 + number / 50) if scaled else data)
        writer.seal(manifest.features, f"variant {number}", None)
        return writer.commit()


def megabytes(server: Server) -> float:
    """Of all its processes, with shared pages counted once."""
    parent = psutil.Process(server.process.pid)
    return round(sum(int(each.memory_full_info().pss) for each in (parent, *parent.children())) / 1e6, 1)


def milliseconds(outcomes: Sequence[Outcome], percentile: float) -> float:
    return round(1000 * float(np.percentile([each.seconds for each in outcomes], percentile)), 1)


def workload_bodies(bundle: Bundle, workload: str, count: int) -> list[bytes]:
    return request_bodies(bundle.manifest.features, WORKLOADS[workload], count, seed=0)


def with_two_workers(stack: ExitStack, path: Path, *options: object) -> Server:
    server = stack.enter_context(running([*DINSERVE, "serve", path, "--workers", 2, *options]))
    wait_for(lambda: server.log.count("startup complete") == 2)
    return server
