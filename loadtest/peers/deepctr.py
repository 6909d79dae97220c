"""The real DeepCTR-Torch, for benchmarks and tests."""

import sys
from types import ModuleType

import torch

# Importing the package asks PyPI for a newer version on a thread. This module is where that call lives.
_offline = sys.modules["deepctr_torch.utils"] = ModuleType("deepctr_torch.utils")
_offline.check_version = lambda version: None  # type: ignore[attr-defined]

from deepctr_torch import models  # noqa: E402
from deepctr_torch.inputs import DenseFeat, SparseFeat, VarLenSparseFeat  # noqa: E402
from deepctr_torch.models import DIN  # noqa: E402

__all__ = ["DIN", "DenseFeat", "SparseFeat", "VarLenSparseFeat", "models", "randomize"]


@torch.no_grad()
def randomize(model: torch.nn.Module) -> None:
    """Give every tensor values that matter to the score. A new model's are nearly all 0 or 1."""
    for name, tensor in model.state_dict().items():
        if name.endswith("running_var"):
            tensor.uniform_(0.5, 1.5)
        elif tensor.dim() == 2 and name.endswith("weight") and not name.startswith("embedding_dict"):
            tensor.normal_(0, tensor.shape[1] ** -0.5)
        elif tensor.is_floating_point():
            tensor.normal_(0, 0.3)
