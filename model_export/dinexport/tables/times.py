"""A column of times, however it is spelt, as microseconds since 1970 in UTC."""

import re
from datetime import UTC, date, datetime

import polars as pl

from dinexport.tables.cells import as_numbers, refuse
from dinserve.errors import TableError

SECOND = 10**6
DAY = 86_400 * SECOND

_DAYS = (
    "%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%d-%m-%Y", "%m-%d-%Y", "%d %b %Y",
    "%d %B %Y", "%d-%b-%Y", "%b %d, %Y", "%B %d, %Y", "%b %d %Y",
)  # fmt: skip
_CLOCKS = (" %H:%M:%S%.f", " %H:%M", " %H:%M:%S%.f%#z", " %H:%M%#z", " %I:%M:%S %p", " %I:%M %p", "")
_SURE_DIGITS = ("%Y%m%d", "%Y%m%d%H%M", "%Y%m%d%H%M%S")  # As Unix time, these are in the 1970s or after 2500.
_DOUBTFUL_DIGITS = (
    "%y%m%d", "%y%m%d%H", "%y%m%d%H%M", "%y%m%d%H%M%S", "%Y%m%d%H", "%Y%m%d%H%M%S%3f", "%d%m%Y", "%m%d%Y",
    "%d%m%y", "%m%d%y",
)  # fmt: skip
_MOST_ROWS = 0.9  # No more than 60% of the numbers in any range spell a time.
_UNITS = ((1e11, SECOND), (1e14, 1000), (1e17, 1), (1e20, 0.001))  # Below each size, microseconds per unit
_YEARS = (1900, 2200)


def moment_text(time: int) -> str:
    return f"{datetime.fromtimestamp(time // SECOND, UTC):%Y-%m-%d %H:%M:%S} UTC"


def as_times(cells: pl.Series, time_format: str | None = None, *, unix_expected: bool = False) -> pl.Series:
    """Numbers are Unix time, in the unit that their size shows, unless they could be dates. Text without a zone is UTC.

    With `unix_expected`, seconds from 2001 to 2033 aren't doubted: a lone value may spell a date by chance.
    """
    refuse(cells, cells.is_null(), "a time")
    if cells.dtype in (pl.Datetime, pl.Date):
        return cells.dt.epoch("us")
    if cells.dtype == pl.Float32:
        refuse(cells, cells.abs() >= 2**24, "a time, and not one that float32 has rounded")
    text = cells.cast(pl.String)
    if len(text) and text[0].endswith(".0") and text.str.contains(r"^\d+\.0$").all():
        text = text.str.strip_suffix(".0")
    if not time_format and not text.head(1).str.contains(r"^-?\d+([.,]\d+)?([eE]\+?\d+)?$").all():
        return _from_text(text)
    if (time_format := time_format or _format_of_digits(text, unix_expected)) != "%s":
        times = _parsed(text, time_format)
        refuse(text, times.is_null(), f"a time as {time_format}")
        return times
    return _from_numbers(cells, text)


def _length(digits_format: str) -> int:
    return len(date.max.strftime(digits_format.replace("%3f", "000")))


def _format_of_digits(text: pl.Series, unix_expected: bool) -> str:
    sample = text.gather_every(len(text) // 1000 + 1).str.replace(r"[.,]\d+$", "")  # Seconds may have a fraction.
    if sample.is_empty() or (unix_expected and sample.str.contains(r"^1\d{9}$").all()):
        return "%s"

    def fits(digits: str) -> bool:
        # A number drops a leading zero.
        whole = sample.zip_with(sample.str.len_bytes() != _length(digits) - 1, "0" + sample)
        return _parsed(whole, digits).count() >= _MOST_ROWS * len(sample)

    fitting = list(filter(fits, (*_SURE_DIGITS, *_DOUBTFUL_DIGITS)))
    if not set(fitting).issubset(_SURE_DIGITS):
        expected = "a date such as 2026-01-04 10:00" if unix_expected else "a time_format"
        choices = " or ".join(f'"{each}"' for each in fitting)
        refuse(text, text.is_not_null(), f'{expected}, since this could be a date ({choices}) or Unix time ("%s")')
    return fitting[0] if fitting else "%s"


def _parsed(text: pl.Series, time_format: str) -> pl.Series:
    if re.fullmatch("(%[YymdHMS]|%3f)+", time_format):  # With a digit missing, there is no telling which.
        text = text.set(text.str.len_bytes() != _length(time_format), None)
    hour_alone = bool(re.search("%[-_0]?[HIkl]", time_format)) and not re.search("%[-_0]?M", time_format)
    try:  # Polars takes no hour without a minute.
        text = text + " 00" if hour_alone else text
        times = text.str.to_datetime(time_format + " %M" * hour_alone, time_unit="us", strict=False)
    except pl.exceptions.PolarsError as error:
        raise TableError(f"time_format {time_format!r}: {str(error).splitlines()[0]}") from None
    return times.dt.epoch("us").set(~times.dt.year().is_between(*_YEARS).fill_null(True), None)


def _from_numbers(cells: pl.Series, text: pl.Series) -> pl.Series:
    if cells.dtype == pl.String:
        refuse(text, text.str.contains(r"^\d[.,]\d{1,5}E\+\d+$"), "a time, and not one that a spreadsheet has rounded")
    whole = text.cast(pl.Int64, strict=False)
    numbers = as_numbers(cells) if whole.has_nulls() else whole
    refuse(cells, numbers.is_null(), "a time")
    typical = float(numbers.abs().median() or 0)  # type: ignore[arg-type]
    limit, factor = next((each for each in _UNITS if typical < each[0]), _UNITS[0])
    odd = (numbers.abs() >= limit) | ((numbers.abs() < limit / 1000) & (factor < SECOND))
    refuse(cells, odd, "Unix time in the same unit as the other rows")
    too_late = numbers.cast(pl.Float64) * factor > (date(_YEARS[1], 1, 1) - date(1970, 1, 1)).days * DAY
    refuse(cells, too_late, f"Unix time before the year {_YEARS[1]}, or else set time_format")
    if numbers.dtype.is_float():
        return (numbers * factor).round().cast(pl.Int64)
    return numbers * int(factor) if factor >= 1 else numbers // 1000


def _from_text(text: pl.Series) -> pl.Series:
    tidy = text.str.replace(r"(\d)T(\d)", "${1} ${2}").str.replace(r"\s*(Z|UTC|GMT)$", "").str.replace_all(r"\s+", " ")
    readings = []
    # One way of writing the day must fit every row. The clock may vary, as where midnight is left out.
    for day in _DAYS:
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
