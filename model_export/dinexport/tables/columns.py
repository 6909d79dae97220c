"""Finding columns by name, however a file spells them."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence

from dinserve.errors import TableError


def plain(name: str) -> str:
    """The same for every way of spelling a column's name, and without the type that RecBole puts after it."""
    return re.sub(r"[\s_-]+", "_", re.sub(r":(token|float)(_seq)?$", "", name.strip().casefold()))


def places_of(wanted: Collection[str], names: Sequence[str], others: bool) -> dict[str, int]:
    """Where the wanted columns stand among `names`, and the rest too if `others`. Spellings of a name share one."""
    spellings, chosen = defaultdict[str, list[str]](list), dict[str, int]()
    for name in wanted:
        spellings[plain(name)].append(name)
    for at, name in enumerate(names):
        for ours in filter(None, spellings.get(plain(name), [name.strip()] * others)):
            if chosen.setdefault(ours, at) != at:
                raise TableError(f"more than one column that may be {ours}: {names[chosen[ours]]!r} and {name!r}")
    return chosen
