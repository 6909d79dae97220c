"""What a team does from day to day, made quick: versions derived from one export, and workers in this process."""

import asyncio
import json
import math
import time
from datetime import UTC, datetime

import numpy as np

from dinserve.bundle.calibration import Calibration
from dinserve.bundle.writer import BundleWriter
from dinserve.cli import main
from dinserve.rows.catalogue import build_catalogue, storable
from dinserve.rows.remote.redis_source import RedisSource
from dinserve.scoring.model import Model
from dinserve.settings import Settings
from tests.models import attributes_of, by_ids, spelt_out

ATTRIBUTES = list(attributes_of(1))


def dinserve(*arguments):
    main(list(map(str, arguments)))


def items_file(shift=0, count=40):
    """Another `shift` is another shop, whose items have the same ids."""
    return {item: attributes_of(item + shift) for item in range(1, count + 1)}


def retrained(bundle, out, items, seed, columns=ATTRIBUTES, as_of=0, **identity):
    """Each seed has weights of its own. The items file is taken to have been written just now."""
    identity, manifest = {"items_time": datetime.now(UTC)} | identity, bundle.manifest
    entries = {item: storable([values[name] for name in columns]) for item, values in items.items()}
    with BundleWriter(out) as writer:
        for role in (each for each in manifest.files if not each.startswith("catalogue")):
            is_scaled = role in ("table/item", "special_rows/item")
            data = bundle.read(role)
            writer.add(role, np.frombuffer(data, np.float32) * np.float32(1 + seed / 20) if is_scaled else data)
        for role, data in zip(("catalogue", "catalogue_index"), build_catalogue(entries), strict=True):
            writer.add(role, data)
        catalogue = manifest.features.catalogue.model_copy(update={"attributes": tuple(columns), "as_of_update": as_of})
        writer.seal(manifest.features.model_copy(update={"catalogue": catalogue}), "a shop", None, **identity)
        written = writer.commit()
    time.sleep(0.03)  # What follows is later, by the clock of files too.
    return written


def calibrated(bundle, out, shift=0.3):
    with BundleWriter(out) as writer:
        for role in (each for each in bundle.manifest.files if each != "calibration"):
            writer.add(role, bundle.read(role))
        writer.add("calibration", Calibration([0], [shift], "by hand").to_bytes())
        writer.seal_like(bundle)
        return writer.commit()


def scores_with(bundle, ids, items, twins=None):
    """From the bundle's own files, told every attribute. `twins` gives the ids whose rows stand for others."""
    nulls, twins = dict.fromkeys(ATTRIBUTES), twins or {}
    columns = {name: [(nulls | items.get(id_, {}))[name] for id_ in ids] for name in ATTRIBUTES}
    request = spelt_out([1] * len(ids), [], item_id=[twins.get(id_, id_) for id_ in ids], **columns)
    model = Model(bundle)
    model._filler.wanted = lambda _: {}  # A null stays one.
    return model.predict(json.dumps(request).encode())["scores"]


class Worker:
    """A server's model and its link to Redis. It looks at Redis when it is asked something, and not in between."""

    def __init__(self, bundle, url):
        self.bundle, self._runner = bundle, asyncio.Runner()
        self._source = RedisSource(bundle, Settings(bundle=bundle.path, redis_timeout_ms=5000, cache_rows=50), url)
        self._model = Model(bundle, source=self._source)

    async def _look(self):
        """What it finds holds until the next look, however long compiling a kernel takes."""
        await self._source._follower.poll()
        self._source._follower._confirmed_at = math.inf

    def predict(self, ids):
        async def look_and_score():
            await self._look()
            if not self._source._joined:
                await self._source._join()
            assembled, notes = await self._model.prepare(request)
            return self._model.reply(request, assembled, notes, [self._model.engine.run(assembled.jobs)])

        request = self._model.parse(json.dumps(by_ids(ids, [])).encode())
        return self._runner.run(look_and_score())

    def last_update(self):
        """None if it may lack some."""
        self._runner.run(self._look())
        return None if self._source.may_lack_updates else self._source.overlay.last_update

    def is_stale(self):
        return "stale:updates" in self.predict([1]).get("degraded", {})

    def close(self):
        self._runner.run(self._source.stop())
        self._runner.close()
