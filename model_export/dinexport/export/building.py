"""Building our torch model from a recipe and its arrays."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from dinexport.importers.recipe import PLAIN_ACTIVATIONS, Activation, Dense, Norm, Recipe
from dinexport.importers.tensors import Tensors
from dinexport.nn.activations import BatchNorm, Dice, PositionalPReLU, RowDice
from dinexport.nn.layers import AttentionUnit, Head, Layer
from dinexport.nn.model import Din
from dinserve.bundle.features import Attention
from dinserve.errors import ExportError

# Each term as a sum of the parts of our first layer's input, which are q, k, q-k and q*k.
_TERMS = {"q": {0: 1}, "k": {1: 1}, "q-k": {2: 1}, "k-q": {2: -1}, "q+k": {0: 1, 1: 1}, "q*k": {3: 1}}
_NEEDS = {
    "PReLU": {"alpha"},
    "PositionalPReLU": {"alpha"},
    "Dice": {"alpha", "batch_norm"},
    "RowDice": {"alpha", "eps"},
}


@torch.no_grad()
def build(recipe: Recipe, tensors: Tensors) -> Din:
    """Every tensor must find its place."""
    features, builder = recipe.features, _Builder(recipe, tensors)
    described = {"tables": set(features.tables), "attention": {unit.name for unit in features.attention}}
    for section, names in described.items():
        if differing := names ^ set(getattr(recipe, section)):
            raise ExportError(f"{min(differing)} is in only one of {section} and features.{section}")
    tables = {name: tensors.take(recipe.tables[name], each.rows, each.width) for name, each in features.tables.items()}
    model = Din(features, tables, {unit.name: builder.unit(unit) for unit in features.attention}, builder.head())
    tensors.check_all_taken()
    return model.eval()


class _Builder:
    def __init__(self, recipe: Recipe, tensors: Tensors) -> None:
        self._recipe, self._features, self._tensors = recipe, recipe.features, tensors

    def unit(self, unit: Attention) -> AttentionUnit:
        given, history = self._recipe.attention[unit.name], self._features.history_of(unit)
        query_width, key_width = self._features.attention_widths(unit)
        additive = set(given.terms) <= {"q", "k"}

        def make_layers(inputs: int) -> list[Layer]:
            places = torch.split(torch.eye(inputs), [query_width, key_width] if additive else key_width)
            terms = [
                torch.stack([sign * places[at] for at, sign in _TERMS[term].items()]).sum(0) for term in given.terms
            ]
            layers = self._layers(given.layers, torch.cat(terms), None if history.reads_padding else history.max_length)
            if given.divide_by != 1:
                if not isinstance(layers[-1].activation, nn.Identity) or isinstance(layers[-1].norm, BatchNorm):
                    raise ExportError(f"{unit.name}: divide_by needs a plain linear last layer")
                for parameter in layers[-1].linear.parameters():
                    parameter.div_(given.divide_by)
            return layers

        return AttentionUnit(query_width, key_width, make_layers, unit.softmax, additive)

    def head(self) -> Head:
        given, width = self._recipe.head, self._features.input_width
        products: list[tuple[slice, slice]] = []
        pieces: list[tuple[range, str | None]] = []
        for part in given.inputs:
            columns = self._columns(part.of)[slice(*part.columns or (None,))]
            if part.times:
                if len(others := self._columns(part.times)) != len(columns):
                    raise ExportError(f"can't multiply {part.of} by {part.times}, whose width differs")
                products.append((slice(columns.start, columns.stop), slice(others.start, others.stop)))
                columns = range(width, width := width + len(columns))
            pieces.append((columns, part.through))
        places = torch.eye(width)
        mapping = torch.cat([
            self._weight(through, None, len(columns)) @ places[columns] if through else places[columns]
            for columns, through in pieces
        ])  # fmt: skip
        shift = torch.zeros(len(mapping))
        if given.batch_norm:
            scale, shift = self._norm(given.batch_norm, len(mapping)).scale_and_shift()
            mapping = mapping * scale[:, None]
        if given.layers[-1].activation.kind == "Sigmoid":
            raise ExportError("the head's last layer gives the logit, so leave its sigmoid out")
        return Head(self._layers(given.layers, mapping, None, shift), products)

    def _columns(self, name: str) -> range:
        if name not in self._features.columns:
            raise ExportError(f"the head takes {name}, which is neither an input nor an attention unit")
        return range(self._features.input_width)[self._features.columns[name]]

    def _layers(
        self, given: Sequence[Dense], mapping: Tensor, positions: int | None, shift: Tensor | None = None
    ) -> list[Layer]:
        """The framework's first layer takes `mapping @ x + shift`, where x is what ours takes."""
        layers, inputs = [], len(mapping)
        for index, dense in enumerate(given):
            weight = self._weight(dense.weight, 1 if index == len(given) - 1 else dense.units, inputs)
            inputs = units = len(weight)
            bias = self._tensors.take(dense.bias, units) if dense.bias else torch.zeros(units)
            if index == 0:
                bias = bias if shift is None else bias + weight @ shift
                weight = (weight.double() @ mapping.double()).float()
            norm = self._norm(dense.batch_norm, units) if dense.batch_norm else None
            layers.append(Layer(weight.shape[1], units, norm, self._activation(dense, units, positions)))
            layers[-1].linear.load_state_dict({"weight": weight, "bias": bias})
        return layers

    def _weight(self, name: str, units: int | None, inputs: int) -> Tensor:
        if self._recipe.weight_layout == "in_out":
            return self._tensors.take(name, inputs, units).T
        return self._tensors.take(name, units, inputs)

    def _norm(self, given: Norm, units: int) -> BatchNorm:
        norm = BatchNorm(units, eps=given.eps)
        names = {"running_mean": given.mean, "running_var": given.variance, "weight": given.scale, "bias": given.shift}
        for ours, name in names.items():
            if name:
                getattr(norm, ours).copy_(self._tensors.take(name, units))
        return norm

    def _activation(self, dense: Dense, units: int, positions: int | None) -> nn.Module:
        given = dense.activation
        needs = _NEEDS.get(given.kind, set())
        if set(given.model_dump(exclude_none=True)) != needs | {"kind"}:
            raise ExportError(f"{given.kind} after {dense.weight} takes {' and '.join(sorted(needs)) or 'no settings'}")
        if given.kind in PLAIN_ACTIVATIONS:
            return PLAIN_ACTIVATIONS[given.kind]()
        module: nn.Module
        if given.kind == "PositionalPReLU":
            if not positions:
                raise ExportError("PositionalPReLU works only in attention that leaves the padding out")
            module = PositionalPReLU(positions, units)
            module.weight.copy_(self._tensors.take(str(given.alpha), positions, units))
        elif given.kind == "PReLU":
            module = nn.PReLU(units)
            module.weight.copy_(self._slopes(given, units))
        elif given.batch_norm:
            module = Dice(units)
            module.bn = self._norm(given.batch_norm, units)
            module.alpha.copy_(self._slopes(given, units))
        else:
            module = RowDice(given.eps or 0)
            module.alpha = nn.Parameter(self._slopes(given, units).clone())
        return module

    def _slopes(self, given: Activation, units: int) -> Tensor:
        if not isinstance(given.alpha, str):
            return torch.tensor([given.alpha], dtype=torch.float32)
        shape = self._tensors.shape(given.alpha)
        fits = shape is not None and shape.numel() in (1, units)
        return self._tensors.take(given.alpha, *(shape if shape is not None and fits else [units])).flatten()
