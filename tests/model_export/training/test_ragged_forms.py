"""The forms that spend nothing on padding give the padded forms' values and gradients, with the kernels and without."""

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from dinexport.nn.activations import Dice
from dinexport.nn.dien import InterestEvolution
from dinexport.nn.layers import AttentionUnit, MlpConfig
from dinexport.nn.recurrence import Steps
from dinexport.nn.sequence_encoders import Convolutions, Transformer
from dinexport.training.trainer import threads

LENGTHS = st.lists(st.sampled_from([0, 1, 2, 3, 9, 24, 25, 50]), min_size=1, max_size=6)


def drawn(module):
    for each in module.parameters():
        torch.nn.init.normal_(each, std=0.2)
    return module


def histories(lengths, width):
    real = torch.arange(50) < torch.tensor(lengths)[:, None]
    return torch.randn(len(lengths), 50, width, requires_grad=True), real, real.nonzero()[:, 0]


def with_gradients(out, module, *inputs):
    weights = torch.randn(out.shape, generator=torch.Generator().manual_seed(1))
    return out, torch.autograd.grad((out * weights).sum(), [*inputs, *module.parameters()], materialize_grads=True)


def assert_close(one, other):
    torch.testing.assert_close(one, other, atol=3e-4, rtol=1e-3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["kernels", "torch"])
@settings(max_examples=15)
@given(LENGTHS, st.sampled_from([(5, 2), (40, 2), (28, 1), (53, 1), (9, 0), (28, 0)]))
@example([0, 0], (5, 2))
@example([0], (9, 0))
def test_an_encoder(dtype, lengths, sizes):
    torch.manual_seed(0)
    width, heads = sizes
    encoder = drawn(Transformer(width, heads, 50) if heads else Convolutions(width, [1, 2, 5])).to(dtype)
    keys, real, owners = histories(lengths, width)
    keys = keys.to(dtype)
    with threads(1):
        ragged = with_gradients(torch.stack(encoder.over_ragged(keys[real], owners)), encoder, keys)
    if len(owners):
        assert_close(ragged, with_gradients(encoder.eval()(keys, real)[:, real], encoder, keys))
    else:
        assert not any(each.any() for each in ragged[1])


@settings(max_examples=15)
@given(LENGTHS, st.booleans(), st.booleans(), st.booleans(), st.sampled_from([12, 53]))
def test_an_attention_unit(lengths, softmax, additive, timed, width):
    torch.manual_seed(0)
    unit = drawn(
        AttentionUnit(width, width, MlpConfig((30, 9), lambda _: torch.nn.Tanh()).layers, softmax, additive, timed)
    )
    entries, real, owners = histories(lengths, width + timed)
    query = torch.randn(len(lengths), width, requires_grad=True)
    with threads(1):
        ragged = with_gradients(unit.over_ragged(query, entries[real], owners), unit, query, entries)
    padded = unit.eval()(query[:, None], torch.cat([entries, real[..., None].expand(-1, -1, 2)], 2))[0][:, 0]
    assert_close(ragged, with_gradients(padded * real[:, :1], unit, query, entries))


@settings(max_examples=10)
@given(LENGTHS.filter(any), st.sampled_from([3, 6, 32, 53]))
@example([9, 0, 25, 1], 3)
@example([9, 0, 25, 1], 32)
def test_interest_evolution(lengths, width):
    """A width of 3 is too narrow for the kernel."""
    torch.manual_seed(0)
    unit = AttentionUnit(width, width, MlpConfig((9,), lambda _: torch.nn.Tanh()).layers, True, False)
    evolution, query = drawn(InterestEvolution(unit)), torch.randn(len(lengths), width, requires_grad=True)
    keys, real, owners = histories(lengths, width)
    with threads(1):
        steps = Steps.of(owners)
        ragged = with_gradients(evolution.over_steps(query, keys[real][steps.places], steps, None)[1], evolution, keys)
    assert_close(ragged, with_gradients(evolution.eval()(query, keys, torch.tensor(lengths)), evolution, keys))


def test_dice_keeps_a_small_spread_around_a_large_mean():
    x, dice = 1000 + torch.randn(500, 40), Dice(40)
    dice.bn.momentum = 1
    with threads(1):
        dice(x)
    torch.testing.assert_close(dice.bn.running_var, x.double().var(0).float(), atol=0, rtol=1e-4)
