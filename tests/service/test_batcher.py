import asyncio
import json
import math
import os
import threading
import time
from itertools import count

import numpy as np
import pytest

from dinserve.bundle.job import Job
from dinserve.engines.cpu.engine import CpuEngine
from dinserve.errors import DeadlinePassed
from dinserve.runtime import batcher as batching
from dinserve.runtime.batcher import BATCH_SECONDS, SLICE_STEP, Batcher
from dinserve.runtime.service import Service
from dinserve.runtime.thread_share import BorrowingShare, ThreadShare, share_of_cores
from dinserve.runtime.waiting_client import Caller
from dinserve.scoring.assembly import Assembled
from dinserve.scoring.model import Model
from dinserve.scoring.sampling import RequestSampler
from dinserve.settings import Settings
from dinserve.telemetry.metrics import Metrics
from tests.models import SHOP, jobs_of, shop_request


class RecordingEngine(CpuEngine):
    def __init__(self, bundle):
        super().__init__(bundle.network())
        self.calls, self.threads = [], set()

    def run(self, jobs):
        self.calls.append(jobs)
        self.threads.add(threading.current_thread())
        return super().run(jobs)


@pytest.fixture(scope="module")
def model(shop):
    return Model(shop.bundle)


@pytest.fixture
def engine(shop):
    return RecordingEngine(shop.bundle)


def job_of(model, candidates, history):
    request = RequestSampler(SHOP, candidates).request(candidates, history)
    (job,) = jobs_of(model, json.dumps(request).encode())
    return job


def run(engine, scenario, threads=1):
    async def main():
        batcher = Batcher(ThreadShare(threads), 60, Metrics())
        try:
            return await scenario(
                lambda job, seconds=60: batcher.score(engine, job, Caller(time.monotonic() + seconds))
            )
        finally:
            batcher.close()

    return asyncio.run(main())


def test_concurrent_requests_share_one_call(model, engine):
    jobs = [job_of(model, candidates, history) for candidates, history in [(1, 0), (7, 3), (30, 20), (2, 100)]]
    results = run(engine, lambda score: asyncio.gather(*map(score, jobs)))
    assert [len(call) for call in engine.calls] == [4]
    for job, scores in zip(jobs, results, strict=True):
        np.testing.assert_array_equal(scores, model.engine.run([job]))


def test_a_lone_request_waits_for_no_timer_and_no_thread(model, engine):
    async def scenario(score):
        task = asyncio.ensure_future(score(job_of(model, 20, 20)))
        for _ in range(4):
            await asyncio.sleep(0)
        return task.done()

    assert run(engine, scenario)
    assert engine.threads == {threading.current_thread()}


@pytest.mark.parametrize("threads", [1, 2])
def test_a_big_request_is_cut_by_work_and_lets_a_small_one_pass(model, engine, threads, monkeypatch):
    big, small, turns, all_running = job_of(model, 2000, 500), job_of(model, 5, 5), count(), threading.Barrier(threads)

    def meet_then_score(jobs, logits=engine.logits):
        if next(turns) < threads:  # So that no thread can run ahead while the system keeps another waiting
            all_running.wait(60)
        return logits(jobs)

    monkeypatch.setattr(engine, "logits", meet_then_score)
    monkeypatch.setattr(batching, "_LONGEST_ON_THE_LOOP", math.inf)  # Batches that turn out slow would leave the loop.
    scores, _ = run(engine, lambda score: asyncio.gather(score(big), score(small)), threads)
    assert len(engine.calls) > 4
    assert any(job is small for call in engine.calls[:2] for job in call)
    np.testing.assert_array_equal(scores, model.engine.run([big]))
    overshoot = SLICE_STEP * engine.seconds_per_candidate(big)
    for call in engine.calls:
        assert sum(len(job.inputs) * engine.seconds_per_candidate(job) for job in call) <= BATCH_SECONDS + overshoot
    assert len(engine.threads - {threading.current_thread()}) == (threads if threads > 1 else 0)


@pytest.mark.parametrize("candidates", [300, 1000, 2500])
def test_a_lone_big_request_is_divided_evenly_among_the_threads(model, engine, candidates):
    job = job_of(model, candidates, 500)
    assert candidates * engine.seconds_per_candidate(job) > engine.spread_seconds
    np.testing.assert_array_equal(run(engine, lambda score: score(job), threads=2), model.engine.run([job]))
    *sizes, last = sorted((len(each.inputs) for call in engine.calls for each in call), reverse=True)
    assert len(sizes) % 2 == 1
    assert set(sizes) == {sizes[0]}
    assert sizes[0] - last <= SLICE_STEP * len(engine.calls)


def test_with_one_thread_the_loop_gets_a_turn_after_each_slice(model, engine):
    async def scenario(score):
        task, seen = asyncio.ensure_future(score(job_of(model, 3000, 500))), set()
        while not task.done():
            await asyncio.sleep(0)
            seen.add(len(engine.calls))
        return seen

    assert run(engine, scenario) >= set(range(1, len(engine.calls) + 1))
    assert len(engine.calls) > 3


@pytest.mark.parametrize(("is_new", "requests"), [(True, 1), (False, 40)])
def test_the_loop_is_kept_free_while_clients_may_be_connecting(model, engine, is_new, requests):
    job = job_of(model, 300, 200)

    async def scenario():
        batcher, caller = Batcher(ThreadShare(1), 60, Metrics()), Caller(time.monotonic() + 60, is_new=is_new)
        batcher.admit(caller)
        await asyncio.gather(*(batcher.score(engine, job, caller) for _ in range(requests)))
        batcher.close()

    asyncio.run(scenario())
    assert engine.threads - {threading.current_thread()}


def test_a_worker_has_the_cores_of_idle_ones(tmp_path, monkeypatch):
    shares = []
    for pid in (11, 12, 13):
        monkeypatch.setattr(os, "getpid", lambda pid=pid: pid)
        shares.append(BorrowingShare(6, tmp_path))
    first, second, third = shares
    assert first.allowed() == 6
    second.note_busy(time.monotonic() + 60)
    assert first.allowed() == 3
    third.note_busy(time.monotonic() + 60)
    assert first.allowed() == 2
    second.note_busy(time.monotonic() - 1)
    assert first.allowed() == 3


def test_the_shared_file_has_its_blocks_before_it_is_mapped(tmp_path):
    BorrowingShare(6, tmp_path)
    assert (tmp_path / "busy").stat().st_blocks > 0


def test_a_worker_that_cannot_write_the_shared_file_keeps_to_its_own_cores(tmp_path):
    assert share_of_cores(6, 3, tmp_path).allowed() == 6
    assert share_of_cores(6, 3, tmp_path / "gone" / "too").allowed() == 2


def test_a_worker_counts_itself_when_its_slot_is_overwritten(tmp_path, monkeypatch):
    share = BorrowingShare(6, tmp_path)
    monkeypatch.setattr(share, "note_busy", lambda now: None)
    assert share.allowed() == 6


def test_a_job_that_fits_a_batch_is_never_cut(model, engine):
    job = job_of(model, 200, 70)
    run(engine, lambda score: asyncio.gather(*(score(job) for _ in range(20))))
    assert len(engine.calls) > 2
    assert [len(each.inputs) for call in engine.calls for each in call] == [200] * 20


def test_a_job_that_breaks_the_engine_fails_alone(model, engine):
    good = job_of(model, 4, 4)
    broken = Job(np.zeros((2, SHOP.input_width + 1), np.float32), good.histories)
    results = run(engine, lambda score: asyncio.gather(*map(score, [good, broken, good]), return_exceptions=True))
    assert len(engine.calls[0]) == 3
    assert isinstance(results[1], Exception)
    np.testing.assert_array_equal(results[::2], [model.engine.run([good])] * 2)


@pytest.mark.parametrize("reason", ["deadline", "cancelled"])
def test_work_stops_for_a_request_that_has_ended(model, engine, reason):
    big = job_of(model, 10_000, 2000)

    async def scenario(score):
        with pytest.raises(DeadlinePassed if reason == "deadline" else TimeoutError):
            await (score(big, 0.02) if reason == "deadline" else asyncio.wait_for(score(big), 0.02))
        return await score(job_of(model, 3, 3))

    assert len(run(engine, scenario)) == 3
    assert sum(len(job.inputs) for call in engine.calls for job in call) < 5000


def test_the_loop_gets_turns_during_a_lone_request_of_many_small_jobs(shop, tmp_path, monkeypatch):
    async def main():
        service = Service(Settings(bundle=shop.bundle.path, device="cpu"), tmp_path)
        await service.start()
        prepare, run_jobs, turns, seen = service.model.prepare, service.model.engine.run, [], []

        async def a_job_for_each_candidate(request):
            assembled, notes = await prepare(request)
            ((inputs, histories),) = [(job.inputs, job.histories) for job in assembled.jobs]
            return Assembled([Job(row[None], histories) for row in inputs], np.arange(len(inputs))), notes

        def run_and_note(jobs):
            seen.append(len(turns))
            asyncio.get_running_loop().call_soon(turns.append, None)
            return run_jobs(jobs)

        monkeypatch.setattr(service.model, "prepare", a_job_for_each_candidate)
        monkeypatch.setattr(service.model.engine, "run", run_and_note)
        try:
            await service.score(
                service.model, service.model.parse(shop_request()), Caller(time.monotonic() + 60, is_alone=True), []
            )
        finally:
            await service.stop()
        return seen

    assert asyncio.run(main()) == [0, 1, 2]
