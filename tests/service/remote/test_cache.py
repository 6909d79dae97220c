import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from dinserve.rows.remote.cache import BUSY_AFTER_MISSES, RecordCache
from dinserve.rows.remote.layout import NumberedRows

STORE = NumberedRows(1, "table", rows=300, width=1)


def read_through(cache, keys):
    """Returns the keys that were missed."""
    records, missing = cache.get(STORE.key_array(keys))
    missing = set(missing.tolist())
    for position, (key, record) in enumerate(zip(keys, records.tolist(), strict=True)):
        assert record == (b"%4d" % key if key < 300 and position not in missing else STORE.absent)
    cache.put({keys[position]: b"%4d" % keys[position] for position in missing})
    return [keys[position] for position in missing]


@given(st.integers(0, 50), st.lists(st.lists(st.integers(0, 60) | st.integers(0, 320), max_size=70), max_size=30))
def test_a_hit_is_always_the_keys_own_record(capacity, requests):
    cache = RecordCache(STORE, b"", capacity)
    for keys in requests:
        read_through(cache, keys)
        held = cache.keys().ravel().tolist()
        assert len(set(held)) == len(held) <= capacity
        assert not read_through(cache, held)


def test_the_least_recently_used_go_first():
    cache = RecordCache(STORE, b"", 100)
    cache.put({key: b"%4d" % key for key in range(100)})
    read_through(cache, [0, 1, 2])
    read_through(cache, list(range(100, 110)))
    assert set(np.ravel(cache.keys())) == {0, 1, 2, *range(13, 110)}


def test_a_scan_does_not_flush_a_busy_cache_and_a_repeated_row_gets_in():
    cache = RecordCache(STORE, b"", 40)
    read_through(cache, list(range(200, 240)) * (BUSY_AFTER_MISSES // 40 + 1))
    for key in range(150):
        read_through(cache, [key])
    assert len(read_through(cache, list(range(200, 240)))) == 0
    assert [read_through(cache, [170]) for _ in range(3)] == [[170], [170], []]
