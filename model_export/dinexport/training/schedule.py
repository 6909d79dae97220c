"""The config's `[training]` section."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from dinserve.bundle.features import Frozen

Share = Annotated[float, Field(gt=0, le=1)]


class Training(Frozen):
    epochs: PositiveInt = 8
    patience: PositiveInt = 2
    batch_size: Annotated[int, Field(ge=2)] = 256
    learning_rate: PositiveFloat = 0.001
    embedding_learning_rate: PositiveFloat = 0.004
    warmup_steps: NonNegativeInt = 100
    decay: Share = 0.7
    warm_epochs: PositiveInt = 1
    warm_rate: Share = 0.5
    averaging: NonNegativeFloat = 0.4
    regularisation: NonNegativeFloat = 0.05
    unknown_rate: Annotated[float, Field(ge=0, lt=1)] = 0.05
    for_new_users: bool | None = None
    negative_rate: Share = 1.0
    threads: PositiveInt = 1
    device: Literal["auto", "cpu", "cuda"] = "auto"
    precision: Literal["auto", "fp32", "bf16"] = "auto"
