"""The config's `[network]` section. Each model says which of these settings it reads."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from dinserve.bundle.features import Frozen

Sizes = Annotated[tuple[PositiveInt, ...], Field(min_length=1)]


class FtrlSettings(Frozen):
    """As McMahan et al. name them, for gradients that are summed over rows."""

    alpha: PositiveFloat = 0.1
    beta: PositiveFloat = 1.0
    l1: NonNegativeFloat = 1.0
    l2: NonNegativeFloat = 1.0


class Architecture(Frozen):
    width: PositiveInt = 16
    attention: tuple[PositiveInt, ...] = (80, 40)
    head: tuple[PositiveInt, ...] = (200, 80)
    activation: Literal["dice", "prelu", "relu"] = "dice"
    softmax: bool = False
    category_loss: str | None = None
    transformer_heads: PositiveInt = 2
    convolutions: Sizes = (1, 3)

    multi_task: Literal["mmoe", "esmm"] = "mmoe"
    experts: PositiveInt = 4

    crosses: tuple[Annotated[tuple[str, ...], Field(min_length=2)], ...] = ()
    cross_rows: PositiveInt = 200_000
    ftrl: FtrlSettings = FtrlSettings()
    cross_version: Literal[1, 2] = 1
    cross_layers: PositiveInt = 2
    maps: Sizes = (32, 32)
    interacting_layers: PositiveInt = 2
    filters: Sizes = (6, 8)
    filter_height: PositiveInt = 3
    new_maps: PositiveInt = 2

    auxiliary_loss: NonNegativeFloat = 1.0
    sessions: PositiveInt = 5
    session_minutes: PositiveFloat = 30
