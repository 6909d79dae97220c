"""The server as a process: settings, start-up, workers and installs."""

import json
import os
import shutil
import socket
import subprocess
import sys

import psutil
import pytest

from dinserve.cli import main
from dinserve.cli.demo import DEMO_BUNDLE, DEMO_REQUEST, DEMO_REQUEST_BY_USER
from dinserve.scoring.model import Model
from tests.cases import ROOT
from tests.models import shop_request
from tests.servers import DINSERVE, free_port, mapped_copies, running, wait_for

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@linux_only
def test_defaults_are_loopback_and_no_torch_and_say_unverified(shop, serve):
    server = serve(shop.bundle.path)
    process = psutil.Process(server.process.pid)
    assert [each.laddr.ip for each in process.net_connections() if each.status == "LISTEN"] == ["127.0.0.1"]
    assert not [each.path for each in process.memory_maps() if "torch" in each.path]
    assert "unverified" in server.log
    assert server.client.get("/healthz").json() == {"status": "ok"}
    assert server.client.get("/readyz").json()["model_version"] == shop.bundle.manifest.model_version


def test_settings_come_from_the_environment_and_a_flag_wins(shop, serve):
    env = os.environ | {"DINSERVE_BUNDLE": str(shop.bundle.path), "DINSERVE_MAX_HISTORY": "2", "DINSERVE_PORT": "1"}
    reply = serve(env=env).client.post("/predict", json=shop_request())
    assert "limit of 2 history entries" in reply.json()["error"]["message"]


@linux_only
def test_four_workers_share_one_copy_of_the_tables(shop, serve):
    server, table = serve(shop.bundle.path, "--workers", "4"), shop.bundle.manifest.files["table/item"]
    wait_for(lambda: server.log.count("startup complete") == 4)
    mappings, size = mapped_copies(server)[table.checksum], table.size
    assert [each.rss >= size for each in mappings] == [True] * 4
    assert sum(each.pss for each in mappings) == pytest.approx(size, rel=0.05)


@pytest.mark.parametrize("workers", ["1", "2"])
def test_a_damaged_bundle_stops_the_start(shop, tmp_path, workers):
    path = shutil.copytree(shop.bundle.path, tmp_path / "bundle")
    (path / shop.bundle.file("table/item").name).write_bytes(b"half")
    command = [*DINSERVE, "serve", path, "--workers", workers, "--port", str(free_port())]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode != 0
    assert "damaged or incomplete" in result.stderr
    assert "Traceback" not in result.stderr


def test_a_port_in_use_stops_the_demo():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        command = [*DINSERVE, "demo", "--port", str(taken.getsockname()[1])]
        result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode != 0
    assert "already in use" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["serve"], "bundle"),
        (["serve", "nowhere"], "not a bundle"),
        (["serve", ".", "--workers", "-1"], "workers"),
        (["serve", ".", "--host", "0.0.0.0"], "needs --api-keys or --allow-anonymous"),
        (["serve", ".", "--host", ""], "needs --api-keys or --allow-anonymous"),
        (["serve", ".", "--api-keys", " , "], "holds no key"),
        (["serve", ".", "--api-keys", "a,b", "--admin-key", "b"], "a key of its own"),
        (["serve", ".", "--tls-cert", __file__], "aren't a PEM certificate"),
    ],
)
def test_bad_arguments_get_one_line(arguments, message):
    with pytest.raises(SystemExit, match=message) as stopped:
        main(arguments)
    assert "\n" not in str(stopped.value)


def test_inspect_shows_a_request_that_works(shop, capsys):
    main(["inspect", str(shop.bundle.path)])
    text = capsys.readouterr().out
    assert "unverified" in text
    assert "5,000 x 16" in text
    assert set(Model(shop.bundle).predict(text.splitlines()[-1].encode())) == {"scores", "model_version"}


def test_a_restart_compiles_nothing(serve):
    serve(DEMO_BUNDLE)
    log = serve(DEMO_BUNDLE, env=os.environ | {"NUMBA_DEBUG_CACHE": "1", "PYTHONUNBUFFERED": "1"}).log
    assert "data loaded" in log
    assert "data saved" not in log


def test_the_demo_runs_from_a_wheel_where_nothing_can_be_cached(tmp_path):
    site = tmp_path / "site"
    install = ["install", "--no-deps", "--no-build-isolation", "--no-compile", "--target", site, ROOT]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True, capture_output=True)
    # Permissions don't bind root. Files where the cache folders would go bind everyone.
    blocked = site / "dinserve" / "kernels" / "__pycache__"
    blocked.touch()
    env = os.environ | {"PYTHONPATH": str(site), "HOME": str(blocked), "XDG_CACHE_HOME": str(blocked)}
    env.pop("NUMBA_CACHE_DIR", None)
    with running([*DINSERVE, "demo"], env) as server:
        wait_for(lambda: "Ctrl-C stops" in server.log)
        reply = server.client.post("/predict", json=DEMO_REQUEST)
        assert reply.text in server.log
        assert "synthetic" in server.log
        by_user = server.client.post("/predict", json=DEMO_REQUEST_BY_USER)
        assert by_user.text in server.log
        (manifest := site / "dinserve" / "cli" / "demo_bundle" / "manifest.json").write_text("")
        wait_for(lambda: f"{manifest.parent} is not a bundle" in server.log)  # So it was the wheel's that was served.
    other, liked, *_ = json.loads(reply.text)["scores"]
    assert liked > 2 * other
    other, _, liked = by_user.json()["scores"]
    assert liked > 2 * other
