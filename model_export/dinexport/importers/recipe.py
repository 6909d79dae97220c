"""The neutral form of a DIN: its features, and which named array plays which part. Every importer writes one."""

from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, FiniteFloat, NonNegativeInt, PositiveFloat, PositiveInt, field_validator
from torch import nn

from dinexport.nn.activations import Exponential, KerasHardSigmoid
from dinserve.bundle.features import Features, Frozen

_OF_TORCH = (
    "CELU", "ELU", "GELU", "Hardsigmoid", "Hardswish", "Hardtanh", "Identity", "LeakyReLU", "LogSigmoid", "Mish",
    "ReLU", "ReLU6", "SELU", "Sigmoid", "SiLU", "Softplus", "Softsign", "Tanh", "Tanhshrink",
)  # fmt: skip
PLAIN_ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {name: getattr(nn, name) for name in _OF_TORCH} | {
    "Softmax": partial(nn.Softmax, dim=1),
    "KerasHardSigmoid": KerasHardSigmoid,
    "Exponential": Exponential,
}
_KINDS = {name.lower(): name for name in (*PLAIN_ACTIVATIONS, "PReLU", "PositionalPReLU", "Dice", "RowDice")}

Term = Literal["q", "k", "q-k", "k-q", "q+k", "q*k"]


class Norm(Frozen):
    mean: str
    variance: str
    scale: str | None = None
    shift: str | None = None
    eps: PositiveFloat


class Activation(Frozen):
    kind: str
    alpha: str | FiniteFloat | None = None
    """The slope of a PReLU or a Dice: an array's name, or a constant."""
    batch_norm: Norm | None = None
    """Dice's own."""
    eps: PositiveFloat | None = None
    """RowDice's."""

    @field_validator("kind")
    @classmethod
    def _spell(cls, kind: str) -> str:
        if found := (_KINDS | {"linear": "Identity"}).get(kind.lower()):
            return found
        raise ValueError(f"unknown activation {kind!r}: expected one of {', '.join(_KINDS.values())}")


def _or_text(key: str) -> BeforeValidator:
    def expand(given: Any) -> Any:
        return {key: given} if isinstance(given, str) else given

    return BeforeValidator(expand)


class Dense(Frozen):
    """A linear map, then batch norm, then the activation."""

    weight: str
    bias: str | None = None
    units: PositiveInt | None = None
    """If given, the weight must have so many."""
    batch_norm: Norm | None = None
    activation: Annotated[Activation, _or_text("kind")] = Activation(kind="Identity")


class UnitRecipe(Frozen):
    layers: tuple[Dense, ...] = Field(min_length=1)
    terms: tuple[Term, ...] = Field(("q", "k", "q-k", "q*k"), min_length=1)
    divide_by: PositiveFloat = 1.0
    """What the scores are divided by, before any softmax."""


class Part(Frozen):
    """A piece of the head's input: a feature's vector or a unit's interest."""

    of: str
    columns: tuple[NonNegativeInt, PositiveInt] | None = None
    """Only these, from the first to before the second."""
    times: str | None = None
    """Multiplied, element by element, with this feature or interest."""
    through: str | None = None
    """Then mapped by this weight, with no bias."""


class HeadRecipe(Frozen):
    inputs: tuple[Annotated[Part, _or_text("of")], ...] = Field(min_length=1)
    batch_norm: Norm | None = None
    """On the joined inputs."""
    layers: tuple[Dense, ...] = Field(min_length=1)
    """The last gives the logit."""


class Recipe(Frozen):
    features: Features
    tables: dict[str, str]
    """Each table's array."""
    attention: dict[str, UnitRecipe] = Field(default_factory=dict)
    head: HeadRecipe
    weight_layout: Literal["out_in", "in_out"] = "out_in"
    """PyTorch's, or Keras's."""
