"""DeepCTR-Torch's DIEN, whose packed sequences can't be traced, with our own recurrences in place of its."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from dinexport.importers.torch_modules import is_a
from dinexport.nn.activations import Dice
from dinexport.nn.dien import InterestEvolution, SteeredGru
from dinexport.nn.layers import AttentionUnit, Layer


class _KeysAsTheyAre(nn.Module):
    """In place of the first GRU, which `InterestEvolution` has. The auxiliary loss is only for training."""

    def forward(self, keys: Tensor, lengths: Tensor, negatives: Tensor | None) -> tuple[Tensor, float]:
        return keys, 0


def _activation(theirs: Any) -> nn.Module:
    if not is_a(theirs, "deepctr_torch.layers.activation.Dice"):
        return nn.Sequential(theirs)
    ours = Dice(len(theirs.alpha), theirs.bn.eps, affine=True)
    ours.load_state_dict(theirs.state_dict() | {"alpha": theirs.alpha.flatten()})
    return ours


def _attention(pooling: Any, width: int) -> AttentionUnit:
    hidden, layers = pooling.local_att.dnn, []
    activations = [*map(_activation, hidden.activation_layers), nn.Identity()]
    for linear, activation in zip([*hidden.linears, pooling.local_att.dense], activations, strict=True):
        layers.append(Layer(linear.in_features, linear.out_features, None, activation))
        layers[-1].linear.load_state_dict(linear.state_dict())
    return AttentionUnit(width, width, lambda _: layers, pooling.weight_normalization, additive=False)


def _copy_gates(theirs: Any, ours: SteeredGru) -> None:
    names = ("weight_ih", "bias_ih", "weight_hh", "bias_hh")
    is_torchs = isinstance(theirs, nn.GRU)
    tensors = [getattr(theirs, f"{name}_l0") if is_torchs else getattr(theirs.rnn, name) for name in names]
    # Torch's update gate says how much of the state to keep, and ours how much to replace.
    signs = (1, -1 if is_torchs else 1, 1)
    for gate, (sign, of_input, of_state) in enumerate(zip(signs, ours.of_input, ours.of_state, strict=True)):
        weight, bias, state_weight, state_bias = (sign * each.chunk(3)[gate] for each in tensors)
        has_own_bias = of_state.bias is not None
        of_input.load_state_dict({"weight": weight, "bias": bias if has_own_bias else bias + state_bias})
        of_state.load_state_dict({"weight": state_weight} | ({"bias": state_bias} if has_own_bias else {}))


def is_dien(model: nn.Module) -> bool:
    return is_a(model, "deepctr_torch.models.dien.DIEN")


def beside_a_history(call: Callable[[Any, dict[str, Tensor]], Tensor], model: Any, inputs: dict[str, Tensor]) -> Tensor:
    """The framework scores an empty history only in a batch where another row has one."""
    lengths = {each.length_name for each in model.varlen_sparse_feature_columns}
    more = {name: torch.ones_like(each[:1]) if name in lengths else each[:1] for name, each in inputs.items()}
    return call(model, {name: torch.cat([each, more[name]]) for name, each in inputs.items()})[:-1]


@torch.no_grad()
def traceable(model: Any) -> nn.Module:
    """A copy that shares the model's tables and its MLP, takes the same input, and reads no negative lists."""
    first, evolving = model.interest_extractor.gru, model.interest_evolution
    with torch.random.fork_rng([]):  # New layers draw their first weights.
        ours = InterestEvolution(_attention(evolving.attention, first.hidden_size), evolving.gru_type)
    ours.extractor.load_state_dict(first.state_dict())
    if isinstance(ours.evolver, SteeredGru):
        _copy_gates(evolving.interest_evolution, ours.evolver)
    else:
        ours.evolver.load_state_dict(evolving.interest_evolution.state_dict())
    stand_in = copy.copy(model)
    stand_in._modules = model._modules | {
        "interest_extractor": _KeysAsTheyAre(),
        "interest_evolution": ours.to(first.weight_ih_l0).eval(),
    }
    stand_in.use_negsampling, stand_in.add_auxiliary_loss = False, lambda *_: None
    assert isinstance(stand_in, nn.Module)
    return stand_in
