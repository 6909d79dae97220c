"""Setting the GPU engine up for a bundle."""

import logging
import os
import shutil

import onnxruntime
import torch

from dinserve.bundle import Bundle
from dinserve.errors import DeviceError, DinserveError
from dinserve.features import Features
from dinserve.gpu.engine import GpuEngine
from dinserve.gpu.tables import CardTables, Place
from dinserve.job import REFERENCE_WIDTH
from dinserve.settings import Settings

log = logging.getLogger(__name__)


def _places(features: Features) -> list[Place]:
    """Those of the features whose rows the host only passes on. It needs the others to pool or encode them."""
    places = [
        Place(each.name, each.table, None, features.columns[each.name].start)
        for each in features.inputs
        if each.kind == "id"
    ]
    for history in features.histories:
        softmax = any(unit.softmax for unit in features.attention if unit.history == history.name)
        if history.encoder_outputs or (softmax and (history.masked_by or history.length_from)):
            continue  # The host encodes the entries, or averages those that were sent if none is attended.
        column = 0
        for feature in history.features:
            places.append(Place(feature.name, feature.table, features.first_stream(history), column))
            column += features.width(feature)
    return places


def tables_that_fit(bundle: Bundle, device: torch.device, budget: int) -> CardTables | None:
    """Smallest first, within `budget` bytes."""
    manifest, places = bundle.manifest, _places(bundle.manifest.features)
    chosen = {}
    for name in sorted({place.table for place in places}, key=lambda name: manifest.files[f"table/{name}"].size):
        table, role = manifest.features.tables[name], f"table/{name}"
        can_refer = table.width >= REFERENCE_WIDTH and table.rows < 2**31 and not table.max_pooled
        if can_refer and role not in manifest.left_out and (budget := budget - manifest.files[role].size) >= 0:
            chosen[name] = bundle.table(name)
    return CardTables(chosen, [place for place in places if place.table in chosen], device) if chosen else None


def engine_on(device: torch.device, bundle: Bundle, settings: Settings, table_budget: int) -> GpuEngine:
    tables = tables_that_fit(bundle, device, table_budget)
    log.info(
        "Compiling GPU kernels, unless they are cached. Tables on the card: %s",
        ", ".join(tables.host) if tables else "none",
    )
    limit = settings.gpu_buffer_mb * 2**20
    return GpuEngine(bundle.network(), device, settings.attention, settings.precision, tables, limit)


def open_card(bundle: Bundle, settings: Settings, index: int) -> GpuEngine:
    """Raises DeviceError if something is missing, and DinserveError if what is there doesn't work."""
    if not torch.cuda.is_available():
        cause = f"CUDA {torch.version.cuda} needs a newer driver" if torch.version.cuda else "it is a CPU-only build"
        raise DeviceError(f"torch {torch.__version__} can't use the card: {cause}")
    device, name = torch.device("cuda", index), torch.cuda.get_device_name(index)
    if torch.cuda.get_device_capability(index) < (8, 0):
        raise DeviceError(f"{name} is older than compute capability 8.0")
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        raise DeviceError("Triton needs a C compiler, and there is no gcc or clang")
    onnxruntime.preload_dlls()
    free, _ = torch.cuda.mem_get_info(index)
    try:
        engine = engine_on(device, bundle, settings, free // 2 // settings.workers)
    except DinserveError:
        raise
    except Exception as error:
        log.exception("The GPU engine didn't start")
        raise DinserveError(f"{name} is there, but the engine fails on it: {error}. Try --device cpu") from None
    log.info("Using cuda:%d, %s, in %s, because it was found and works", index, name, settings.precision)
    return engine
