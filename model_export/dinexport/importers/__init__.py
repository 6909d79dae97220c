"""One module for each framework, which maps its settings and weights onto a recipe without importing it."""

from typing import Any, Protocol

from torch import Tensor

from dinexport.importers import deepctr, deepctr_torch, fuxictr, neutral, recbole, torch_rechub
from dinexport.importers.source import Imported, Source
from dinexport.model import Batch
from dinserve.features import Features
from dinserve.request import Request


class Importer(Protocol):
    TITLE: str

    def describes_itself(self, content: Any) -> bool:
        """Whether this is a model of the framework that holds its own settings."""

    def load(self, source: Source) -> Imported: ...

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
