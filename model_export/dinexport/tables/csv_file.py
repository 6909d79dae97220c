"""Reading a CSV file, with every cell as its exact text and every line accounted for."""

import csv
import io
import logging
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from itertools import islice
from pathlib import Path

import polars as pl

from dinexport.tables.columns import plain
from dinserve.errors import TableError
from dinserve.json_lines import open_unzipped

log = logging.getLogger(__name__)

_SEPARATORS = (",", ";", "\t", "|", "::")
_UNIT_SEPARATOR = "\x1f"  # Stands in for "::", since CSV readers take one character.
_QUOTE, _BREAK = "\ufdd0", "\ufdd1"  # Stand in for these in a cell's text. Unicode keeps them for such uses.
_MOST_TITLE_LINES = 100


def read_csv(
    path: Path, wanted: Collection[str], header: Sequence[str] | None, choose: Callable[[Sequence[str]], dict[str, int]]
) -> pl.DataFrame:
    """The columns that `choose` picks from the names. Cells are trimmed, and blank lines are no rows."""
    with open_unzipped(path, TableError) as file:
        data = file.read().removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    data += b"\n" * (not data.endswith(b"\n"))
    top = [line.decode() for line in islice(io.BytesIO(data), _MOST_TITLE_LINES)]
    at, separator, cells = _first_line(path, top, set(map(plain, wanted)), header)
    if titles := [line.strip() for line in top[:at] if line.strip("\n " + separator)]:
        log.warning("%s: skipped %d lines above line %d as a title, from %.80r", path, len(titles), at + 1, titles[0])
    names, skipped = header or cells, at + (not header or list(map(plain, cells)) == list(map(plain, header)))
    chosen, width = choose(names), len(names)
    if separator == "::":  # Such files quote nothing.
        data, separator = data.replace(b"::", _UNIT_SEPARATOR.encode()), _UNIT_SEPARATOR
    elif b'"' in data:
        data = _one_line_a_row(path, data, sum(len(each.encode()) for each in top[:skipped]), separator, width)
    blank = _blank_lines(path, data, skipped, separator, width)
    rows = pl.scan_csv(
        data,
        has_header=False,
        skip_lines=skipped,
        separator=separator,
        quote_char=None if separator == _UNIT_SEPARATOR else '"',
        schema=dict.fromkeys(map(str, range(width)), pl.String),
        truncate_ragged_lines=True,
        missing_columns="insert",
        extra_columns="ignore",
    ).select(pl.nth(at).alias(name) for name, at in chosen.items())
    has_stand_ins = _QUOTE.encode() in data or _BREAK.encode() in data
    text = pl.all().str.replace_many([_QUOTE, _BREAK], ['"', "\n"]) if has_stand_ins else pl.all()
    table = rows.select(text.str.strip_chars().replace("", None)).collect(engine="streaming")
    return table.filter(~pl.int_range(pl.len()).is_in(blank.to_list())) if len(blank) else table


def _first_line(
    path: Path, lines: list[str], wanted: set[str], header: Sequence[str] | None
) -> tuple[int, str, list[str]]:
    """The place, separator and cells of the first line with the most wanted names, or as wide as `header`."""
    csv.field_size_limit(2**30)
    splits = [
        (at, each, line.rstrip("\n").split(each) if each == "::" else next(csv.reader([line], delimiter=each), []))
        for at, line in enumerate(lines)
        for each in _SEPARATORS
    ]
    found = f"It begins {''.join(lines).strip()[:200]!r}"
    if header:
        for at, separator, cells in splits:
            filled = sum(bool(each.strip()) for each in cells)  # A spreadsheet pads a title with empty cells.
            if len(cells) == len(header) and filled > (len(header) > 2):
                return at, separator, cells
        raise TableError(f"{path} has no line of {len(header)} cells, as the config's header has. {found}")

    def matches(split: tuple[int, str, list[str]]) -> tuple[int, bool]:
        """A name that is alone on its line may be a title, so any other line beats it."""
        return len(wanted.intersection(map(plain, split[2]))), len(split[2]) > 1

    if not matches(best := max(splits, key=matches))[0]:
        raise TableError(f"{path} has no header line with any of {', '.join(sorted(wanted))[:500]}. {found}")
    return best


def _one_line_a_row(path: Path, data: bytes, start: int, separator: str, width: int) -> bytes:
    """With stand-ins for line breaks in cells, and for quotes that don't enclose one. Polars would pair those too."""
    cells, end = f'(?:(?:"[^"]*")+|[^"{separator}]*)', f"[{separator}\n]"
    is_ordinary = pl.first().str.contains(f"^{cells}(?:[{separator}]{cells})*$")
    if pl.scan_lines(data).select(is_ordinary.all()).collect(engine="streaming").item():
        return data
    ordinary = f'(?:(?:"[^"\n]*+")++{end}|[^"]*{end})*+'
    odd_cell = re.compile(f'{ordinary}( *"((?:[^"]++|"")*+)" *(?={end})|[^{separator}\n]*){end}?'.encode())
    view, pieces, done, starts = memoryview(data), list[bytes | memoryview](), 0, defaultdict[bool, list[int]](list)
    for match in odd_cell.finditer(data, start):
        (first, last), cell, quoted = match.span(1), match[1], match[2] is not None
        if quoted and b"\n" in cell:
            starts[quoted := _is_one_cell(path, data, first, last, separator.encode(), width)].append(first)
        cell = cell.strip().replace(b"\n", _BREAK.encode()) if quoted else cell.replace(b'"', _QUOTE.encode())
        pieces += [view[done:first], cell]
        done = last
    for quoted, places in starts.items():
        reading = "a cell with line breaks" if quoted else "text, since whole rows lie between them"
        line = data.count(b"\n", 0, places[0]) + 1
        log.warning("%s: read %d pairs of quotes as %s, the first from line %d", path, len(places), reading, line)
    return b"".join([*pieces, view[done:]])


def _is_one_cell(path: Path, data: bytes, first: int, last: int, separator: bytes, width: int) -> bool:
    """Of quotes on different lines. Two stray ones look the same, but then each of those lines is as wide as a row."""
    lines = data[data.rfind(b"\n", 0, first) + 1 : data.find(b"\n", last)].split(b"\n")
    widths = [line.count(separator) + 1 for line in lines if line]
    signs_of_rows = [len(widths) > 2, separator == b"\t"]  # Text often has commas, and seldom tabs.
    if set(widths) != {width} or data.count(separator, first, last) + 1 < width or not any(signs_of_rows):
        return True
    if all(signs_of_rows):
        return False
    line = data.count(b"\n", 0, first) + 1
    raise TableError(
        f"{path}: lines {line} to {line + len(lines) - 1} could be {len(widths)} rows, or one with a cell that begins "
        f"{data[first:last].decode()!r:.40}. Remove the stray quotes, or save the table as Parquet"
    )


def _blank_lines(path: Path, data: bytes, skipped: int, separator: str, width: int) -> pl.Series:
    """Their places. Any other short line is refused: Polars would fill it up, and so hide a lost cell or a cut file."""

    def cells(line: pl.Expr) -> pl.Expr:
        return line.str.count_matches(separator, literal=True) + 1

    line, doubtful = pl.col("line"), cells(pl.col("line")) != width
    if separator != _UNIT_SEPARATOR and b'"' in data:
        doubtful |= line.str.contains(f'^(?:[^"]|"[^"]*")*"[^"]*[{separator}]')
        line = line.str.replace_all('"[^"]*"', "x")
    lines = pl.scan_lines(data, name="line").with_row_index("at").slice(skipped).filter(doubtful)
    lines = lines.with_columns(bare=line).with_columns(cells=cells(pl.col("bare")))
    too_long = cells(pl.col("bare").str.strip_chars_end(separator)) > width
    odd = lines.filter((pl.col("cells") < width) | too_long).collect(engine="streaming")
    if len(wrong := odd.filter(pl.col("line").str.strip_chars(separator + " \t") != "")):
        at, text, _, count = wrong.row(0)
        number = at + 1 + sum(each.count(_BREAK.encode()) for each in islice(io.BytesIO(data), at))
        shown = text.replace(_QUOTE, '"').replace(_BREAK, "\n").replace(_UNIT_SEPARATOR, "::")
        raise TableError(f"{path} has {width} cells in its header, and {count} in line {number}: {shown!r:.200}")
    return odd.filter(pl.col("cells") == 1)["at"] - skipped
