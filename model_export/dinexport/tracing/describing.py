"""A ranker's features, by what its graph does with each input."""

from collections.abc import Collection, Sequence
from difflib import SequenceMatcher
from typing import Any

from dinexport.graph.lifting import Program
from dinexport.tracing.examples import matrix
from dinexport.tracing.ranker import Ranker
from dinserve.bundle.features import (
    DenseFeature,
    Feature,
    Features,
    History,
    IdFeature,
    MultiIdFeature,
    OwnGraph,
    RowNumbers,
    Table,
)
from dinserve.errors import ExportError


def features_of(ranker: Ranker, program: Program, user: Collection[str]) -> Features:
    """As the model has them, before any preprocessing, and without the inputs that it doesn't use."""
    lists, ids = ranker.lists, program.ids
    widths = {name: matrix(ranker.example[name]).shape[1] for name in program.inputs if name not in program.unused}
    histories = [used for names in lists.histories if (used := [name for name in names if name in widths])]
    history_of = {name: names for names in histories for name in names}
    measured = {
        length: sorted(found, key=lambda name: name not in history_of)
        for length, names in lists.lengths.items()
        if length in widths and (found := _id_lists(names, lists.histories, ids))
    }
    length_of = {name: length for length, names in measured.items() for name in names}

    def described(name: str) -> dict[str, Any]:
        use = ids[name]
        coding = RowNumbers(through_float32=use.through_float32)
        return {"name": name, "table": use.table, "coding": coding, "numbered": use.numbered}

    def numbers(name: str, width: int) -> DenseFeature:
        return DenseFeature(name=name, width=width, whole=ranker.example[name].dtype.kind in "biu")

    def feature(name: str) -> Feature:
        if name not in ids:
            return numbers(name, widths[name])
        if widths[name] == 1 and name not in lists.others:
            return IdFeature(**described(name))
        rules = {"length_name": length_of.get(name), "pools": "sent" if name in length_of else "padded"}
        sides = lists.sides.get(name, {})
        return MultiIdFeature(**described(name), **rules, **sides, max_length=widths[name], pooling="none")

    inputs = [feature(name) for name in widths if name not in history_of]
    single = [each for each in inputs if isinstance(each, IdFeature) and each.kind == "id"]

    def attribute(name: str) -> str | None:
        """The candidate's feature with the same table, and the likest name if there are several."""
        sharing = [
            each.name for each in single if each.table == ids[name].table and each.name not in (*user, *measured)
        ]
        return max(sharing, key=lambda each: SequenceMatcher(None, name, each).ratio(), default=None)

    def history(names: list[str]) -> History:
        if not (keys := [name for name in names if name in ids]):
            raise ExportError(
                f"a history needs a list whose ids index a table as they are, and none of {', '.join(names)} does. "
                "Hash or bucket the ids before the model, or leave the lists out of history= and send them padded"
            )
        length = next(filter(None, map(length_of.get, keys)), None)
        return History(
            name="history" if len(histories) == 1 else keys[0],
            features=tuple(IdFeature(**described(name), attribute=attribute(name)) for name in keys),
            numbers=tuple(numbers(name, 1) for name in names if name not in ids),
            max_length=widths[keys[0]],
            length_name=length,
            attends="sent" if length else "padded",
            **lists.sides.get(keys[0], {}),
        )

    if not any(each.name not in measured for each in inputs):
        raise ExportError("the model takes nothing that could tell one candidate from another")
    tells_apart = any(each.name not in (*user, *measured) for each in inputs)
    per_request = {*(user if tells_apart else ()), *history_of}
    per_request |= {length for length, names in measured.items() if per_request.intersection(names)}
    unknown_rows = {use.table: use.unknown_row for use in ids.values() if use.unknown_row is not None}
    unknown_rows |= {ids[name].table: row for name, row in ranker.unknown_rows.items() if name in ids}
    return Features(
        tables={
            name: Table(rows=len(rows), width=rows.shape[1], unknown_row=unknown_rows.get(name))
            for name, rows in program.tables.items()
        },
        inputs=tuple(inputs),
        histories=tuple(map(history, histories)),
        same_length=tuple(tuple(names) for names in measured.values() if len(names) > 1),
        lengths_of={length: names[0] for length, names in measured.items()},
        separators={name: each for name, each in ranker.separators.items() if name in ids},
        user=tuple(each.name for each in inputs if each.name in per_request),
        outputs=ranker.outputs,
        graph=OwnGraph(),
    )


def _id_lists(names: Sequence[str], histories: Sequence[Sequence[str]], ids: Collection[str]) -> list[str]:
    """Those of the names that are lists of ids, with one list standing for each history."""
    aligned = [next((each for each in histories if name in each), [name]) for name in names]
    return list(dict.fromkeys(filter(None, (next((name for name in each if name in ids), None) for each in aligned))))
