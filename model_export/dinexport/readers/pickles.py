"""Reading pickles without running them.

Every class and function that a pickle names is replaced by a blank of our own, so loading imports nothing and calls
nothing of the file's choosing. What comes out has the shape of the original objects and none of their behaviour.
"""

import pickle
import struct
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dinserve.errors import ExportError

_STORAGES = {
    "Float": torch.float32, "Double": torch.float64, "Half": torch.float16, "BFloat16": torch.bfloat16,
    "Long": torch.int64, "Int": torch.int32, "Short": torch.int16, "Char": torch.int8, "Byte": torch.uint8,
    "Bool": torch.bool,
}  # fmt: skip
_MEMBERS = ("_modules", "_parameters", "_buffers")  # Where a torch module keeps what it shows as attributes
_ARRAY_MAKERS = ("_reconstruct", "_frombuffer")


class Inert:
    """What a pickle says of an object: its class, its constructor's arguments and its state."""

    origin: ClassVar[str] = ""
    arguments: tuple[Any, ...]
    state: Any

    def __new__(cls, *arguments: Any, **keywords: Any) -> Any:
        if make := _MAKERS.get(cls.origin):
            return make(*arguments)
        self = super().__new__(cls)
        self.arguments, self.state = arguments, {}
        return self

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __call__(self, *arguments: Any) -> "Inert":
        return Inert()

    def __setitem__(self, key: Any, value: Any) -> None:
        """The items of an unknown container are dropped."""

    def extend(self, values: Any) -> None:
        """Likewise."""

    def __getattr__(self, name: str) -> Any:
        state = self.state if isinstance(self.state, dict) and not name.startswith("__") else {}
        for holder in (state, *(state.get(each) or {} for each in _MEMBERS)):
            if name in holder:
                return holder[name]
        raise AttributeError(f"{self.origin} has no {name}")

    def __iter__(self) -> Iterator[Any]:
        """As a torch container or a named tuple would."""
        return iter(self._modules.values() if hasattr(self, "_modules") else self.arguments)

    def __array__(self, dtype: Any = None, copy: Any = None) -> NDArray[Any]:
        if self.origin.rpartition(".")[2] not in _ARRAY_MAKERS:
            raise TypeError(f"{self.origin} isn't an array")
        if self.origin.endswith("_frombuffer"):
            data, kind, shape, order = self.arguments[:4]
        else:
            shape, kind, by_column, data = self.state[-4:]
            order = "F" if by_column else "C"
        if isinstance(data, list):
            return np.array(data, object).reshape(shape)
        return np.frombuffer(data, _dtype(kind)).reshape(shape, order=order)

    def state_dict(self) -> dict[str, Tensor]:
        return {
            f"{path}.{name}".lstrip("."): tensor
            for path, module in named_modules(self)
            for name, tensor in (module._parameters | module._buffers).items()
            if tensor is not None and name not in getattr(module, "_non_persistent_buffers_set", ())
        }


def origin_of(thing: Any) -> str:
    """The full name of an object's class, whether the object is live or inert."""
    return thing.origin if isinstance(thing, Inert) else f"{type(thing).__module__}.{type(thing).__qualname__}"


def class_name(thing: Any) -> str:
    return origin_of(thing).rpartition(".")[2]


def named_modules(module: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Of a live or inert torch module, itself included."""
    yield path, module
    for name, child in module._modules.items():
        if child is not None:
            yield from named_modules(child, f"{path}.{name}".lstrip("."))


def _dtype(kind: Inert) -> np.dtype[Any]:
    return np.dtype(str(kind.arguments[0])).newbyteorder(kind.state[1])


def _scalar(kind: Inert, data: Any) -> Any:
    return np.frombuffer(data, _dtype(kind))[0].item() if isinstance(data, bytes) and data else data


def _tensor(storage: Any, offset: int, shape: Any, strides: Any, *rest: Any) -> Any:
    if not isinstance(storage, Tensor):
        return Inert()
    if rest[2:] and isinstance(rest[2], dict) and any(rest[2].values()):
        raise ExportError("a tensor was saved as a negated or conjugate view")
    return storage.as_strided(shape, strides, storage.storage_offset() + offset)


_MAKERS: dict[str, Callable[..., Any]] = {
    "collections.OrderedDict": lambda *items: _Dictionary(*items),
    "collections.defaultdict": lambda *factory: {},
    "_codecs.encode": lambda text, encoding: str(text).encode("latin1"),
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_parameter": lambda tensor, *rest: tensor,
    "torch._utils._rebuild_parameter_with_state": lambda tensor, *rest: tensor,
    "torch._tensor._rebuild_from_type_v2": lambda make, kind, arguments, state: make(*arguments),
    **{f"numpy.{core}.multiarray.scalar": _scalar for core in ("core", "_core")},
    **{f"{module}.set": lambda *items: set(*items) for module in ("builtins", "__builtin__")},
}


class _Dictionary(dict[Any, Any]):
    def __setstate__(self, state: Any) -> None:
        """A state_dict has attributes, which nothing here needs."""


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], storage: Callable[[str, int], Tensor] | None = None) -> None:
        """`storage` gives the bytes under a key, and is told how many there should be."""
        super().__init__(file)
        self._storage = storage

    def find_class(self, module: str, name: str) -> type[Inert]:
        return type("Inert", (Inert,), {"origin": f"{module}.{name}"})

    def persistent_load(self, saved: Any) -> Any:
        if saved[0] == "module":  # The old format notes each module class's source.
            return saved[1]
        _, kind, key, _device, count, *view = saved
        if any(view):
            raise ValueError(f"storage {key} is a view of another")
        dtype = _STORAGES.get(kind.origin.rpartition(".")[2].removesuffix("Storage"))
        if dtype is None or self._storage is None:
            return Inert()
        data = self._storage(key, count * dtype.itemsize)
        if len(data) != count * dtype.itemsize:
            raise ValueError(f"storage {key} has the wrong size")
        return data.view(dtype) if count else torch.empty(0, dtype=dtype)


def read_pickle(path: Path) -> Any:
    with path.open("rb") as file:
        try:
            return _Unpickler(file).load()
        except Exception as error:  # A damaged file fails with nearly any kind of error.
            raise ExportError(f"{path} is damaged or incomplete: {str(error)[:200]!r}") from None


def read_torch_archive(path: Path, archive: zipfile.ZipFile) -> Any:
    """What torch.save wrote, from any device. Tensors are views of the mapped file."""
    records = {each.filename.partition("/")[2]: each for each in archive.infolist()}
    if "constants.pkl" in records:
        raise ExportError(f"{path} is TorchScript, which is code: save the model's state_dict")
    if "data.pkl" not in records:
        raise ExportError(f"{path} is an archive that torch.save didn't write. Save a Keras model as .h5")
    if "byteorder" in records and archive.read(records["byteorder"]) != b"little":
        raise ExportError(f"{path} was saved on a big-endian machine")
    if not records["data.pkl"].CRC:  # torch.save can be told to leave checksums out.
        for record in records.values():
            del record.CRC
    elif damaged := archive.testzip():
        raise ValueError(f"{damaged} fails its checksum")
    pages = np.memmap(path, np.uint8, "c")

    def storage(key: str, size: int) -> Tensor:
        record = records[f"data/{key}"]
        if record.compress_type != zipfile.ZIP_STORED:
            return torch.from_numpy(np.frombuffer(bytearray(archive.read(record)), np.uint8))
        start = record.header_offset + 30 + sum(struct.unpack_from("<HH", pages.data, record.header_offset + 26))
        data = pages[start : start + record.file_size]
        return torch.from_numpy(data if start % 8 == 0 else data.copy())

    with archive.open(records["data.pkl"]) as file:
        return _Unpickler(file, storage).load()


def read_old_torch_file(path: Path) -> Any:
    """torch.save's format before 1.6: three pickles about itself, the object, its storages' keys, and the storages."""
    storages: dict[str, Tensor] = {}

    def storage(key: str, size: int) -> Tensor:
        if size > path.stat().st_size:
            raise ValueError(f"storage {key} is larger than the file")
        return storages.setdefault(key, torch.empty(size, dtype=torch.uint8))

    with path.open("rb") as file:
        *_, saved, keys = (_Unpickler(file, storage).load() for _ in range(5))
        if sorted(keys) != sorted(storages):
            raise ValueError("its storages aren't those of its tensors, or aren't of real numbers")
        for key in keys:
            file.read(8)  # The count again
            if file.readinto(storages[key].numpy().data) != len(storages[key]):
                raise ValueError(f"storage {key} is cut short")
    return saved
