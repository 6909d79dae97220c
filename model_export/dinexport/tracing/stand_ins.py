"""What takes the place, while a model is traced, of code whose shapes or course depend on the data.

Some of these are guesses, such as that rows which a mask leaves out do no harm if they are kept. The proof tests them.
"""

import inspect
import linecache
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import rnn
from torch.overrides import TorchFunctionMode

_NOT_THE_USERS = (str(Path(torch.__file__).parent) + "/", str(Path(__file__).parent.parent) + "/", "<frozen", "<eval")
_GATES = {"GRU": (1, 0, 2), "LSTM": (0, 3, 1, 2), "RNN_TANH": (0,), "RNN_RELU": (0,)}
"""Torch's gates, in ONNX's order."""
_PREDICATES = {torch.any: True, Tensor.any: True, torch.all: False, Tensor.all: False}
"""The answer that leads to the code for all rows, and not to a shortcut."""
_READS = (Tensor.item, Tensor.__index__, Tensor.__int__, Tensor.__float__)
_KEEPING_LENGTHS = (Tensor.cpu, Tensor.flatten, Tensor.long, Tensor.reshape, Tensor.to, Tensor.view)


class Line(NamedTuple):
    file: str
    number: int

    @property
    def code(self) -> str:
        return linecache.getline(self.file, self.number).strip()

    def __str__(self) -> str:
        return f"{Path(self.file).name} line {self.number}" + f" (`{self.code}`)" * bool(self.code)


def is_the_users(file: str) -> bool:
    return not file.startswith(_NOT_THE_USERS)


def _current_line() -> Line:
    frame: FrameType | None = inspect.currentframe()
    while frame and not is_the_users(frame.f_code.co_filename):
        frame = frame.f_back
    return Line(frame.f_code.co_filename, frame.f_lineno) if frame else Line("", 0)


def _is_mask(index: Any) -> bool:
    """Of a batch's rows, or of more axes too."""
    is_boolean = isinstance(index, Tensor) and index.dtype == torch.bool
    return is_boolean and index.dim() > 0 and isinstance(index.shape[0], torch.SymInt)


class StandIns(TorchFunctionMode):
    def __init__(self, answers: dict[Line, bool]) -> None:
        """`answers` are for the conditions at these lines."""
        super().__init__()
        self._answers, self._predicates = answers, dict[int, tuple[Tensor, bool]]()
        self.conditions: list[tuple[Line, bool]] = []
        """Those that were asked, with their answers."""
        self.guesses: list[str] = []
        """A sentence on each of the others."""
        self.longest: dict[int, tuple[Tensor, int]] = {}
        """By identity: the tensors that hold a list's lengths, with its padded length."""
        self.reads: list[Line] = []
        """Where the model takes a Python number out of a tensor."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (torch.squeeze, Tensor.squeeze):
            return _squeezed(*args, **kwargs)
        if func is functional.embedding_bag:
            return _bag(*args, **kwargs)
        if func is Tensor.__bool__ and (answer := self._answer(args[0])) is not None:
            return answer
        if func in (Tensor.__getitem__, Tensor.__setitem__):
            mask, *rest = args[1] if isinstance(args[1], tuple) and args[1] else (args[1],)
            if _is_mask(mask):
                return self._masked(args[0], mask, tuple(rest), *args[2:])
        if func in (torch.max, Tensor.max) and len(args) == 1 and not kwargs and id(args[0]) in self.longest:
            self.guesses.append(f"The longest list at {_current_line()} was traced as the padded length.")
            return torch.tensor(self.longest[id(args[0])][1])
        if func in _READS:
            self.reads.append(_current_line())
        result = func(*args, **kwargs)
        if func in _KEEPING_LENGTHS and id(args[0]) in self.longest:
            self.longest[id(result)] = result, self.longest[id(args[0])][1]
        if func in _PREDICATES:
            self._predicates[id(result)] = result, _PREDICATES[func]
        return result

    def _answer(self, condition: Tensor) -> bool | None:
        line = _current_line()
        answer = self._predicates.get(id(condition), (None, None))[1]
        if line.code.startswith("assert "):
            answer = not line.code.startswith("assert not ")
        if (answer := self._answers.get(line, answer)) is not None:
            self.conditions.append((line, answer))
        return answer

    def _masked(self, target: Tensor, mask: Tensor, rest: tuple[Any, ...], *assigned: Any) -> Tensor | None:
        """Every row is selected, and only those under the mask are assigned to."""
        selected = target[(slice(None),) * mask.dim() + rest]
        if not assigned:
            self.guesses.append(f"The mask at {_current_line()} was traced as selecting everything.")
            return selected.flatten(0, mask.dim() - 1).clone()
        (value,) = assigned
        if isinstance(value, Tensor) and value.dim() and isinstance(value.shape[0], torch.SymInt):
            value = value.reshape(*mask.shape, *value.shape[1:])
        selected.copy_(torch.where(mask[(..., *[None] * (selected.dim() - mask.dim()))], value, selected))
        return None


def _squeezed(input: Tensor, *given: Any, dim: Any = None) -> Tensor:
    """ONNX's would take away the axis of a batch of one, and fail on an axis that isn't 1 long."""
    named = np.ravel(given or dim) % max(input.dim(), 1) if given or dim is not None else range(input.dim())
    axes = [axis for axis, size in enumerate(input.shape) if axis in named and isinstance(size, int) and size == 1]
    return input.squeeze(axes) if axes else input


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """As torch's, and unlike its translation, it gives zeros where every key is masked, and needs no axis of heads."""
    if enable_gqa:
        key, value = (each.repeat_interleave(query.shape[-3] // each.shape[-3], -3) for each in (key, value))
    scores = query @ key.transpose(-1, -2) * (query.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril()
    if attn_mask is None:
        return scores.softmax(-1) @ value
    if attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, 0, -torch.inf)
    return (scores + attn_mask).softmax(-1).masked_fill(attn_mask.amax(-1, keepdim=True) == -torch.inf, 0) @ value


def _bag(ids: Tensor, weight: Tensor, offsets: Tensor | None = None, **options: Any) -> Tensor:
    """Offsets are taken to divide the ids evenly."""
    if ids.dim() == 1 and offsets is not None:
        ids = ids.reshape(offsets.shape[0] - options["include_last_offset"], -1)
    vectors, padding, mode = functional.embedding(ids, weight), options["padding_idx"], options["mode"]
    if options["per_sample_weights"] is not None:
        vectors = vectors * options["per_sample_weights"].reshape(*ids.shape, 1)
    if padding is None:
        return vectors.amax(1) if mode == "max" else vectors.sum(1) if mode == "sum" else vectors.mean(1)
    real: Tensor = (ids != padding % len(weight))[..., None]
    if mode == "max":
        return torch.where(real.any(1), vectors.masked_fill(~real, torch.finfo(vectors.dtype).min).amax(1), 0)
    total = (vectors * real).sum(1)
    return total if mode == "sum" else total / real.sum(1).clamp(min=1)


class _Packed(NamedTuple):
    padded: Tensor
    """[length, rows, width]"""
    lengths: Tensor


def _pack(input: Tensor, lengths: Any, batch_first: bool = False, enforce_sorted: bool = True) -> _Packed:
    if not isinstance(lengths, Tensor):
        raise TypeError("a list of lengths fixes the number of rows. Pass the tensor, as lengths.cpu()")
    return _Packed(input.transpose(0, 1) if batch_first else input, lengths)


def _unpack(
    sequence: _Packed, batch_first: bool = False, padding_value: float = 0.0, total_length: int | None = None
) -> tuple[Tensor, Tensor]:
    padded, lengths = sequence
    real = torch.arange(len(padded), device=padded.device)[:, None] < lengths.to(padded.device)
    padded = torch.where(real[..., None], padded, padding_value)
    return padded.transpose(0, 1) if batch_first else padded, lengths


def _recurrence(module: nn.RNNBase, input: Tensor | _Packed, hx: Any = None) -> tuple[Any, Any]:
    """ONNX's own operator for each layer, which takes lengths and any number of rows."""
    steps, lengths = input if isinstance(input, _Packed) else (_pack(input, input, module.batch_first).padded, None)
    kind, size, directions = module.mode.partition("_")[0], module.hidden_size, 1 + module.bidirectional
    (length, rows, _), device = steps.shape, steps.device
    settings: dict[str, Any] = {"hidden_size": size, "direction": "bidirectional" if directions > 1 else "forward"}
    if kind == "GRU":
        settings["linear_before_reset"] = 1
    elif module.mode == "RNN_RELU":
        settings["activations"] = ["Relu"] * directions
    first = [] if hx is None else list(hx) if kind == "LSTM" else [hx]
    states = []

    def weights(name: str) -> Tensor:
        both = [getattr(module, name + suffix).split(size) for suffix in ("", "_reverse")[:directions]]
        return torch.stack([torch.cat([each[gate] for gate in _GATES[module.mode]]) for each in both])

    for layer in range(module.num_layers):
        bias = torch.cat([weights(f"bias_ih_l{layer}"), weights(f"bias_hh_l{layer}")], 1) if module.bias else None
        inputs = [steps, weights(f"weight_ih_l{layer}"), weights(f"weight_hh_l{layer}"), bias]
        inputs += [None if lengths is None else lengths.int(), *(each.split(directions)[layer] for each in first)]
        shapes = [[length, directions, rows, size], *[[directions, rows, size]] * (1 + (kind == "LSTM"))]
        steps, *last = torch.onnx.ops.symbolic_multi_out(
            kind, inputs, settings, dtypes=[steps.dtype] * len(shapes), shapes=shapes
        )
        steps = steps.to(device).transpose(1, 2).flatten(2)
        states.append([each.to(device) for each in last])
    hidden = tuple(map(torch.cat, zip(*states, strict=True)))
    output = _Packed(steps, lengths) if lengths is not None else steps.transpose(0, 1) if module.batch_first else steps
    return output, hidden if kind == "LSTM" else hidden[0]


def _length(sized: Any) -> Any:
    """Python's own would fix the number of rows."""
    return sized.shape[0] if isinstance(sized, Tensor) else len(sized)


@contextmanager
def traceable_functions(model: nn.Module) -> Iterator[None]:
    """For those that a mode doesn't see, under whatever names the model's code has for them."""
    recurrent: list[Any] = [
        each for each in model.modules() if type(each) in (nn.GRU, nn.LSTM, nn.RNN) and not each.proj_size
    ]
    replacements: dict[int, Any] = {id(functional.scaled_dot_product_attention): _attention}
    if recurrent:
        replacements |= {id(rnn.pack_padded_sequence): _pack, id(rnn.pad_packed_sequence): _unpack}
    methods = (
        each for kind in {type(it) for it in model.modules()} for base in kind.__mro__ for each in vars(base).values()
    )
    functions = [inspect.unwrap(each) for each in methods if inspect.isfunction(each)]
    named = (each for one in functions if is_the_users(one.__code__.co_filename) for each in one.__globals__.values())
    functions += [each for each in named if inspect.isfunction(each)]  # Those imported from another file
    namespaces = {
        id(each.__globals__): each.__globals__ for each in functions if is_the_users(each.__code__.co_filename)
    }
    with ExitStack() as stack:

        def replace(namespace: dict[str, Any], name: str, value: Any) -> None:
            if name in namespace:
                stack.callback(namespace.__setitem__, name, namespace[name])
            else:
                stack.callback(namespace.pop, name, None)
            namespace[name] = value

        for namespace in (vars(rnn), vars(functional), *namespaces.values()):
            for name, value in list(namespace.items()):
                if id(value) in replacements:
                    replace(namespace, name, replacements[id(value)])
            if "len" not in namespace:
                replace(namespace, "len", _length)
        for module in recurrent:
            replace(vars(module), "forward", partial(_recurrence, module))
        yield
