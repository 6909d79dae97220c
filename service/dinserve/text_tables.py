"""Figures in columns, for a terminal."""

from collections.abc import Iterator, Sequence


def shown(number: float | None, form: str) -> str:
    return "-" if number is None else format(number, form)


def aligned(*rows: Sequence[str]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
