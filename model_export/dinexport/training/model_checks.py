"""Which of a config's settings go with its `model` and `[network]`."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from dinexport.training.config import Config


def check_model(config: "Config") -> None:
    """Raises a ValueError that names the setting."""
    columns = config.columns
    for name, each in columns.items():
        if each.history_only and config.model not in ("fb-palm", "gla"):
            raise ValueError(f"features.{name}: history_only is for an id or buckets, in fb-palm or gla")
    ids = sorted(name for name, each in columns.items() if each.kind == "id" and not each.history_only)
    if (category := config.network.category_loss) and category not in ids:
        raise ValueError(f"network.category_loss is {category!r}: expected one of {', '.join(ids)}")
    if config.model == "palm" and (config.history.time_aware or category):
        raise ValueError("palm has no histories, and so no time_aware or category_loss")
