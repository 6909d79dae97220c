"""Writing a table, in the format that its name says."""

import gzip
from contextlib import nullcontext
from io import BytesIO
from pathlib import Path

import polars as pl

from dinexport.tables.table_file import format_of, parts_of
from dinserve.errors import DinserveError
from dinserve.outputs import replacing

_FORMULA, _NUMBER = r"^\s*[-=+@]|^[\t\r]", r"^[-+]?\d+([.,]\d+)?([eE][-+]?\d+)?$"
_ROWS_AT_ONCE = 20_000


def check_is_no_input(out: Path, *inputs: Path) -> None:
    for path in inputs:
        if out.exists() and any(map(out.samefile, parts_of(path))):
            raise DinserveError(f"--out would replace {path}, which is to be read")


def _is_formula(cells: pl.Series) -> pl.Series:
    return cells.str.contains(_FORMULA) & ~cells.str.contains(_NUMBER)


def formula_in(table: pl.DataFrame) -> str | None:
    """The first text that a spreadsheet would run."""
    texts = (pl.Series(table.columns), *table.select(pl.col(pl.String)))
    return next((found[0] for cells in texts if len(found := cells.filter(_is_formula(cells)))), None)


def _as_text(cells: pl.Series) -> pl.Series:
    if cells.dtype.is_nested():
        return (
            cells.to_frame("cell")
            .select(pl.struct("cell").struct.json_encode().str.slice(8))
            .to_series()
            .str.head(-1)
            .replace("null", None)
        )
    return cells


def _guarded(cells: pl.Series) -> pl.Series:
    if cells.dtype != pl.String:
        return cells
    return ("'" + cells).zip_with(_is_formula(cells).fill_null(False), cells)


def csv_bytes(table: pl.DataFrame, with_header: bool = True) -> bytes:
    """Lists are JSON. Text that a spreadsheet would run as a formula gets an apostrophe in front."""
    columns = (
        _guarded(_as_text(each)).alias(name)
        for name, each in zip(_guarded(pl.Series(table.columns)), table, strict=True)
    )
    return pl.DataFrame(list(columns)).write_csv(include_header=with_header).encode()


def write_table(table: pl.DataFrame, out: Path) -> None:
    """`out` is replaced in one step."""
    kind = format_of(out)
    with replacing(out) as file:
        if kind == "Parquet":
            table.write_parquet(content := BytesIO())
            file.write(content.getbuffer())
            return
        is_zipped = out.suffix.lower() == ".gz"
        with gzip.GzipFile("", "wb", 6, file, mtime=0) if is_zipped else nullcontext(file) as stream:
            for number, part in enumerate(table.iter_slices(_ROWS_AT_ONCE)):
                stream.write(csv_bytes(part, not number) if kind == "CSV" else part.write_ndjson().encode())
