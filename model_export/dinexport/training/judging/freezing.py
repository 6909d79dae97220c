"""A period's rows as the candidates of one request for each user.

In a log, each row has a history of its own, which has seen the labels of the user's earlier rows. No request ranks
candidates like that.
"""

from dataclasses import replace

import numpy as np

from dinexport.training.config import Config
from dinexport.training.data.dataset import Dataset
from dinexport.training.data.fitting import dense_column
from dinexport.training.data.past import Counts, Window, earlier_alike
from dinserve.arrays import Ints
from dinserve.bundle.features import DenseFeature
from dinserve.scoring.derived_inputs import hit_inputs


def frozen(config: Config, dataset: Dataset, rows: Ints) -> Dataset:
    """The dataset in which these rows know only the events from before the first of them. It is good for no others.

    All of a user's rows happen at the time of their first, from which ages count. A row keeps its own columns, context
    included, since its label came about under them.
    """
    features, events, coded = dataset.features, dataset.events, dataset.coded
    users, is_past = events.users.codes, events.times < events.times[rows].min()
    nows = np.full(users.max() + 1, events.times.max())
    np.minimum.at(nows, users[rows], events.times[rows])
    events = replace(events, times=np.where(is_past, events.times, nows[users]))

    windows, lengths = dict[str, Window](), dict[str, Counts]()
    for history in features.histories:
        members = coded.windows[history.name].members
        members, is_member = members[is_past[members]], np.zeros(len(users), bool)
        is_member[members] = True
        windows[history.name] = window = Window.over(events, is_member, history.max_length)._replace(members=members)
        lengths |= {each.name: window.lengths for each in history.features}

    derived = {name: lengths[of_list] for name, of_list in features.lengths_of.items()}
    for name, hit in features.hits.items():
        is_counted = events.with_action(config.hits[hit.map].action)
        derived[name] = hit_inputs(hit, earlier_alike(events, is_counted, events.ids(hit.key)))
    values = {
        each.name: dense_column(each, derived[each.name].astype(float))
        if isinstance(each, DenseFeature)
        else derived[each.name].astype(np.int32)
        for each in features.inputs
        if each.name in derived
    }
    return replace(dataset, events=events, coded=replace(coded, values=coded.values | values, windows=windows))
