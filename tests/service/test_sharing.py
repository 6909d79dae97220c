"""What workers share: copies of tables, metrics, and their folder. And what a full disk does to those and to logs."""

import asyncio
import gc
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
import weakref
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

from dinserve.bundle import copies
from dinserve.bundle.copies import Copies
from dinserve.cli.demo import DEMO_BUNDLE, DEMO_REQUEST
from dinserve.errors import BundleError
from dinserve.runtime.versions import Versions
from dinserve.settings import Settings
from dinserve.sharing import files
from dinserve.sharing.folder import server_folder
from dinserve.sharing.ledger import Ledger
from dinserve.sharing.room import free_disk, free_memory
from dinserve.telemetry.metrics import Metrics
from dinserve.telemetry.metrics_exchange import Exchange
from dinserve.telemetry.request_log import RequestLog, read_request_log
from tests.servers import DINSERVE, running, wait_for
from tests.service.relabelled import DEMO, relabelled

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="they read /proc")
TABLE = "table/item_id"


def links(folder):
    return list(folder.glob("files/*"))


def is_on_a_disk(folder):
    with tempfile.TemporaryFile(dir=folder) as file:
        return free_disk(file, folder) > 0


@pytest.mark.parametrize("place", ["memory", "disk", "named"])
def test_holders_share_one_copy_which_goes_with_the_last(place, tmp_path, monkeypatch):
    if place != "memory" and not is_on_a_disk(tmp_path):
        pytest.skip("the temporary folder is in memory")
    if place == "disk":
        monkeypatch.setattr(files, "free_memory", lambda: 0)
    if place == "named":  # As on macOS
        monkeypatch.setattr(files, "_can_open_descriptors", lambda: False)
    path, holders = shutil.copytree(DEMO_BUNDLE, tmp_path / "bundle"), [Copies(tmp_path) for _ in range(3)]
    tables = [each.open(path).table("item_id") for each in holders[:2]]
    del tables[0]  # Its maker lets go first.
    assert not holders[0].free_unused()
    tables.append(holders[2].open(path).table("item_id"))
    assert len({each.stat().st_ino for each in links(tmp_path)}) == 1
    assert ["memfd:" in os.path.realpath(each) for each in links(tmp_path)] == [place == "memory"] * 2

    (path / DEMO.file(TABLE).name).write_bytes(b"")
    assert all(np.array_equal(each, DEMO.table("item_id")) and not each.flags.writeable for each in tables)
    assert all(each.free_unused() for each in holders[1:])
    tables.clear()
    assert not any(each.free_unused() for each in holders)
    assert not links(tmp_path)


def test_a_damaged_file_is_refused_whether_or_not_there_is_a_sound_copy(tmp_path):
    damaged, holder = shutil.copytree(DEMO_BUNDLE, tmp_path / "damaged"), Copies(tmp_path)
    (damaged / DEMO.file(TABLE).name).write_bytes(DEMO.read(TABLE)[::-1])
    with pytest.raises(BundleError, match="checksum differs"):
        holder.open(damaged).contents(TABLE)
    assert not links(tmp_path)
    sound = holder.open(DEMO_BUNDLE).contents(TABLE)
    for each in (holder, Copies(tmp_path)):
        with pytest.raises(BundleError, match="checksum differs"):
            each.open(damaged).contents(TABLE)
    assert sound == DEMO.read(TABLE)


def test_a_table_with_no_room_is_refused_with_the_remedy(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "free_disk", lambda *_: 1000)
    for module in (files, copies):
        monkeypatch.setattr(module, "free_memory", lambda: 1000)
    with pytest.raises(
        BundleError, match=r"can't copy .*table-.* in memory, too little is free; in /.*\. Give the server more memory"
    ):
        Copies(tmp_path).open(DEMO_BUNDLE).table("item_id")


def test_a_tmpfs_is_no_disk():
    assert not is_on_a_disk(Path("/dev/shm"))


@pytest.mark.parametrize(
    ("membership", "limits", "free"),
    [
        ("0::/pod/box", {"pod/memory.max": "1000", "pod/box/memory.max": "max"}, 430),
        ("4:memory:/host/box", {"memory/memory.limit_in_bytes": "1000"}, 430),
        ("0::/", {"memory.max": "max"}, 2048),
    ],
)
def test_a_containers_memory_limit_counts(tmp_path, membership, limits, free):
    texts = {"self/cgroup": membership, "meminfo": "MemTotal: 9 kB\nMemAvailable: 2 kB"} | limits
    for folder in (Path(each).parent for each in limits):
        texts |= {folder / name: "600" for name in ("memory.current", "memory.usage_in_bytes")}
        texts[folder / "memory.stat"] = "active_file 10\ninactive_file 20\ntotal_active_file 10\ntotal_inactive_file 20"
    for name, text in texts.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert free_memory(tmp_path, tmp_path) == free


def test_the_folder_of_a_killed_server_is_cleared_away_and_no_other(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    killed = "import os\nfrom dinserve.sharing.folder import *\nwith server_folder(): os.kill(os.getpid(), 9)"
    subprocess.run([sys.executable, "-c", killed], env=os.environ | {"TMPDIR": str(tmp_path)})
    (left,) = tmp_path.iterdir()
    assert not any(each.exists() for each in links(left))
    with server_folder() as first, server_folder() as second:
        assert set(tmp_path.iterdir()) == {first, second}
    assert not list(tmp_path.iterdir())


def test_a_model_that_never_stops_holds_up_no_swap_and_one_in_a_frozen_cycle_is_freed(tmp_path):
    async def until(condition):
        async with asyncio.timeout(60):
            while not condition():
                await asyncio.sleep(0.02)

    async def main():
        relabelled((folder := tmp_path / "models") / "v1", 1)
        versions = Versions(Settings(bundle=folder, device="cpu"), Metrics(), tmp_path)
        await versions.start()
        versions.loaded[0].model.itself = versions.loaded[0].model
        first, watching = weakref.ref(versions.loaded[0].model), asyncio.create_task(versions.watch())
        gc.freeze()
        relabelled(folder / "v2", 2)
        await until(lambda: first() is None)

        stopping, may_stop = asyncio.Event(), asyncio.Event()
        versions.loaded[0].model.source.stop = lambda: stopping.set() or may_stop.wait()
        relabelled(folder / "v3", 3)
        await stopping.wait()
        relabelled(folder / "v4", 4)
        await until(lambda: versions.loaded[0].name == "v4")
        assert versions._retirement._stopping
        may_stop.set(), watching.cancel()
        await versions.stop()

    try:
        asyncio.run(main())
    finally:
        gc.unfreeze()


def test_counts_never_fall_and_only_the_last_retired_versions_keep_their_series(tmp_path):
    workers = [Exchange(tmp_path), Exchange(tmp_path)]

    def scrape(*loaded):
        asked_at = time.monotonic()
        for worker, version in zip(workers, loaded, strict=True):
            worker.report({("requests", "ok"): 1, ("ids", version, "item"): 1, ("workers",): 1})
        lines = asyncio.run(workers[0].scrape(asked_at)).decode().splitlines()
        return {name: float(value) for name, value in (line.split() for line in lines if line[0] != "#")}

    for number in range(20):
        found = scrape("slow", str(number))
    ids = {name.split('"')[3]: value for name, value in found.items() if "ids" in name}
    assert ids == {"slow": 20, "19": 1, "18": 1, "17": 1, "16": 1}
    with Ledger(tmp_path).held():  # Neither waits, and nothing is lost.
        workers[0].report({("requests", "ok"): 100})
    shutil.rmtree(tmp_path / "files")  # As a cleaner of temporary files would
    found = scrape("slow", "19")
    assert (found['dinserve_requests_total{code="ok"}'], found["dinserve_workers"]) == (142, 2)
    assert Ledger(tmp_path).read()


def test_a_full_disk_leaves_the_metrics_right_and_the_request_log_whole(tmp_path):
    """A real one, which holds the temporary folder and the log, and which only the server's namespace has."""
    (disk := tmp_path / "disk").mkdir()
    mounted = ["unshare", "-Urm", "sh", "-c", 'mount -t tmpfs -o size=256k small "$0" && TMPDIR="$0" exec "$@"', disk]
    if not shutil.which("unshare") or subprocess.run([*mounted, "true"], capture_output=True).returncode:
        pytest.skip("needs user namespaces")
    relabelled(tmp_path / "models" / "v1", 1)
    options = ["--workers", 2, "--request-log", disk / "log", "--request-log-rate", 1]
    with running([*mounted, *DINSERVE, "serve", tmp_path / "models", *options]) as server:
        wait_for(lambda: server.log.count("startup complete") == 2)
        disk = Path(f"/proc/{server.process.pid}/root{disk}")

        def send(count):
            for _ in range(count):
                server.client.post("/predict", json=DEMO_REQUEST, headers={"Connection": "close"}).raise_for_status()

        send(1)
        wait_for(lambda: list(read_request_log(disk / "log")))
        with pytest.raises(OSError, match="No space"):
            (disk / "filler").write_bytes(bytes(2**20))
        send(60)
        wait_for(lambda: "Can't write the request log: [Errno 28]" in server.log)
        relabelled(tmp_path / "models" / "v2", 2)
        wait_for(lambda: server.log.count("Serving v2,") == 2)
        metrics = server.client.get("/metrics").text
        assert 'dinserve_requests_total{code="ok"} 61.0' in metrics
        assert "dinserve_workers 2.0" in metrics
        assert [each.read_bytes()[-2:] for each in (disk / "log").iterdir()] == [b"}\n"]
        assert server.log.count('"ERROR"') <= 2

        (disk / "filler").unlink()
        before = len(list(read_request_log(disk / "log")))
        send(10)
        wait_for(lambda: len(list(read_request_log(disk / "log"))) >= before + 10)


def test_a_limit_on_the_size_of_files_stops_neither_a_swap_nor_the_metrics(serve, tmp_path):
    relabelled(tmp_path / "models" / "v1", 1)
    server = serve(tmp_path / "models", "--request-log", tmp_path / "log", "--request-log-rate", 1)
    psutil.Process(server.process.pid).rlimit(resource.RLIMIT_FSIZE, (0, 0))
    second = relabelled(tmp_path / "models" / "v2", 2).manifest.model_version
    wait_for(lambda: server.client.get("/readyz").json()["model_version"] == second)
    assert all(server.client.post("/predict", json=DEMO_REQUEST).is_success for _ in range(20))
    assert 'dinserve_requests_total{code="ok"} 20.0' in server.client.get("/metrics").text
    wait_for(lambda: not list((tmp_path / "log").iterdir()))


def test_the_request_log_clears_away_empty_files_and_survives_its_folder(tmp_path):
    log = RequestLog(folder := tmp_path / "log", 1, 2**20, 1)
    (empty := folder / "requests-1-1.jsonl").touch()
    os.utime(empty, (0, 0))
    notes = SimpleNamespace(user_key=None, is_of_erased=False, recalled=None, last_update=None)
    for name in (b"first", b"second"):
        log.offer(name, b"{}", {"scores": np.zeros(1, np.float32)}, notes)
        wait_for(lambda: folder.exists() and list(read_request_log(folder)))
        assert not empty.exists()
        shutil.rmtree(folder)
    log.close()


def test_a_request_log_is_read_while_its_old_files_are_deleted(tmp_path):
    for number in range(3):
        (tmp_path / f"requests-{number}-1.jsonl").write_text(f'{{"request": {number}}}\n')
    records = read_request_log(tmp_path)
    assert next(records) == {"request": 0}
    (tmp_path / "requests-1-1.jsonl").unlink()
    assert list(records) == [{"request": 2}]
