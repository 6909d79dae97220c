"""Reading a table: a CSV, Parquet or JSON Lines file, or a folder or glob of such parts."""

import csv
import json
import logging
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Literal, NamedTuple
from urllib.parse import unquote

import polars as pl

from dinexport.tables.cells import plain_text
from dinexport.tables.columns import places_of, plain
from dinexport.tables.csv_file import read_csv
from dinexport.tables.joined import SAMPLED_BY
from dinserve.errors import TableError, first_line
from dinserve.json_lines import read_json_lines

log = logging.getLogger(__name__)


class Table(NamedTuple):
    rows: pl.DataFrame
    unread: list[str]
    """The names of its other columns."""


def format_of(path: Path) -> Literal["Parquet", "JSON Lines", "CSV"]:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix in (".parquet", ".pq"):
        return "Parquet"
    return "JSON Lines" if suffix in (".jsonl", ".ndjson", ".json") else "CSV"


def parts_of(path: Path) -> list[Path]:
    """The file itself, or those of a folder or glob in order, without empty ones and those named like `_SUCCESS`."""
    if path.exists() and not path.is_dir():
        return [path]
    base = next(each for each in (path, *path.parents) if each.is_dir())

    def files(found: Iterator[Path]) -> Iterator[Path]:
        for each in found:
            if not any(name.startswith((".", "_")) for name in each.relative_to(base).parts):
                yield from files(each.iterdir()) if each.is_dir() else [each] * bool(each.stat().st_size)

    pattern = re.sub(r"(?<=[^/])\*\*+|\*\*+(?=[^/])", "*", str(path.relative_to(base)))
    if not (parts := set(files(base.iterdir() if base == path else base.glob(pattern)))):
        raise TableError(f"{path} has no files with rows" if base == path else f"No such file or directory: {path}")
    return sorted(parts, key=lambda each: (re.sub(r"\d+", lambda number: number[0].zfill(30), str(each)), each))


@contextmanager
def about(path: Path) -> Iterator[None]:
    """Makes errors name their file."""
    try:
        yield
    except TableError as error:
        raise TableError(str(error) if str(path) in str(error) else f"{path}: {error}") from None
    except UnicodeError as error:
        raise TableError(f"can't read {path}: save it as UTF-8 ({error})") from None
    except (pl.exceptions.PolarsError, csv.Error) as error:
        raise TableError(f"can't read {path}: {first_line(error)[:200]}") from None


def read_table(
    path: Path,
    required: Collection[str],
    optional: Collection[str] = (),
    *,
    header: Sequence[str] | None = None,
    others: bool = False,
) -> pl.DataFrame:
    """As `read_every_row`, without the rows that have nothing in these columns."""
    rows, unread = read_every_row(path, required, optional, header=header, others=others)
    kept = rows.filter(pl.any_horizontal(pl.all().is_not_null())) if rows.width else rows
    if unread and len(kept) < len(rows):
        log.warning("%s: skipped %d rows with nothing in %s", path, len(rows) - len(kept), ", ".join(rows.columns))
    return kept


def read_every_row(
    path: Path,
    required: Collection[str],
    optional: Collection[str] = (),
    *,
    header: Sequence[str] | None = None,
    others: bool = False,
) -> Table:
    """The named columns, under these names however the file spells them, and the rest too if `others`.

    `header` names the columns of a CSV that has no line for that. Empty text is null.
    """
    wanted, parts = dict.fromkeys((*required, *optional)), parts_of(path)
    names, frames = dict[str, None](), list[pl.DataFrame]()

    def choose(found: Sequence[str]) -> dict[str, int]:
        names.update(dict.fromkeys(found))
        return places_of(wanted, found, others)

    for part in parts:
        with about(part):
            if (kind := format_of(part)) != format_of(parts[0]):
                raise TableError(
                    f"{part} would be read as {kind}, and {parts[0]} is {format_of(parts[0])}: give a glob"
                )
            if kind == "CSV":
                frame = read_csv(part, wanted, header, choose)
            else:
                is_json = kind == "JSON Lines"
                scan = _json_cells(part) if is_json else pl.scan_parquet(part, glob=False, hive_partitioning=False)
                chosen = choose(scan.collect_schema().names())
                scan = scan.select(pl.nth(at).alias(name) for name, at in chosen.items())
                frame = scan.with_columns(plain_text()).collect()
            given = _partition(part) if part != path else {}
            chosen = places_of(wanted, list(given), others=False)
            values = list(given.values())
            added = [pl.lit(values[at], pl.String).alias(name) for name, at in chosen.items() if name not in frame]
            frames.append(frame.with_columns(added))
    with about(path):
        rows = pl.concat(frames, how="diagonal_relaxed", rechunk=len(frames) > 1)
    for part, frame in zip(parts, frames, strict=True):
        may_differ = kind == "JSON Lines" or SAMPLED_BY in frame  # A joined day has the columns that its requests had.
        if not may_differ and (lost := [name for name in rows.columns if name not in frame]):
            raise TableError(f"{part} has no column {lost[0]}, which other parts have")
    if missing := [name for name in required if name not in rows]:
        raise TableError(f"{path} has no column {missing[0]}. It has {', '.join(names)[:500] or 'none'}")
    read = {"", *map(plain, rows.columns)}
    return Table(rows, [name.strip() for name in names if plain(name) not in read])


def _partition(part: Path) -> dict[str, str | None]:
    """The columns that Spark and Hive keep in folders' names, as in `day=2026-01-04/part-0.parquet`."""
    pairs = [map(unquote, each.split("=", 1)) for each in part.parent.parts if "=" in each]
    return {name: None if value in ("", "__HIVE_DEFAULT_PARTITION__") else value for name, value in pairs}


def _json_cells(path: Path) -> pl.LazyFrame:
    """As text, like a CSV's. Polars would make floats of long ids, and a column of each of a map's keys."""
    columns, count = defaultdict[str, list[str | None]](list), 0
    for label, row in read_json_lines(path, TableError):
        if not isinstance(row, dict):
            raise TableError(f"{label}: expected one object on each line, and found {json.dumps(row):.80}")
        for name, value in row.items():
            if len(cells := columns[name]) < count:
                cells += [None] * (count - len(cells))
            missing = value is None or value != value
            cells.append(None if missing else str(value) if type(value) in (str, int, float) else json.dumps(value))
        count += 1
    return pl.LazyFrame(
        pl.Series(name, cells + [None] * (count - len(cells)), pl.String) for name, cells in columns.items()
    )
