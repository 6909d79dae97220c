"""Starting with a warm cache: workers leave their keys in Redis for those that start later."""

import numpy as np

from dinserve.rows.remote.cache import RecordCache
from dinserve.rows.remote.connection import Link
from dinserve.rows.remote.fetcher import Fetcher
from dinserve.rows.remote.health import Health
from dinserve.rows.remote.layout import Keys

_BATCH = 2000
_KEEP_SECONDS = 7 * 86_400


async def warm(cache: RecordCache, link: Link, keys: Keys, fetcher: Fetcher, health: Health) -> None:
    """With the keys that another worker had. If none left any, or all fit, with the store's first pages."""
    store = cache.store
    if store.size > cache.capacity and (packed := await link.client.get(keys.hot(store))):
        words = np.frombuffer(packed, np.uint64).reshape(-1, store.key_words)
        hot = store.key_list(words[words[:, 0] < store.key_limit][: cache.capacity])[::-1]
        for start in range(0, len(hot), _BATCH):
            if health.fault:
                break
            await fetcher.fetch({cache: hot[start : start + _BATCH]})
        return
    page_count = store.page_count * min(cache.capacity, store.size) // store.size
    for start in range(0, page_count, _BATCH):
        numbers = range(start, min(start + _BATCH, page_count))
        pages = await link.get_many([cache.key_format % number for number in numbers])
        stored = [(number, page) for number, page in zip(numbers, pages, strict=True) if page]
        found = [(key, page) for number, page in stored for key in store.keys_in(number, page)]
        cache.put({key: record for key, page in found if (record := store.record(page, key))})


async def leave_keys(cache: RecordCache, link: Link, keys: Keys) -> None:
    await link.client.set(keys.hot(cache.store), cache.keys().tobytes(), ex=_KEEP_SECONDS)
