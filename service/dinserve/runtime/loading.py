"""From a bundle's folder to a model that is checked and warm."""

import asyncio
import logging
from contextlib import suppress

import orjson

from dinserve.bundle.reader import Bundle
from dinserve.engines.devices import open_engine
from dinserve.errors import RequestError
from dinserve.rows.hiding import Hider, IsErased
from dinserve.scoring.model import Model, run_here
from dinserve.scoring.sampling import RequestSampler
from dinserve.settings import Settings

log = logging.getLogger(__name__)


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
