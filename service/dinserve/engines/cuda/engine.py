"""The GPU engine."""

import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import islice
from queue import SimpleQueue
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dinserve.arrays import Floats
from dinserve.bundle.job import ENTRY_EXTRAS, Job, references
from dinserve.bundle.network import Network, Unit
from dinserve.cuda import Card
from dinserve.engines.cost import blank_job
from dinserve.engines.cuda.attention import FusedAttention, OnnxAttention
from dinserve.engines.cuda.lane import Lane
from dinserve.engines.cuda.tables import CardTables
from dinserve.engines.engine import Engine, bounds_of, owners_of
from dinserve.errors import DinserveError, Unavailable, first_line
from dinserve.options import AttentionChoice, Precision

log = logging.getLogger(__name__)

LANES = 2
DEFAULT_MEMORY_LIMIT = 2**30
# What ONNX Runtime's arena says at its limit and when the card is full, and what CUDA, cuBLAS and cuDNN say.
OUT_OF_MEMORY = ("Available memory of", "Failed to allocate memory for", "out of memory", "ALLOC(ATION)?_FAILED")

_HEAD, _QUERIES = "/head", "/queries"
_OLDEST_FOR_TRITON = 8, 0


def runs_triton(card: Card) -> bool:
    return card.capability >= _OLDEST_FOR_TRITON


@contextmanager
def _optional(instead: str) -> Iterator[None]:
    """For what the engine can do without. Triton, its compiler and the C compiler each raise errors of their own."""
    try:
        yield
    except Exception as error:
        log.warning("%s, since the kernel can't be had on this card: %s", instead, first_line(error))


class GpuEngine(Engine):
    threads = LANES

    def __init__(
        self,
        network: Network,
        card: Card,
        attention: AttentionChoice = "fused",
        precision: Precision = "fp32",
        tables: CardTables | None = None,
        memory_limit: int = DEFAULT_MEMORY_LIMIT,
    ) -> None:
        """`memory_limit` bounds each buffer and each ONNX Runtime arena. Returns with everything compiled."""
        self._card, self.device = card, f"cuda:{card.index}"
        if not runs_triton(card):
            log.info("Triton doesn't support %s: attention runs in ONNX Runtime, on rows from the host", card.name)
            attention, tables = "onnx", None
        super().__init__(network, attention)
        lanes = [Lane(card, memory_limit) for _ in range(LANES)]
        graphs, warm_lengths = {_HEAD: network.head}, {1}
        if network.queries:
            graphs[_QUERIES] = network.queries[0]
        for unit in network.units:
            if self.paths[unit.name] == "fused" and (fused := self._fused(unit, precision, lanes[0])):
                self._stages.append((fused, unit.history))
                self.precision = precision
            else:
                self._stages.append((in_onnx := OnnxAttention(network, unit, card.device), unit.history))
                warm_lengths.update(in_onnx.warm_lengths)
                self.paths[unit.name], graphs[unit.name] = "onnx", unit.graph
        card.synchronize()  # The lanes' streams don't wait for those uploads, or for the tables'.
        self._tables = tables if tables and self._can_resolve(tables, lanes[0]) else None
        self.holds_rows_of = frozenset(place.feature for place in self._tables.places) if self._tables else frozenset()
        self._lanes: SimpleQueue[Lane] = SimpleQueue()
        for lane in lanes:
            for name, graph in graphs.items():
                lane.add_graph(name, graph)
            self._lanes.put(lane)
        for length in sorted(warm_lengths):
            for _ in range(LANES):  # The queue gives them in turn.
                self._split_to_fit([self._blank(2, length)])
        if self._tables:
            self._prove_tables(self._tables)

    def __del__(self) -> None:
        """Torch would keep the freed memory, where no other worker and no ONNX Runtime session can have it."""
        card = self._card
        vars(self).clear()
        with suppress(RuntimeError):  # A card that has failed refuses this too.
            card.release_cache()

    def _fused(self, unit: Unit, precision: Precision, lane: Lane) -> FusedAttention | None:
        """None unless its kernels compile for this card. Only a launch shows whether they fit."""
        job = self._blank(1, 1)
        with _optional(f"Attention {unit.name!r} runs in ONNX Runtime"), lane.active():
            stage = FusedAttention(self.network, unit, self._card.device, precision)
            parts = job.inputs, job.histories[unit.history], *stage.plan(bounds_of([job], unit.history))
            inputs, entries, *plan = lane.upload([[each] for each in parts])
            stage.run(lane, inputs, entries, plan)
            return stage
        return None

    def _can_resolve(self, tables: CardTables, lane: Lane) -> bool:
        with _optional("Rows come from the host"), lane.active():
            inputs, histories, _ = self._blank(1, 1)
            row_count, *matrices = lane.upload([[each] for each in (np.ones(1, np.int32), inputs, *histories)])
            for history, matrix in zip([None, *range(len(histories))], matrices, strict=True):
                tables.resolve(history, matrix, row_count)
            return True
        return False

    def logits(self, jobs: Sequence[Job]) -> Floats:
        if self.fault:
            raise Unavailable(self.fault)
        try:
            return self._split_to_fit(jobs)
        except Unavailable:
            raise
        except Exception as error:
            self.check_device()
            if self.fault:
                raise Unavailable(self.fault) from error
            raise

    def with_rows(self, job: Job) -> Job:
        job = Job(job.inputs.copy(), tuple(each.copy() for each in job.histories), job.user)
        for place, table in (
            ((each, self._tables.host[each.table]) for each in self._tables.places) if self._tables else ()
        ):
            matrix = job.inputs if place.history is None else job.histories[place.history]
            vectors = matrix[:, place.column : place.column + table.shape[1]]
            referring = np.isnan(vectors[:, 0])
            vectors[referring] = table[vectors[referring, 1].view(np.int32)]
        return job

    def check_device(self) -> None:
        """If even a blank job fails, no batch is the cause. CUDA's errors last until the process ends."""
        try:
            self._split_to_fit([self._blank(1, 1)])
        except Unavailable:
            pass
        except Exception as error:
            self.fault = f"the GPU has failed: {first_line(error)}"

    def _split_to_fit(self, jobs: Sequence[Job]) -> Floats:
        try:
            return self._run_on_a_lane(jobs)
        except Exception as error:
            if not isinstance(error, MemoryError) and not re.search("|".join(OUT_OF_MEMORY), str(error)):
                raise
        # Outside the handler, whose traceback holds on to the failed call's buffers.
        if len(jobs) == 1:
            if not (half := len(jobs[0].inputs) // 2):
                raise Unavailable("the GPU hasn't enough memory for even one candidate")
            jobs = [jobs[0].part(slice(half)), jobs[0].part(slice(half, None))]
        middle = len(jobs) // 2
        return np.concatenate([self._split_to_fit(jobs[:middle]), self._split_to_fit(jobs[middle:])])

    def _run_on_a_lane(self, jobs: Sequence[Job]) -> Floats:
        matrices = [[job.inputs for job in jobs]] + [
            [*(job.histories[index] for job in jobs), np.zeros((1, width + ENTRY_EXTRAS), np.float32)]
            for index, width in enumerate(self.network.entry_widths)
        ]
        row_counts = [[np.array([sum(map(len, parts))], np.int32)] for parts in matrices]
        plans = [stage.plan(bounds_of(jobs, history)) for stage, history in self._stages]
        user_side: dict[str, Sequence[NDArray[Any]]] = {}
        if self.network.user_width:
            user_side = {"user": [job.user for job in jobs], "owners": [owners_of(jobs)]}
        groups: list[Sequence[NDArray[Any]]] = [
            *user_side.values(),
            *matrices,
            *row_counts,
            *([each] for plan in plans for each in plan),
        ]
        lane = self._lanes.get()
        try:
            with lane.active():
                uploaded = iter(lane.upload(groups))
                feed = {name: next(uploaded) for name in user_side}
                inputs, *entries = islice(uploaded, len(matrices))
                feed["inputs"] = inputs
                for history, matrix in [(None, inputs), *enumerate(entries)]:
                    row_count = next(uploaded)
                    if self._tables:
                        self._tables.resolve(history, matrix, row_count)
                if self.network.queries:
                    queries = inputs[:, self.network.queries[1]]
                    queries.copy_(lane.run(_QUERIES, feed, "queries", *queries.shape))
                for (stage, history), plan in zip(self._stages, plans, strict=True):
                    stage.run(lane, inputs, entries[history], list(islice(uploaded, len(plan))))
                return lane.download(lane.run(_HEAD, feed, "logits", len(inputs), *lane.row_shape(_HEAD, "logits")))
        finally:
            self._lanes.put(lane)

    def _blank(self, candidates: int, length: int) -> Job:
        return blank_job(self.network, candidates, [length] * len(self.network.entry_widths))

    def _prove_tables(self, tables: CardTables) -> None:
        """A bundle's probes bring their own rows, so they say nothing of those on the card."""
        with_rows, with_references = self._blank(70, 3), self._blank(70, 3)
        with_rows.user[:] = with_references.user[:] = 1  # A graph may divide by a length or a norm.
        for place in tables.places:
            table = tables.host[place.table]
            for job in (with_rows, with_references):
                matrix = job.inputs if place.history is None else job.histories[place.history]
                numbers, width = np.linspace(len(table) - 1, 0, len(matrix)).astype(np.int64), table.shape[1]
                vectors = matrix[:, place.column : place.column + width]
                vectors[:] = table[numbers] if job is with_rows else references(numbers, width)
                vectors[1::3] = table[numbers[1::3]]  # Real rows among the references, as live updates bring
        if not np.allclose(self.logits([with_references]), self.logits([with_rows]), rtol=1e-6, atol=1e-6):
            raise DinserveError("the tables on the card don't give the scores that the bundle's files give")
