"""Reading a check: requests or raw rows, with the scores that the framework gave them."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from dinexport.export.checks import Expected, read_expected
from dinexport.export.preprocessing import is_null
from dinexport.readers.pickles import origin_of
from dinexport.tables.cells import as_numbers
from dinexport.tables.table_file import parts_of, read_table
from dinexport.tables.table_requests import columns_for, table_requests
from dinserve.bundle.features import Features
from dinserve.errors import ExportError, TableError
from dinserve.json_lines import open_unzipped

_REQUEST, _OPENING_BYTES = re.compile(rb'"request"\s*:\s*\{'), 2**20


def read_check(given: Any, features: Features) -> tuple[str, list[Expected]]:
    """Its name, and its requests. `given` is a file's path, a pandas or polars dataframe, or a dict of columns."""
    path = Path(given) if isinstance(given, str | os.PathLike) else None
    title, where = (path.name, str(path)) if path else ("the check's dataframe", "the check")
    required, optional = columns_for(features)
    score = score_columns(features)
    try:
        if path and _holds_requests((parts := parts_of(path))[0]):
            return title, [each for part in parts for each in read_expected(part, features.output_names)]
        table = read_table(path, [*required, *score], optional) if path else _table(given, features, score)
        columns = [as_numbers(table[name]).to_numpy() for name in score]
        scores = np.stack(columns, 1) if len(columns) > 1 else columns[0]
        return title, [
            Expected(f"{where}, the rows from {rows[0] + 1}", json.dumps(request).encode(), scores[rows])
            for rows, request in table_requests(table, features)
            if request
        ]
    except (TableError, pl.exceptions.PolarsError) as error:
        cause = str(error).partition("\n")[0]
        raise ExportError(cause if where in cause else f"{where}: {cause}") from None


def score_columns(features: Features) -> list[str]:
    """An output's bare name is likely that of its label."""
    if len(features.outputs) > 1:
        return [f"score_{name}" for name in features.output_names]
    return ["framework_score" if "score" in features.by_name else "score"]


def _holds_requests(path: Path) -> bool:
    if not path.is_file():  # A pipe can be read only once, and has no name that would show a table's format.
        return True
    with open_unzipped(path, ExportError) as file:
        start = file.read(_OPENING_BYTES)
    return not start or bool(_REQUEST.search(start))


def _table(given: Any, features: Features, score: list[str]) -> pl.DataFrame:
    """Cell by cell, since polars needs pyarrow to read most of pandas's types."""
    if not isinstance(given, Mapping | pl.DataFrame) and not origin_of(given).startswith("pandas."):
        raise TableError(f"expected a file, a dataframe or a dict of columns, got {origin_of(given)}")
    names = list(given.columns if isinstance(given, pl.DataFrame) else given.keys())
    required, optional = columns_for(features)
    if missing := [name for name in (*required, *score) if name not in names]:
        raise TableError(f"it has no column {missing[0]}, only {', '.join(map(str, names))[:500]}")
    wanted = [name for name in (*required, *optional, *score) if name in names]
    single = {*score} | {
        each.name for each in features.inputs if each.kind == "id" or (each.kind == "dense" and each.width == 1)
    }
    return pl.DataFrame([_column(name, given[name], name in single) for name in wanted])


def _column(name: str, given: Any, is_single: bool) -> pl.Series:
    cells = _plain(given)
    if not isinstance(cells, list):
        raise TableError(f"{name} is {cells!r:.80}: expected a value for each row")
    if is_single:  # Frameworks take and give such columns as [rows, 1].
        cells = [each[0] if isinstance(each, list) and len(each) == 1 else each for each in cells]
    return pl.Series(name, cells, strict=False)


def _plain(value: Any) -> Any:
    if isinstance(value, pl.Series):
        value = value.to_list()
    elif hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list | tuple | range):
        return list(map(_plain, value))
    return None if is_null(value) else value.decode() if isinstance(value, bytes) else value
