"""What a file and Redis must each do. They hold bytes by a user's digest, and know nothing of events."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from dinserve.errors import StoreError
from dinserve.events.record import FORMAT_VERSION

SHARDS = 4096
"""A user's shard is the first 12 bits of their digest."""
BASE_IDENTITY_BYTES = 8
"""Two bases that start with the same bytes are the same."""


class Stored(NamedTuple):
    """Both are empty for a new user."""

    base: bytes
    tail: bytes


class Fold(NamedTuple):
    """A user's new base, which takes the place of all that was `read`. An empty one leaves nothing."""

    digest: bytes
    read: Stored
    base: bytes


class Storage(Protocol):
    """Many processes use one at once. Every failure is a StoreError, and so is finding that it has lost data."""

    name: str
    """For messages. It holds no password."""

    async def open(self, create: bool) -> bool:
        """Returns whether it made a new, empty store."""

    async def retention(self, new: bytes | None) -> bytes | None:
        """The last that it was given."""

    async def read(self, digest: bytes) -> Stored:
        """A request is waiting for this."""

    async def read_many(self, digests: Sequence[bytes]) -> list[Stored]: ...

    async def append(self, tails: Mapping[bytes, bytes], long: int) -> list[bytes]:
        """Durably. Returns those of the users whose tails now have `long` bytes or more."""

    async def fold(self, folds: Sequence[Fold]) -> bool:
        """Each is atomic, and keeps what was appended since its read. Returns False if it left any undone because
        another fold came first. They are durable after the next `append` or `mark`."""

    async def mark(self, erasure: bytes) -> None:
        """Durably adds to the list of erasures, and wipes any copies of what has been folded away."""

    async def new_marks(self) -> list[bytes]:
        """The next of the erasures that it hasn't returned yet. It also checks that the store is still there."""

    async def take_turn(self, turn: int) -> int | None:
        """To the first who asks for a later turn than any before, how many have been taken."""

    async def digests_in(self, shard: int) -> list[bytes]: ...

    async def release_space(self) -> None: ...

    async def close(self) -> None: ...


def shard_of(digest: bytes) -> int:
    return digest[0] << 4 | digest[1] >> 4


def check_format(version: int, store: str) -> None:
    if version != FORMAT_VERSION:
        raise StoreError(f"{store} has format version {version}, and this release reads only {FORMAT_VERSION}")
