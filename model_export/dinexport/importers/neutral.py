"""A hand-written DIN, whose config is the recipe itself."""

from typing import Any

from torch import Tensor

from dinexport.importers.interface import FROM_CONFIG, Imported, Trained
from dinexport.importers.recipe import Recipe
from dinserve.errors import ExportError

TITLE = "hand-written"


def describes_itself(content: Any) -> bool:
    return False


def load(trained: Trained) -> Imported:
    recipe = trained.required_args(Recipe)
    if recipe.features.catalogue or any(each.coding.kind == "vocabulary" for each in recipe.features.id_features):
        raise ExportError("give vocabularies with --encoders and a catalogue with --items, and not in the config")
    return Imported(recipe, trained.tensors(recipe), {*FROM_CONFIG, "masks", "preprocessing"})


def live_scores(*_: Any) -> Tensor:
    raise ExportError("a hand-written model's forward pass has no known signature")
