"""What an ONNX file can't say of itself."""

from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, FiniteFloat, PositiveInt

from dinexport.importers.interface import Config
from dinexport.tracing.ranker import Mask
from dinserve.bundle.padding import Keeps, Padding


def _listed(given: Any) -> Any:
    return [given] if isinstance(given, str) else given


def _with_widths(given: Any) -> Any:
    """A list of names stands for one column each."""
    if isinstance(names := _listed(given), list) and all(isinstance(each, str) for each in names):
        if len(set(names)) < len(names):
            raise ValueError("a name comes twice")
        return dict.fromkeys(names, 1)
    return given


Names = Annotated[list[str], BeforeValidator(_listed)]


class OnnxConfig(BaseModel):
    """Where `export_model` has the same keyword, it means the same."""

    model_config = ConfigDict(extra="forbid")

    columns: dict[str, Annotated[dict[str, PositiveInt], BeforeValidator(_with_widths)]] = {}
    """By input: the features in it, in order, each with its number of columns."""
    user: Names = []
    history: Names | list[list[str]] = []
    lengths: dict[str, Names] = {}
    masks: dict[str, Annotated[Mask, BeforeValidator(_listed)]] = {}
    padded_with: dict[str, FiniteFloat] = {}
    maxlen: PositiveInt | dict[str, PositiveInt] = {}
    padding: Padding | dict[str, Padding] = {}
    keeps: Keeps | dict[str, Keeps] = {}
    outputs: Names | dict[str, int | str] = []
    regression: Names = []
    logits: bool = False

    @property
    def sides(self) -> Config:
        return Config(padding=self.padding, keeps=self.keeps)
