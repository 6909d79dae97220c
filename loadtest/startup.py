"""Start-up time, the first request's time and the tables' memory, on the benchmark's model.

python -m loadtest.startup
"""

import statistics
import time

import psutil

from dinserve.bundle.reader import Bundle
from loadtest.benchmarks.model import BUNDLE, FOLDER, build
from loadtest.traffic.workloads import WORKLOADS, request_bodies
from tests.servers import DINSERVE, Server, mapped_copies, running, wait_for

_RESTARTS = 7


def _milliseconds(server: Server, body: bytes) -> float:
    time.sleep(0.05)  # Every request meets an idle server, as the first one does.
    start = time.perf_counter()
    server.client.post("/predict", content=body).raise_for_status()
    return (time.perf_counter() - start) * 1000


def main() -> None:
    build(FOLDER)
    bundle = Bundle.open(FOLDER / BUNDLE)
    command = [*DINSERVE, "serve", bundle.path]
    # Different ids in requests of one size, so that later ones don't find their rows in the processor's cache.
    bodies = [request_bodies(bundle.manifest.features, WORKLOADS["standard"], 1, seed)[0] for seed in range(11)]
    ready, first, later = [], [], []
    for _ in range(_RESTARTS):
        with running(command) as server:
            ready.append(server.seconds_to_ready)
            times = [_milliseconds(server, body) for body in bodies]
            first.append(times[0])
            later += times[1:]
    print(f"Ready after {statistics.median(ready):.2f} s (at most {max(ready):.2f} s in {_RESTARTS} restarts)")
    print(f"First request {statistics.median(first):.2f} ms, the next ten {statistics.median(later):.2f} ms (medians)")

    start = time.monotonic()
    with running([*command, "--workers", "4"]) as server:
        wait_for(lambda: server.log.count("startup complete") == 4)
        print(f"Four workers all ready after {time.monotonic() - start:.2f} s")
        workers = psutil.Process(server.process.pid).children()
        files = {file.checksum: file.size for role, file in bundle.manifest.files.items() if role.startswith("table/")}
        tables = [each for checksum in files for each in mapped_copies(server)[checksum]]
        size = sum(files.values())
        print(f"Together they hold {sum(each.pss for each in tables) / 1e6:.1f} MB for {size / 1e6:.1f} MB of tables")
        print(f"Each has {max(each.memory_full_info().uss for each in workers) / 1e6:.0f} MB of its own")


if __name__ == "__main__":
    main()
