"""The config's `model`, and its `[network]` section."""

from typing import Literal

from pydantic import Field, PositiveInt

from dinserve.bundle.features import Frozen

ModelKind = Literal["din", "palm", "fb-palm", "gla"]


class Architecture(Frozen):
    width: PositiveInt = 16
    attention: tuple[PositiveInt, ...] = (80, 40)
    head: tuple[PositiveInt, ...] = (200, 80)
    activation: Literal["dice", "prelu", "relu"] = "dice"
    softmax: bool = False
    category_loss: str | None = None
    transformer_heads: PositiveInt = 2
    convolutions: tuple[PositiveInt, ...] = Field((1, 3), min_length=1)
