"""Starting with a warm cache: workers leave their keys in Redis for those that start later."""

from dinserve.remote.cache import RecordCache
from dinserve.remote.connection import Link
from dinserve.remote.fetcher import Fetcher
from dinserve.remote.layout import Keys

_BATCH = 2000
_KEEP_SECONDS = 7 * 86_400


async def warm(cache: RecordCache, link: Link, keys: Keys, fetcher: Fetcher) -> None:
    """With the keys that another worker had. If none left any, or all fit, with the store's first pages."""
    store = cache.store
    if store.size > cache.capacity and (packed := await link.client.get(keys.hot(store))):
        hot = store.unpack_keys(packed)[: cache.capacity]
        for start in range(0, len(hot), _BATCH):
            await fetcher.fetch({cache: hot[start : start + _BATCH]})
        return
    page_count = store.page_count * min(cache.capacity, store.size) // store.size
    for start in range(0, page_count, _BATCH):
        numbers = range(start, min(start + _BATCH, page_count))
        for number, page in zip(
            numbers, await link.get_many([cache.key_format % each for each in numbers]), strict=True
        ):
            if page:
                cache.put({key: record for key in store.keys_in(number, page) if (record := store.record(page, key))})


async def leave_keys(cache: RecordCache, link: Link, keys: Keys) -> None:
    await link.client.set(keys.hot(cache.store), cache.store.pack_keys(cache.keys()), ex=_KEEP_SECONDS)
