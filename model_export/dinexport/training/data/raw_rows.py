"""A row of the log as the request that a caller would have sent."""

import math
from collections import Counter
from typing import Any

import numpy as np

from dinexport.tables.times import SECOND
from dinexport.training.config import Config
from dinexport.training.data.dataset import Dataset
from dinexport.training.data.events import NULL, PADDING, Ids, Values


def _raw(values: Values, event: int) -> Any:
    if not isinstance(values, Ids):
        return None if math.isnan(number := float(values[event])) else number
    codes = values.codes[event]
    return [values.text(code) for code in codes if code != PADDING] if codes.ndim else values.text(codes)


def raw_request(config: Config, dataset: Dataset, row: int) -> dict[str, Any]:
    """It leaves the candidate's attributes to the catalogue."""
    features, events, coded = dataset.features, dataset.events, dataset.coded
    stored = coded.items.catalogue.attributes if coded.items else ()
    sent = [each.name for each in features.sent_inputs if each.kind != "map" and each.name not in stored]
    request: dict[str, Any] = {
        "user": {},
        "history": {},
        "candidates": {name: [_raw(events.columns[name], row)] for name in sent},
    }

    own = np.arange(np.searchsorted(events.users.codes, events.users.codes[row]), row)
    past = own[events.times[own] < events.times[row]]
    for name, hit in config.hits.items():
        ids, is_counted = events.ids(hit.key), events.actions.codes[past] == events.actions.code(hit.action)
        request["user"][name] = Counter(ids.texts[code] for code in ids.codes[past[is_counted]] if code != NULL)

    for history in features.histories:
        entries, (length,) = coded.windows[history.name].padded(np.array([row]))
        for each in history.features:
            values = events.columns[coded.history_columns[each.name]]
            request["history"][each.name] = [_raw(values, event) for event in entries[0, :length]]
        if history.times:
            request["history"][history.times.name] = (events.times[entries[0, :length]] / SECOND).tolist()
            request["now"] = int(events.times[row]) / SECOND
    return request
