"""A server with a folder of models, through its real command."""

import json
import shutil

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

from dinserve.cli import main
from dinserve.cli.demo import DEMO_BUNDLE, DEMO_REQUEST, DEMO_REQUEST_BY_USER
from dinserve.client import Client, VersionNotLoaded
from dinserve.request.json_text import SMALL_BYTES
from dinserve.runtime.models.folder import is_folder_of_models
from dinserve.scoring.model import Model
from dinserve.telemetry.request_log import read_request_log
from dinserve.updates import Updater
from tests.models import as_rows, shop_request
from tests.servers import DINSERVE, mapped_copies, running, wait_for
from tests.service.relabelled import DEMO, relabelled
from tests.service.three_outputs import with_three_outputs

ADMIN = {"x-api-key": "secret"}
BOTH = {"model": ["ctr", "cvr"]}
MOST_CANDIDATES = 3000


@pytest.fixture(scope="module")
def folder(tmp_path_factory, stocked_shop):
    folder = tmp_path_factory.mktemp("several") / "models"
    shutil.copytree(DEMO_BUNDLE, folder / "ctr" / "v3")
    shutil.copytree(stocked_shop.bundle.path, folder / "shop" / "v1")
    relabelled(folder / "cvr" / "v1", 10)
    relabelled(folder / "cvr" / "v2", 20)
    relabelled(folder / "early" / "v1", 40)
    with_three_outputs(folder / "multi" / "v1")
    (folder / "broken" / "v1").mkdir(parents=True)
    return folder


@pytest.fixture(scope="module")
def server(folder):
    options = ["--events", folder.with_name("events.db"), "--admin-key", "secret", "--loaded-versions", 2]
    options += ["--request-log", folder.with_name("log"), "--request-log-rate", 1, "--max-candidates", MOST_CANDIDATES]
    with running([*DINSERVE, "serve", folder, *options]) as started:
        yield started


def ask(server, body, path="/predict", status=200, **headers):
    reply = server.client.post(path, json=body, headers=headers)
    assert reply.status_code == status, reply.text
    return reply.json()


def metric(server, name, **labels):
    families = text_string_to_metric_families(server.client.get("/metrics").text)
    samples = [each for family in families for each in family.samples if each.name == f"dinserve_{name}"]
    return sum(each.value for each in samples if labels.items() <= each.labels.items())


def for_all(**changes):
    """The shop has row numbers where the demo has vocabularies, and each has features that the other lacks."""
    request = shop_request(**changes)
    request["user"] |= {"gender": 2, "unread": 1}
    return request


def large():
    request = for_all()
    request["candidates"] = {name: each * 1000 for name, each in request["candidates"].items()}
    request["user"]["unread"] = "x" * SMALL_BYTES
    return as_rows(request)


@pytest.mark.parametrize(
    "body", [for_all(), as_rows(for_all()), for_all(brand=[2**70 + 1, None, "acme"], price=[None, 1, 1e6]), large()]
)
def test_one_request_has_exactly_the_scores_and_notes_of_one_for_each(server, body):
    names = ["shop", "ctr", "cvr", "multi"]
    joint, alone = ask(server, body | {"model": names}), {name: ask(server, body | {"model": name}) for name in names}
    outputs = {name: each["scores"] for name, each in alone.items()}
    assert len({tuple(each) for each in outputs.values()}) >= 3
    assert joint["outputs"] == outputs | {f"multi/{name}": each for name, each in alone["multi"]["outputs"].items()}
    assert joint["scores"] == outputs["shop"]
    assert joint["model_version"] == ",".join(each["model_version"] for each in alone.values())
    assert joint["ignored"] == ["unread"]
    for name, own in alone.items():
        assert joint["models"][name] == {
            key: own[key] for key in ("model_version", "unknown", "degraded") if key in own
        }
        for kind in ("unknown", "degraded"):
            assert all(
                set(map(str, each)) <= set(map(str, joint[kind][key])) for key, each in own.get(kind, {}).items()
            )


def test_a_named_model_answers_as_it_does_alone(server):
    expected = Model(DEMO).predict(DEMO_REQUEST)
    reply = ask(server, DEMO_REQUEST | {"model": "ctr"})
    assert np.array_equal(np.float32(reply.pop("scores")), expected.pop("scores"))
    assert reply == expected


def test_ranking_by_the_product(server):
    bids, powers = [5, 1, 9, 2, 3], {"ctr": 1, "multi/cvr": 0.5}
    reply = ask(server, DEMO_REQUEST | {"model": ["ctr", "multi"], "bids": bids, "powers": powers, "top_k": 3})
    worth = 1000 * np.array(bids) * reply["outputs"]["ctr"] * np.sqrt(reply["outputs"]["multi/cvr"])
    assert reply["ecpm"] == pytest.approx(worth, rel=1e-6)
    assert reply["order"] == np.argsort(-worth)[:3].tolist()


@pytest.mark.parametrize(
    ("more", "status", "message"),
    [
        ({}, 422, "model: missing; expected one of this server's models: 'broken', 'ctr'"),
        ({"model": "din"}, 404, "model: no model is named 'din'"),
        ({"model": ["ctr", "broken"]}, 503, "the model broken isn't in service"),
        ({"model": []}, 422, "model: expected a model's name, or a list"),
        ({"model": 3}, 422, "model: expected a model's name, or a list"),
        ({"model": ["ctr", "ctr"]}, 422, "model: has a name twice"),
        ({"model": ["ctr", "shop"]}, 422, "(model shop)"),
        (BOTH | {"bids": [1] * 5}, 422, "powers: missing"),
        (BOTH | {"bids": [1], "powers": {"ctr": 1}}, 422, "bids: expected 5 values"),
        (BOTH | {"powers": {"multi": 1}}, 422, "no output 'multi'; expected ctr, cvr"),
        (BOTH | {"powers": {"cvr": "1"}}, 422, "powers.cvr: expected a valid number"),
        (BOTH | {"model_version": "v3"}, 422, "model_version: expected 2 versions"),
        (BOTH | {"model_version": "v3,v9"}, 404, "model_version: expected a loaded version"),
        ({"model": "ctr", "user": {"user_id": True, "gender": 1}}, 422, "user.user_id: expected an integer"),
    ],
)
def test_refusals(server, more, status, message):
    assert message in ask(server, DEMO_REQUEST | more, status=status)["error"]["message"]


def test_versions_and_pins_are_each_models_own(server):
    newest = ask(server, DEMO_REQUEST | BOTH)
    older = ask(server, DEMO_REQUEST | BOTH | {"model_version": ",v1"})
    assert older["outputs"]["ctr"] == newest["outputs"]["ctr"]
    assert older["outputs"]["cvr"] != newest["outputs"]["cvr"]
    assert ask(server, DEMO_REQUEST | BOTH | {"model_version": older["model_version"]}) == older
    ask(server, {"version": "v1"}, "/admin/pin", 422, **ADMIN)
    ask(server, {"version": "v1"}, "/admin/pin?model=cvr", **ADMIN)
    assert ask(server, DEMO_REQUEST | BOTH) == older
    assert server.client.get("/versions?model=ctr").json()["pinned"] is None
    server.client.delete("/admin/pin?model=cvr", headers=ADMIN).raise_for_status()


def test_models_come_and_go_and_a_broken_one_is_mended(server, folder):
    def status():
        return server.client.post("/predict", json=DEMO_REQUEST | {"model": "late"}).status_code

    copies = set(mapped_copies(server))
    (folder / "late").mkdir()
    wait_for(lambda: status() == 503)
    assert server.client.get("/readyz").json()["models"]["late"] is None
    assert server.client.get("/readyz?model=late").status_code == 503
    assert metric(server, "model_down_workers", model="late") == 1
    relabelled(folder / "late" / "v1", 30)
    wait_for(lambda: status() == 200)
    assert set(mapped_copies(server)) > copies
    shutil.rmtree(folder / "late")
    wait_for(lambda: status() == 404)
    wait_for(lambda: set(mapped_copies(server)) == copies, 10)
    ask(server, DEMO_REQUEST | BOTH)


def test_a_model_from_the_start_is_freed_too(server, folder):
    copies = set(mapped_copies(server))
    ask(server, DEMO_REQUEST | {"model": "early"})
    (folder / "early").rename(folder / "early.old")
    wait_for(lambda: set(mapped_copies(server)) < copies, 15)
    ask(server, DEMO_REQUEST | {"model": "early"}, status=404)


def test_the_standard_protocols_go_by_the_name_in_the_path(server):
    for name in ("ctr", "cvr"):
        inputs = server.client.get(f"/v2/models/{name}").json()["inputs"]
        row = {each["name"]: [""] * each["shape"][1] for each in inputs} | {"price": [0.5]}
        row |= {"user_id": ["52"], "gender": ["2"], "item_id": ["163"], "cate_id": ["13"], "hist_item_id_length": [0]}
        body = {"user": {"user_id": 52, "gender": 2}, "candidates": {"item_id": [163], "cate_id": [13], "price": [0.5]}}
        expected = ask(server, body | {"model": name})["scores"]
        assert ask(server, {"instances": [row]}, f"/v1/models/{name}:predict")["predictions"] == [expected]
        tensors = [each | {"shape": [1, each["shape"][1]], "data": row[each["name"]]} for each in inputs]
        assert ask(server, {"inputs": tensors}, f"/v2/models/{name}/infer")["outputs"][0]["data"] == expected
    paths = "/v2/models/ctr/ready", "/v2/models/broken/ready", "/v2/models/din/ready", "/v2/health/ready"
    assert [server.client.get(each).status_code for each in paths] == [200, 400, 404, 200]


def test_each_model_is_described_and_counted(server):
    listed = {each["name"]: each for each in server.client.get("/models").json()["models"]}
    assert "manifest.json" in listed.pop("broken")["problem"]
    examples = server.client.get("/openapi.json").json()["paths"]["/predict"]["post"]["requestBody"]["content"]
    for name, state in listed.items():
        example = server.client.get("/model", params={"model": name}).json()["example"]
        assert examples["application/json"]["examples"][name]["value"] == example
        assert ask(server, example)["model_version"] == state["model_version"]

    def counts():
        return [metric(server, "score_count", model=name) for name in ("ctr", "cvr", "shop")] + [
            metric(server, "model_requests_total", model="cvr", code="ok"),
            metric(server, "requests_total", code="ok"),
        ]

    before = counts()
    ask(server, DEMO_REQUEST | BOTH)
    assert np.subtract(counts(), before).tolist() == [5, 5, 0, 1, 1]


def test_by_user_all_see_one_reading_and_each_has_a_record_that_replays(server, folder, tmp_path):
    events = [{"user": 52, "item": item, "time": 1e9 + item, "action": "clicked"} for item in (34, 69)]
    ask(server, {"events": events}, "/events")
    body = DEMO_REQUEST_BY_USER | {"user_key": 52}
    reads, ranking = metric(server, "event_reads_total"), {"powers": {"ctr": 1, "cvr": 1}, "top_k": 2}
    reply = ask(server, body | BOTH | ranking, **{"x-request-id": "mine"})
    assert metric(server, "event_reads_total") == reads + 1
    assert reply["outputs"] == {name: ask(server, body | {"model": name})["scores"] for name in ("ctr", "cvr")}

    def mine(name="mine"):
        return [each for each in read_request_log(folder.with_name("log")) if each["request_id"] == name]

    wait_for(lambda: len(mine()) == 2)
    assert len({each["request"]["now"] for each in mine()}) == 1
    for record in mine():
        assert record["request"]["history"]["hist_item_id"] in ([34, 69], ["34", "69"])
        assert ask(server, record["request"])["scores"] == record["scores"] == reply["outputs"][record["model"]]

    earlier = {key: each for key, each in mine()[0].items() if key != "model"} | {"request_id": "when ctr was alone"}
    (log := tmp_path / "log.jsonl").write_text("".join(json.dumps(each) + "\n" for each in [earlier, *mine()]))
    item = body["candidates"]["item_id"][reply["order"][0]]
    (clicks := tmp_path / "clicks.csv").write_text(f"request_id,item_id\nmine,{item}\n")
    for bundle, name, flags in [
        (folder / "cvr/v2", "cvr", []),
        (DEMO_BUNDLE, "ctr", []),
        (DEMO_BUNDLE, "cvr", ["--model", "cvr"]),
    ]:
        main(["join", *map(str, [bundle, log, clicks, "--wait", 0, "--out", out := tmp_path / "out.jsonl", *flags])])
        joined = [json.loads(each)["logged_score"] for each in out.read_text().splitlines()]
        assert joined == pytest.approx([reply["outputs"][name][at] for at in reply["order"]] * (1 + (name == "ctr")))
    main(["score", *map(str, [folder / "cvr/v2", log, "--out", out])])
    assert [json.loads(each)["score"] for each in out.read_text().splitlines()] == pytest.approx(
        reply["outputs"]["cvr"]
    )

    server.client.delete("/users/52", headers=ADMIN).raise_for_status()
    explained = ask(server, body | BOTH, "/explain")["models"]
    assert [(len(each["unknown"]["user_id"]), len(each["attention"])) for each in explained.values()] == [(1, 1)] * 2

    for user in (52, 53):  # Only one of these models knows which feature is the user's id.
        ask(server, for_all(user_id=user) | {"model": ["shop", "ctr"]}, **{"x-request-id": f"user-{user}"})
    wait_for(lambda: mine("user-53"))
    assert not mine("user-52")


def test_the_client_joins_the_parts_of_a_request_for_several(server):
    options = {"user": {"user_id": 7, "gender": 2}, "history": DEMO_REQUEST["history"]}
    candidates = {name: each * 700 for name, each in DEMO_REQUEST["candidates"].items()}
    with Client(server.url, deadline=60, trust_env=False) as client:
        joint = client.predict(candidates, model=("cvr", "multi"), powers={"cvr": 1, "multi/cvr": 1}, **options)
        alone = client.predict(candidates, model="multi", **options)
        with pytest.raises(VersionNotLoaded, match="no model is named"):
            client.predict(candidates, model="din", **options)
    assert len(joint.scores) == 3500 > MOST_CANDIDATES
    own = joint.models["multi"]
    assert (own.model_version, own.unknown, own.outputs.keys()) == (
        alone.model_version,
        alone.unknown,
        alone.outputs.keys(),
    )
    assert np.array_equal(own.outputs["cvr"], alone.outputs["cvr"])
    assert np.array_equal(joint.order, np.argsort(-np.float64(joint.scores) * own.outputs["cvr"], kind="stable"))


def test_a_server_with_one_model_takes_only_its_name(serve):
    client = serve(DEMO_BUNDLE).client
    replies = [client.post("/predict", json=DEMO_REQUEST | {"model": each}) for each in ("din", "ctr", ["din"])]
    assert [each.status_code for each in replies] == [200, 404, 422]
    assert "model=" not in client.get("/metrics").text


def test_live_updates_reach_only_their_own_model(serve, redis_server, tmp_path):
    for number, name in enumerate(("ctr", "cvr")):
        path = relabelled(tmp_path / "models" / name / "v1", number, name=name).path
        main(["publish", str(path), "--redis-url", redis_server.url])
    server = serve(
        tmp_path / "models", "--redis-url", redis_server.url, "--redis-timeout-ms", "5000", "--model-name", "ctr"
    )
    body = DEMO_REQUEST | {"candidates": {"item_id": [163]}}
    before = ask(server, body | BOTH)["outputs"]
    Updater(path, redis_server.url).update(items={163: {"price": 1.0}})
    wait_for(lambda: ask(server, body | BOTH)["outputs"]["cvr"] != before["cvr"])
    assert ask(server, body)["scores"] == before["ctr"]


def test_unnamed_models_that_look_alike_are_told_apart_and_their_log_outlives_each(redis_server, tmp_path, capsys):
    def publish(place, number, *flags):
        path = relabelled(tmp_path / "models" / place, number).path
        main(["publish", str(path), "--redis-url", redis_server.url, *flags])
        return Updater(path, redis_server.url)

    ctr = publish("ctr/v1", 1)
    assert ctr.update(items={163: {"price": 1.0}}) == 1
    with pytest.raises(SystemExit, match="its versions are in the folder ctr"):
        publish("cvr/v1", 2)
    assert publish("cvr/v1", 2, "--new-model").catch_up() == 0
    assert "Moved the update log" in capsys.readouterr().out
    assert publish("cvr/v2", 3).update(items={163: {"price": 2.0}}) == 2
    assert publish("ctr/v2", 4).catch_up() == 1
    links = [str((tmp_path / "models" / name / "dinserve-updates.sqlite").readlink()) for name in ("ctr", "cvr")]
    assert links == ["../dinserve-updates.sqlite"] * 2
    shutil.rmtree(tmp_path / "models" / "ctr")
    assert publish("cvr/v3", 5).catch_up() == 2


@pytest.mark.parametrize("place", ["staging", "day{}"])
def test_versions_that_are_published_and_then_moved_stay_one_model(redis_server, tmp_path, capsys, place):
    (tmp_path / "live").mkdir()
    for number in (1, 2):
        path = relabelled(tmp_path / place.format(number) / f"v{number}", number).path
        main(["publish", str(path), "--redis-url", redis_server.url])
        path.rename(tmp_path / "live" / path.name)
    assert "It is a version of" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("bundles", "expected"),
    [
        (["."], False),
        (["v1", "archive/v0"], False),
        (["ctr/v1", "cvr"], False),
        (["backup/v0", ".next/v2"], False),
        (["ctr/.v1"], False),
        (["ctr/v1"], True),
        (["ctr/v1", "cvr/v1", ".hidden"], True),
    ],
)
def test_a_folder_that_one_model_can_be_served_from_is_never_taken_for_several(tmp_path, bundles, expected):
    for each in bundles:
        (path := tmp_path / "models" / each).mkdir(parents=True, exist_ok=True)
        (path / "manifest.json").touch()
    assert is_folder_of_models(tmp_path / "models", tmp_path) == expected
