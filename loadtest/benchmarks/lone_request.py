"""How long a request takes on a server that has nothing else to do, and where that time goes."""

import time
from collections.abc import Sequence
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from dinserve.bundle.reader import Bundle
from dinserve.engines.cpu.attention import NO_WEIGHTS, FusedAttention
from dinserve.engines.engine import bounds_of
from dinserve.scoring.model import Model, without_waiting
from loadtest.benchmarks.contenders import Contender
from loadtest.benchmarks.interfaces import Body
from loadtest.traffic.driver import seconds_each

PARTS = ("HTTP and the client", "Parse", "Look up", "Attention", "Head and batching", "Reply")


def milliseconds(contender: Contender, bodies: Sequence[Body]) -> float:
    """The mean, with each sent when the one before is answered."""
    return 1000 * seconds_each(contender.server, contender.messages(bodies), 1)


def _stage_seconds(ours: Contender) -> dict[str, float]:
    families = text_string_to_metric_families(ours.server.client.get("/metrics").text)
    samples = [sample for family in families for sample in family.samples]
    return {each.labels["stage"]: each.value for each in samples if each.name == "dinserve_stage_seconds_sum"}


def _attention_seconds(bundle: Path, bodies: Sequence[Body]) -> float:
    model = Model(Bundle.open(bundle))
    stage, seconds = FusedAttention(model.engine.network.units[0]), 0.0
    for body in bodies:
        (job,) = without_waiting(model.prepare(model.parse(body)))[0].jobs
        bounds, start = bounds_of([job], 0), time.perf_counter()
        stage.run(NO_WEIGHTS, job.inputs, job.histories[0], [bounds])
        seconds += time.perf_counter() - start
    return seconds


def breakdown(ours: Contender, bundle: Path, bodies: Sequence[Body]) -> list[float]:
    """Microseconds for each of PARTS, by the server's metrics. Attention is timed here, and taken from "score"."""
    before, whole, after = _stage_seconds(ours), milliseconds(ours, bodies) / 1000 * len(bodies), _stage_seconds(ours)
    parse, look_up, score, reply = (after[each] - before[each] for each in ("parse", "look_up", "score", "reply"))
    attention = _attention_seconds(bundle, bodies)
    inside = [parse, look_up, attention, score - attention, reply]
    return [1e6 * each / len(bodies) for each in (whole - sum(inside), *inside)]
