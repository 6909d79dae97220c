"""The GPU engine's own code, on CPU tensors, Triton's interpreter and ONNX Runtime's CPU provider."""

import asyncio
import gc
import json
import shutil
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import httpx
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from dinexport.export.folding import fold
from dinexport.training.schedule import Training
from dinexport.training.trainer import _card
from dinserve import cuda
from dinserve.api.app import App
from dinserve.bundle.job import Job
from dinserve.bundle.network import Network, Unit
from dinserve.bundle.reader import Bundle
from dinserve.cli import main
from dinserve.cli.demo import DEMO_BUNDLE, DEMO_REQUEST
from dinserve.engines.cpu.engine import CpuEngine
from dinserve.engines.cuda.attention import FusedAttention, OnnxAttention
from dinserve.engines.cuda.engine import GpuEngine
from dinserve.engines.cuda.lane import Lane
from dinserve.engines.cuda.serving import table_budget, tables_that_fit
from dinserve.engines.devices import open_engine
from dinserve.engines.engine import TOLERANCES, bounds_of
from dinserve.engines.probes import replay_probes
from dinserve.errors import BundleError, DeviceError, DinserveError, TrainingError, Unavailable
from dinserve.rows.remote.redis_source import RedisSource
from dinserve.runtime.loading import open_model
from dinserve.scoring.model import Model
from dinserve.scoring.sampling import RequestSampler
from dinserve.settings import Settings
from dinserve.updates import Updater
from loadtest.gpu.cases import Case
from tests.cases import CASES, DICE, case_lines, comparable_lines
from tests.model_export.graph.test_rewriting import ACTIVATIONS as SPELT_ACTIVATIONS
from tests.model_export.graph.test_rewriting import WEIGHTINGS, din
from tests.models import SHOP, assert_close, assert_weights_give_the_interest, attributes_of, by_ids, jobs_of, spelt_out
from tests.own_graphs import FEED, feed_request
from tests.service.remote.days import calibrated
from tests.service.test_kernel import ACTIVATIONS, random_job, run_kernel, units

CPU = torch.device("cpu")
PLENTY = 10**9
pytestmark = pytest.mark.usefixtures("hardware")


def card():
    return cuda.Card(0)


def on_card(bundle, **options):
    return open_engine(bundle, Settings(bundle=bundle.path, device="cuda", **options))


def shop_jobs(model, *shapes):
    sampler = RequestSampler(SHOP)
    return [job for shape in shapes for job in jobs_of(model, json.dumps(sampler.request(*shape)).encode())]


# The rehearsal's test serves more through the fused kernel, and its command serves all.
@pytest.mark.parametrize(
    ("case", "attention"),
    [*((each, "onnx") for each in CASES), (DICE, "fused"), ("deepctr/prelu_weights_only", "fused")],
)
def test_matches_the_cpu_engine_and_the_framework_on_every_reference_case(case_bundle, case, attention):
    bundle = Bundle.open(case_bundle(case))
    gpu, cpu = Model(bundle, on_card(bundle, attention=attention)), Model(bundle)
    assert gpu.engine.holds_rows_of
    lines = comparable_lines(case)[:12]  # Those with the edge cases. The interpreter is slow.
    bodies = [json.dumps(line["request"]).encode() for line in lines]
    assert_close(gpu.predict(bodies[9])["scores"], lines[9]["scores"])
    assert_weights_give_the_interest(bundle, gpu, lines[9]["request"])
    together = [model.engine.run([job for body in bodies for job in jobs_of(model, body)]) for model in (gpu, cpu)]
    assert_close(*together)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@settings(max_examples=3)
@given(data=st.data(), shapes=st.lists(st.tuples(st.integers(1, 4), st.integers(0, 70)), min_size=2, max_size=3))
def test_the_kernel_covers_what_the_cpu_kernel_covers(activation, data, shapes):
    unit, random = data.draw(units(activation).filter(lambda unit: len(unit.mlp.layers) > 1)), np.random.default_rng(0)
    pairs = [random_job(unit, *shape, random) for shape in [(2, 37), *shapes]]
    width, interest = unit.query_width + unit.key_width, slice(unit.query_width, unit.query_width + unit.key_width)
    described = Unit("", 0, list(range(unit.query_width)), interest, unit.softmax, b"", fold(unit))
    path = FusedAttention(Network(width, [unit.key_width], [], [described], b""), described, CPU, "fp32")
    jobs = [
        Job(np.hstack([query, np.full((len(query), unit.key_width), np.nan, "f")]), (keys,)) for query, keys in pairs
    ]
    lane, plan = Lane(card(), 2**20), [[each] for each in path.plan(bounds_of(jobs, 0))]
    inputs, entries, *plan = lane.upload([[job.inputs for job in jobs], [job.histories[0] for job in jobs], *plan])
    path.run(lane, inputs, entries, plan)
    expected = np.concatenate([each for each, _ in run_kernel(unit, pairs)])
    np.testing.assert_allclose(inputs[:, interest], expected, rtol=0, atol=1e-5 * max(1, np.nanmax(np.abs(expected))))


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_mixed_precision_differs_a_little(case_bundle, precision):
    bundle, line = Bundle.open(case_bundle(DICE)), case_lines(DICE)[5]
    scores = Model(bundle, on_card(bundle, precision=precision)).predict(json.dumps(line["request"]).encode())["scores"]
    assert TOLERANCES["fp32"] < np.abs(scores - line["scores"]).max() < TOLERANCES[precision]
    assert on_card(bundle, precision=precision, attention="onnx").precision == "fp32"


@pytest.mark.parametrize("kernel", ["score_pairs", "pool_keys", "resolve_references"])
def test_the_engine_does_without_a_kernel_that_does_not_fit_the_card(case_bundle, hardware, caplog, kernel):
    bundle, line, hardware.too_large = Bundle.open(case_bundle(DICE)), case_lines(DICE)[5], [kernel]
    engine, for_tables = on_card(bundle), kernel == "resolve_references"
    assert (engine.device, *engine.paths.values()) == ("cuda:0", "fused" if for_tables else "onnx")
    assert bool(engine.holds_rows_of) != for_tables
    assert "out of resource: tensor memory" in caplog.text
    assert_close(Model(bundle, engine).predict(json.dumps(line["request"]).encode())["scores"], line["scores"])


def test_a_unit_too_wide_to_compile_is_not_tried(shop, caplog):
    network = shop.bundle.network()
    folded = network.units[0].folded
    network.units[0] = network.units[0]._replace(folded=replace(folded, entry=np.tile(folded.entry, (400, 1))))
    assert list(GpuEngine(network, card()).paths.values()) == ["onnx"]
    assert "many minutes to compile" in caplog.text


@pytest.mark.parametrize(
    ("name", "answer", "message"),
    [
        ("count_cards", 0, "no cuda:0 among the 0"),
        ("onnx_runtime_has_cuda", False, "no CUDA provider"),
        ("torch_has_a_card", False, "can't use the card"),
    ],
)
def test_what_is_missing_is_named_and_is_no_failure(shop, monkeypatch, name, answer, message):
    monkeypatch.setattr(cuda, name, lambda: answer)
    with pytest.raises(DeviceError, match=message):
        on_card(shop.bundle)
    engine = open_engine(shop.bundle, Settings(bundle=shop.bundle.path))
    assert (engine.device, engine.gpu_failure) == ("cpu", None)


def test_an_old_card_or_a_missing_library_is_named(shop, hardware, monkeypatch):
    hardware.capability = 7, 0
    with pytest.raises(DeviceError, match=r"older than compute capability 7\.5"):
        on_card(shop.bundle)
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.raises(DeviceError, match="triton isn't installed"):
        on_card(shop.bundle)


def test_a_full_card_is_a_failure_and_a_damaged_bundle_is_not(shop, hardware, tmp_path):
    damaged = Bundle.open(shutil.copytree(shop.bundle.path, tmp_path / "copy"))
    damaged.file("table/user").write_bytes(b"cut")
    with pytest.raises(BundleError, match="damaged"):
        open_engine(damaged, Settings(bundle=damaged.path))
    hardware.memory = 1000
    assert "out of memory" in open_engine(shop.bundle, Settings(bundle=shop.bundle.path)).gpu_failure


def test_a_card_that_gives_way_gets_its_memory_back(shop, hardware, monkeypatch):
    def refuse(*_):
        raise DeviceError("no kernel image is available")

    monkeypatch.setattr(cuda, "open_provider_session", refuse)
    engine = open_engine(shop.bundle, Settings(bundle=shop.bundle.path, attention="onnx", precision="fp16"))
    assert (engine.device, engine.precision) == ("cpu", "fp32")
    assert "no kernel image" in engine.gpu_failure
    assert hardware.cached == 0


def test_libraries_that_are_installed_and_do_not_load_are_a_failure(shop, monkeypatch):
    monkeypatch.setitem(sys.modules, "dinserve.engines.cuda.serving", None)
    assert "don't load" in open_engine(shop.bundle, Settings(bundle=shop.bundle.path)).gpu_failure
    with pytest.raises(DeviceError, match="can't use cuda: the GPU libraries don't load"):
        on_card(shop.bundle)


def test_rows_come_from_the_host_if_another_worker_takes_the_tables_room(shop, hardware, caplog):
    hardware.memory = 100
    assert tables_that_fit(shop.bundle, card(), PLENTY) is None
    assert "Rows come from the host" in caplog.text


def test_no_engine_launches_a_triton_kernel_on_a_t4(shop, hardware, monkeypatch):
    hardware.capability, launches = (7, 5), []
    monkeypatch.setattr(cuda.Card, "launch", lambda *arguments, **_: launches.append(arguments))
    engine = GpuEngine(shop.bundle.network(), card(), "fused", "bf16", tables_that_fit(shop.bundle, card(), PLENTY))
    assert (*engine.paths.values(), engine.precision, engine.holds_rows_of, launches) == ("onnx", "fp32", set(), [])


def test_training_does_without_a_card_unless_it_was_asked_for(monkeypatch):
    assert _card(Training(device="cpu")) is None
    monkeypatch.setattr(cuda, "torch_has_a_card", lambda: False)
    assert _card(Training()) is None
    with pytest.raises(TrainingError, match="finds no card that it can use"):
        _card(Training(device="cuda"))


def test_training_does_without_a_card_that_torch_can_not_compute_on(hardware, caplog):
    hardware.memory = 0
    assert _card(Training()) is None
    assert "Training on the CPU, because torch can't compute on the card: CUDA out of memory" in caplog.text
    with pytest.raises(TrainingError, match="is cuda, and torch can't compute on the card"):
        _card(Training(device="cuda"))


def test_a_retired_version_gives_its_memory_back(case_bundle, hardware, tmp_path):
    bundle = Bundle.open(case_bundle(DICE))
    shutil.copytree(bundle.path, tmp_path / "versions" / "1")
    settings = Settings(bundle=tmp_path / "versions", workers=1, max_candidates=2)
    app, budget = App(settings, tmp_path), table_budget(card(), settings)

    async def scenario():
        async with app.router.lifespan_context(app):
            held, first = hardware.in_use, weakref.ref(app.service.model.engine)
            assert table_budget(card(), settings) == budget
            calibrated(bundle, tmp_path / "versions" / "2")
            async with asyncio.timeout(120):
                while first():
                    await asyncio.sleep(0.05)
            unreleased = hardware.cached
            gc.collect()  # The interpreter leaves each launch's buffers in a cycle, and keeps the last one's.
            assert hardware.in_use + unreleased == pytest.approx(held, abs=4096)

    asyncio.run(scenario())
    gc.unfreeze()


def test_onnx_attention_groups_by_powers_of_two_and_warms_them_all(shop):
    network = shop.bundle.network()
    path = OnnxAttention(network, network.units[0], CPU)
    jobs = shop_jobs(Model(shop.bundle), (3, 1), (20, 8), (1, 0), (2, 9), (5, 16), (70, 2000))
    shapes = [each.shape for each in path.plan(bounds_of(jobs, 0))[1::2]]
    assert shapes == [(3, 8), (2, 16), (4, 2048), (1, 2048)]
    assert path.warm_lengths == [8, 16, 32, 64, 128, 256, 512, 1024, 2000]
    assert_close(GpuEngine(network, card(), "onnx").run(jobs), CpuEngine(network).run(jobs))


def test_two_threads_have_a_lane_each_and_buffers_grow(shop):
    network, model = shop.bundle.network(), Model(shop.bundle)
    batches = [shop_jobs(model, (count, 7), (3, count % 50)) for count in range(1, 300, 10)]
    batches.append(shop_jobs(model, (10_000, 1)) * 5)
    engine = GpuEngine(network, card(), "onnx")
    with ThreadPoolExecutor(4) as pool:
        for batch, scores in zip(batches, pool.map(engine.run, batches), strict=True):
            assert_close(scores, model.engine.run(batch))


def test_running_out_of_memory_splits_the_batch(shop):
    network, model = shop.bundle.network(), Model(shop.bundle)
    engine, jobs = GpuEngine(network, card(), memory_limit=12_000), shop_jobs(model, (2, 30), (60, 2), (3, 40), (1, 0))
    assert jobs[1].inputs.nbytes > 12_000
    assert_close(engine.run(jobs), model.engine.run(jobs))
    with pytest.raises(Unavailable, match="even one candidate"):
        engine.run(shop_jobs(model, (2, 2000)))
    assert engine.fault is None


def test_a_card_that_is_full_is_not_lost(shop):
    engine = GpuEngine(shop.bundle.network(), card(), "onnx")
    for lane in (engine._lanes.get(), engine._lanes.get()):
        lane._memory_limit = 1
        engine._lanes.put(lane)
    engine.check_device()
    assert engine.fault is None


def test_only_the_tables_that_fit_go_on_the_card(shop):
    assert tables_that_fit(shop.bundle, card(), 0) is None
    assert set(tables_that_fit(shop.bundle, card(), 2000).host) == {"brand", "category", "user"}
    assert "tags" not in on_card(shop.bundle).holds_rows_of


def test_wrong_weights_or_tables_on_the_card_stop_the_start(shop):
    tables = tables_that_fit(shop.bundle, card(), PLENTY)
    tables._rows[-16:] += 1
    with pytest.raises(DinserveError, match="tables on the card"):
        GpuEngine(shop.bundle.network(), card(), tables=tables)
    network = shop.bundle.network()
    network.units[0].folded.query[:] *= 1.1
    with pytest.raises(DinserveError, match="probes"):
        Model(shop.bundle, GpuEngine(network, card()))


def test_a_layer_norm_inside_attention_runs_in_the_kernel():
    rewritten = din(SPELT_ACTIVATIONS["layer norm, relu"], WEIGHTINGS["filled"], normalised=True)
    engine = GpuEngine(rewritten.engine().network, card())
    assert list(engine.paths.values()) == ["fused"]
    rewritten.engine = lambda _: engine
    np.testing.assert_allclose(*rewritten.both([2, 3, 1]), atol=1e-5)


@pytest.mark.parametrize("attention", ["fused", "onnx"])
def test_an_own_graph_runs_with_user_rows_queries_and_fractional_counts(feed, attention, tmp_path):
    model = Model(feed.bundle, on_card(feed.bundle, attention=attention))
    assert model.engine.holds_rows_of == {"item_id"} and model.engine.paths == {"interest": attention}
    requests = [feed_request(), feed_request(user_id=9, seen=[], dwell=[]), RequestSampler(FEED).request(5, 6)]
    jobs = [model.engine.encode(job) for each in requests for job in jobs_of(model, each)]
    expected = np.concatenate([feed.scored(each)[0] for each in requests])
    assert_close(model.engine.run(jobs), expected)
    Case(feed.bundle.network(), feed.bundle.read("probes")).save(tmp_path / "feed.npz")
    case = Case.load(tmp_path / "feed.npz")
    replay_probes(case.probes, GpuEngine(case.network, card(), "onnx"))


def test_an_erased_user_is_hidden_from_tables_on_the_card():
    bundle = Bundle.open(DEMO_BUNDLE)
    model = open_model(bundle, Settings(bundle=bundle.path, device="cuda", attention="onnx"), lambda each: each == 52)
    assert "user_id" in model.engine.holds_rows_of
    reply, stranger = model.predict(DEMO_REQUEST), DEMO_REQUEST | {"user": DEMO_REQUEST["user"] | {"user_id": "new"}}
    assert reply["unknown"]["user_id"] == [52]
    assert_close(reply["scores"], Model(bundle).predict(stranger)["scores"])


def test_live_updates_reach_tables_on_the_card(stocked_shop, redis_server, tmp_path):
    bundle, log = stocked_shop.bundle, tmp_path / "updates.sqlite"
    main(["publish", str(bundle.path), "--redis-url", redis_server.url, "--update-log", str(log)])
    row = stocked_shop.torch_model.tables["item"][7].tolist()
    update = {"items": dict.fromkeys([5, 90210], attributes_of(7)), "rows": {"item_id": {5: row, 90210: row, 6: None}}}
    Updater(bundle.path, redis_server.url, update_log=log).update(**update)
    engine = on_card(bundle)
    source = RedisSource(
        bundle, Settings(bundle=bundle.path, redis_timeout_ms=2000), redis_server.url, engine.holds_rows_of
    )

    async def jobs():
        model = Model(bundle, CpuEngine(bundle.network()), source=source)
        await source.start()
        assembled, _ = await model.prepare(model.parse(json.dumps(by_ids([5, 90210, 6, 8], [90210, 9])).encode()))
        await source.stop()
        return assembled.jobs

    (job,) = asyncio.run(jobs())
    assert np.isnan(job.inputs[:, SHOP.columns["item_id"].start]).tolist() == [False, False, False, True]
    assert set(source.statistics()) == {"catalogue"}
    assert_close(engine.run([job]), stocked_shop.torch_scores(spelt_out([7, 7, 6, 8], [7, 9], item_id=[7, 7, -1, 8])))


def test_a_bad_batch_is_not_a_lost_device_and_a_lost_device_is_not_ready(case_bundle, tmp_path):
    bundle, line = Bundle.open(case_bundle(DICE)), case_lines(DICE)[5]
    engine = GpuEngine(bundle.network(), card(), "onnx")
    with pytest.raises(ValueError, match="reshape"):
        engine.run([engine._blank(1, 1), Job(np.zeros((1, 3), "f"), engine._blank(1, 1).histories)])
    app = App(Settings(bundle=bundle.path, device="cpu"), tmp_path)

    async def statuses(client):
        reply = await client.post("/predict", json=line["request"])
        return [reply.status_code, *[(await client.get(path)).status_code for path in ("/readyz", "/healthz")]]

    async def scenario():
        client = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://test")
        async with app.router.lifespan_context(app), client:
            app.service.model.engine = engine
            assert await statuses(client) == [200] * 3
            engine._stages[0][0]._query_columns += 10**6  # From now on every call fails, as on a card that is gone.
            assert (await client.get("/readyz")).status_code == 503
            assert await statuses(client) == [503] * 3

    asyncio.run(scenario())
    assert engine.fault.startswith("the GPU has failed")
    engine.fault = None  # A request may also be the first to find out.
    with pytest.raises(Unavailable, match="the GPU has failed"):
        engine.run([engine._blank(1, 1)])
