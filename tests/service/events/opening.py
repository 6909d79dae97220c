"""Using a store from a test."""

import asyncio
from contextlib import asynccontextmanager
from functools import wraps

from dinserve.events.store import open_store
from tests.service.events.made_up import FOREVER


def in_a_loop(test):
    return wraps(test)(lambda **fixtures: asyncio.run(test(**fixtures)))


@asynccontextmanager
async def opened(location, *retention, **options):
    store = await open_store(location, *retention, **options)
    try:
        yield store
    finally:
        await store.close()


async def items_of(store, user):
    return (await store.read(user)).before("clicked", FOREVER).items
