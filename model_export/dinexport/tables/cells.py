"""A table's columns as ids, numbers and lists, whether their cells are text or have types."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import polars as pl

from dinserve.errors import TableError

_NO_NUMBER = ("na", "n/a", "#n/a", "nan", "null", "none", "\\n")
_EXACT_IN_FLOAT = 2**53


class CellError(TableError):
    def __init__(self, found: str, row: int, expected: str) -> None:
        super().__init__(f"{found} in row {row + 1}: expected {expected}")
        self.found, self.row, self.expected = found, row, expected


def refuse(cells: pl.Series, wrong: pl.Series, expected: str) -> None:
    if wrong.any():
        raise CellError(f"{cells.name} is {cells.filter(wrong)[0]!r:.80}", wrong.arg_true()[0], expected)


@contextmanager
def taken_from_rows(counts: pl.Series) -> Iterator[None]:
    """For reading values of which each row gave so many. An error names the row, and not the value's place."""
    try:
        yield
    except CellError as error:
        raise CellError(error.found, (counts.cum_sum() > error.row).arg_true()[0], error.expected) from None


def plain_text() -> pl.Expr:
    """A frame's columns of text, categories among them, as strings that are null where they are empty."""
    return (pl.selectors.string(include_categorical=True) | pl.selectors.enum()).cast(pl.String).replace("", None)


def without_null_words(cells: pl.Series) -> pl.Series:
    return cells.set(cells.str.to_lowercase().is_in(_NO_NUMBER).fill_null(False), None)


def as_ids(cells: pl.Series) -> pl.Series:
    """Exact text. Integers that a spreadsheet or pandas made floats of are integers again."""
    if cells.dtype.is_float() or cells.dtype.is_decimal():
        whole = cells.fill_nan(None) if cells.dtype.is_float() else cells
        inexact = (whole.abs() >= (2**24 if cells.dtype == pl.Float32 else _EXACT_IN_FLOAT)) & cells.dtype.is_float()
        refuse(cells, (whole != whole.floor()) | inexact, "an id, and not a float that can't hold one exactly")
        return whole.cast(pl.Int128).cast(pl.String)
    if cells.dtype.is_nested():
        raise TableError(f"{cells.name} holds lists: expected one id in each row")
    text = cells.cast(pl.String)
    refuse(text, text.str.contains(r"^\d[.,]\d+[eE]\+\d+$"), "an id, and not one that a spreadsheet has rounded")
    return text.str.strip_suffix(".0") if text.str.contains(r"^-?\d+\.0$").all() else text


def as_numbers(cells: pl.Series) -> pl.Series:
    """Finite float64 or null. A comma is a decimal point if it can't be separating thousands."""
    if cells.dtype.is_nested():
        raise TableError(f"{cells.name} holds lists: expected one number in each row")
    text = cells
    if not cells.dtype.is_numeric() and cells.dtype != pl.Boolean:
        text = without_null_words(cells.cast(pl.String).str.strip_chars().replace("", None))
        commas = text.filter(text.str.contains(",", literal=True))
        if (
            not text.str.contains(".", literal=True).any()
            and not commas.str.contains(r"^[-+]?[1-9]\d{0,2},\d{3}$").all()
        ):
            text = text.str.replace(",", ".", literal=True)
    numbers = text.cast(pl.Float64, strict=False)
    refuse(cells, (numbers.is_null() & text.is_not_null()) | numbers.is_infinite().fill_null(False), "a finite number")
    return numbers.fill_nan(None)


def as_lists(cells: pl.Series, separator: str, *others: str) -> pl.Series:
    """Text is a JSON array, or is cut at any of these separators. An empty cell is an empty list."""
    if isinstance(cells.dtype, pl.List | pl.Array):
        return cells.cast(pl.List(cells.dtype.inner))
    text = cells.cast(pl.String) if cells.dtype == pl.String else as_ids(cells)
    text = text.fill_null("")
    parts = (text.str.replace_many(list(others), [separator]) if others else text).str.split(separator)
    parts = parts.list.eval(pl.element().str.strip_chars()).list.filter(pl.element() != "")
    is_json = text.str.starts_with("[") & text.str.ends_with("]")
    try:
        return text.set(~is_json, "[]").str.json_decode(pl.List(pl.String)).zip_with(is_json, parts)
    except pl.exceptions.PolarsError:
        refuse(text, is_json & text.str.json_path_match("$").is_null(), "a JSON array, since it is in brackets")
        raise


def flattened(lists: pl.Series) -> tuple[pl.Series, pl.Series]:
    """All the lists' values, and each list's length."""
    lengths = lists.list.len().fill_null(0)
    return lists.filter(lengths > 0).explode(), lengths


def read_listed[Read](lists: pl.Series, read: Callable[[pl.Series], Read]) -> tuple[Read, pl.Series]:
    """As `flattened`, with the values as `read` gives them."""
    values, lengths = flattened(lists)
    with taken_from_rows(lengths):
        return read(values), lengths


def as_flags(cells: pl.Series) -> pl.Series:
    """Null where a cell is neither true nor false."""
    words = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}
    text = cells.cast(pl.String).str.to_lowercase().str.replace(r"[.,]0+$", "")
    return text.replace_strict(words, default=None, return_dtype=pl.Boolean)


def is_blank(cells: pl.Series) -> pl.Series:
    """Empty, or a word such as NULL or NaN."""
    if cells.dtype.is_nested():
        raise TableError(f"{cells.name} holds lists: expected one value in each row")
    return without_null_words(cells.cast(pl.String).str.strip_chars().replace("", None)).is_null()


def as_labels(cells: pl.Series, positive_from: float | None = None, *, may_be_blank: bool = False) -> pl.Series:
    labels = as_flags(cells) if positive_from is None else as_numbers(cells) >= positive_from
    unread = labels.is_null() & ~is_blank(cells) if may_be_blank else labels.is_null()
    refuse(cells, unread, "a number" if positive_from is not None else "0 or 1, or else set positive_from")
    return labels


def as_sequences(cells: pl.Series) -> pl.Series:
    """An empty cell is 0."""
    numbers = as_numbers(cells).fill_null(0)
    refuse(cells, (numbers != numbers.floor()) | ~numbers.is_between(0, 2**31 - 1), "a whole number from 0 to 2^31 - 1")
    return numbers.cast(pl.Int32)


def as_weights(cells: pl.Series, needed: pl.Series) -> pl.Series:
    weights = as_numbers(cells)
    refuse(cells, weights.is_null() & needed, "a weight in every row that is trained on")
    refuse(cells, weights < 0, "a weight of 0 or more")
    refuse(cells, weights.cast(pl.Float32).is_infinite(), "a weight that float32 can hold")
    return weights
