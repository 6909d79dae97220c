"""Serving a folder of bundles."""

import json
import re
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import psutil
import pytest

from dinserve.bundle.reader import MANIFEST, Bundle
from dinserve.cli.demo import DEMO_BUNDLE, DEMO_REQUEST
from dinserve.scoring.model import Model
from dinserve.scoring.sampling import RequestSampler
from loadtest.drills import variant
from tests.models import SHOP, assert_close, shop_request
from tests.servers import DINSERVE, free_port, mapped_copies, wait_for
from tests.service.relabelled import relabelled

DEMO = Bundle.open(DEMO_BUNDLE)
ADMIN = {"Authorization": "Bearer admin-key"}


@pytest.fixture
def add(tmp_path):
    return lambda name, number: variant(DEMO, number, tmp_path / name)


def serves(server, bundle, request=DEMO_REQUEST):
    reply = server.client.post("/predict", json=request, headers={"Connection": "close"}).json()
    if reply.get("model_version") != bundle.manifest.model_version:
        return False
    assert_close(reply["scores"], Model(bundle).predict(json.dumps(DEMO_REQUEST).encode())["scores"])
    return True


def states(server):
    return {each["name"]: each["state"] for each in server.client.get("/versions").json()["versions"]}


def test_the_highest_in_natural_order_wins_and_bad_ones_are_refused(add, serve, tmp_path):
    add("v9", 1), (tmp_path / "notes.txt").touch()
    tenth, server = add("v10", 2), serve(tmp_path)
    assert serves(server, tenth)

    damaged, copying, newer = (add(f".{name}", number) for number, name in enumerate(["v11", "v12", "v13"], 3))
    damaged.file("table/item_id").write_bytes(bytes(damaged.file("table/item_id").stat().st_size))
    table = copying.file("table/item_id")
    whole = table.read_bytes()
    table.write_bytes(whole[:1000])
    (newer.path / MANIFEST).write_text('{"format_version": 99}')
    for each in (damaged, copying, newer):
        each.path.rename(tmp_path / each.path.name[1:])
    (tmp_path / "v14").mkdir()
    refused = dict.fromkeys(["v14", "v13", "v12", "v11"], "refused")
    wait_for(lambda: states(server) == refused | {"v10": "serving", "v9": "not loaded"})
    assert serves(server, tenth)
    assert "format version 99" in server.client.get("/versions").text
    assert serves(serve(tmp_path), tenth)

    (tmp_path / "v12" / table.name).write_bytes(whole)
    wait_for(lambda: serves(server, Bundle.open(tmp_path / "v12")))
    shutil.rmtree(tmp_path / "v12")
    wait_for(lambda: serves(server, tenth))


def test_a_single_bundle_that_is_exported_again_is_picked_up(add, serve):
    server = serve(add("model", 1).path, "--admin-key", "admin-key")
    second = add("model", 2)
    wait_for(lambda: serves(server, second))
    assert "needs a folder" in server.client.post("/admin/pin", json={"version": "model"}, headers=ADMIN).text


def test_a_request_in_flight_finishes_on_its_version_which_is_then_freed(shop, add, serve, tmp_path):
    shutil.copytree(shop.bundle.path, tmp_path / "v1")
    server, huge = serve(tmp_path, "--deadline-ms", 100_000), RequestSampler(SHOP).request(10_000, 2000)
    assert server.client.post("/predict", json=shop_request(), headers={"X-Deadline-Ms": "0"}).status_code == 504
    assert server.client.post("/predict", json=shop_request(price=...)).status_code == 422
    table = shop.bundle.manifest.files["table/item"].checksum
    assert table in mapped_copies(server)
    with ThreadPoolExecutor(2) as pool:
        slow = [pool.submit(server.client.post, "/predict", json=huge) for _ in range(2)]
        wait_for(lambda: "dinserve_queue_requests 2" in server.client.get("/metrics").text)
        second = add("v2", 1)
        (tmp_path / ".pin.json").write_text('{"format_version": 1, "name": "v2"}')  # The gate would hold it back.
        wait_for(lambda: server.client.get("/readyz").json()["model_version"] == second.manifest.model_version)
    assert {each.result().json()["model_version"] for each in slow} == {shop.bundle.manifest.model_version}
    assert "gender" in server.client.get("/openapi.json").text
    wait_for(lambda: table not in mapped_copies(server))


def test_a_rollback_reaches_every_worker_and_survives_a_restart(add, serve, tmp_path):
    first, _, _ = add("v1", 1), (tmp_path / "v2").mkdir(), add("v3", 3)
    server = serve(tmp_path, "--workers", 2, "--admin-key", "admin-key")
    wait_for(lambda: server.log.count("startup complete") == 2)
    assert server.client.post("/admin/rollback", headers=ADMIN).json()["pinned"] == "v1"
    wait_for(lambda: server.log.count("Serving v1,") == 2)
    assert server.client.post("/admin/rollback", headers=ADMIN).status_code == 409

    fourth = add("v4", 4)
    time.sleep(0.6)
    assert all(serves(server, first) for _ in range(10))
    assert serves(serve(tmp_path), first)
    for name, status in [("v2", 409), ("v5", 404), ("../v1", 404), (7, 422)]:
        assert server.client.post("/admin/pin", json={"version": name}, headers=ADMIN).status_code == status
    assert server.client.post("/admin/pin", json={"version": "v3"}, headers=ADMIN).json()["pinned"] == "v3"
    assert server.client.delete("/admin/pin", headers=ADMIN).json()["pinned"] is None
    wait_for(lambda: server.log.count("Serving v4,") == 2)
    assert serves(server, fourth)


@pytest.mark.parametrize("pin", ['{"format_version": 1, "name": "gone"}', '{"format_version": 2}'])
def test_a_pin_that_cannot_be_honoured_never_serves_the_highest_instead(add, tmp_path, pin):
    add("v1", 1), (tmp_path / ".pin.json").write_text(pin)
    command = [*DINSERVE, "serve", tmp_path, "--port", str(free_port())]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert result.returncode != 0
    assert "gone" in result.stderr or "newer format" in result.stderr


def test_a_request_may_name_a_loaded_version_with_other_features(shop, add, serve, tmp_path):
    add("v0", 0), shutil.copytree(shop.bundle.path, tmp_path / "v2")
    (tmp_path / ".pin.json").write_text('{"format_version": 1, "name": "v2"}')
    first, server = add("v1", 1), serve(tmp_path, "--loaded-versions", 2)
    assert states(server) == {"v2": "serving", "v1": "loaded", "v0": "not loaded"}
    for name in ("v1", first.manifest.model_version):
        assert serves(server, first, DEMO_REQUEST | {"model_version": name})
    escaped = json.dumps(DEMO_REQUEST | {"model_version": "v1"}).replace("model_", "\\u006dodel_")
    assert server.client.post("/predict", content=escaped).json()["model_version"] == first.manifest.model_version
    for name, status in [("v0", 404), ("", 404), (1, 422), (None, 200)]:
        assert server.client.post("/predict", json=shop_request() | {"model_version": name}).status_code == status


def test_a_served_version_is_safe_from_whatever_happens_to_its_files(add, serve, tmp_path):
    second, other = add(".second", 2), add(".other", 3)
    add("v1", 1), shutil.copytree(second.path, served := tmp_path / "v2")
    server, paths = serve(tmp_path), sorted(served.iterdir())

    def copy_over(bundle):
        subprocess.run(["cp", "-r", f"{bundle.path}/.", served], check=True)

    def refusal_is(words):
        assert serves(server, second) and server.client.get("/readyz").is_success
        return words in str(listed(server)["v2"]["refusal"])

    for path in paths:
        path.touch()
    for harm, words in [
        (lambda path: path.name == MANIFEST or path.write_bytes(bytes(path.stat().st_size)), "checksum differs"),
        (lambda path: path.write_bytes(b""), "damaged or isn't ours"),
        (lambda path: path.unlink(), "No such file"),
    ]:
        for path in paths:
            harm(path)
        wait_for(partial(refusal_is, words))
    assert server.client.post("/explain", json=DEMO_REQUEST).is_success  # Its first use
    copy_over(second)
    wait_for(partial(refusal_is, "None"))
    assert server.log.count("Loaded model") == 1

    shutil.copyfile(tmp_path / "v1" / MANIFEST, served / MANIFEST)  # The start of a copy of the version below
    wait_for(partial(refusal_is, "No such file"))
    assert not serves(server, second, DEMO_REQUEST | {"model_version": "v1"})
    copy_over(other)
    wait_for(partial(serves, server, other))


def test_each_rollback_goes_one_further_whichever_server_gets_it(add, serve, tmp_path):
    for number in (1, 2, 3):
        add(f"v{number}", number)
    servers = [serve(tmp_path, "--admin-key", "admin-key") for _ in range(2)]
    assert [each.client.post("/admin/rollback", headers=ADMIN).json()["pinned"] for each in servers] == ["v2", "v1"]


def test_a_replacement_worker_that_cannot_start_leaves_the_others_serving(add, serve, tmp_path):
    first, server = add("v1", 1), serve(tmp_path, "--workers", 2)
    wait_for(lambda: server.log.count("startup complete") == 2)
    (tmp_path / ".pin.json").write_text("damaged")
    psutil.Process(int(re.search(r"server process \[(\d+)", server.log)[1])).kill()
    wait_for(lambda: server.log.count("Replacing worker") == 2)
    assert serves(server, first)
    (tmp_path / ".pin.json").unlink()
    wait_for(lambda: server.log.count("startup complete") == 3)


def listed(server):
    return {each["name"]: each for each in server.client.get("/versions").json()["versions"]}


def gauges(server):
    return dict(re.findall(r"^dinserve_(held|refused)_versions (\d+)", server.client.get("/metrics").text, re.M))


def test_a_stray_name_is_held_back_and_blocks_nothing(add, serve, tmp_path):
    first, second = add("1", 1), add("2", 2)
    server = serve(tmp_path, "--admin-key", "admin-key")
    subprocess.run(["cp", "-r", first.path, tmp_path / "backup"], check=True)
    (tmp_path / "logs").mkdir()
    wait_for(lambda: "Holding back backup" in server.log)
    assert "doesn't follow the pattern" in listed(server)["backup"]["refusal"]
    assert listed(server)["backup"]["same_as"] == "1"
    assert gauges(server) == {"held": "0", "refused": "0"}

    dated = add("20270104", 9)
    wait_for(lambda: gauges(server) == {"held": "1", "refused": "0"})
    assert serves(server, second)
    third = add("3", 3)
    wait_for(lambda: serves(server, third))
    assert states(server) == dict.fromkeys(["logs", "backup", "20270104"], "held back") | {
        "3": "serving",
        "2": "not loaded",
        "1": "not loaded",
    }
    with pytest.raises(RuntimeError, match=r"can't tell which of 20270104, 3 is the newest.*Move those"):
        serve(tmp_path)

    assert server.client.post("/admin/pin", json={"version": "backup"}, headers=ADMIN).json()["pinned"] == "backup"
    assert serves(server, first)
    server.client.delete("/admin/pin", headers=ADMIN)
    assert serves(server, third)
    assert [server.log.count(f"Holding back {name}") for name in ("backup", "20270104")] == [1, 1]

    server.client.post("/admin/pin", json={"version": "20270104"}, headers=ADMIN)  # The way to a new pattern
    for name in "123":
        (tmp_path / name).rename(tmp_path / f".{name}")
    server.client.delete("/admin/pin", headers=ADMIN)
    assert serves(server, dated)
    wait_for(partial(serves, server, add("20270105", 10)))
    assert gauges(server) == {"held": "0", "refused": "0"}


def test_links_and_copies_are_one_version_and_a_rollback_changes_the_model(add, serve, tmp_path):
    first, second = add("1", 1), add("2", 2)
    (tmp_path / "latest").symlink_to("2")
    shutil.copytree(second.path, tmp_path / "3"), shutil.copytree(first.path, tmp_path / "4")
    server = serve(tmp_path, "--admin-key", "admin-key", "--loaded-versions", 3)
    assert states(server) == dict.fromkeys(["latest", "4", "3"], "held back") | {"2": "serving", "1": "loaded"}
    assert "same model version as 1, which is older than 2" in listed(server)["4"]["refusal"]
    assert gauges(server) == {"held": "1", "refused": "0"}
    assert serves(server, second, DEMO_REQUEST | {"model_version": "latest"})

    for pinned in ("latest", "3", "2"):
        server.client.post("/admin/pin", json={"version": pinned}, headers=ADMIN)
        assert states(server)[pinned] == "serving"
        assert server.client.post("/admin/rollback", headers=ADMIN).json()["pinned"] == "1"
        assert serves(server, first)
        if pinned == "latest":
            assert server.log.count("Loaded model") == 2
    assert server.client.post("/admin/rollback", headers=ADMIN).status_code == 409

    server.client.post("/admin/pin", json={"version": "4"}, headers=ADMIN)  # Released again
    assert serves(server, first)
    assert server.client.post("/admin/rollback", headers=ADMIN).json()["pinned"] == "2"
    server.client.post("/admin/pin", json={"version": "latest"}, headers=ADMIN)
    repoint(tmp_path / "latest", "1")
    wait_for(lambda: serves(server, first))


def repoint(link, target):
    (draft := link.with_name(".link")).symlink_to(target)
    draft.replace(link)


def test_a_served_link_is_followed_when_it_moves_but_not_to_another_model(serve, tmp_path):
    first, second = relabelled(tmp_path / "b", 1, name="clicks"), relabelled(tmp_path / "a", 2, name="clicks")
    relabelled(tmp_path / "c", 3, name="installs")
    repoint(link := tmp_path / "current", "b")
    server = serve(link)
    assert serves(server, first)
    repoint(link, "a")
    wait_for(lambda: serves(server, second))
    repoint(link, "c")
    wait_for(lambda: "Holding back c" in server.log)
    assert states(server) == {"c": "held back", "a": "serving"}
    assert "the model installs, and the model in service is clicks" in listed(server)["c"]["refusal"]
    in_a_folder = relabelled(tmp_path / "models" / "v1", 4, name="clicks")
    repoint(link, "models")
    wait_for(lambda: serves(server, in_a_folder))


def test_what_is_unverified_is_shown_and_a_damaged_version_is_served_from_its_copy(serve, tmp_path):
    old = relabelled(tmp_path / "v1", 1, None)
    stored = json.loads((old.path / MANIFEST).read_text())
    del stored["unverified"]
    (old.path / MANIFEST).write_text(json.dumps(stored | {"format_version": 1}))
    server = serve(tmp_path, "--admin-key", "admin-key")
    assert "never compared" in server.client.get("/model").json()["unverified"][0]

    second = relabelled(tmp_path / ".v2", 2)
    shutil.copytree(second.path, tmp_path / ".v3")
    second.file("head").write_bytes(b"damaged")
    for name in ("v2", "v3"):
        (tmp_path / f".{name}").rename(tmp_path / name)
    wait_for(lambda: states(server) == {"v3": "serving", "v2": "refused", "v1": "not loaded"})
    wait_for(partial(serves, server, relabelled(tmp_path / "v4", 4, unverified=("maxlen is 20",))))
    assert re.search("WARNING.*unverified.*maxlen is 20", server.log, re.IGNORECASE)
    shown = {name: (each["verified_against"], each["unverified"]) for name, each in listed(server).items()}
    assert shown["v4"] == ("torch", ["maxlen is 20"])
    assert shown["v3"] == ("torch", [])
    assert shown["v1"][0] is None and "never compared" in shown["v1"][1][0]

    relabelled(tmp_path / "v5", 4)  # The same model version, now with a check
    server.client.post("/admin/pin", json={"version": "v5"}, headers=ADMIN)
    assert server.client.get("/model").json()["unverified"] == []
