import asyncio
import json
import os
import threading
import time
from functools import partial
from itertools import count

import numpy as np
import pytest

from dinserve.bundle.job import Job
from dinserve.engines.cost import Cost, blank_job
from dinserve.engines.cpu.engine import CpuEngine
from dinserve.errors import DeadlinePassed, Overloaded
from dinserve.json_lines import reply_to_json
from dinserve.runtime.batching import Batcher
from dinserve.runtime.batching.execution import WORTH_A_THREAD
from dinserve.runtime.batching.queue import BATCH_SECONDS, SLICE_STEP
from dinserve.runtime.thread_share import BorrowingShare, ThreadShare, share_of_cores
from dinserve.runtime.waiting_client import Caller
from dinserve.scoring.model import Model, without_waiting
from dinserve.scoring.sampling import RequestSampler
from dinserve.telemetry.metrics import Metrics
from tests.models import SHOP, explanation, jobs_of


class RecordingEngine(CpuEngine):
    """Its cost is given, so that jobs are cut alike on every machine."""

    def __init__(self, bundle):
        super().__init__(bundle.network())
        self.calls, self.ran_on = [], set()
        self.cost = Cost(2e-5, 0, 4e-7, (5e-8, *[0] * (len(self.network.max_lengths) - 1)))

    def run(self, jobs):
        self.calls.append(jobs)
        self.ran_on.add(threading.current_thread())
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


def with_batcher(scenario, threads=1, max_queue_seconds=60):
    async def main():
        batcher = Batcher(ThreadShare(threads), max_queue_seconds, Metrics())
        try:
            return await scenario(batcher)
        finally:
            batcher.close()

    return asyncio.run(main())


def within(seconds):
    return Caller(time.monotonic() + seconds)


def run(engine, scenario, threads=1, max_queue_seconds=60):
    async def score(batcher, job, seconds=600):
        return np.concatenate(await batcher.run(engine.scoring(), [job], within(seconds)))

    return with_batcher(lambda batcher: scenario(partial(score, batcher)), threads, max_queue_seconds)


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
    assert engine.ran_on == {threading.current_thread()}


@pytest.mark.parametrize("threads", [1, 2])
def test_a_big_request_is_cut_by_work_and_lets_a_small_one_pass(model, engine, threads, monkeypatch):
    big, small, turns, all_running = job_of(model, 2000, 500), job_of(model, 5, 5), count(), threading.Barrier(threads)

    def meet_then_score(jobs, logits=engine.logits):
        if next(turns) < threads:  # So that no thread can run ahead while the system keeps another waiting
            all_running.wait(60)
        return logits(jobs)

    monkeypatch.setattr(engine, "logits", meet_then_score)
    scores, _ = run(engine, lambda score: asyncio.gather(score(big), score(small)), threads)
    assert len(engine.calls) > 4
    assert any(job is small for call in engine.calls[: threads + 1] for job in call)
    np.testing.assert_array_equal(scores, model.engine.run([big]))
    overshoot = SLICE_STEP * engine.cost.of(big) / len(big.inputs)
    for call in engine.calls:
        assert sum(map(engine.cost.of, call)) <= BATCH_SECONDS + overshoot
    assert len(engine.ran_on - {threading.current_thread()}) == (threads if threads > 1 else 0)


@pytest.mark.parametrize("candidates", [300, 1000, 2500])
def test_a_lone_big_request_is_divided_evenly_among_the_threads(model, engine, candidates):
    job = job_of(model, candidates, 500)
    assert engine.cost.of(job) > WORTH_A_THREAD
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


def test_a_small_request_waits_for_one_slice_however_many_big_ones_there_are(model, engine):
    big, small = job_of(model, 1000, 500), job_of(model, 5, 5)

    async def scenario(score):
        others = asyncio.gather(*(score(big) for _ in range(16)))
        while len(engine.calls) < 3:
            await asyncio.sleep(0)
        before = len(engine.calls)
        await score(small)
        await others
        return before

    before = run(engine, scenario, max_queue_seconds=1)
    assert any(job is small for call in engine.calls[before : before + 2] for job in call)


def test_a_stream_of_small_requests_does_not_starve_a_big_one(model, engine):
    big, small = job_of(model, 1000, 500), job_of(model, 200, 70)
    run(engine, lambda score: asyncio.gather(*(score(small) for _ in range(100)), score(big)))
    assert engine.calls[-1][-1] is small


@pytest.mark.parametrize(("candidates", "history"), [(200, 70), (1000, 500)])
@pytest.mark.parametrize(("limit", "seconds", "cause"), [(0.02, 600, "queue limit"), (60, 0.5, "too little time")])
def test_what_would_wait_too_long_is_refused(model, engine, candidates, history, limit, seconds, cause):
    job = job_of(model, candidates, history)

    async def scenario(score):
        tasks = [asyncio.ensure_future(score(job, seconds if number == 299 else 600)) for number in range(300)]
        with pytest.raises(Overloaded, match=cause):
            await tasks.pop()
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        return await score(job)

    np.testing.assert_array_equal(run(engine, scenario, max_queue_seconds=limit), model.engine.run([job]))


def test_an_explanation_is_cut_into_slices_that_give_the_same_reply(model):
    request = model.parse(json.dumps(RequestSampler(SHOP).request(300, 500)).encode())
    assembled, _ = without_waiting(model.prepare(request))
    step = model.explainer.step(request)._replace(seconds_of=lambda job: 5 * BATCH_SECONDS)
    results = with_batcher(lambda batcher: batcher.run(step, assembled.jobs, within(600)))
    assert len(results) == 5
    sliced = json.loads(reply_to_json(model.explainer.joined(assembled, results)))
    for name, unit in explanation(model, request, assembled).items():
        np.testing.assert_array_equal(np.float32(sliced[name]["weights"]), unit["weights"])


def test_a_long_step_that_cannot_be_cut_leaves_the_loop(model, engine):
    job, step = job_of(model, 300, 200), engine.scoring()._replace(seconds_of=lambda job: 1, is_divisible=False)
    with_batcher(lambda batcher: batcher.run(step, [job], within(600)))
    assert [len(each.inputs) for call in engine.calls for each in call] == [300]
    assert threading.current_thread() not in engine.ran_on


@pytest.mark.parametrize(
    "true", [Cost(2e-5, 5e-6, 4e-7, (5e-8,)), Cost(5e-4, 1e-5, 2e-8, (2e-10,))], ids=["cpu", "gpu"]
)
def test_measuring_tells_a_calls_fixed_cost_from_that_of_its_pairs(model, true):
    network, now = model.engine.network._replace(entry_widths=[4], max_lengths=[1000]), [0.0]

    def take_time(jobs):
        now[0] += true.per_call + sum(map(true.of, jobs))

    found = Cost.measured(take_time, network, lambda: now[0])
    for candidates, length in [(1, 0), (200, 50), (10_000, 1000)]:
        job = blank_job(network, candidates, [length])
        assert found.per_call + found.of(job) == pytest.approx(true.per_call + true.of(job), rel=0.3)


def test_an_engine_measures_itself(model):
    small, large = (model.engine.cost.of(job_of(model, *shape)) for shape in [(100, 1), (100, 500)])
    assert 0 < small < large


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


def test_a_request_of_many_small_jobs_takes_turns_and_keeps_their_order(model, engine):
    jobs = [job_of(model, 1 + number % 30, 500) for number in range(60)]

    async def scenario(batcher):
        task, seen = asyncio.ensure_future(batcher.run(engine.scoring(), jobs, within(600))), set()
        while not task.done():
            await asyncio.sleep(0)
            seen.add(len(engine.calls))
        return task.result(), seen

    scores, seen = with_batcher(scenario)
    assert 3 < len(engine.calls) < 20
    assert seen >= set(range(1, len(engine.calls) + 1))
    np.testing.assert_array_equal(np.concatenate(scores), model.engine.run(jobs))
