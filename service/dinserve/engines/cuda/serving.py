"""Setting the GPU engine up for a bundle."""

import logging
from contextlib import suppress

import torch

from dinserve import cuda
from dinserve.bundle.features import Features
from dinserve.bundle.job import REFERENCE_WIDTH
from dinserve.bundle.layout import Layout
from dinserve.bundle.reader import Bundle
from dinserve.engines.cuda.engine import GpuEngine, runs_triton
from dinserve.engines.cuda.tables import CardTables, Place
from dinserve.engines.probes import replay_probes
from dinserve.errors import BundleError, DeviceError, DinserveError, GpuFailure, first_line
from dinserve.settings import Settings

log = logging.getLogger(__name__)

_OLDEST_FOR_CUDA = 7, 5
_SHARE_FOR_TABLES = 0.75  # The rest is for buffers and arenas.


def _places(features: Features) -> list[Place]:
    """Those of the features whose rows the host only passes on. It needs the others to pool or encode them.

    The user's row stays on the host, where a model's own graph makes its entries of it.
    """
    columns = Layout.of(features).candidate
    places = [
        Place(each.name, each.table, None, columns[each.name].start)
        for each in features.inputs
        if each.kind == "id" and each.name in columns
    ]
    for history in () if features.graph else features.histories:
        softmax = any(unit.softmax for unit in features.attention if unit.history == history.name)
        if history.encoder_outputs or (softmax and history.reads in ("nonzero", "borrowed")):
            continue  # The host encodes the entries, or averages those that were sent if none is attended.
        column = 0
        for feature in history.features:
            places.append(Place(feature.name, feature.table, features.first_stream(history), column))
            column += features.width(feature)
    return places


def tables_that_fit(bundle: Bundle, card: cuda.Card, budget: int) -> CardTables | None:
    """Smallest first, within `budget` bytes."""
    manifest, places = bundle.manifest, _places(bundle.manifest.features)
    chosen = {}
    for name in sorted({place.table for place in places}, key=lambda name: manifest.files[f"table/{name}"].size):
        table, role = manifest.features.tables[name], f"table/{name}"
        can_refer = table.width >= REFERENCE_WIDTH and table.rows < 2**31 and not table.max_pooled
        if can_refer and role not in manifest.left_out and (budget := budget - manifest.files[role].size) >= 0:
            chosen[name] = bundle.table(name)
    try:
        return CardTables(chosen, [place for place in places if place.table in chosen], card) if chosen else None
    except torch.OutOfMemoryError:  # Workers load at the same moment, and other programs may share the card.
        log.warning("Rows come from the host, since the card's free memory was taken while the tables loaded")
        return None


def table_budget(card: cuda.Card, settings: Settings) -> int:
    """For one version in one worker, so that every worker has room for its versions and for one more during a swap.

    What the workers already hold counts as theirs to divide, so each new version gets as much as the first did.
    """
    card.release_cache()
    free, workers = card.free_bytes(), settings.worker_count
    share = (free + workers * card.held_bytes()) // workers // (settings.loaded_versions + 1)
    return int(_SHARE_FOR_TABLES * min(share, free))


def _proven_engine(card: cuda.Card, bundle: Bundle, settings: Settings) -> GpuEngine:
    network, probes, budget = bundle.network(), bundle.read("probes"), table_budget(card, settings)
    tables = tables_that_fit(bundle, card, budget) if runs_triton(card) else None
    log.info("Compiling GPU kernels, unless they are cached")
    engine = GpuEngine(network, card, settings.attention, settings.precision, tables, settings.gpu_buffer_mb * 2**20)
    replay_probes(probes, engine)
    held = ", ".join(tables.host) if tables and engine.holds_rows_of else "none"
    log.info("Using %s, %s, in %s. Tables on the card: %s", engine.device, card.name, engine.precision, held)
    return engine


def open_card(bundle: Bundle, settings: Settings, index: int) -> GpuEngine:
    """Raises DeviceError if something is missing, and GpuFailure if what is there doesn't give the right scores."""
    if not cuda.torch_has_a_card():
        cause = f"CUDA {torch.version.cuda} needs a newer driver" if torch.version.cuda else "it is a CPU-only build"
        raise DeviceError(f"torch {torch.__version__} can't use the card: {cause}")
    card = None
    try:
        card = cuda.Card(index)
        if card.capability >= _OLDEST_FOR_CUDA:
            return _proven_engine(card, bundle, settings)
    except BundleError:  # No device would do better.
        raise
    except Exception as error:
        if not isinstance(error, DinserveError):
            log.exception("The GPU engine didn't start")
        failure = first_line(error)
    else:
        raise DeviceError(f"{card.name} is older than compute capability 7.5, which CUDA 13 needs")
    if card:  # Outside the handler, whose traceback holds on to the tables and buffers.
        with suppress(RuntimeError):  # A card that is lost refuses this too.
            card.release_cache()
    raise GpuFailure(f"cuda:{index} failed its start-up proof: {failure}")
