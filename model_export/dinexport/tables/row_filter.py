"""Choosing a table's rows by their cells, however those are spelt."""

import json
import logging
import operator
from collections.abc import Sequence
from functools import reduce
from typing import Annotated, Any, Self

import polars as pl
from pydantic import BeforeValidator, Field, FiniteFloat, model_validator

from dinexport.tables.cells import as_flags, as_numbers, is_blank, refuse
from dinserve.bundle.features import Frozen
from dinserve.errors import TableError

log = logging.getLogger(__name__)

type Value = bool | int | float | str


def _listed(given: Any) -> Any:
    return given if isinstance(given, list | tuple) else [given]


def _values(given: Any) -> Any:
    for each in _listed(given):
        if not isinstance(each, bool | int | float | str):
            raise ValueError(f"expected text in quotes, a number, true or false, and not {each}")
    return _listed(given)


_Values = Annotated[tuple[Value, ...], BeforeValidator(_values), Field(min_length=1)]


class Condition(Frozen):
    """On one column. All that is set must hold."""

    one_of: _Values | None = None
    other_than: _Values | None = None
    at_least: FiniteFloat | None = None
    below: FiniteFloat | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_values_alone(cls, given: Any) -> Any:
        return given if isinstance(given, dict | cls) else {"one_of": given}

    @model_validator(mode="after")
    def _check_not_empty(self) -> Self:
        if all(value is None for _, value in self):
            raise ValueError("expected a value, a list, or some of one_of, other_than, at_least and below")
        return self


def _tables(given: Any) -> Any:
    if not all(isinstance(each, dict) for each in _listed(given)):
        raise ValueError("expected columns and their values, as in { is_bot = true }, or a list of such tables")
    return _listed(given)


Filter = Annotated[tuple[Annotated[dict[str, Condition], Field(min_length=1)], ...], BeforeValidator(_tables)]
"""A row matches if it meets all the conditions of any one table."""


def columns_of(given: Filter) -> list[str]:
    return [name for conditions in given for name in conditions]


def matching(table: pl.DataFrame, given: Filter, setting: str) -> pl.Series:
    """Raises if any of the filter's tables matches no row, since that is most often a slip."""
    found = []
    for conditions in given:
        met = {name: _meeting(table[name], each, setting) for name, each in conditions.items()}
        if unmet := [name for name, each in met.items() if not each.any()]:
            raise TableError(f"{setting} matches no row: {_commonest(table[unmet[0]])}")
        found.append(reduce(operator.and_, met.values()))
        if not found[-1].any():
            raise TableError(
                f"{setting} matches no row, since none meets its conditions on {' and '.join(conditions)} at once. "
                "If any one is enough, write a list of tables"
            )
    return reduce(operator.or_, found)


def _commonest(cells: pl.Series) -> str:
    counts = cells.cast(pl.String).fill_null("").alias("cell").value_counts()
    values = counts.sort("count", "cell", descending=[True, False])["cell"].head(8).to_list()
    return f"{cells.name} has values such as {json.dumps(values, ensure_ascii=False):.300}"


def _meeting(cells: pl.Series, condition: Condition, setting: str) -> pl.Series:
    found = []
    if condition.one_of:
        found.append(_among(cells, condition.one_of, setting))
    if condition.other_than:
        found.append(~_among(cells, condition.other_than, setting))
    if condition.at_least is not None:
        found.append(as_numbers(cells) >= condition.at_least)
    if condition.below is not None:
        found.append(as_numbers(cells) < condition.below)
    return reduce(operator.and_, found).fill_null(False)


def _spelt(cells: pl.Series) -> pl.Series:
    """One spelling of each text, and of each number. A long id keeps every digit, and 007 its zeros."""
    text = cells.cast(pl.String).str.strip_chars().str.to_lowercase().fill_null("")
    return text.str.replace(r"^(-?\d+)[.,](\d*?)0*$", "${1}.${2}").str.replace(r"^(-?\d+)\.$", "${1}")


def _among(cells: pl.Series, values: Sequence[Value], setting: str) -> pl.Series:
    """Each distinct cell is read once, so that a long list of values costs little."""
    blank, distinct = is_blank(cells), cells.unique()
    flags = as_flags(distinct.cast(pl.String).str.strip_chars())
    if any(isinstance(each, bool) for each in values):
        unread = cells.is_in(distinct.filter(flags.is_null()).implode()) & ~blank
        refuse(cells, unread.fill_null(False), f"true or false, for {setting}. Give any other word in quotes")
    # A cell is known by its text, by 1 or 0 if it is a flag, and by "" if it is a word such as NULL.
    names = [
        _spelt(distinct),
        flags.cast(pl.Int8).cast(pl.String),
        is_blank(distinct).replace_strict({True: ""}, default=None),
    ]
    texts = [str(int(each) if isinstance(each, bool) else each) for each in values]
    wanted = _spelt(pl.Series(texts))
    present = wanted.is_in(pl.concat(names).drop_nulls().implode())
    if absent := [each for each, found in zip(values, present, strict=True) if not found]:
        log.warning("%s: no row's %s is %s", setting, cells.name, json.dumps(absent, ensure_ascii=False)[1:-1][:300])
    chosen = reduce(operator.or_, (each.is_in(wanted.implode()).fill_null(False) for each in names))
    return cells.is_in(distinct.filter(chosen).implode(), nulls_equal=True)
