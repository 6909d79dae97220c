"""Folding an attention unit's torch modules into the fused kernels' form."""

import numpy as np
import torch
from torch import Tensor, nn

from dinexport.nn.activations import BatchNorm, Dice, PositionalPReLU, RowDice
from dinexport.nn.layers import AttentionUnit
from dinserve.arrays import Floats
from dinserve.bundle.fused_weights import Activation, FoldedLayer, FoldedUnit


def _array(tensor: Tensor) -> Floats:
    return np.ascontiguousarray(tensor.detach().numpy(), np.float32)


def _affine(norm: nn.Module, units: int) -> tuple[Tensor, Tensor]:
    return norm.scale_and_shift() if isinstance(norm, BatchNorm) else (torch.ones(units), torch.zeros(units))


def _activation(module: nn.Module, units: int) -> tuple[Activation, Tensor] | None:
    def shape(*rows: Tensor | float) -> Tensor:
        return torch.stack([torch.zeros(units) + row for row in (*rows, 0, 0, 0, 0)[:4]])

    match module:
        case nn.Identity():
            return Activation.NONE, shape()
        case nn.ReLU():
            return Activation.LEAKY, shape(0)
        case nn.LeakyReLU():
            return Activation.LEAKY, shape(module.negative_slope)
        case nn.PReLU():
            return Activation.LEAKY, shape(module.weight)
        case PositionalPReLU():
            return Activation.LEAKY_BY_POSITION, module.weight
        case nn.Sigmoid():
            return Activation.SIGMOID, shape(0, 1, 1)
        case nn.Tanh():
            return Activation.SIGMOID, shape(-1, 2, 2)
        case nn.SiLU():
            return Activation.GATED, shape(0, 1, 1)
        case Dice():
            return Activation.GATED, shape(module.alpha, 1 - module.alpha, *_affine(module.bn, units))
        case RowDice():
            return Activation.ROW_GATED, shape(module.alpha, 1 - module.alpha, 0, module.eps)
    return None


def fold(unit: AttentionUnit) -> FoldedUnit | None:
    """None if the kernels lack its activation."""
    *of_each_side, of_product = unit.first_layer_terms()
    layers = []
    for index, layer in enumerate(unit.mlp.layers):
        units = layer.linear.out_features
        if (activation := _activation(layer.activation, units)) is None:
            return None
        scale, shift = _affine(layer.norm, units)
        if index == 0:
            query, entry = (_array(weight.T * scale) for weight in of_each_side)
        weight = (layer.linear.weight if index else of_product).T * scale
        bias = layer.linear.bias * scale + shift
        layers.append(FoldedLayer(_array(weight), _array(bias), activation[0], _array(activation[1])))
    return FoldedUnit(query, entry, tuple(layers))
