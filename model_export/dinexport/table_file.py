"""Reading a CSV or Parquet file, with every CSV cell as its exact text."""

import glob
from pathlib import Path
from typing import Any

import duckdb

from dinserve.errors import ExportError

_OFFLINE: dict[str, Any] = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}


def read_table(path: Path) -> dict[str, list[Any]]:
    """The columns by name. DuckDB works out a CSV's separator and quoting, and skips title lines."""
    pattern = glob.escape(str(path.resolve(strict=True)))
    try:
        with duckdb.connect(config=_OFFLINE) as database:
            if path.suffix.lower() in (".parquet", ".pq"):
                table = database.read_parquet(pattern)
            else:
                table = database.read_csv(pattern, header=True, all_varchar=True, comment="", hive_partitioning=False)
            names, rows = table.columns, table.fetchall()
    except duckdb.Error as error:
        raise ExportError(f"can't read {path}: {' '.join(str(error).splitlines()[:3])[:400]}") from None
    return {name: [row[index] for row in rows] for index, name in enumerate(names)}
