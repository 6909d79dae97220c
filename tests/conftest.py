import logging
import os
import shutil
import subprocess
import uuid
from contextlib import ExitStack
from functools import cache

import pytest
from filelock import FileLock
from hypothesis import HealthCheck, settings
from torch.onnx._internal.exporter._registration import ONNXRegistry

from dinexport.export.checkpoint import export_checkpoint
from loadtest.gpu.stand_in_card import Hardware, install
from tests.cases import case_checkpoints, unavailable
from tests.models import export_shop, shop_items
from tests.own_graphs import export_feed
from tests.redis_servers import RedisServer
from tests.servers import DINSERVE, running

# Triton reads this when it is imported, which only the GPU tests do.
os.environ["TRITON_INTERPRET"] = "1"
os.environ["DINSERVE_WORKERS"] = "1"  # Unless a test asks for more.

# torch reads the source of all its 500 translations again for each graph, which is half of an export's time.
ONNXRegistry.from_torchlib = staticmethod(cache(ONNXRegistry.from_torchlib))
# pytest listens to each logger that doesn't propagate, and with a listener torch describes every tensor that it traces.
logging.getLogger("torch.__trace").propagate = True

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def own_state_folder(monkeypatch, tmp_path_factory):
    """Where `publish` and `update` note which update log a Redis has."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.getbasetemp() / f"state-{uuid.uuid4()}"))


@pytest.fixture(scope="session")
def shared_folder(tmp_path_factory, worker_id):
    """One for all the workers of a run."""
    return tmp_path_factory.getbasetemp().parent if worker_id != "master" else tmp_path_factory.getbasetemp()


@pytest.fixture(scope="session")
def case_bundle(shared_folder):
    """A reference case's bundle, exported without its scores."""

    def export(case):
        checkpoint, out = case_checkpoints(case)[0], shared_folder / case.replace("/", "-")
        with FileLock(f"{out}.lock"):  # The workers of one run share it.
            if not out.exists():
                export_checkpoint(checkpoint, checkpoint.with_name("model.json"), out, unverified=True)
            return out

    return export


@pytest.fixture(scope="session")
def shop(tmp_path_factory):
    """A torch model with every kind of feature, and its bundle."""
    return export_shop(tmp_path_factory.mktemp("shop"))


@pytest.fixture(scope="session")
def feed(tmp_path_factory, shop):
    """A model with its own graph, a user side and a fused unit."""
    return export_feed(tmp_path_factory.mktemp("feed"), shop)


@pytest.fixture
def serve():
    """Starts `dinserve serve` with these arguments, for the length of the test."""
    with ExitStack() as stack:
        yield lambda *arguments, env=None: stack.enter_context(running([*DINSERVE, "serve", *arguments], env))


@pytest.fixture(scope="session")
def stocked_shop(tmp_path_factory):
    """The same model, with an item catalogue."""
    return export_shop(tmp_path_factory.mktemp("stocked"), items=shop_items())


@pytest.fixture
def hardware(monkeypatch):
    """Gives this process a stand-in card, whose properties the test may change."""
    install(described := Hardware(), monkeypatch.setattr)
    return described


@pytest.fixture(scope="session")
def needs_redis():
    if not shutil.which("redis-server"):
        unavailable("redis-server")


@pytest.fixture
def redis_server(needs_redis):
    with RedisServer() as server:
        yield server


@pytest.fixture(scope="session")
def key_and_certificate(tmp_path_factory):
    key, certificate = (tmp_path_factory.mktemp("tls") / name for name in ("key.pem", "certificate.pem"))
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=test"
    options = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run(["openssl", *request.split(), *options], check=True, capture_output=True)
    return key, certificate
