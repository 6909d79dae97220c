"""Reading a CSV or Parquet file, with every CSV cell as its exact text."""

import glob
from collections.abc import Callable
from pathlib import Path
from typing import Any

import duckdb

from dinserve.errors import ExportError

Column = tuple[str, list[Any]]

_CSV_RULE = "A CSV must be UTF-8, with one kind of line ending and as many cells in every row. "
_OFFLINE: dict[str, Any] = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}


def read_table(path: Path, is_expected: Callable[[str], bool]) -> list[Column]:
    """The columns with their names. DuckDB works out a CSV's separator and quoting.

    A CSV's header is its first row with an expected name, so that a title above it does no harm.
    """
    pattern, is_parquet = glob.escape(str(path.resolve(strict=True))), path.suffix.lower() in (".parquet", ".pq")
    try:
        with duckdb.connect(config=_OFFLINE) as database:
            if is_parquet:
                table = database.read_parquet(pattern)
            else:
                table = database.read_csv(pattern, header=False, all_varchar=True, comment="", hive_partitioning=False)
            names, rows = table.columns, table.fetchall()
    except duckdb.Error as error:
        cause = " ".join(str(error).splitlines()[:3])[:400]
        raise ExportError(f"can't read {path}. {'' if is_parquet else _CSV_RULE}{cause}") from None
    if rows and not is_parquet:
        if len(names) == 1:
            raise ExportError(f"{path} doesn't split into columns. {_CSV_RULE}")
        header = next((at for at, row in enumerate(rows) if any(map(is_expected, filter(None, row)))), 0)
        names, rows = [name or "" for name in rows[header]], rows[header + 1 :]
    return [(name, [row[index] for row in rows]) for index, name in enumerate(names)]
