"""What an importer is given, and what it returns."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, PositiveInt, ValidationError

from dinexport.importers.recipe import Recipe
from dinexport.importers.tensors import Tensors
from dinserve.bundle.padding import Keeps, Padding
from dinserve.errors import ExportError, field_path, first_problem

NEEDS_CONFIG = "the checkpoint has only weights, so it needs --config with the framework and the model's args"
ActivationName = str | dict[Literal["class"], str]

Setting = Literal["layout", "pooling", "masks", "filling", "maxlen", "padding", "keeps", "preprocessing"]
"""Kinds of things that decide a score. The layout is the columns' order, softmax, and activations without weights.

The filling is all of how a list is padded: with what, on which side, and which inputs give its length or its mask.
"""
SIDES: frozenset[Setting] = frozenset(["padding", "keeps"])
"""Open wherever it is the user's code that pads and cuts the lists."""
FROM_CONFIG: frozenset[Setting] = SIDES | frozenset(["layout", "pooling", "maxlen"])
"""What weights alone don't reveal."""


class Config(BaseModel):
    """model.json. Other keys, such as the framework's version, are for the reader."""

    framework: str | None = None
    args: dict[str, Any] | None = None
    maxlen: PositiveInt | dict[str, PositiveInt] = {}
    padding: Padding | dict[str, Padding] = {}
    keeps: Keeps | dict[str, Keeps] = {}
    feature_map: Path = Path("feature_map.json")
    state_key: str | None = None
    keras_graph: dict[str, Any] | None = None
    """Where the whole file is Keras's own JSON."""

    def side(self, setting: str, names: Sequence[str]) -> Any:
        """The `padding` or `keeps` of these lists, which are read together. None if it isn't given."""
        if isinstance(given := getattr(self, setting), str):
            return given
        if len(sides := {given[name] for name in names if name in given}) > 1:
            raise ExportError(f"{', '.join(names)} are one history, and differ in {setting}")
        return next(iter(sides), None)


class Trained(NamedTuple):
    content: Any
    """What `read_checkpoint` gives, or a live model."""
    config: Config
    folders: tuple[Path, ...]
    """Where the files that a model names may be, the likeliest first."""
    raw_values: bool = False
    shown: Collection[Setting] = ()
    """What the config has from a batch of the model's own, and not from the user's word."""

    def args[Args: BaseModel](self, kind: type[Args]) -> Args | None:
        try:
            return None if self.config.args is None else kind.model_validate(self.config.args)
        except ValidationError as error:
            raise ExportError(f"the config's args.{first_problem(error)}") from None

    def required_args[Args: BaseModel](self, kind: type[Args]) -> Args:
        if args := self.args(kind):
            return args
        raise ExportError(NEEDS_CONFIG)

    def configured[Args: BaseModel](self, kind: type[Args], make: Callable[[Args], Recipe]) -> Recipe | None:
        return make(args) if (args := self.args(kind)) else None

    def tensors(self, recipe: Recipe) -> Tensors:
        if isinstance(self.content, tuple):
            raise ExportError(f"the checkpoint is a Keras model, and the config's framework is {self.config.framework}")
        return Tensors.find(self.content, recipe.head.layers[0].weight, self.config.state_key)

    def locate(self, path: Path, what: str) -> Path:
        """A model that has moved may have left its paths behind, so the bare name is tried too."""
        places = [folder / each for each in (path, path.name) for folder in self.folders]
        if found := next(filter(Path.is_file, places), None):
            return found
        raise ExportError(f"can't find {what} {path}: put {path.name} in {self.folders[0]}")


class Imported(NamedTuple):
    recipe: Recipe
    tensors: Tensors
    unsure: Collection[Setting]
    """What neither the model nor its framework's rules fix, and so rests on the user's word or our guess."""
    cuts_lists: bool = False
    """The framework itself cuts a long list, so a score depends on which part it keeps."""
    vocabularies: Mapping[str, Mapping[int | str, int]] = {}
    """For the features that have one in the framework itself."""
    preprocessing: Mapping[str, Any] = {}
    """The framework's own, if raw values were asked for. They are as `export_model` takes them."""


def name_of(activation: ActivationName) -> str:
    return activation if isinstance(activation, str) else activation["class"].rpartition(".")[2]


def agreed(own: Recipe | None, configured: Recipe | None) -> Recipe:
    """What the checkpoint says of itself, or the config of it. If both speak, they must say the same."""
    if own and configured:
        for path, in_checkpoint, in_config in _differences(own.model_dump(), configured.model_dump()):
            raise ExportError(
                f"the config doesn't fit the checkpoint, which needs none: {field_path(*path)} is "
                f"{in_checkpoint!r:.80} by the checkpoint and {in_config!r:.80} by the config"
            )
    if recipe := own or configured:
        return recipe
    raise ExportError(NEEDS_CONFIG)


def _differences(one: Any, other: Any, *path: str | int) -> Iterator[tuple[tuple[str | int, ...], Any, Any]]:
    if isinstance(one, tuple) and isinstance(other, tuple):
        one, other = dict(enumerate(one)), dict(enumerate(other))
    if isinstance(one, dict) and isinstance(other, dict):
        for key in one | other:
            yield from _differences(one.get(key), other.get(key), *path, key)
    elif one != other:
        yield path, one, other
