"""What a version's name says: which pattern it follows, and its place among the names of that pattern."""

import re
from functools import lru_cache
from typing import NamedTuple

_YEAR, _MONTH, _DAY = "(?:20)?[23][0-9]", "(?:0[1-9]|1[0-2])", "(?:0[1-9]|[12][0-9]|3[01])"
_TIME_OF_DAY = "(?:[01][0-9]|2[0-3])(?:[0-5][0-9]){0,2}"
# A date or a Unix time is above every counter, and above any shorter date, whichever is newer.
_TIMES = {
    "date": re.compile(f"(?:{_YEAR}{_MONTH}{_DAY}(?:{_TIME_OF_DAY})?|20[23][0-9]{_MONTH})(?![0-9])"),
    "year": re.compile("20[23][0-9][-_.][01]?[0-9](?![0-9])"),
    "unix": re.compile("1[0-9]{9}(?:[0-9]{3})*(?![0-9])"),
}
_YEAR_LAST = re.compile("(?:[0-3]?[0-9][-_.][0-3]?[0-9][-_.]|[0-3][0-9][0-3][0-9])20[23][0-9](?![0-9])")
_HASH = "(?<![0-9a-z])g?(?:[0-9a-f]{7,}|(?![0-9]{6}|[a-f]{6})[0-9a-f]{6})(?![0-9a-z])"
_PART = re.compile(rf"(?P<hash>{_HASH})|(?P<number>[0-9]+)|(?P<word>[^\W\d_]+)")
_SPARE = re.compile("(?<![a-z])(?:bak|backup|bkp|copy|old|orig|partial|prev|previous|te?mp)(?![a-z])|~$", re.IGNORECASE)


class Pattern(NamedTuple):
    """Only names with the same pattern can be put in order."""

    form: str
    is_spare: bool
    """The name has a word for a backup, or for something unfinished."""


class Name(NamedTuple):
    pattern: Pattern
    parts: tuple[int | str, ...]
    """The numbers, hashes and words that may change from one version to the next."""


@lru_cache(4096)
def read_name(name: str) -> Name:
    """The text before the first number is fixed. After it, only the punctuation and the kind of each part are."""
    is_spare = bool(_SPARE.search(name))
    unordered = Name(Pattern(name, is_spare), ())
    if not (first := re.search("[0-9]+", name)):
        return unordered
    time = next((kind for kind, form in _TIMES.items() if form.match(name, first.start())), None)
    is_in_a_hash = any(each.start() < first.end() < each.end() for each in re.finditer(_HASH, name))
    if not time and (is_in_a_hash or _YEAR_LAST.match(name, first.start())):
        return unordered  # A hash says nothing of age. Nor does 04-01-2027, which may be in April.
    lead, rest = f"{time}{len(first[0])}" if time else "number", name[first.end() :]
    form = f"{name[: first.start()]}/{lead}/" + _PART.sub(lambda part: f"/{part.lastgroup}/", rest)
    parts = [int(part[0]) if re.fullmatch("[0-9]+", part[0]) else part[0] for part in _PART.finditer(rest)]
    return Name(Pattern(form, is_spare), (int(first[0]), *parts))


def is_newer(name: str, other: str) -> bool:
    """For names of one pattern. Neither is newer if they first differ in a word or a hash."""
    for ours, theirs in zip(read_name(name).parts, read_name(other).parts, strict=False):
        if ours != theirs:
            return isinstance(ours, int) and isinstance(theirs, int) and ours > theirs
    return False


def natural(name: str) -> tuple[list[str | int], str]:
    """A key for sorting, by which v10 is above v9."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split("([0-9]+)", name))], name
