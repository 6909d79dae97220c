"""Each framework's model as a recipe, without importing the framework. It may use `readers`, `tables` and `nn`."""

from typing import Any, Protocol

from torch import Tensor

from dinexport.importers import deepctr, deepctr_torch, fuxictr, neutral, recbole, torch_rechub
from dinexport.importers.interface import Imported, Trained
from dinexport.nn.model import Batch
from dinserve.bundle.features import Features
from dinserve.request.parsing import Request


class Importer(Protocol):
    TITLE: str

    def describes_itself(self, content: Any) -> bool:
        """Whether this is a model of the framework that holds its own settings."""

    def load(self, trained: Trained) -> Imported: ...

    def live_scores(self, model: Any, features: Features, batch: Batch, request: Request) -> Tensor:
        """What the framework's own forward pass gives. `features` are the recipe's."""


IMPORTERS: dict[str, Importer] = {
    "deepctr": deepctr,
    "deepctr-torch": deepctr_torch,
    "torch-rechub": torch_rechub,
    "fuxictr": fuxictr,
    "recbole": recbole,
    "neutral": neutral,
}
