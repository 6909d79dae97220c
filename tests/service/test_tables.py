import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dinserve.bundle.features import Features, Hashed, IdFeature, RowNumbers, Table
from dinserve.errors import ExportError
from dinserve.kernels.rows import search
from dinserve.rows.tables import Tables
from dinserve.rows.vocabulary import build_vocabulary, find_rows


def row_numbers(coding, rows, ids):
    feature = IdFeature(name="id", table="table", coding=coding)
    features = Features(tables={"table": Table(rows=rows, width=1)}, inputs=(feature,))
    return Tables(features, {"table": np.zeros((rows, 1), "f")}, {}).look_up(feature, ids).numbers.tolist()


def test_hashing_is_tensorflows():
    assert row_numbers(Hashed(), 1000, ["i1", 42, "42", "商品", None]) == [673, 736, 736, 531, -1]
    assert row_numbers(Hashed(reserve_padding=True), 1001, ["i1", 42, 0, "0"]) == [674, 737, 0, 0]
    assert row_numbers(Hashed(reserve_padding=True), 1001, [""]) != [0]


def test_ids_round_through_float32_where_the_framework_trained_them_so():
    ids = [5, 2**24 + 1, 2**24 + 3, 2**24 + 9]
    assert row_numbers(RowNumbers(through_float32=True), 2**24 + 9, ids) == [5, 2**24, 2**24 + 4, -1]
    assert row_numbers(RowNumbers(), 2**24 + 9, ids) == [*ids[:3], -1]


ids = st.integers() | st.text()


@given(known=st.lists(ids, min_size=1, max_size=300, unique_by=str), asked=st.lists(ids | st.none()))
def test_a_vocabulary_answers_as_a_dictionary(known, asked):
    rows = {str(id_): row for row, id_ in enumerate(known)}
    vocabulary = build_vocabulary({id_: row for row, id_ in enumerate(known)})
    expected = [-1 if id_ is None else rows.get(str(id_), -1) for id_ in known + asked]
    assert find_rows(vocabulary, known + asked).tolist() == expected


def test_an_empty_vocabulary_is_not_read():
    vocabulary = build_vocabulary({})
    assert find_rows(vocabulary, [1, "a"]).tolist() == [-1, -1]
    assert search.py_func(vocabulary, np.ones(2, np.uint64)).tolist() == [-1]  # Uncompiled, it checks bounds.


def test_a_large_vocabulary():
    vocabulary = build_vocabulary({3 * row: row for row in range(100_000)})
    expected = [-1 if id_ % 3 else id_ // 3 for id_ in range(300_000)]
    assert find_rows(vocabulary, range(300_000)).tolist() == expected


def test_a_vocabulary_may_not_hold_one_id_twice():
    with pytest.raises(ExportError, match="both as an integer and as text"):
        build_vocabulary({1: 1, "1": 2})
