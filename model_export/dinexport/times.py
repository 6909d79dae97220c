"""A column of times, however it is spelt, as microseconds since 1970 in UTC."""

import polars as pl

from dinexport.cells import as_numbers, refuse
from dinserve.errors import TableError

SECOND = 10**6
DAY = 86_400 * SECOND

_DAYS = (
    "%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%d-%m-%Y", "%m-%d-%Y", "%d %b %Y",
    "%d %B %Y", "%d-%b-%Y", "%b %d, %Y", "%B %d, %Y", "%b %d %Y",
)  # fmt: skip
_CLOCKS = (" %H:%M:%S%.f", " %H:%M", " %H:%M:%S%.f%#z", " %H:%M%#z", " %I:%M:%S %p", " %I:%M %p", "")
_DIGITS = {8: "%Y%m%d", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}
_UNITS = ((1e11, SECOND), (1e14, 1000), (1e17, 1), (1e20, 0.001))  # Below each size, microseconds per unit
_YEARS = (1900, 2200)


def as_times(cells: pl.Series, time_format: str | None = None) -> pl.Series:
    """Numbers are Unix time, in the unit that their size shows. Text without a zone is UTC."""
    refuse(cells, cells.is_null(), "a time")
    if cells.dtype in (pl.Datetime, pl.Date):
        return cells.dt.epoch("us")
    if cells.dtype == pl.Float32:
        refuse(cells, cells.abs() >= 2**24, "a time, and not one that float32 has rounded")
    text = cells.cast(pl.String)
    if time_format:
        times = _parsed(text, time_format)
        refuse(text, times.is_null(), f"a time as {time_format}")
        return times
    if not len(text) or text.head(1).str.contains(r"^-?\d+([.,]\d+)?([eE]\+?\d+)?$").all():
        return _from_numbers(cells, text)
    return _from_text(text)


def _parsed(text: pl.Series, time_format: str) -> pl.Series:
    try:
        times = text.str.to_datetime(time_format, time_unit="us", strict=False)
    except pl.exceptions.PolarsError as error:
        raise TableError(f"time_format {time_format!r}: {str(error).splitlines()[0]}") from None
    return times.dt.epoch("us").set(~times.dt.year().is_between(*_YEARS).fill_null(True), None)


def _from_numbers(cells: pl.Series, text: pl.Series) -> pl.Series:
    if cells.dtype == pl.String:
        refuse(text, text.str.contains(r"^\d[.,]\d{1,5}E\+\d+$"), "a time, and not one that a spreadsheet has rounded")
    if (
        len(text)
        and (time_format := _DIGITS.get(len(text[0])))
        and not (dates := _parsed(text, time_format)).has_nulls()
    ):
        return dates
    whole = text.cast(pl.Int64, strict=False)
    numbers = as_numbers(cells) if whole.has_nulls() else whole
    refuse(cells, numbers.is_null(), "a time")
    typical = float(numbers.abs().median() or 0)  # type: ignore[arg-type]
    limit, factor = next((each for each in _UNITS if typical < each[0]), _UNITS[0])
    odd = (numbers.abs() >= limit) | ((numbers.abs() < limit / 1000) & (factor < SECOND))
    refuse(cells, odd, "Unix time in the same unit as the other rows")
    if numbers.dtype.is_float():
        return (numbers * factor).round().cast(pl.Int64)
    return numbers * int(factor) if factor >= 1 else numbers // 1000


def _from_text(text: pl.Series) -> pl.Series:
    tidy = text.str.replace(r"(\d)T(\d)", "${1} ${2}").str.replace(r"\s*(Z|UTC|GMT)$", "").str.replace_all(r"\s+", " ")
    readings = []
    for (
        day
    ) in _DAYS:  # One way of writing the day must fit every row. The clock may vary, as where midnight is left out.
        formats = [day + clock for clock in _CLOCKS]
        if any(_parsed(tidy.head(1), each)[0] is not None for each in formats):
            times = _parsed(tidy, formats[0])
            for each in formats[1:]:
                times = times.fill_null(_parsed(tidy, each)) if times.has_nulls() else times
            readings.append(times)
    complete = [each for each in readings if not each.has_nulls()]
    if not complete:
        unread = min(readings, key=pl.Series.null_count).is_null() if readings else text.is_not_null()
        refuse(
            text, unread, "Unix time, or a date with a four-digit year as in the other rows, or else set time_format"
        )
    refuse(text, complete[0] != complete[-1], "a time_format that says whether the day or the month comes first")
    return complete[0]
