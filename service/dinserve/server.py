"""Running the application under uvicorn, in one process or several."""

import copy
import logging
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import uvicorn
from uvicorn.config import LOGGING_CONFIG, STARTUP_FAILURE
from uvicorn.supervisors import Multiprocess

from dinserve.bundle import Bundle
from dinserve.errors import DinserveError
from dinserve.settings import Settings

log = logging.getLogger(__name__)


def _load_app(settings: Settings) -> Any:
    # Imported here so that a parent of several workers doesn't load the engine.
    from dinserve.app import App
    from dinserve.devices import open_engine
    from dinserve.model import Model

    try:
        bundle, source = Bundle.open(settings.bundle), None
        engine = open_engine(bundle, settings)
        if settings.redis_url:
            from dinserve.remote.source import RedisSource

            source = RedisSource(bundle, settings, settings.redis_url.get_secret_value(), engine.holds_rows_of)
        model = Model(bundle, engine, settings.limits, source)
    except DinserveError as error:
        log.error("%s", error)
        sys.exit(STARTUP_FAILURE)
    for unit, path in model.engine.paths.items():
        if path != settings.attention:
            log.warning("The fused kernel doesn't cover %r, which runs several times slower in ONNX", unit)
    return App(model, settings)


def serve(settings: Settings, on_bound: Callable[[], None] = lambda: None) -> None:
    """Runs until SIGINT or SIGTERM. The port is taken first, and answers once the model is checked and warm."""
    manifest = Bundle.open(settings.bundle).manifest
    log_config = copy.deepcopy(LOGGING_CONFIG)
    log_config["loggers"]["dinserve"] = {"handlers": ["default"], "level": "INFO", "propagate": False}
    config = uvicorn.Config(
        partial(_load_app, settings),
        factory=True,
        host=settings.host,
        port=settings.port,
        workers=settings.workers,
        http="httptools",
        ws="none",
        lifespan="on",
        log_config=log_config,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_graceful_shutdown=30,
    )
    log.info("Loading model %s: %s", manifest.model_version, manifest.description)
    log.log(logging.INFO if manifest.verified_against else logging.WARNING, "It is %s", manifest.verification)
    sockets = [config.bind_socket()]
    on_bound()
    if settings.workers > 1:
        supervisor = Multiprocess(config, sockets)
        supervisor.run()
        started = all(worker.exitcode != STARTUP_FAILURE for worker in supervisor.processes)
    else:
        server = uvicorn.Server(config)
        server.run(sockets)
        started = server.started
    if not started:
        sys.exit(STARTUP_FAILURE)
