"""Running the application under uvicorn, in one process or several."""

import contextlib
import multiprocessing
import signal
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import uvicorn

from dinserve.api.connections import Doorway, Evictable
from dinserve.api.parent_watch import ParentWatch
from dinserve.api.uvicorn_parts import STARTUP_FAILURE, GuardedProtocol, Supervisor
from dinserve.errors import BundleError
from dinserve.runtime.version_folder import VersionFolder
from dinserve.settings import Settings
from dinserve.sharing.folder import server_folder
from dinserve.telemetry.logs import log_config

# A worker that is silent for longer is replaced. Loading CUDA's libraries and compiling kernels hold Python's lock.
_SILENT_SECONDS, _SILENT_SECONDS_ON_A_CARD = 5, 300


def _create_app(settings: Settings, shared_folder: Path, is_supervised: bool) -> Any:
    parent = multiprocessing.parent_process() if is_supervised else None
    watch = ParentWatch(parent, shared_folder, settings.drain_seconds) if parent else None
    from dinserve.api.app import App  # Here, so that a parent of several workers doesn't load the engine.

    return App(settings, shared_folder, watch)


def _allow_all_open_files() -> None:
    """The usual soft limit, 1,024, is below the limit on connections."""
    with contextlib.suppress(ImportError, ValueError):
        import resource

        _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def serve(settings: Settings, on_bound: Callable[[], None] = lambda: None) -> None:
    """Runs until SIGINT or SIGTERM. The port is taken first, and answers once a model is checked and warm."""
    if not VersionFolder(settings.bundle).names():
        raise BundleError(f"{settings.bundle} is not a bundle, and holds none")
    _allow_all_open_files()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # uvicorn raises it again once it has drained.
    workers = settings.worker_count
    with server_folder() as shared_folder:
        config = uvicorn.Config(
            partial(_create_app, settings, shared_folder, workers > 1),
            factory=True,
            host=settings.host,
            port=settings.port,
            workers=workers,
            ws="none",
            lifespan="on",
            log_config=log_config(settings.log_format),
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=settings.keep_alive_seconds,
            timeout_worker_healthcheck=_SILENT_SECONDS_ON_A_CARD if settings.may_use_a_card else _SILENT_SECONDS,
            timeout_graceful_shutdown=settings.drain_seconds,
            ssl_certfile=settings.tls_cert,
            ssl_keyfile=settings.tls_key,
        )
        sockets = [config.bind_socket()]
        config.http = partial(GuardedProtocol, settings, Doorway(*sockets), Evictable())  # type: ignore[assignment]
        on_bound()
        if workers > 1:
            supervisor = Supervisor(config, sockets)
            supervisor.run()
            started = all(worker.exitcode != STARTUP_FAILURE for worker in supervisor.processes)
        else:
            server = uvicorn.Server(config)
            server.run(sockets)
            started = server.started
    if not started:
        sys.exit(STARTUP_FAILURE)
