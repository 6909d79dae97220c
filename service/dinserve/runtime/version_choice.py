"""Which of a folder's bundles may serve, and in what order.

The folder may be read-only, so workers agree by reading the same names and manifests. Where those leave a doubt, a
running worker keeps to what it has in service, and one that is starting has no choice to offer.
"""

from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple

from dinserve.runtime.version_folder import Entry
from dinserve.runtime.version_names import Pattern, is_newer, natural, read_name

_REMEMBERED_ONCE_GONE = 100
_WAY_OUT = (
    "Move those that aren't meant to serve out of the folder, or start their names with a dot. "
    'Or pin one: .pin.json in the folder holds {"format_version": 1, "name": "NAME"}'
)


class Hold(NamedTuple):
    reason: str
    needs_attention: bool
    """It may be meant to serve, which a backup or a second name for a version isn't."""
    same_as: str | None = None


@dataclass
class Choice:
    entries: dict[str, Entry]
    line: list[list[str]] = field(default_factory=list)
    """The versions to try, newest first. Each is the folders that hold it, the one that it goes by first."""
    held: dict[str, Hold] = field(default_factory=dict)
    doubt: str | None = None
    """Why the line stops short."""
    pattern: Pattern | None = None
    is_an_exception: bool = False
    """A backup or the like is pinned, which says nothing of what should follow it."""


class _Place(NamedTuple):
    """A model version among the names of one pattern."""

    rank: str
    """The name that it first had, whose folder may be gone."""
    entry: Entry


def _grouped[Key](entries: Iterable[Entry], key: Callable[[Entry], Key]) -> dict[Key, list[Entry]]:
    groups = defaultdict(list)
    for entry in entries:
        groups[key(entry)].append(entry)
    return dict(groups)


def _pattern(entry: Entry) -> Pattern:
    return read_name(entry.name).pattern


def _content(entry: Entry) -> str:
    """The same for links and copies. What can't be read is like nothing else."""
    return entry.model_version or f"/{entry.name}"


def _original(copies: Iterable[Entry]) -> Entry:
    return min(copies, key=lambda each: each.arrival)


def _undecided(names: Iterable[str], cause: str) -> str:
    return f"can't tell which of {', '.join(names)} is the newest version, since {cause}. {_WAY_OUT}"


def _contenders(entries: Sequence[Entry], with_spares: bool) -> dict[Pattern, list[Entry]]:
    """The bundles of each pattern that may be the one in service: any that has more than backups and copies."""
    bundles = [each for each in entries if each.model_version]
    bundles = [each for each in bundles if not _pattern(each).is_spare] or (bundles if with_spares else [])
    patterns = {_pattern(_original(copies)) for copies in _grouped(bundles, _content).values()}
    return {pattern: family for pattern, family in _grouped(bundles, _pattern).items() if pattern in patterns}


class Chooser:
    """One worker's. It remembers the pattern and the model in service, and each version's first name."""

    def __init__(self) -> None:
        self._pattern: Pattern | None = None
        self._model_name: str | None = None
        self._first_names: OrderedDict[tuple[Pattern, str], str] = OrderedDict()
        """Those last seen in the folder come last."""
        self._last: tuple[object, Choice] | None = None

    def settle(self, choice: Choice, model_name: str | None) -> None:
        """Takes note that a version of this choice is serving. One without a name continues the model before it."""
        if not choice.is_an_exception:
            self._pattern = choice.pattern
            if model_name or all(each.model_name != self._model_name for each in choice.entries.values()):
                self._model_name = model_name

    def choose(self, entries: list[Entry], pinned: str | None, serving: str | None, is_one_bundle: bool) -> Choice:
        """`entries` are highest first. `serving` is the current model version, or None at the start."""
        given = (entries, pinned, serving, is_one_bundle, self._pattern, self._model_name)
        if not self._last or self._last[0] != given:
            choice = Choice({each.name: each for each in entries})
            if is_one_bundle:
                choice.line = [[each.name] for each in _of_model(entries, self._model_name, choice, "Restart")]
            else:
                self._fill(choice, pinned, serving)
            self._last = given, choice
            while len(self._first_names) > len(entries) + _REMEMBERED_ONCE_GONE:
                self._first_names.popitem(last=False)
        return self._last[1]

    def _fill(self, choice: Choice, pinned: str | None, serving: str | None) -> None:
        entries, model_name = list(choice.entries.values()), self._model_name
        pattern = self._pattern
        contenders = _contenders(entries, with_spares=not pattern or pattern.is_spare)
        pin = None if pinned is None else choice.entries.get(pinned, Entry(pinned))
        if pin and _pattern(pin) in contenders:
            pattern, model_name = _pattern(pin), pin.model_name or model_name
        elif not pattern or (pattern.is_spare and any(not each.is_spare for each in contenders)):
            pattern = self._only_pattern(contenders, choice)
        choice.pattern, choice.is_an_exception = pattern, pin is not None and _pattern(pin) != pattern
        family = [each for each in entries if _pattern(each) == pattern]
        if serving is None and not any(each.model_version for each in entries):
            family = entries  # Trying them gives the reasons.
        _hold_strangers(entries, family, choice)
        family = _of_model(family, model_name, choice, "Pin it")
        places = self._places(family)
        if serving is None and not pin:
            choice.doubt = choice.doubt or _doubt_of_model(chain(*contenders.values())) or _doubt_of_age(family, places)
        copies = _grouped(entries, _content)
        _hold_copies(places, copies, choice)
        if pin:
            choice.held.pop(pin.name, None)
            places = _below(pin, places)
        elif choice.doubt:
            return
        for entry in [*filter(None, [pin]), *_in_order(places, serving, choice)]:
            others = [each for each in copies.get(_content(entry), []) if each.name != entry.name]
            others = [each for each in others if entry is not pin or each.says_the_same_as(entry)]
            choice.line.append([each.name for each in (entry, *others)])

    def _only_pattern(self, contenders: dict[Pattern, list[Entry]], choice: Choice) -> Pattern | None:
        """Of several, the original's will do if the same model is the newest in each."""
        newest = [each.entry for family in contenders.values() for each in _tiers(self._places(family))[0]]
        if len(contenders) > 1 and len(set(map(_content, newest))) > 1:
            choice.doubt = _undecided((each.name for each in newest), "their names follow different patterns")
        return _pattern(_original(newest)) if newest and not choice.doubt else None

    def _places(self, family: Sequence[Entry]) -> list[_Place]:
        """Newest first. A new name for a model doesn't move it past another, even once the old name is gone."""
        places, names = [], {each.name for each in family}
        for content, copies in _grouped(family, _content).items():
            entry = _original(copies)
            first = self._first_names.get((_pattern(entry), content), entry.name)
            entry = next((each for each in copies if each.name == first), entry)
            places.append(_Place(first if first not in names and is_newer(entry.name, first) else entry.name, entry))
        places.sort(key=lambda place: natural(place.rank), reverse=True)
        places[:1] = [_Place(each.entry.name, each.entry) for each in places[:1]]
        for rank, entry in places:
            self._first_names[_pattern(entry), _content(entry)] = rank
            self._first_names.move_to_end((_pattern(entry), _content(entry)))
        return places


def _hold_strangers(entries: Sequence[Entry], family: Sequence[Entry], choice: Choice) -> None:
    example, names = f", such as {family[0].name}" if family else "", {each.name for each in family}
    reason = f"its name doesn't follow the pattern of the versions in service{example}. Rename it or pin it to serve it"
    for entry in entries:
        if entry.name not in names:
            may_be_new = bool(entry.model_version) and not _pattern(entry).is_spare
            choice.held[entry.name] = Hold(choice.doubt or reason, may_be_new)


def _of_model(family: Sequence[Entry], model_name: str | None, choice: Choice, remedy: str) -> list[Entry]:
    """Holds back the rest. A bundle without a name may be a version of any model."""
    for entry in family:
        if model_name and entry.model_name not in (None, model_name):
            reason = f"it is a version of the model {entry.model_name}, and the model in service is {model_name}"
            choice.held[entry.name] = Hold(f"{reason}. {remedy} to serve it", True)
    return [each for each in family if each.name not in choice.held]


def _hold_copies(places: Sequence[_Place], copies: dict[str, list[Entry]], choice: Choice) -> None:
    for rank, entry in places:
        for copy in copies[_content(entry)]:
            if copy.name == rank:
                continue
            reason, newest = f"it is the same model version as {rank}", places[0].rank
            stranger = choice.held.get(copy.name)
            goes_back = not stranger and rank != newest and is_newer(copy.name, newest)
            if goes_back:
                reason += f", which is older than {newest}. Pin it to release that model again"
            elif stranger:
                reason += f", and {stranger.reason}"
            choice.held[copy.name] = Hold(reason, goes_back, rank)


def _doubt_of_model(bundles: Iterable[Entry]) -> str | None:
    models = _grouped((each for each in bundles if each.model_name), lambda each: each.model_name)
    newest = [f"{each[0].name} ({name})" for name, each in models.items()]
    return _undecided(newest, "they are different models") if len(newest) > 1 else None


def _doubt_of_age(family: Sequence[Entry], places: Sequence[_Place]) -> str | None:
    match [each.entry for each in places if each.entry.model_version]:
        case [newest, second, *_]:
            # Files' times say that the higher name is the original, but copying the whole folder can change them.
            for copy in family:
                if copy.model_version == newest.model_version and is_newer(second.name, copy.name):
                    return _undecided([newest.name, second.name], f"{copy.name} is the same model as {newest.name}")
    return None


def _below(pin: Entry, places: Sequence[_Place]) -> list[_Place]:
    """By the pinned name or, if that follows another pattern, by the version that it is a copy of."""
    ranks = [pin.name for each in places[:1] if _pattern(each.entry) == _pattern(pin)]
    ranks += [each.rank for each in places if _content(each.entry) == _content(pin)]
    others = [each for each in places if _content(each.entry) != _content(pin)]
    return [each for each in others if ranks and is_newer(ranks[0], each.rank)]


def _tiers(places: Sequence[_Place]) -> list[list[_Place]]:
    """Joins those whose names tie, as v2-wide and v2-deep do."""
    tiers: list[list[_Place]] = []
    for place in places:
        if not tiers or is_newer(tiers[-1][0].rank, place.rank):
            tiers.append([])
        tiers[-1].append(place)
    return tiers


def _in_order(places: Sequence[_Place], serving: str | None, choice: Choice) -> list[Entry]:
    """Down to the first names that tie. If one of those is serving, it stands for them."""
    line: list[Entry] = []
    for tier in _tiers(places):
        tied = [each.entry for each in tier if each.entry.model_version]
        if len(tied) < 2:
            line += [each.entry for each in tier]
            continue
        doubt = _undecided((each.name for each in tied), "their numbers don't say")
        current = [each for each in tied if each.model_version == serving]
        if current or not line:
            choice.held |= {each.name: Hold(doubt, True) for each in tied if each not in current}
        if not current:
            choice.doubt = doubt
            break
        line += current
    return line
