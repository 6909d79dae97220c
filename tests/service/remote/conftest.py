import json
import random
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

import pytest

from dinserve.bundle.reader import Bundle
from dinserve.cli import main
from dinserve.scoring.model import Model
from dinserve.updates import Updater
from tests.models import BRANDS, by_ids, spelt_out
from tests.service.remote.days import Worker


@dataclass
class Deployment:
    """A bundle and a Redis, as an operator drives them."""

    bundle: Bundle
    url: str
    folder: Path
    start_server: object

    @property
    def thin(self):
        return self.folder / f"thin-{self.bundle.manifest.model_version}"

    @property
    def log(self):
        return self.folder / "updates.sqlite"

    @property
    def updater(self):
        return Updater(self.bundle.path, self.url, update_log=self.log)

    def publish(self, *options):
        arguments = [self.bundle.path, "--redis-url", self.url, "--thin", self.thin, "--update-log", self.log]
        main(["publish", *map(str, [*arguments, *options])])
        return self

    def serve(self, *options, thin=True, timeout_ms=2000, env=None):
        """The default timeout is long, so that a busy test machine isn't taken for a slow Redis."""
        path = self.thin if thin else self.bundle.path
        return self.start_server(path, "--redis-url", self.url, "--redis-timeout-ms", timeout_ms, *options, env=env)


@pytest.fixture
def deploy(stocked_shop, tmp_path, serve):
    return lambda url, bundle=stocked_shop.bundle: Deployment(bundle, url, tmp_path, serve)


@pytest.fixture
def deployment(deploy, redis_server):
    return deploy(redis_server.url)


@pytest.fixture(scope="session")
def from_files(stocked_shop):
    """The reply that the bundle's own files give."""
    model = Model(stocked_shop.bundle)

    def predict(request):
        reply = model.predict(json.dumps(request).encode())
        return reply | {"scores": [float(str(score)) for score in reply["scores"]]}

    return predict


@pytest.fixture(scope="session")
def traffic(from_files):
    """Requests with their replies: by ids alone and spelt out, with unknown and null ids among them."""
    draw, requests = random.Random(0), []
    for index in range(120):
        items = [draw.randint(-5, 5100) for _ in range(draw.randint(1, 60))]
        request = (by_ids if index % 2 else spelt_out)(
            items, [draw.randint(0, 5100) for _ in range(draw.randint(0, 30))]
        )
        request["user"] |= {"user_id": draw.choice([None, *range(55)]), "site": f"site{index}"}
        if index % 4 == 0:
            request["candidates"]["brand"] = [draw.choice([*BRANDS, "new", None]) for _ in items]
        requests.append(request)
    return [(request, from_files(request)) for request in requests]


@pytest.fixture
def worker(redis_server):
    """Starts a `Worker` for a bundle, for the length of the test."""
    with ExitStack() as stack:
        yield lambda bundle, url=redis_server.url: stack.enter_context(closing(Worker(bundle, url)))


@pytest.fixture(scope="session")
def tls(key_and_certificate, needs_redis):
    """Options for redis-server, and the end of a URL that trusts it."""
    key, certificate = key_and_certificate
    files = ["--tls-key-file", key, "--tls-cert-file", certificate, "--tls-ca-cert-file", certificate]
    return [*files, "--tls-auth-clients", "no", "--tls-cluster", "yes"], f"?ssl_ca_certs={certificate}"
