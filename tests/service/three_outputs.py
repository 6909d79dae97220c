"""The demo model with two more outputs, which follow from its logit."""

import numpy as np
import onnx
from onnx import compose, parser

from dinserve.bundle.features import Output
from dinserve.bundle.writer import BundleWriter
from dinserve.engines.probes import probes_from_bytes, probes_to_bytes
from tests.service.relabelled import DEMO

OUTPUTS = Output(name="ctr"), Output(name="cvr"), Output(name="seconds", is_probability=False)
_TAIL = """tail (float[n] first) => (float[n, 3] logits)
<int64[1] axis = {1}, float[3] scale = {1, -0.5, 1000}, float[3] shift = {0, -2, 1500}>
{ column = Unsqueeze(first, axis) scaled = Mul(column, scale) logits = Add(scaled, shift) }"""


def from_scores(scores):
    """[candidates, 3], given the demo model's scores."""
    logits = np.log(scores := np.float64(scores)) - np.log1p(-scores)
    return np.stack([scores, 1 / (1 + np.exp(0.5 * logits + 2)), 1000 * logits + 1500], 1)


def with_three_outputs(out, seconds_off_by=0):
    head = compose.add_prefix(onnx.load_from_string(DEMO.read("head")), "demo.", rename_inputs=False)
    head.graph.CopyFrom(compose.merge_graphs(head.graph, parser.parse_graph(_TAIL), [("demo.logits", "first")]))
    jobs, scores = probes_from_bytes(DEMO.read("probes"))
    with BundleWriter(out) as writer:
        for role in DEMO.manifest.files.keys() - {"head", "probes", "summary"}:
            writer.add(role, DEMO.read(role))
        writer.add("head", head.SerializeToString())
        writer.add("probes", probes_to_bytes(jobs, np.float32(from_scores(scores) + np.array([0, 0, seconds_off_by]))))
        writer.seal(DEMO.manifest.features.model_copy(update={"outputs": OUTPUTS}), "three outputs", "torch")
        return writer.commit()
