"""Canaries, shadows and the gate. Most run a worker's versions in this process, with short waits."""

import asyncio
import json
import shutil
import time
from contextlib import asynccontextmanager
from pathlib import Path
from tempfile import mkdtemp

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

from dinserve.bundle.features import Features
from dinserve.bundle.writer import BundleWriter
from dinserve.cli.demo import DEMO_REQUEST
from dinserve.errors import Conflict, InvalidRequest
from dinserve.options import Limits
from dinserve.request.agreement import agreement
from dinserve.request.padded_rows import PaddedRows
from dinserve.runtime import versions as versions_module
from dinserve.runtime.rollouts import control, gate
from dinserve.runtime.rollouts.control import Control
from dinserve.runtime.rollouts.recent import Recent, Tensors
from dinserve.runtime.rollouts.records import Verdict
from dinserve.runtime.rollouts.users import place_of, user_in
from dinserve.runtime.version_folder import Entry
from dinserve.runtime.versions import Versions
from dinserve.scoring.model import Model, run_here
from dinserve.settings import Settings
from dinserve.telemetry.metrics import Metrics
from loadtest.drills import variant
from loadtest.drills.rolling_out import ADMIN_KEY, pinned_pair, rollout, tell
from tests.servers import wait_for
from tests.service.relabelled import DEMO

OLD = DEMO_REQUEST
NEW = DEMO_REQUEST | {"user": {"user_id": 52, "segment": 2}}
BOTH = DEMO_REQUEST | {"user": OLD["user"] | NEW["user"]}


def unlike(out, number=9):
    """The demo model, with `segment` in place of `gender`."""
    described = DEMO.manifest.features.model_dump()
    next(each for each in described["inputs"] if each["name"] == "gender")["name"] = "segment"
    with BundleWriter(out) as writer:
        for role in DEMO.manifest.files.keys() - {"summary"}:
            data, scale = DEMO.read(role), np.float32(1 + number / 50)
            writer.add(role, np.frombuffer(data, np.float32) * scale if role == "table/item_id" else data)
        writer.seal(Features.model_validate(described), "unlike", None)
        return writer.commit()


@pytest.fixture
def folder(tmp_path, monkeypatch):
    for module, name, seconds in [
        (versions_module, "WATCH_SECONDS", 0.01),
        (control, "WATCH_SECONDS", 0.01),
        (control, "_NOTICE_SECONDS", 0.01),
        (gate, "_AGAIN_SECONDS", 0.01),
        (gate, "_CLEARING_SECONDS", 0.2),
    ]:
        monkeypatch.setattr(module, name, seconds)
    variant(DEMO, 1, tmp_path / "models" / "v1")
    return tmp_path / "models"


@asynccontextmanager
async def replica(folder, is_erased=None):
    versions = Versions(Settings(bundle=folder, device="cpu"), Metrics(), Path(mkdtemp(dir=folder.parent)), is_erased)
    await versions.start()
    watching = asyncio.create_task(versions.watch())
    try:
        yield versions
    finally:
        watching.cancel()
        await asyncio.wait([watching])
        await versions.stop()


async def ask(versions, request):
    """The name of the version that answered."""

    async def run(*work):
        return run_here(*work)

    with (version := versions.for_request(body := json.dumps(request).encode())) as model:
        reply, notes, _ = await model.answer(model.parse(body), run)
    versions.traffic.offer(reply, notes, body, [time.monotonic()] * 2)
    return version.name


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.01)


async def serving(versions):
    async with versions.changing():
        return versions.loaded[0].name if await versions.follow() else None


async def after_a_restart(folder):
    async with replica(folder) as versions:
        return versions.loaded[0].name


def sides(versions):
    return [versions.for_request(b'{"user_key": %d}' % user).name for user in range(100)]


def scenario(test):
    def run(folder):
        asyncio.run(test(folder))

    return run


def test_a_users_place_never_changes_and_is_drawn_anew_for_each_version():
    assert place_of("1", "abc") == 0.27040821385213254
    first, second = (np.array([place_of(str(user), version) for user in range(20_000)]) < 0.1 for version in "ab")
    assert first.mean() == pytest.approx(0.1, abs=0.007)
    assert (first & second).mean() == pytest.approx(0.01, abs=0.003)


@pytest.mark.parametrize(
    ("body", "user"),
    [
        *(({"user_key": key, "user": {"id": 8}}, "7") for key in (7, "7", 7.0)),
        ({"user_key": None, "user": {"id": 7}}, "7"),
        ({"user": None, "candidates": {"id": [7, 7]}}, "7"),
        ({"candidates": [{"id": "7"}, {"id": "7"}]}, "7"),
        ({"user_key": True, "candidates": []}, None),
        ({"user": 3, "candidates": {"id": []}}, None),
    ],
)
def test_a_user_is_the_same_however_a_request_names_it(body, user):
    assert user_in(body, "id") == user_in(json.dumps(body).encode(), "id") == user


def test_agreement_counts_the_pairs_that_the_current_version_tells_apart():
    found = agreement(np.float32([3, 2, 1, 1]), np.float32([2, 3, 0, 1]))
    assert found == {"pairs": 5, "agreeing_pairs": 4, "rankings": 1, "agreeing_tops": 0}
    assert agreement(np.float32([]), np.float32([])) == {}


def test_the_gate_judges_tensors_by_their_names_and_shapes(tmp_path):
    current, features = Entry.of("v1", DEMO.manifest), DEMO.manifest.features
    names = PaddedRows(features, Limits()).inputs
    longer = features.model_dump()
    longer["histories"][0]["max_length"] += 1
    renamed, longer = Entry.of("v2", unlike(tmp_path / "v2").manifest), Entry("v2", features=Features(**longer))

    def refusal(new, *more):
        (recent := Recent(None)).keep(Tensors.named([*names, *more], are_typed=True), 0)
        return asyncio.run(gate.Gate(Settings(bundle=tmp_path), recent, None).examine(current, new)).refusal

    assert "segment: missing" in refusal(renamed)
    assert refusal(renamed, "segment") is None
    assert "hist_item_id: has shape" in refusal(longer)


def test_a_rollout_under_load_on_two_workers():
    figures = rollout(DEMO, seconds=0, users=160)
    assert figures.pop("requests") > 800
    assert figures.pop("furthest from its share, in standard errors") < 4
    assert figures.pop("shares of users").items() >= {"0": 0, "1": 1, "rolled back": 0}.items()
    assert figures.pop("workers") == 2
    assert set(figures.values()) == {0}


def test_a_shadow_is_compared_and_changes_no_reply(serve, tmp_path):
    bundles, _ = pinned_pair(DEMO, tmp_path), unlike(tmp_path / "v3")
    server = serve(tmp_path, "--admin-key", ADMIN_KEY)
    alone = server.client.post("/predict", json=OLD).content
    for bad in ({"share": 10}, {"share": "0.1"}, {}, {"share": 0.1, "shadow": 1}):
        with pytest.raises(RuntimeError, match="invalid_request"):
            tell(server, "rollout", version="v2", **bad)
    with pytest.raises(RuntimeError, match=r"would refuse 1 of 1 recent requests that v1 answers \(segment: missing"):
        tell(server, "rollout", version="v3", share=0.1)
    listed = tell(server, "rollout", version="v2", share=1, shadow=True)
    assert [each["state"] for each in listed["versions"]] == ["not loaded", "shadow", "serving"]
    assert {server.client.post("/predict", json=OLD).content for _ in range(3)} == {alone}
    wait_for(lambda: server.client.get("/versions").json()["rollout"]["compared"] == 3)

    shown = server.client.get("/versions").json()["rollout"]
    scores = [Model(each).predict(OLD)["scores"] for each in bundles]
    for side, own in zip(("current", "new"), scores, strict=True):
        assert shown[side]["mean_score"] == pytest.approx(own.mean(), abs=1e-6)
        assert shown[side]["unknown_id_share"] == pytest.approx(1 / 24)
        assert (shown[side]["requests"], shown[side]["errors"]) == (3, 0)
    assert shown["rank_agreement"] == agreement(*scores)["agreeing_pairs"] / 10
    families = text_string_to_metric_families(server.client.get("/metrics").text)
    sums = next(each.samples for each in families if each.name == "dinserve_rollout_scores")
    version = bundles[1].manifest.model_version
    found = {each.labels["side"]: each.value for each in sums if each.labels["version"] == version}
    assert found == pytest.approx({"current": 3 * scores[0].sum(), "new": 3 * scores[1].sum()}, abs=1e-5)


@scenario
async def test_a_canary_survives_a_restart_and_promotion_moves_the_pin(folder):
    async with replica(folder) as versions:
        await Control(versions).pin("v1")
        variant(DEMO, 2, folder / "v2"), variant(DEMO, 3, folder / "v3")
        await Control(versions).roll_out("v3", 0.5, shadow=False, force=False)
        async with replica(folder) as restarted:
            assert sides(restarted) == sides(versions)
        assert 30 < sides(versions).count("v3") < 70
        user = sides(versions).index("v3")
        assert await ask(versions, OLD | {"user": {"user_id": user, "gender": 1}}) == "v3"
        assert versions.for_request({"user_key": user, "model_version": "v1"}).name == "v1"
        assert [versions.for_user(None, each).name for each in (str(user), None)] == ["v3", "v1"]
        with pytest.raises(Conflict, match="v3 is being rolled out"):
            await Control(versions).roll_out("v2", 0.5, shadow=False, force=False)
        await Control(versions).promote(None, force=False)
        assert (await versions.orders())[:2] == (None, "v3")
        await Control(versions).roll_back()
        assert await serving(versions) == "v1"  # Users never had v2.


@scenario
async def test_an_aborted_version_stays_back_and_later_ones_do_not(folder):
    async with replica(folder) as versions:
        await Control(versions).pin("v1")
        variant(DEMO, 2, folder / "v2")
        await Control(versions).roll_out("v2", 1, shadow=False, force=False)
        await Control(versions).pin(None)
        assert await serving(versions) == "v1"
        await Control(versions).abort()
        assert set(sides(versions)) == {"v1"} == {await after_a_restart(folder)}
        variant(DEMO, 3, folder / "v3")
        assert await serving(versions) == "v3"
        await Control(versions).roll_back()
        assert await serving(versions) == "v1"


@scenario
async def test_a_canary_whose_folder_changes_is_suspended_and_what_is_there_does_not_go_live(folder):
    async with replica(folder) as versions:
        await Control(versions).pin("v1")
        variant(DEMO, 2, folder / "v2")
        await Control(versions).roll_out("v2", 1, shadow=False, force=False)
        await Control(versions).pin(None)
        for change, problem in [(shutil.rmtree, "is gone"), (lambda out: variant(DEMO, 3, out), "another model")]:
            change(folder / "v2")
            orders, _ = await versions.orders(), await serving(versions)
            assert problem in (await versions.progress(orders.rollout)).problem
            assert set(sides(versions)) == {"v1"}
        with pytest.raises(Conflict, match="another model"):
            await Control(versions).promote(None, force=True)
        await Control(versions).abort()
        assert (await versions.orders()).pinned == await serving(versions) == "v1"


@scenario
async def test_one_rare_caller_holds_a_version_back_everywhere_until_it_is_overruled(folder):
    async with replica(folder) as versions, replica(folder) as other:
        for request in [*[BOTH] * 60, OLD, *[BOTH] * 60]:
            await ask(versions, request)
        unlike(folder / "v2")
        await until(lambda: "v2" in other.gated and other.gated["v2"].kind == "refusing")
        assert "segment: missing" in other.gated["v2"].reason
        assert await after_a_restart(folder) == "v1"
        with pytest.raises(Conflict, match="segment: missing"):
            await Control(versions).promote("v2", force=False)

        await Control(versions).roll_out("v2", 1, shadow=False, force=True)
        with pytest.raises(InvalidRequest):
            await ask(versions, OLD)
        new = (await versions.progress(versions.trial.rollout)).new
        assert (new.errors, new.last_error[:16]) == (1, "segment: missing")
        await Control(versions).promote(None, force=False)
        assert await serving(other) == await after_a_restart(folder) == "v2"
        unlike(folder / "v3", 10)
        assert await serving(other) == "v3"


@scenario
async def test_a_start_without_verdicts_serves_the_newest_and_one_old_caller_does_not_undo_that(folder):
    unlike(folder / "v2")
    async with replica(folder) as versions:
        assert await serving(versions) == "v2"
        with pytest.raises(InvalidRequest):
            await ask(versions, OLD)
        assert {await ask(versions, NEW) for _ in range(gate.ENOUGH_REQUESTS)} == {"v2"}
        await until(versions.records.verdicts)
        assert await serving(versions) == await after_a_restart(folder) == "v2"


@scenario
async def test_a_start_without_verdicts_goes_back_if_the_newest_refuses_most_requests(folder):
    unlike(folder / "v2")
    (folder / ".verdicts").touch()  # As if it were read-only
    async with replica(folder) as versions:
        for _ in range(gate.ENOUGH_REQUESTS):
            with pytest.raises(InvalidRequest):
                await ask(versions, OLD)
        await until(lambda: versions.loaded[0].name == "v1")
        assert "segment: missing" in versions.gated["v2"].reason


@scenario
async def test_a_doubt_outlasts_a_restart_and_a_later_version_but_not_a_trickle_of_requests(folder):
    async with replica(folder) as versions:
        unlike(folder / "v2")
        assert await serving(versions) == await after_a_restart(folder) == "v1"
        variant(DEMO, 3, folder / "v3")
        assert await serving(versions) == "v3"
        shutil.rmtree(folder / "v3")
        assert await serving(versions) == "v1"
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(gate, "KEPT_SECONDS", 0)
            await ask(versions, BOTH)
            await until(lambda: versions.loaded[0].name == "v2")


@scenario
async def test_a_worker_goes_back_when_another_finds_a_refusal_until_a_pin_overrules_it(folder):
    async with replica(folder) as versions:
        second = variant(DEMO, 2, folder / "v2")
        assert await serving(versions) == "v2"
        versions.store(second.manifest.model_version, Verdict("refusing"))
        assert await serving(versions) == "v1"
        for pin in ("v2", None):  # As if by hand
            versions.folder.pin(pin)
            assert await serving(versions) == "v2"


@scenario
async def test_a_held_version_that_is_the_only_one_left_serves_and_is_not_shown_as_held(folder):
    async with replica(folder) as versions:
        await ask(versions, OLD)
        unlike(folder / "v2")
        assert await serving(versions) == "v1"
    shutil.rmtree(folder / "v1")
    async with replica(folder) as versions:
        assert (await serving(versions), versions.gated) == ("v2", {})


@scenario
async def test_a_rollback_returns_to_what_users_had_however_the_rollout_ended(folder):
    variant(DEMO, 2, folder / "v2")
    async with replica(folder) as versions:
        steer = Control(versions)
        await steer.roll_out("v1", 1, shadow=True, force=False)
        await steer.roll_back()
        variant(DEMO, 3, folder / "v3")
        await steer.roll_out("v3", 0.5, shadow=False, force=False)
        await steer.pin("v3")
        await steer.roll_back()
        assert await serving(versions) == "v1"

        await steer.pin("v2")
        await steer.roll_out("v3", 0.5, shadow=False, force=False)
        shutil.rmtree(folder / "v3")
        await steer.roll_back()
        assert await serving(versions) == "v2"


@scenario
async def test_the_gate_guards_a_single_bundle_that_is_overwritten(folder):
    async with replica(folder / "v1") as versions:
        await ask(versions, OLD)
        second = unlike(folder / "v1")
        await until(lambda: versions.gated)
        await ask(versions, OLD)
        await Control(versions).promote("v1", force=True)
        assert versions.loaded[0].model_version == second.manifest.model_version
        assert not list((folder / "v1").glob(".*"))


@scenario
async def test_a_busy_worker_sheds_its_shadow_and_keeps_no_erased_users_request(folder):
    erased = set()
    async with replica(folder, erased.__contains__) as versions:
        await Control(versions).pin("v1")
        variant(DEMO, 2, folder / "v2")
        await Control(versions).roll_out("v2", 1, shadow=True, force=False)
        versions.traffic.is_busy = lambda: True
        for _ in range(40):
            assert await ask(versions, OLD | {"user_key": 52}) == "v1"
        shown = await versions.progress(versions.trial.rollout)
        assert (shown.compared, shown.shed) == (0, 8)
        erased.add("52")
        versions.traffic.is_busy = bool
        await until(lambda: not (versions.traffic.recent.bodies() or versions.traffic._waiting))
        assert (await versions.progress(versions.trial.rollout)).compared == 0
