"""What the log was like, so that the server can tell when a request isn't."""

import numpy as np
from numpy.typing import NDArray

from dinexport.tables.times import SECOND
from dinexport.training.data.dataset import Dataset
from dinexport.training.data.events import NULL, PADDING, Ids, Values
from dinserve.bundle.features import Seen, SeenMap
from dinserve.request.sent_padding import FILLERS

_MOST_LISTED_KEYS = 2000


def seen_map(keys: Ids, counts: NDArray[np.int32]) -> SeenMap:
    """`counts` are of each event's past, so they lack a user's last event."""
    return SeenMap(
        keys=tuple(keys.texts) if len(keys.texts) <= _MOST_LISTED_KEYS else (),
        characters="".join(sorted(set("".join(keys.texts)))),
        highest_count=int(counts.max()) + 1,
    )


def seen_in(dataset: Dataset, maps: dict[str, SeenMap]) -> Seen:
    """Over all the log's rows and the catalogue, since none of the user's own data should look odd."""
    features, events, coded = dataset.features, dataset.events, dataset.coded
    rows, runs = np.flatnonzero(events.labels >= 0), {}
    readings = {each.name: (each.name, rows) for each in features.sent_inputs if each.name in events.columns}
    for history in features.histories:
        window = coded.windows[history.name]
        shown = np.flatnonzero(window.uses(rows))
        readings |= {each.name: (coded.history_columns[each.name], shown) for each in history.features}
        if isinstance(ids := events.columns[coded.history_columns[history.features[0].name]], Ids):
            orders = (window.members, np.sort(window.members))  # Ties may be sent in the model's order or the files'.
            runs[history.name] = max(_longest_run_of_fillers(Ids(ids.codes[each], ids.texts)) for each in orders)
    ranges = {}
    for name, (column, _) in readings.items():
        if not isinstance(numbers := events.columns[column], Ids):
            if column in events.item_table:
                numbers = np.r_[numbers, events.item_table[column].to_numpy()]
            ranges[name] = ((np.nanmin(numbers), np.nanmax(numbers)),)
    return Seen(
        ranges=ranges,
        lacked=tuple(name for name, (column, used) in readings.items() if _has_gaps(events.columns[column], used)),
        maps=maps,
        filler_runs={name: run for name, run in runs.items() if run},
        period=(events.times.min() / SECOND, events.times.max() / SECOND),
    )


def _has_gaps(values: Values, used: NDArray[np.int64]) -> bool:
    """A null, or an empty list."""
    if not isinstance(values, Ids):
        return bool(np.isnan(values)[used].any())
    codes = values.codes.reshape(len(values.codes), -1)
    return bool(((codes == NULL).any(1) | (codes[:, 0] == PADDING))[used].any())


def _longest_run_of_fillers(ids: Ids) -> int:
    is_filler = np.isin(ids.codes, [code for code, text in enumerate(ids.texts) if text in FILLERS])
    return int(np.diff(np.flatnonzero(np.r_[True, ~is_filler, True])).max()) - 1
