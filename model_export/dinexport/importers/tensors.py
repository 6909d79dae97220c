"""A checkpoint's named tensors, every one of which must find its place."""

import os
from collections.abc import Iterator, Mapping
from typing import Any, Self

import torch
from torch import Tensor

from dinserve.errors import ExportError

_COUNTER = "num_batches_tracked"  # Batch norm saves it, and inference doesn't read it.
_DEEPEST = 3


class Tensors:
    def __init__(self, named: Mapping[str, Tensor]) -> None:
        self._left = {name: tensor for name, tensor in named.items() if not name.endswith(_COUNTER)}
        self._taken: dict[str, Tensor] = {}

    @classmethod
    def find(cls, content: Any, anchor: str, key: str | None = None) -> Self:
        """The tensors of a model, or of a state_dict in any of its usual wrappers. One of them is named `anchor`.

        `key` chooses among a trainer's several, by its path with slashes.
        """
        if not isinstance(content, dict):
            content = content.state_dict()
        everything = {path: _unwrapped(named, anchor) for path, named in _dictionaries(content)}
        found = {path: named for path, named in everything.items() if anchor in named}
        if key is not None and key not in found:
            raise ExportError(f"state_key is {key!r}, and the checkpoint has a model under {list(found)}")
        if key is None and len(found) > 1:
            raise ExportError(f"the checkpoint has a model under each of {list(found)}: choose one with state_key")
        if not found:
            some = next((", ".join(list(named)[:3]) + ", ..." for named in everything.values()), "no tensors")
            raise ExportError(f"the config implies a tensor {anchor}, which the checkpoint lacks. It has {some}")
        return cls(found[next(iter(found)) if key is None else key])

    def shape(self, name: str) -> torch.Size | None:
        tensor = self._left.get(name, self._taken.get(name))
        return None if tensor is None else tensor.shape

    def take(self, name: str, *shape: int | None) -> Tensor:
        """As float32 on the CPU, without a copy if it is so already. None stands for any size."""
        wanted = str([size or "any" for size in shape]).replace("'", "")
        if (found := self.shape(name)) is None:
            raise ExportError(f"the config implies a tensor {name} of shape {wanted}, which the checkpoint lacks")
        if len(found) != len(shape) or any(
            size != (want or size or 1) for size, want in zip(found, shape, strict=True)
        ):
            raise ExportError(f"{name} has shape {list(found)} in the checkpoint, and {wanted} by the config")
        if name not in self._taken:
            if not (tensor := self._left.pop(name)).is_floating_point():
                raise ExportError(f"{name} holds {tensor.dtype}, and not floating-point numbers")
            self._taken[name] = tensor = tensor.detach().to("cpu", torch.float32)
            if not torch.stack(tensor.aminmax()).isfinite().all():
                raise ExportError(f"{name} holds NaN or infinite values")
        return self._taken[name]

    def add(self, name: str, tensor: Tensor) -> None:
        self._left[name] = tensor

    def names(self, prefix: str) -> list[str]:
        """Of those that haven't been taken."""
        return [name for name in self._left if name.startswith(prefix)]

    def remove(self, name: str) -> Tensor:
        return self._left.pop(name)

    def check_all_taken(self) -> None:
        if self._left:
            listed = ", ".join(f"{name} {list(tensor.shape)}" for name, tensor in list(self._left.items())[:5])
            more = f" and {len(self._left) - 5} more" if len(self._left) > 5 else ""
            raise ExportError(f"the checkpoint has tensors that the config has no place for: {listed}{more}")


def _dictionaries(content: dict[Any, Any], path: tuple[str, ...] = ()) -> Iterator[tuple[str, dict[str, Tensor]]]:
    if named := {name: each for name, each in content.items() if isinstance(name, str) and isinstance(each, Tensor)}:
        yield "/".join(path), named
    for name, each in content.items():
        if isinstance(each, dict) and isinstance(name, str) and len(path) < _DEEPEST:
            yield from _dictionaries(each, (*path, name))


def _unwrapped(named: dict[str, Tensor], anchor: str) -> dict[str, Tensor]:
    """torch.compile adds `_orig_mod.` wherever it is applied. Other wrappers put one prefix before every name."""
    if anchor in named and "_orig_mod." in anchor:
        return named
    named = {name.replace("_orig_mod.", ""): tensor for name, tensor in named.items()}
    shared = os.path.commonprefix(list(named))  # noqa: RUF071
    prefixes = [shared[: at + 1] for at, character in enumerate(shared) if character == "."]
    prefix = next((each for each in ["", *prefixes] if each + anchor in named), "")
    return {name.removeprefix(prefix): tensor for name, tensor in named.items()}
