"""What a graph is given that callers don't send: masks, and padding other than 0. Both follow from a list's length."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from dinexport.tracing.examples import entries_of, matrix
from dinexport.tracing.ranker import Lists, Ranker, Rows
from dinserve.bundle.padding import Padding

_STEPS = ("Add", "Cast", "Clip", "Identity", "Max", "Min", "Mul", "Sub")
"""Those that may stand between an id and its look-up."""
_COMPARISONS = ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")
_ELEMENTWISE = (*_STEPS, *_COMPARISONS)
_MOVES = ("Concat", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze")


class _Editor:
    def __init__(self, graph: ir.Graph) -> None:
        self._graph, self._count = graph, 0
        self._inputs = {each.name: each for each in graph.inputs}

    def _add(self, op: str, *inputs: Any, attributes: Any = None) -> ir.Value:
        values = [
            self._add("Constant", attributes={"value": ir.tensor(each)}) if isinstance(each, np.ndarray) else each
            for each in inputs
        ]
        self._count += 1
        self._graph.append(node := ir.node(op, values, attributes, outputs=[ir.Value(name=f"derived {self._count}")]))
        return node.outputs[0]

    def entries(self, length: str, example: NDArray[Any], side: Padding) -> ir.Value:
        """As `entries_of` gives them, in the example's shape. The length becomes an input if it isn't one."""
        if length not in self._inputs:
            self._inputs[length] = ir.val(length, ir.DataType.INT64, ["rows"])
            self._graph.inputs.append(self._inputs[length])
        shape = example.shape[1:]
        places = np.arange(matrix(example).shape[1])[:: -1 if side == "left" else 1].reshape(shape).copy()
        counts = self._add("Cast", self._inputs[length], attributes={"to": ir.DataType.INT64})
        return self._add("Less", places, self._add("Reshape", counts, np.array([-1, *[1] * len(shape)])))

    def mask(self, name: str, entries: ir.Value, marks_padding: bool) -> None:
        given = self._inputs[name]
        marks = self._add("Not", entries) if marks_padding else entries
        given.replace_all_uses_with(self._add("Cast", marks, attributes={"to": given.dtype}))
        self._graph.inputs.remove(given)

    def fill(self, name: str, entries: ir.Value, filler: NDArray[Any]) -> None:
        """The padding is chosen after each look-up, so that the list's own ids still index the table."""
        given = self._inputs[name]
        pending = [(given, self._add("Identity", filler))]
        while pending:
            value, padding = pending.pop()
            for node, place in list(value.uses()):
                if node.op_type == "Shape" or (node.op_type, place) == ("CastLike", 1):
                    continue
                others = [each for each in node.inputs if each is not None and each is not value]
                is_lookup = node.op_type == "Gather" and place == 1 and not node.attributes.get_int("axis", 0)
                if not (is_lookup or node.op_type in _ELEMENTWISE) or not all(map(_is_fixed, others)):
                    node.replace_input_with(place, self._chosen(entries, value, padding))
                    continue
                inputs = [padding if each is value else each for each in node.inputs]
                result, of_padding = node.outputs[0], self._add(node.op_type, *inputs, attributes=node.attributes)
                if is_lookup:
                    uses = list(result.uses())
                    chosen = self._chosen(self._add("Unsqueeze", entries, np.array([-1])), result, of_padding)
                    for user, at in uses:
                        user.replace_input_with(at, chosen)
                else:
                    pending.append((result, of_padding))

    def _chosen(self, entries: ir.Value, value: ir.Value, padding: ir.Value) -> ir.Value:
        # ONNX Runtime's Where takes no booleans, and a traced comparison may not state its type.
        if value.dtype == ir.DataType.BOOL or getattr(value.producer(), "op_type", None) in _COMPARISONS:
            return self._add(
                "Or", self._add("And", entries, value), self._add("And", self._add("Not", entries), padding)
            )
        return self._add("Where", entries, value, padding)


def _is_fixed(value: ir.Value) -> bool:
    node = value.producer()
    if node is None:
        return value.is_initializer()
    return all(_is_fixed(each) for each in node.inputs[: 1 if node.op_type == "CastLike" else None] if each is not None)


def _is_looked_up(value: ir.Value) -> bool:
    found = [value]
    for each in found:
        reached = {node.outputs[0] for node in each.consumers() if node.op_type in (*_STEPS, *_MOVES)}
        found += reached.difference(found)
    return any((node.op_type, place) == ("Gather", 1) for each in found for node, place in each.uses())


def with_lengths_only(ranker: Ranker, sides: Mapping[str, Padding]) -> Ranker:
    """The same model, taking lists that are padded with 0 on these `sides`, and their lengths in place of masks."""
    lists, example = ranker.lists, dict(ranker.example)
    # Callers send any other row of numbers whole, and so its mask too.
    id_lists = {each.name for each in ranker.graph.graph.inputs if _is_looked_up(each)}
    id_lists.update(*lists.histories, lists.others)
    lists = lists._replace(
        masks={name: mask for name, mask in lists.masks.items() if mask.of in id_lists},
        fillers={name: filler for name, filler in lists.fillers.items() if name in id_lists},
    )
    if not lists.masks and not lists.fillers:
        return ranker
    editor, lengths, length_of = _Editor(ranker.graph.graph), dict(lists.lengths), dict[str, str]()
    for name in (*lists.masks, *lists.fillers):
        listed = lists.masks[name].of if name in lists.masks else name
        aligned = next((each for each in lists.histories if listed in each), [listed])
        length = next((each for each, names in lengths.items() if set(names) & set(aligned)), f"{aligned[0]}_length")
        lengths.setdefault(length, aligned)
        length_of[name], values = length, example[name]
        entries = editor.entries(length, values, sides[listed])
        if name in lists.masks:
            real = (values != 0) != lists.masks[name].marks_padding
            editor.mask(name, entries, lists.masks[name].marks_padding)
            del example[name]
        else:
            real = values != lists.fillers[name]
            editor.fill(name, entries, np.array(lists.fillers[name], values.dtype))
            example[name] = values * real
        example.setdefault(length, matrix(real).sum(1))
    ranker.graph.graph.sort()

    def as_given(rows: Rows) -> Rows:
        given = dict(rows)
        for name, length in length_of.items():
            like, mask = ranker.example[name], lists.masks.get(name)
            real = entries_of(rows[length], matrix(like).shape[1], sides[mask.of if mask else name])
            values = real != mask.marks_padding if mask else np.where(real, matrix(rows[name]), lists.fillers[name])
            given[name] = values.astype(like.dtype).reshape(-1, *like.shape[1:])
        return {name: given[name] for name in ranker.example}

    simpler = Lists(lists.histories, lengths, others=lists.others, sides=lists.sides)
    return ranker._replace(example=example, lists=simpler, score=lambda rows: ranker.score(as_given(rows)))
