"""Filling the gaps in a request from the item catalogue. A value in the request always wins."""

from collections.abc import Collection, Mapping, Sequence
from operator import itemgetter

from dinserve.bundle.features import Features
from dinserve.request.parsing import Request
from dinserve.rows.catalogue import Entry
from dinserve.rows.vocabulary import Id
from dinserve.scoring.reply_notes import Notes


class Filler:
    def __init__(self, features: Features) -> None:
        attributes = features.catalogue.attributes if features.catalogue else ()
        self._targets = {
            key: {name: attributes.index(attribute) for name, attribute in supplied.items()}
            for key, supplied in features.from_catalogue.items()
        }

    def wanted(self, request: Request) -> dict[str, list[Id]]:
        """For each column of item ids that has gaps beside it, the ids, with None where there is no gap.

        The columns with gaps, and their ids', are made equally long.
        """
        columns, wanted = request.columns, {}
        for key, targets in self._targets.items():
            if gapped := [name for name in targets if None in columns[name]]:
                length = max(len(columns[name]) for name in (key, *gapped))
                for name in (key, *gapped):
                    columns[name] = columns[name] * (length // len(columns[name]))
                if any(columns[name].count(None) == length for name in gapped):
                    wanted[key] = columns[key]
                else:
                    rows = zip(columns[key], *(columns[name] for name in gapped), strict=True)
                    wanted[key] = [id_ if None in values else None for id_, *values in rows]
        return wanted

    def fill(
        self,
        request: Request,
        wanted: Mapping[str, Sequence[Id]],
        entries: Mapping[str, list[Entry | None]],
        unavailable: Mapping[str, Collection[int]],
        notes: Notes,
    ) -> None:
        for key, found in entries.items():
            lost, missing = set(unavailable.get(key, ())), set()
            if incomplete := not all(found):
                ids = wanted[key]
                places = [place for place, entry in enumerate(found) if entry is None and ids[place] is not None]
                missing = set(places) - lost
                notes.add_unknown(key, [ids[place] for place in places if place in missing])
            notes.degrade("unavailable", key, lost)
            for name, index in self._targets[key].items():
                column, omitted = request.columns[name], request.omitted.get(name, ())
                if None not in column:
                    continue
                if incomplete or column.count(None) < len(column):
                    request.columns[name] = [
                        entry[index] if value is None and entry else value
                        for value, entry in zip(column, found, strict=True)
                    ]
                else:
                    request.columns[name] = list(map(itemgetter(index), found))  # type: ignore[arg-type]
                notes.explained[name] = lost.union(filter(omitted.__contains__, missing))
