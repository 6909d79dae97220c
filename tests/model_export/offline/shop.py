"""The settings of the run that these tests share."""

from dinexport.training.config import merged
from tests.model_export.training.logs import as_toml

USERS, ITEMS = 15, 25
SETTINGS = {
    "model": "fb-palm",
    "log": {"weight": "weight"},
    "labels": {"bought": {}},
    "items": {"file": "items.csv", "time": "since"},
    "users": {"file": "users.csv"},
    "events": [{"file": "earlier.csv", "item_separator": " "}],
    "features": {
        "user": "id",
        "age": "number",
        "kind": "id",
        "tags": "ids",
        "tab": "id",
        "stay": {"kind": "buckets", "history_only": True},
    },
    "hits": {"liked": {"key": "kind"}, "skipped_tabs": {"key": "tab", "action": "not_clicked"}},
    "history": {"max_length": 6, "time_aware": True},
}


def config_with(folder, **changes):
    """Its files are still the shop's, so a command needs --data."""
    (path := folder / "changed.toml").write_text(as_toml(merged(SETTINGS, changes)))
    return path
