"""Running a live torch model on named arrays, and leaving it as it was."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from dinexport.tracing.ranker import Rows
from dinserve.engines.probes import TOLERANCE, differences
from dinserve.errors import ExportError

_LARGE = 1000
_CASTS = (Tensor.float, Tensor.double, Tensor.half, Tensor.bfloat16)
_LOOKUPS = (functional.embedding, torch.embedding, torch.index_select, Tensor.index_select, Tensor.__getitem__)
_QUESTIONS = ("__get__", "__len__", "dim", "size")


@contextmanager
def for_inference(model: nn.Module) -> Iterator[None]:
    """In evaluation mode and in float32. Afterwards its attributes are as before, whatever its forward pass sets."""
    attributes = {module: dict(vars(module)) for module in model.modules()}
    tensors = {each: each.data for each in (*model.parameters(), *model.buffers()) if each.is_floating_point()}
    try:
        for tensor in tensors:
            tensor.data = tensor.data.float()
        for module in attributes:
            module.training = False
            if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:
                # A look-up would shorten the model's own rows.
                module.weight.data = module.weight.data.renorm(module.norm_type, 0, module.max_norm)
                module.max_norm = None
        yield
    finally:
        for tensor, data in tensors.items():
            tensor.data = data
        for module, own in attributes.items():
            vars(module).clear()
            vars(module).update(own)


class Precision(TorchFunctionMode):
    """Computes in one floating-point type, whatever the model's code asks for. No table is copied."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype

    def _cast(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self._cast, value))
        if isinstance(value, Tensor) and value.is_floating_point() and value.dtype != self._dtype:
            return value.to(self._dtype)
        return self._dtype if isinstance(value, torch.dtype) and value.is_floating_point else value

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", None) in _QUESTIONS:
            return func(*args, **kwargs or {})
        if func in _CASTS:
            return args[0].to(self._dtype)
        if func not in _LOOKUPS:
            args, kwargs = self._cast(args), {name: self._cast(each) for name, each in (kwargs or {}).items()}
        return self._cast(func(*args, **kwargs or {}))


class Runner(nn.Module):
    """A model as a function from one tensor for each name to one number for each row of each output."""

    def __init__(
        self, model: nn.Module, call: Callable[[Any, dict[str, Tensor]], Any], example: Rows, casts: bool
    ) -> None:
        """With `casts`, the model's code may ask for another precision than float32, which is then overruled."""
        super().__init__()
        self.model, self.call, self.casts = model, call, casts
        self.pick: Callable[[Any, int], Any] = lambda result, rows: result
        """The outputs among what the model returns."""
        self.shapes = {name: each.shape[1:] for name, each in example.items()}
        self.device = next(model.parameters(), torch.zeros(())).device

    def forward(self, *inputs: Tensor) -> Any:
        """An input with more than two axes comes flattened."""
        named = {
            name: torch.unflatten(each, 1, shape) if len(shape) > 1 else each
            for (name, shape), each in zip(self.shapes.items(), inputs, strict=True)
        }
        return self.pick(self.call(self.model, named), inputs[0].shape[0])

    def tensors(self, rows: Rows, fewest: int = 2) -> tuple[Tensor, ...]:
        """Rows are repeated up to the `fewest`, since one row alone trips code that squeezes."""
        count = len(next(iter(rows.values())))
        places = np.arange(max(count, fewest)) % count
        return tuple(torch.from_numpy(rows[name][places]).to(self.device) for name in self.shapes)

    def precision(self) -> Any:
        return Precision(torch.float32) if self.casts else nullcontext()

    @torch.no_grad()
    def scores(self, rows: Rows, mode: Any = None) -> NDArray[np.float64]:
        """[rows, outputs]"""
        with mode or self.precision():
            outputs = self(*self.tensors(rows))
        return torch.stack([each.double() for each in outputs], 1)[: len(next(iter(rows.values())))].cpu().numpy()

    def own_scores(self, rows: Rows) -> NDArray[np.float64]:
        """NaN if the model raises."""
        try:
            return self.scores(rows)
        except Exception:  # It is the user's code, given a row that it may not be meant for.
            return np.full((len(next(iter(rows.values()))), 1), np.nan)

    def check_precision(self, exact: Rows) -> None:
        """A server has numbers in float32, which loses the seconds of a timestamp."""
        for name, values in exact.items():
            if values.dtype == np.float64 and np.abs(values).max() > _LARGE:
                rounded = {**exact, name: values.astype(np.float32)}
                one, other = (self.scores(each, Precision(torch.float64)) for each in (rounded, exact))
                if (differences(one, other) > TOLERANCE).any():
                    raise ExportError(f"{name} has values that float32 can't hold. Scale them, or make ids integers")

    def sure_scores(self, rows: Rows) -> NDArray[np.float64]:
        """Also NaN where the model's own rounding moves a score by much of the tolerance."""
        scores = self.own_scores(rows)
        try:
            single, double = (self.scores(rows, Precision(each)) for each in (torch.float32, torch.float64))
        except Exception:  # As above, or an operator has no form for doubles.
            return scores
        with np.errstate(invalid="ignore"):
            return np.where(differences(single, double) > TOLERANCE / 4, np.nan, scores)


class PaddingIds(TorchFunctionMode):
    """Notes what the model takes for each list's padding: a table's `padding_idx`, or the id that a mask looks for."""

    def __init__(self, lists: Mapping[str, Tensor]) -> None:
        super().__init__()
        self._lists, self.found = lists, dict[str, float]()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (row := _padding_id(func, args, kwargs or {})) is not None:
            flat = args[0].flatten().long()
            self.found |= {name: row for name, ids in self._lists.items() if torch.equal(ids.flatten().long(), flat)}
        return func(*args, **kwargs or {})


def _padding_id(func: Any, args: Any, kwargs: Mapping[str, Any]) -> int | None:
    if func in (functional.embedding, functional.embedding_bag):
        return kwargs.get("padding_idx") or None
    if len(args) != 2 or not isinstance(args[0], Tensor) or args[0].is_floating_point() or type(args[1]) is not int:
        return None
    comparison, (ids, bound) = getattr(func, "__name__", "").strip("_"), args
    if (comparison, bound) in (("ge", 0), ("lt", 0), ("gt", -1)):
        return -1
    if comparison in ("eq", "ne") and ids.dim() > 1 and (bound < 0 or bound >= max(ids.max(), 2)):
        changes = (ids == bound).diff(dim=1).sum(1)  # A kind of entry, such as a purchase, may stand anywhere.
        return int(bound) if changes.max() <= 1 else None
    return None
