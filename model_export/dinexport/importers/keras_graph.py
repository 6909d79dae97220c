"""Reading DeepCTR's DIN out of a Keras layer graph. Any other wiring is refused."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from dinexport.importers.deepctr_columns import check_task, pooled_feature
from dinserve.bundle.features import DenseFeature, Hashed, IdFeature, MultiIdFeature, RowNumbers, Table, Vocabulary
from dinserve.errors import ExportError

_JOINS = {"Concat", "Concatenate", "Flatten", "NoMask"}
_LAYERS = _JOINS | {
    "AttentionSequencePoolingLayer", "Dense", "DNN", "Embedding", "Hash", "InputLayer", "PredictionLayer",
    "SequencePoolingLayer", "WeightedSequenceLayer",
}  # fmt: skip


class Net(NamedTuple):
    hidden: list[int]
    activation: str
    use_bn: bool = False


class Wiring(NamedTuple):
    """What a DIN is made of. A table is named after its layer, and a vocabulary by its path."""

    tables: dict[str, Table]
    head_inputs: list[IdFeature | DenseFeature | None]
    """None is the interest."""
    query: list[IdFeature]
    keys: list[IdFeature]
    maxlen: int
    softmax: bool
    attention: Net
    head: Net


def coding(name: str, dtype: Any, table: Table, hashing: dict[str, Any] | None) -> RowNumbers | Vocabulary | Hashed:
    """`hashing` is the config of the feature's Hash layer."""
    if not hashing:
        return RowNumbers(through_float32=dtype == "float32")
    if "float" in str(dtype) or hashing.get("default_value"):
        raise ExportError(f"{name} is hashed as a float or has a default_value, and neither can be reproduced")
    if path := hashing.get("vocabulary_path"):
        return Vocabulary(name=path)
    buckets = hashing["num_buckets"]
    return Hashed(reserve_padding=hashing["mask_zero"], rows=None if buckets == table.rows else buckets)


class _Call(NamedTuple):
    kind: str
    name: str
    config: dict[str, Any]
    inputs: list["_Call"]

    def expect(self, kind: str, **settings: Any) -> "_Call":
        if self.kind != kind:
            raise ExportError(f"this isn't DeepCTR's DIN: where that has a {kind}, this has {self.name}, a {self.kind}")
        for key, value in settings.items():
            if self.config.get(key, value) != value:
                raise ExportError(f"this isn't DeepCTR's DIN: {self.name} has {key}={self.config[key]!r}")
        return self

    def parts(self) -> Iterator["_Call"]:
        if self.kind not in _JOINS:
            yield self
        else:
            for each in self.expect(self.kind, axis=-1, data_format="channels_last").inputs:
                yield from each.parts()


class _Reader:
    def __init__(self, graph: dict[str, Any]) -> None:
        self._layers = {layer["name"]: layer for layer in graph["layers"]}
        self.tables: dict[str, Table] = {}
        for name, layer in self._layers.items():
            if layer["class_name"] == "Lambda":
                raise ExportError(f"{name} is a transform_fn or another Lambda, which is code and can't be reproduced")
            if layer["class_name"] not in _LAYERS:
                raise ExportError(f"this isn't DeepCTR's DIN, which has no {layer['class_name']} layer such as {name}")

    def call(self, name: str, node: int, *_: Any) -> _Call:
        layer = self._layers[name]
        inputs = [self.call(*each) for each in layer["inbound_nodes"][node]] if layer["inbound_nodes"] else []
        return _Call(layer["class_name"], name, layer["config"], inputs)

    def ids(self, call: _Call) -> tuple[IdFeature, int]:
        """Also how many the input has."""
        (given,) = call.expect("Embedding").inputs
        hashing = given.config if given.kind == "Hash" else None
        entry = (given.inputs[0] if hashing else given).expect("InputLayer")
        table = self.tables[call.name] = Table(rows=call.config["input_dim"], width=call.config["output_dim"])
        (length,) = entry.config["batch_input_shape"][1:]
        how = coding(entry.name, entry.config["dtype"], table, hashing)
        return IdFeature(name=entry.name, table=call.name, coding=how), length

    def one_id(self, call: _Call) -> IdFeature:
        feature, length = self.ids(call)
        if length != 1:
            raise ExportError(f"this isn't DeepCTR's DIN: {feature.name} has {length} ids, and isn't pooled")
        return feature

    def pooled(self, call: _Call) -> MultiIdFeature:
        rows, *length = call.inputs
        length_name, weights = length[0].expect("InputLayer").name if length else None, {}
        if rows.kind == "WeightedSequenceLayer":
            weighted_by = rows.inputs[-1].expect("InputLayer").name
            weights = {"weighted_by": weighted_by, "softmax_weights": rows.config["weight_normalization"]}
            rows = rows.inputs[0]
        return pooled_feature(*self.ids(rows), call.config["mode"], length_name, **weights)

    def head_input(self, call: _Call) -> IdFeature | DenseFeature | None:
        match call.kind:
            case "AttentionSequencePoolingLayer":
                return None
            case "InputLayer":
                (width,) = call.config["batch_input_shape"][1:]
                return DenseFeature(name=call.name, width=width)
            case "SequencePoolingLayer":
                return self.pooled(call)
        return self.one_id(call)


def read_wiring(graph: dict[str, Any]) -> Wiring:
    reader = _Reader(graph)
    if len(graph["output_layers"]) != 1:
        raise ExportError(f"this isn't DeepCTR's DIN: it has {len(graph['output_layers'])} outputs")
    output = reader.call(*graph["output_layers"][0]).expect("PredictionLayer", use_bias=True)
    check_task(output.config["task"])
    logit = output.inputs[0].expect("Dense", units=1, activation="linear", use_bias=False)
    head = logit.inputs[0].expect("DNN", output_activation=None)
    parts = list(head.inputs[0].parts())
    if len(units := [each for each in parts if each.kind == "AttentionSequencePoolingLayer"]) != 1:
        raise ExportError(f"this isn't DeepCTR's DIN: it has {len(units)} attention units")
    unit = units[0].expect(units[0].kind, supports_masking=True, return_score=False)
    query, keys = unit.inputs
    joined = keys.expect("Concat", supports_masking=True).inputs if keys.kind == "Concat" else [keys]
    listed = [reader.ids(each.expect("Embedding", mask_zero=True)) for each in joined]
    return Wiring(
        reader.tables,
        [reader.head_input(each) for each in parts],
        [reader.one_id(each) for each in query.parts()],
        [feature for feature, _ in listed],
        listed[0][1],
        unit.config["weight_normalization"],
        Net(list(unit.config["att_hidden_units"]), unit.config["att_activation"]),
        Net(list(head.config["hidden_units"]), head.config["activation"], head.config["use_bn"]),
    )
