"""Reading a CSV or Parquet file, with every CSV cell as its exact text."""

import csv
import glob
import gzip
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import duckdb

from dinserve.errors import ExportError

Column = tuple[str, list[Any]]

_SEPARATORS = ",;\t|"
_OFFLINE: dict[str, Any] = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}


def read_table(path: Path, is_expected: Callable[[str], bool], expected: str) -> list[Column]:
    """The columns with their names. A CSV starts at the first line that has an expected name among several."""
    try:
        names, *rows = (
            _parquet_rows(path)
            if path.suffix.lower() in (".parquet", ".pq")
            else _csv_rows(path, is_expected, expected)
        )
    except UnicodeDecodeError:
        raise ExportError(f"can't read {path}: save it as UTF-8") from None
    except (duckdb.Error, csv.Error, gzip.BadGzipFile, EOFError) as error:
        raise ExportError(f"can't read {path}: {str(error).splitlines()[0]}") from None
    return [(name, [row[index] for row in rows]) for index, name in enumerate(names)]


def _parquet_rows(path: Path) -> list[Sequence[Any]]:
    with duckdb.connect(config=_OFFLINE) as database:
        table = database.read_parquet(glob.escape(str(path.resolve(strict=True))), hive_partitioning=False)
        return [table.columns, *table.fetchall()]


def _csv_rows(path: Path, is_expected: Callable[[str], bool], expected: str) -> Iterator[Sequence[Any]]:
    """Not DuckDB's reader, which may take an apostrophe for the quote, or skip rows of data as a title."""
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    with opener(path, "rt", encoding="utf-8-sig", newline="") as file:
        for header_line, line in enumerate(file, 1):  # noqa: B007
            splits = {separator: next(csv.reader([line], delimiter=separator)) for separator in _SEPARATORS}
            separator, names = max(splits.items(), key=lambda each: sum(map(is_expected, each[1])))
            if len(names) > 1 and any(map(is_expected, names)):
                break
        else:
            raise ExportError(f"{path} has no header line with {expected}")
        yield names
        reader = csv.reader(file, delimiter=separator, strict=True)
        for row in reader:
            if any(map(str.strip, row)):
                if len(row) < len(names) or any(row[len(names) :]):
                    where = f"line {header_line + reader.line_num}"
                    raise ExportError(f"{path} has {len(names)} cells in its header, and {len(row)} in {where}")
                yield row
