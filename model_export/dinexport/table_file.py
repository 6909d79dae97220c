"""Reading a CSV or Parquet file, with every CSV cell as its exact text."""

import csv
import gzip
import re
import zlib
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import IO, Any

import polars as pl

from dinexport.cells import plain_text
from dinserve.errors import TableError

_SEPARATORS = (",", ";", "\t", "|", "::")
_UNIT_SEPARATOR = "\x1f"  # Stands in for "::", since CSV readers take one character.
_MOST_TITLE_LINES = 100


def plain(name: str) -> str:
    """The same for every way of spelling a column's name."""
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


@contextmanager
def about(path: Path) -> Iterator[None]:
    """Makes errors in cells name their file."""
    try:
        yield
    except TableError as error:
        raise TableError(str(error) if str(path) in str(error) else f"{path}: {error}") from None
    except pl.exceptions.PolarsError as error:  # A column has a type such as a duration.
        raise TableError(f"{path}: {str(error).splitlines()[0][:200]}") from None


def read_table(
    path: Path,
    required: Collection[str],
    optional: Collection[str] = (),
    *,
    header: Sequence[str] | None = None,
    others: bool = False,
    keep_empty: bool = False,
) -> pl.DataFrame:
    """The named columns, under these names however the file spells them, and the rest too if `others`.

    A CSV starts at the first line with the most such names, or has no such line if `header` gives it.
    Its cells are trimmed, and its empty rows are dropped, or with `keep_empty` only its blank lines.
    Empty text is null.
    """
    wanted = dict.fromkeys((*required, *optional))
    path.stat()
    try:
        if path.suffix.lower() in (".parquet", ".pq"):
            names = list(pl.read_parquet_schema(path))
            chosen = _choose(path, names, wanted, required, others)
            frame = pl.scan_parquet(path, glob=False, hive_partitioning=False)
            frame = frame.select(pl.nth(at).alias(name) for name, at in chosen.items())
            return frame.with_columns(plain_text()).collect()
        skipped, separator, names = _layout(path, list(map(plain, wanted)), header)
        chosen = _choose(path, names, wanted, required, others)
        return _read_csv(path, skipped, separator, len(names), chosen, keep_empty)
    except UnicodeDecodeError:
        raise TableError(f"can't read {path}: save it as UTF-8") from None
    except (pl.exceptions.PolarsError, csv.Error, gzip.BadGzipFile, zlib.error, EOFError) as error:
        raise TableError(f"can't read {path}: {str(error).splitlines()[0][:200]}") from None


def _choose(
    path: Path, names: Sequence[str], wanted: Collection[str], required: Collection[str], others: bool
) -> dict[str, int]:
    """Each name's column. Several spellings of a name share one."""
    spellings, chosen = defaultdict[str, list[str]](list), dict[str, int]()
    for name in wanted:
        spellings[plain(name)].append(name)
    for at, name in enumerate(names):
        for ours in filter(None, spellings.get(plain(name), [name.strip()] * others)):
            if chosen.setdefault(ours, at) != at:
                raise TableError(f"{path} has more than one column that may be {ours}")
    if missing := [name for name in required if name not in chosen]:
        raise TableError(f"{path} has no column {missing[0]}. It has {', '.join(names)[:500]}")
    return chosen


@contextmanager
def _opened(path: Path, mode: str, **options: Any) -> Iterator[IO[Any]]:
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    with opener(path, mode, **options) as file:
        yield file


@contextmanager
def _lines(path: Path) -> Iterator[IO[str]]:
    with _opened(path, "rt", encoding="utf-8-sig", newline="\n") as file:
        yield file


def _rows(lines: Any, separator: str) -> Any:
    csv.field_size_limit(2**30)
    if separator == "::":  # Such files quote nothing.
        lines = (line.replace("::", _UNIT_SEPARATOR) for line in lines)
        return csv.reader(lines, delimiter=_UNIT_SEPARATOR, quoting=csv.QUOTE_NONE)
    return csv.reader(lines, delimiter=separator)


def _layout(path: Path, wanted: Collection[str], header: Sequence[str] | None) -> tuple[int, str, list[str]]:
    """How many lines come before the rows, the separator, and the columns' names."""
    with _lines(path) as file:
        splits: list[tuple[int, str, list[str]]] = [
            (number, separator, next(_rows([line], separator), []))
            for number, line in enumerate(islice(file, _MOST_TITLE_LINES))
            for separator in _SEPARATORS
        ]
    if header:
        for number, separator, cells in splits:
            filled = sum(bool(each.strip()) for each in cells)  # A spreadsheet pads a title with empty cells.
            if len(cells) == len(header) and filled > (len(header) > 2):
                return number + (list(map(plain, cells)) == list(map(plain, header))), separator, list(header)
        raise TableError(f"{path} has no line of {len(header)} cells, as the config's header has")

    def matches(split: tuple[int, str, list[str]]) -> tuple[int, bool]:
        """A name that is alone on its line may be a title, so any other line beats it."""
        return len({plain(cell) for cell in split[2]}.intersection(wanted)), len(split[2]) > 1

    if not splits or not matches(best := max(splits, key=matches))[0]:
        raise TableError(f"{path} has no header line with any of {', '.join(wanted)[:500]}")
    return best[0] + 1, best[1], best[2]


def _read_csv(
    path: Path, skipped: int, separator: str, width: int, chosen: dict[str, int], keep_empty: bool
) -> pl.DataFrame:
    blank_lines = []
    with _lines(path) as file:  # Polars would fill a short row with nulls, and so hide a lost cell or a cut file.
        reader = _rows(islice(file, skipped, None), separator)
        for number, row in enumerate(reader):
            if len(row) == width:
                continue
            if not any(map(str.strip, row)):
                blank_lines += [number] * (len(row) < 2 <= width)
            elif len(row) < width or any(row[width:]):
                raise TableError(
                    f"{path} has {width} cells in its header, and {len(row)} in line {skipped + reader.line_num}"
                )
    source: Path | bytes = path
    if separator == "::" or not skipped:
        with _opened(path, "rb") as raw:
            source = raw.read().removeprefix(b"\xef\xbb\xbf")
        source = source.replace(b"::", _UNIT_SEPARATOR.encode()) if separator == "::" else source
    frame = pl.scan_csv(
        source,
        has_header=False,
        skip_lines=skipped,
        separator=_UNIT_SEPARATOR if separator == "::" else separator,
        quote_char=None if separator == "::" else '"',
        schema=dict.fromkeys(map(str, range(width)), pl.String),
        truncate_ragged_lines=True,
        missing_columns="insert",
        extra_columns="ignore",
        raise_if_empty=False,
        glob=False,
    )
    cells = frame.select(pl.nth(at).str.strip_chars().replace("", None).alias(name) for name, at in chosen.items())
    kept = ~pl.int_range(pl.len()).is_in(blank_lines) if keep_empty else pl.any_horizontal(pl.all().is_not_null())
    return cells.filter(kept).collect(engine="streaming")
