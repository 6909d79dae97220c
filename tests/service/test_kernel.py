"""The fused kernel against torch, over random units and ragged batches."""

import os
import platform
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from dinexport.export.folding import fold
from dinexport.nn.activations import Dice, PositionalPReLU, RowDice
from dinexport.nn.layers import AttentionUnit, MlpConfig
from dinserve.bundle.job import COUNT, ENTRY_EXTRAS, POSITION
from dinserve.kernels.attention import attend
from dinserve.kernels.packing import pack
from dinserve.kernels.simd import HAS_BF16
from tests.cases import ROOT
from tests.models import randomized

POSITIONS = 130
ACTIVATIONS = {
    "dice": Dice,
    "affine dice": lambda units: Dice(units, affine=True),
    "row dice": lambda units: RowDice(),
    "linear": lambda units: nn.Identity(),
    "relu": lambda units: nn.ReLU(),
    "leaky relu": lambda units: nn.LeakyReLU(),
    "prelu": lambda units: nn.PReLU(),
    "prelu by unit": nn.PReLU,
    "prelu by position": lambda units: PositionalPReLU(POSITIONS, units),
    "sigmoid": lambda units: nn.Sigmoid(),
    "silu": lambda units: nn.SiLU(),
    "tanh": lambda units: nn.Tanh(),
}


@st.composite
def units(draw, activation):
    additive, query_width = draw(st.booleans()), draw(st.integers(1, 110))
    config = MlpConfig(
        draw(st.lists(st.integers(1, 90), max_size=4)),
        ACTIVATIONS[activation],
        draw(st.sampled_from([None, 1e-3])),
        draw(st.sampled_from([nn.Identity, nn.Sigmoid])),
    )
    key_width = draw(st.integers(1, 110)) if additive else query_width
    return randomized(AttentionUnit(query_width, key_width, config.layers, draw(st.booleans()), additive))


def random_job(unit, candidates, length, random, scale=0.5):
    entries = random.normal(0, scale, (length, unit.key_width + ENTRY_EXTRAS))
    entries[:, COUNT] = random.choice([1, 1, 1, 7], length)
    entries[:, POSITION] = random.integers(POSITIONS, size=length)
    return random.normal(0, scale, (candidates, unit.query_width)).astype("f"), entries.astype("f")


def run_kernel(unit, jobs, bf16=None):
    """Each job's interest and weights. Columns that aren't the interest's must keep their NaN."""
    queries, entries = (np.concatenate(each) for each in zip(*jobs, strict=True))
    inputs = np.hstack([queries, np.full((len(queries), unit.key_width + 2), np.nan, "f")])
    bounds = np.cumsum([(0, 0), *((len(query), len(keys)) for query, keys in jobs)], axis=0).T.copy()
    pairs = np.diff(bounds).prod(axis=0)
    weights, start = np.empty(pairs.sum(), "f"), unit.query_width + 1
    columns = np.arange(unit.query_width)
    interest = start, start + unit.key_width
    attend(*pack(fold(unit), bool(bf16)), unit.softmax, columns, interest, bf16, inputs, entries, bounds, weights)
    assert np.isnan(inputs[:, [start - 1, -1]]).all()
    np.testing.assert_array_equal(inputs[:, columns], queries)
    return list(
        zip(np.split(inputs[:, start:-1], bounds[0, 1:-1]), np.split(weights, pairs.cumsum()[:-1]), strict=True)
    )


def assert_matches_torch(unit, job, result, tolerance=1e-5):
    with torch.no_grad():
        expected = unit.double()(*(torch.from_numpy(each)[None].double() for each in job))
    for got, wanted in zip(result, expected, strict=True):
        bound = tolerance * max(1, wanted.abs().max().item())
        np.testing.assert_allclose(got.ravel(), wanted.ravel(), rtol=0, atol=bound)


shapes = st.lists(st.tuples(st.integers(1, 110), st.integers(0, POSITIONS)), min_size=1, max_size=4)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@settings(max_examples=20)
@given(data=st.data(), shapes=shapes)
def test_matches_torch_whatever_the_neighbours(activation, data, shapes):
    unit, random = data.draw(units(activation)), np.random.default_rng(0)
    jobs = [random_job(unit, *shape, random) for shape in shapes]
    for (query, entries), result in zip(jobs, run_kernel(unit, jobs), strict=True):
        if not len(entries):
            assert np.isnan(result[0]).all()
            continue
        (alone,) = run_kernel(unit, [(query[-1:], entries)])
        np.testing.assert_array_equal(alone[0], result[0][-1:])
    for job, result in zip(jobs, run_kernel(unit, jobs), strict=True):
        if len(job[1]):
            assert_matches_torch(unit, job, result)


@pytest.mark.skipif(not HAS_BF16, reason="this CPU has no bfloat16 dot products")
@pytest.mark.parametrize("activation", ACTIVATIONS)
@settings(max_examples=5)
@given(data=st.data(), shape=st.tuples(st.integers(1, 60), st.integers(1, 60)))
def test_bf16_is_near_torch_whatever_the_neighbours(activation, data, shape):
    unit = data.draw(units(activation))
    query, entries = job = random_job(unit, *shape, np.random.default_rng(0))
    together, alone = run_kernel(unit, [job, (query[-1:], entries)], bf16=True)
    np.testing.assert_array_equal(alone[0], together[0][-1:])
    assert_matches_torch(unit, job, together, tolerance=0.05)


@pytest.mark.parametrize("softmax", [False, True])
@pytest.mark.parametrize("activation", ["dice", "sigmoid", "tanh"])
def test_saturates_as_torch_does(activation, softmax):
    unit = randomized(AttentionUnit(8, 8, MlpConfig([12], ACTIVATIONS[activation]).layers, softmax, False))
    job = random_job(unit, 9, 9, np.random.default_rng(0), scale=40)
    assert_matches_torch(unit, job, run_kernel(unit, [job])[0], tolerance=1e-4)


@pytest.mark.parametrize("slope", [0, 1e-30, -1e-12, 1e-6, -1e4])
def test_a_gate_may_be_constant_or_steep(slope):
    unit = randomized(AttentionUnit(8, 8, MlpConfig([12, 7], ACTIVATIONS["affine dice"]).layers, False, False))
    for layer in unit.mlp.layers[:-1]:
        layer.activation.bn.weight.data[::2] = slope
    job = random_job(unit, 9, 9, np.random.default_rng(0))
    assert_matches_torch(unit, job, run_kernel(unit, [job])[0])


@pytest.mark.parametrize("softmax", [False, True])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_nan_reaches_its_own_candidate_and_no_other(activation, softmax):
    unit = randomized(AttentionUnit(4, 4, MlpConfig([6, 5], ACTIVATIONS[activation]).layers, softmax, False))
    query, entries = random_job(unit, 6, 5, np.random.default_rng(0))
    query[2, 0] = np.nan
    interest, _ = run_kernel(unit, [(query, entries)])[0]
    assert np.isnan(interest).any(axis=1).tolist() == [False, False, True, False, False, False]


@pytest.mark.skipif(platform.machine() != "x86_64", reason="these are x86 instruction sets")
@pytest.mark.parametrize(("cpu", "features"), [("haswell", "+avx,+avx2,+fma"), ("x86-64", "+sse2")])
def test_on_smaller_register_files(cpu, features):
    """SSE's registers are as wide as NEON's."""
    env = os.environ | {"NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": features}
    command = [sys.executable, "-m", "pytest", "-q", __file__, "-k", "(dice or position) and not register and not bf16"]
    result = subprocess.run(command, env=env, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
