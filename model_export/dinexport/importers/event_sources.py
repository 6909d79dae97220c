"""What an export is told of where a model's histories come from, for requests that name only the user."""

from collections.abc import Mapping

from dinserve.bundle.features import Features, Recall
from dinserve.bundle.features.recall import attributes_of
from dinserve.errors import ExportError
from dinserve.events.event import misspelling

HistoryAction = str | Mapping[str, str]
"""One action for every history, or each history's by the name of one of its lists."""


def recall_of(features: Features, action: HistoryAction | None, user_id: str | None, item: str | None) -> Recall:
    """A list that is named, and says nothing of the candidate, is the one that holds the events' items."""
    single_ids = [each.name for each in features.sent_inputs if each.kind == "id"]
    for option, name in (("--user-id", user_id), ("--item-key", item)):
        if name and name not in single_ids:
            raise ExportError(f"{option} is {name!r}: expected one of {', '.join(single_ids)}")
    history_of = {each.name: history.name for history in features.histories for each in history.features}
    if action and not history_of:
        raise ExportError("--history-action is for a model with a history, and this one has none")
    by_list = dict.fromkeys(history_of, action) if isinstance(action, str) else action or {}
    actions: dict[str, tuple[str, ...]] = {}
    for name, own in by_list.items():
        if name not in history_of:
            raise ExportError(f"--history-action names {name!r}: expected one of {', '.join(history_of)}")
        if not all(parts := tuple(dict.fromkeys(own.split("+")))):
            raise ExportError(f"--history-action gives {name} no action: expected one such as clicked")
        if problem := next(filter(None, map(misspelling, parts)), None):
            raise ExportError(f"--history-action: {problem}")
        if actions.setdefault(history_of[name], parts) != parts:
            raise ExportError(f"--history-action gives two actions to the history that has {name}")
    named = () if isinstance(action, str) else by_list
    item_lists = tuple(name for name in named if name not in attributes_of(features))
    return Recall(user=user_id, item=item, actions=actions, item_lists=item_lists)
