"""`dinserve rollout`, against running servers."""

import json
import os
import re
import subprocess
import sys

import pytest

from dinserve.cli import main
from dinserve.cli.demo import DEMO_REQUEST
from tests.servers import free_port, wait_for
from tests.service.relabelled import relabelled

KEYS = {"DINSERVE_ADMIN_KEY": "admin-key", "DINSERVE_API_KEYS": "scoring-key"}


@pytest.fixture
def start(serve, monkeypatch):
    """Serves a folder, and gives the command the server's own environment."""

    def start(folder):
        server = serve(folder, "--workers", 1, env=os.environ | KEYS)
        for name, value in (KEYS | {"DINSERVE_PORT": server.url.rpartition(":")[2]}).items():
            monkeypatch.setenv(name, value)
        return server

    return start


@pytest.fixture
def rollout(capsys):
    def run(*arguments):
        main(["rollout", *arguments])
        return capsys.readouterr().out

    return run


def states(said):
    return dict(re.findall(r"^(v\d) +\w{12} +(\S+(?: \S+)*)", said, re.MULTILINE))


def test_a_version_goes_from_shadow_to_current_and_back(start, rollout, tmp_path, monkeypatch):
    relabelled(tmp_path / "v1", 1)
    server = start(tmp_path)
    assert states(rollout("pin", "v1")) == {"v1": "serving, pinned"}
    relabelled(tmp_path / "v2", 9)
    assert "v2 shadows v1 on 100% of requests." in rollout("shadow", "v2", "100%")

    def is_compared():
        server.client.post("/predict", json=DEMO_REQUEST, headers={"X-API-Key": "scoring-key"}).raise_for_status()
        return "Rank agreement over" in rollout("status")

    wait_for(is_compared)
    listed = json.loads(rollout("status", "--json"))["rollout"]
    means = [f"{listed[side]['mean_score']:.4g}" for side in ("current", "new")]
    assert re.search(r"Mean score +(\S+) +(\S+)", rollout("status")).groups() == tuple(means)
    assert "v2 has 2.5% of users." in rollout("canary", "v2", "2.5%")
    assert states(rollout("promote"))["v2"].startswith("serving")
    assert states(rollout("back"))["v1"] == "serving, pinned"
    assert states(rollout("canary", "v2", "0.5"))["v2"] == "canary"
    assert "canary" not in rollout("abort")
    assert states(rollout("unpin")) == {"v1": "serving", "v2": "held back"}
    assert states(rollout("promote", "v2", "--force"))["v2"].startswith("serving")

    with pytest.raises(SystemExit, match="no version is being rolled out"):
        rollout("abort")
    with pytest.raises(SystemExit, match=r"the server has no .*/other/models"):
        rollout("status", "--url", f"{server.url}/other")
    monkeypatch.setenv("DINSERVE_ADMIN_KEY", "wrong-key")
    with pytest.raises(SystemExit, match=r"refuses the key in DINSERVE_ADMIN_KEY$"):
        rollout("back")
    monkeypatch.delenv("DINSERVE_ADMIN_KEY")
    assert states(rollout("status"))["v2"].startswith("serving")
    with pytest.raises(SystemExit, match="set DINSERVE_ADMIN_KEY"):
        rollout("back")


def test_with_several_models_all_are_listed_and_a_change_must_name_one(start, rollout, tmp_path):
    for number, name in enumerate(("ctr", "cvr")):
        (tmp_path / name).mkdir()
        relabelled(tmp_path / name / "v1", number)
    start(tmp_path)
    with pytest.raises(SystemExit, match="Name one with --model"):
        rollout("pin", "v1")
    assert states(rollout("pin", "v1", "--model", "cvr")) == {"v1": "serving, pinned"}
    ctr, cvr = rollout("status").split("Model cvr")
    assert ctr.startswith("Model ctr") and (states(ctr), states(cvr)) == ({"v1": "serving"}, {"v1": "serving, pinned"})


@pytest.mark.parametrize("share", ["10", "1", "101%", "nan", "half"])
def test_a_share_that_could_be_misread_is_refused(rollout, capsys, share):
    with pytest.raises(SystemExit):
        rollout("canary", "v2", share, "--url", "no server")
    assert "argument share" in capsys.readouterr().err


def test_it_loads_no_engine_and_fails_without_a_server():
    code = "import sys; sys.modules.update(torch=None, numba=None, onnxruntime=None)\n"
    code += "from dinserve.cli import main; main()"
    url = f"http://ann:secret@127.0.0.1:{free_port()}"
    done = subprocess.run(
        [sys.executable, "-c", code, "rollout", "status", "--url", url], capture_output=True, text=True
    )
    assert done.returncode == 1 and done.stderr.startswith("dinserve: can't reach") and "secret" not in done.stderr
