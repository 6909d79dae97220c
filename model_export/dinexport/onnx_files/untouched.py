"""The file as it is, in ONNX Runtime. A bundle must score as this does."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dinexport.onnx_files.inputs import FileInput
from dinexport.tracing.ranker import Rows
from dinserve.errors import ExportError, first_line
from dinserve.onnx_session import open_session


class Column(NamedTuple):
    output: str
    place: int


class UntouchedFile:
    def __init__(self, path: Path, inputs: Sequence[FileInput]) -> None:
        self._inputs = inputs
        self.fixed_rows = next(filter(None, (each.fixed_rows for each in inputs)), None)
        try:
            self._session = open_session(path, optimised=False)
        except Exception as error:  # ONNX Runtime's errors have no common class.
            is_custom = "is not a registered function/op" in str(error)
            advice = ". A server has no custom operators: convert the model without them" * is_custom
            raise ExportError(f"ONNX Runtime can't load {path}: {first_line(error)[:400]}{advice}") from None

    def matrices(self, rows: Rows) -> dict[str, NDArray[np.float64]]:
        """As [rows, columns], each output that has floats for each row. It raises what ONNX Runtime does."""
        feed = {each.name: each.joined(rows) for each in self._inputs}
        count = len(feed[self._inputs[0].name])
        step, parts = self.fixed_rows or max(count, 2), dict[str, list[NDArray[np.float64]]]()
        for start in range(0, count, step):  # Rows repeat to fill a call, since one alone trips a graph that squeezes.
            places = np.arange(start, start + step) % count
            results = self._session.run(None, {name: each[places] for name, each in feed.items()})
            for output, result in zip(self._session.get_outputs(), results, strict=True):
                if isinstance(result, np.ndarray) and result.dtype.kind == "f" and (result.shape or (1,))[0] == step:
                    parts.setdefault(output.name, []).append(result.reshape(step, -1).astype(np.float64))
        return {name: np.concatenate(each)[:count] for name, each in parts.items()}

    def scores(self, columns: Sequence[Column], rows: Rows) -> NDArray[np.float64]:
        """[rows, columns], with NaN if the graph can't take these rows."""
        try:
            matrices = self.matrices(rows)
            return np.stack([matrices[output][:, place] for output, place in columns], 1)
        except Exception:
            return np.full((len(next(iter(rows.values()))), len(columns)), np.nan)
