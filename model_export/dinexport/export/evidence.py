"""What the rows of a check hold, among those whose scores matched and could have shown a mistake."""

from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.functional import pad

from dinexport.export.checks import Witness
from dinexport.export.probing import Score
from dinexport.export.sides import lists_of, names_of
from dinexport.nn.model import Batch
from dinexport.nn.padding import padded_batch
from dinserve.bundle.features import DenseFeature, Features, IdFeature
from dinserve.engines.probes import TOLERANCE
from dinserve.request.parsing import Request, RequestParser
from dinserve.rows.tables import Tables
from dinserve.scoring.model import Model, without_waiting

_MOST_RESCORED = 200


class Evidence:
    def __init__(self, score: Score, served: Model, tables: Tables, witnesses: Sequence[Witness]) -> None:
        self.features, self.has_rows = served.features, bool(witnesses)
        self._score, self._served, self._tables, self._witnesses = score, served, tables, witnesses

    def values(self, name: str) -> Iterator[Any]:
        """A feature's value in each row, as the model got it. A history counts once for its request."""
        return self._values(name, self._completed)

    def numbers(self, feature: DenseFeature) -> NDArray[np.float64]:
        """[rows, width], raw, with NaN for null."""
        vectors = [np.broadcast_to(np.array(each, np.float64), feature.width) for each in self.values(feature.name)]
        return np.array(vectors).reshape(-1, feature.width)

    def sizes(self, name: str) -> Iterator[tuple[int, int]]:
        """For each row, how many ids the feature has, and how many of them bring a vector of their own."""
        feature = self.features.by_name[name]
        assert isinstance(feature, IdFeature)
        is_list = name in self.features.length_inputs
        for value in self.values(name):
            ids = (value or []) if is_list else [value]
            found = self._tables.look_up(feature, ids)
            real = found.vectors.any(axis=1) & (found.numbers >= is_list)
            real[list(found.absent)] = False
            yield len(ids), int(real.sum())

    def shows_cut(self, name: str, max_length: int) -> bool:
        """Whether a list was sent whose first ids have other rows than its last."""
        feature = self.features.by_name[name]
        assert isinstance(feature, IdFeature)

        def rows(ids: list[Any]) -> list[int]:
            return sorted(self._tables.look_up(feature, ids).numbers.tolist())

        longer = (ids for ids in self._values(name, self._uncut) if ids and len(ids) > max_length)
        return any(rows(ids[:max_length]) != rows(ids[-max_length:]) for ids in longer)

    @torch.no_grad()
    def moves_with_more_padding(self, names: Collection[str]) -> bool:
        """Whether a score would have failed the check, had these lists been padded to one more."""
        pooled = [each.name for each in self.features.inputs if each.kind in ("multi_id", "weights")]
        for request, witness in islice(zip(self._completed, self._witnesses, strict=True), _MOST_RESCORED):
            if all(None not in request.columns[name] for name in pooled):
                batch = padded_batch(self.features, self._tables, request)
                wider = Batch(batch.values | {name: pad(batch.values[name], (0, 1)) for name in names}, batch.lengths)
                moved = (self._score(wider, request) - self._score(batch, request)).abs().numpy()
                if (moved[witness.telling] > 2 * TOLERANCE).any():
                    return True
        return False

    def _values(self, name: str, requests: Sequence[Request]) -> Iterator[Any]:
        for request, witness in zip(requests, self._witnesses, strict=True):
            column = request.columns[name]
            if name not in self.features.columns:
                yield column
            else:
                yield from (column[at % len(column)] for at in witness.telling)

    @cached_property
    def _completed(self) -> list[Request]:
        """With what the catalogue supplies and the server derives."""
        requests = [self._served.parse(each.body) for each in self._witnesses]
        for each in requests:
            without_waiting(self._served.prepare(each))
        return requests

    @cached_property
    def _uncut(self) -> list[Request]:
        cut = {name for each in lists_of(self.features) if each.keeps for name in names_of(each)}
        described, limits = self.features.model_dump(), self._served.limits
        for each in (*described["histories"], *(one for one in described["inputs"] if one["name"] in cut)):
            each["max_length"] = limits.max_history
        parse = RequestParser(Features.model_validate(described), limits)
        return [parse(each.body) for each in self._witnesses]
