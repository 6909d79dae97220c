"""From a bundle's folder to a model that is checked and warm."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import orjson

from dinserve.bundle.reader import Bundle
from dinserve.engines.devices import open_engine
from dinserve.errors import RequestError
from dinserve.rows.hiding import Hider, IsErased
from dinserve.runtime.version_folder import Fingerprint
from dinserve.scoring.model import Model, run_here
from dinserve.scoring.sampling import RequestSampler
from dinserve.settings import Settings

log = logging.getLogger(__name__)


@dataclass(slots=True, eq=False)
class Version:
    name: str
    folder: str
    """Where it was loaded from, which may be a link to `name` or a copy of it."""
    fingerprint: Fingerprint
    model: Model
    aliases: Sequence[str] = ()
    """Every folder that holds this model."""
    in_flight: int = 0
    reported: dict[tuple[str, str], int] = field(default_factory=dict)
    """Its caches' counts that are already in the metrics."""
    on_error: "Callable[[Version, BaseException], None] | None" = None

    @property
    def model_version(self) -> str:
        return self.model.manifest.model_version

    def __enter__(self) -> Model:
        self.in_flight += 1
        return self.model

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.in_flight -= 1
        if error and self.on_error:
            self.on_error(self, error)


def open_model(bundle: Bundle, settings: Settings, is_erased: IsErased | None) -> Model:
    """It blocks. The caller must stop the model's source, once `start_model` has been called."""
    source = None
    engine = open_engine(bundle, settings)
    if settings.redis_url:
        from dinserve.rows.remote.redis_source import RedisSource

        source = RedisSource(bundle, settings, settings.redis_url.get_secret_value(), engine.holds_rows_of)
    for unit, runs_in in engine.paths.items():
        if runs_in != settings.attention:
            log.warning("The fused kernel doesn't cover %r here, so it runs several times slower in ONNX", unit)
    model = Model(bundle, engine, settings.limits, source)
    if is_erased:
        model.source.hider = Hider(model.features, is_erased)
    if settings.metrics and settings.skew_time:
        model.summary = bundle.summary()
    engine.measure()
    return model


async def start_model(model: Model) -> None:
    """Also takes each step once, and grows the engine's buffers, so that no caller pays for that."""
    await model.source.start()
    features, limits, sampler = model.features, model.limits, RequestSampler(model.features)
    for candidates, history in [(1, 0), (500, 20), (20, 20)]:
        request = sampler.request(min(candidates, limits.max_candidates), min(history, limits.max_history))
        if features.catalogue and not history:
            del request["candidates"][features.catalogue.attributes[0]]
        with suppress(RequestError):  # Redis may be down.
            await model.answer(model.parse(orjson.dumps(request)), lambda *work: asyncio.to_thread(run_here, *work))
