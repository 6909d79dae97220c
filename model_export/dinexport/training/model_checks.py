"""Which of a config's settings go with its `model`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from dinexport.training.models import MODELS

if TYPE_CHECKING:
    from dinexport.training.config import Config

_ONLY_FOR_ADAM = ("learning_rate", "embedding_learning_rate", "warmup_steps", "decay", "averaging", "regularisation")


def check_model(config: "Config") -> None:
    """Refuses a setting that asks for what the model can't do, with a ValueError that names it."""
    if config.model not in MODELS:
        raise ValueError(f"model is {config.model!r}: expected one of {', '.join(MODELS)}")
    columns, network = config.columns, config.network
    takers = [name for name, each in MODELS.items() if any(history.outcomes for history in each.needs.histories)]
    for name, each in columns.items():
        if each.history_only and config.model not in takers:
            raise ValueError(f"features.{name}: history_only is for an id or buckets, in {' or '.join(takers)}")
    kinds = {name: each.kind for name, each in columns.items() if not each.history_only}
    ids = sorted(name for name, kind in kinds.items() if kind == "id")
    if (category := network.category_loss) and category not in ids:
        raise ValueError(f"network.category_loss is {category!r}: expected one of {', '.join(ids)}")
    if not config.needs.histories and (config.history.time_aware or category):
        raise ValueError(f"{config.model} has no histories, and so no time_aware or category_loss")
    if "crosses" in config.needs.settings:
        singles = [name for name, kind in kinds.items() if kind in ("id", "buckets")]
        singles += [f"{name}_hit" for name, hit in config.hits.items() if hit.gives == "id"]
        for name in (name for cross in network.crosses for name in cross if name not in singles):
            raise ValueError(f"network.crosses names {name!r}: expected some of {', '.join(singles)}")
        if len({frozenset(each) for each in network.crosses}) < len(network.crosses):
            raise ValueError("network.crosses has the same cross twice")
    if network.multi_task == "esmm" and not config.labels:
        raise ValueError("network.multi_task is esmm, which needs a conversion in [labels]")
    outputs = config.tasks.output_names
    for name in (name for name in outputs if outputs.count(name) > 1):
        raise ValueError(f"labels.{name} is named as an output of ESMM: give it another name, and set its column")


def ignored_settings(config: "Config") -> Iterator[str]:
    """Those that the config sets and its model doesn't read. They are allowed, so that changing `model` is enough."""
    needs, network = config.needs, config.network
    read = {*needs.settings, "category_loss"}
    if config.labels:
        has_experts = network.multi_task == "mmoe" and "head" in read and network.head
        read |= {"multi_task", "experts"} if has_experts else {"multi_task"}
    if not network.crosses:
        read -= {"cross_rows", "ftrl"} if needs.embeddings else {"cross_rows"}
    yield from (f"network.{name}" for name in sorted(network.model_fields_set - read))
    lengths = {"cross_max_length" if each.of == "everything" else "max_length" for each in needs.histories}
    read = {"time_aware", "attributes", *lengths} if lengths else {"time_aware"}
    yield from (f"history.{name}" for name in sorted(config.history.model_fields_set - read))
    if not needs.embeddings:
        yield from (f"training.{name}" for name in _ONLY_FOR_ADAM if name in config.training.model_fields_set)
        for name, column in config.features.items():
            yield from (
                f"features.{name}.{each}" for each in ("width", "regularise") if each in column.model_fields_set
            )
