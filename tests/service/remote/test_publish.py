import json

import pytest

from dinserve.bundle.reader import Bundle
from dinserve.cli import main
from dinserve.errors import BundleError
from dinserve.scoring.model import Model
from tests.models import by_ids
from tests.servers import wait_for


def versions(deployment, capsys, *options):
    capsys.readouterr()
    main(["versions", "--redis-url", deployment.url, *options])
    return capsys.readouterr().out


def test_a_thin_bundle_is_the_same_version_without_the_large_parts(deployment, capsys):
    thin = Bundle.open(deployment.publish().thin)
    assert thin.manifest.model_version == deployment.bundle.manifest.model_version
    assert set(thin.manifest.left_out) == {"table/item", "catalogue", "catalogue_index"}
    assert not any(thin.file(role).exists() for role in thin.manifest.left_out)
    main(["inspect", str(thin.path)])
    assert "5,000 x 16, in Redis" in capsys.readouterr().out
    with pytest.raises(BundleError, match="needs --redis-url"):
        Model(thin)
    with pytest.raises(SystemExit, match="publish the full one"):
        main(["publish", str(thin.path), "--redis-url", deployment.url])
    with pytest.raises(SystemExit, match="would replace the full bundle"):
        deployment.publish("--thin", deployment.bundle.path)


def test_an_interrupted_publish_is_invisible_and_can_be_rerun(deployment, redis_server, from_files, capsys):
    deployment.publish()
    redis_server.client.flushall()
    redis_server.client.config_set("maxmemory", redis_server.client.info("memory")["used_memory"] + 700_000)
    with pytest.raises(SystemExit, match="maxmemory"):
        deployment.publish()
    assert redis_server.client.dbsize() > 100
    assert "incomplete" in versions(deployment, capsys)
    server = deployment.serve()
    assert server.client.get("/readyz").status_code == 503
    assert "run dinserve publish" in server.client.post("/predict", json=by_ids([1])).json()["error"]["message"]

    redis_server.client.config_set("maxmemory", 0)
    deployment.publish()
    wait_for(lambda: server.client.get("/readyz").status_code == 200, 5)
    assert server.client.post("/predict", json=by_ids([1])).json() == from_files(by_ids([1]))


def test_a_redis_too_small_to_keep_the_model_fails_the_publish(deployment, redis_server):
    redis_server.client.config_set("maxmemory-policy", "allkeys-random")
    redis_server.client.config_set("maxmemory", redis_server.client.info("memory")["used_memory"] + 450_000)
    with pytest.raises(SystemExit, match="maxmemory"):
        deployment.publish()
    assert not deployment.thin.exists()


def test_versions_are_listed_and_removed_without_touching_others(deploy, redis_server, shop, capsys):
    first, second = deploy(redis_server.url).publish(), deploy(redis_server.url, shop.bundle)
    kept = set(redis_server.client.keys())
    second.publish()
    names = [each.bundle.manifest.model_version for each in (first, second)]
    assert [line.split()[:2] for line in versions(first, capsys).splitlines()] == [[name, "complete"] for name in names]
    assert names[1] not in versions(first, capsys, "--remove", names[1])
    assert set(redis_server.client.keys()) == kept
    assert "No version" in versions(first, capsys, "--redis-prefix", "other")
    with pytest.raises(SystemExit, match="holds no version"):
        versions(first, capsys, "--remove", "*")


def test_a_newer_format_is_refused(deployment, redis_server):
    version = deployment.publish().bundle.manifest.model_version
    redis_server.client.hset("dinserve:versions", version, json.dumps({"format_version": 3}))
    assert "format version 3" in deployment.serve().client.get("/readyz").text


def test_a_refill_without_a_table_that_a_thin_bundle_needs_is_named(deployment, redis_server, tmp_path):
    deployment.publish("--min-rows", 0)
    redis_server.client.flushall()
    deployment.publish("--thin", tmp_path / "other")
    assert "publish with a lower --min-rows" in deployment.serve().client.get("/readyz").text
