"""A checkpoint's named tensors, every one of which must find its place."""

import pickle
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Self

import torch
from torch import Tensor, nn

from dinserve.errors import ExportError

_COUNTER = "num_batches_tracked"  # Batch norm saves it, and inference doesn't read it.


class Tensors:
    def __init__(self, named: Mapping[str, Tensor]) -> None:
        self._left = {name: tensor for name, tensor in named.items() if not name.endswith(_COUNTER)}

    @classmethod
    def from_state_dict_file(cls, path: Path) -> Self:
        """Runs no code from the file."""
        with path.open("rb") as file:  # Lets a missing file fail as itself, and not as a damaged one.
            can_map = zipfile.is_zipfile(file)
        try:
            named = torch.load(path, map_location="cpu", weights_only=True, mmap=can_map)
        except pickle.UnpicklingError:
            named = None
        except Exception as error:  # A damaged file fails with nearly any kind of error.
            cause = str(error).partition("\n")[0][:200] or type(error).__name__
            raise ExportError(f"{path} is damaged or isn't a PyTorch checkpoint: {cause}") from None
        if not isinstance(named, dict) or not all(
            isinstance(name, str) and isinstance(tensor, Tensor) for name, tensor in named.items()
        ):
            raise ExportError(f"{path} isn't a plain state_dict: save one with torch.save(model.state_dict(), path)")
        return cls(named)

    def take(self, name: str, *shape: int) -> Tensor:
        if name not in self._left:
            raise ExportError(f"the config implies a tensor {name} of shape {list(shape)}, which the checkpoint lacks")
        tensor = self._left.pop(name)
        if tensor.shape != shape:
            raise ExportError(
                f"{name} has shape {list(tensor.shape)} in the checkpoint, and {list(shape)} by the config"
            )
        tensor = tensor.detach().to("cpu", torch.float32)
        if not torch.stack(tensor.aminmax()).isfinite().all():
            raise ExportError(f"{name} holds NaN or infinite values")
        return tensor

    def fill(self, module: nn.Module, prefix: str) -> None:
        """For a module whose tensors have the same names and shapes under `prefix`."""
        for name, target in module.state_dict().items():
            if name != _COUNTER:
                target.copy_(self.take(f"{prefix}.{name}", *target.shape))

    def check_all_taken(self) -> None:
        if self._left:
            listed = ", ".join(f"{name} {list(tensor.shape)}" for name, tensor in list(self._left.items())[:5])
            more = f" and {len(self._left) - 5} more" if len(self._left) > 5 else ""
            raise ExportError(f"the checkpoint has tensors that the config has no place for: {listed}{more}")
