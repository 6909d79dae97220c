"""What the pass splits, cuts, fuses and refuses."""

import numpy as np
import pytest
from onnx import TensorProto

from dinserve.errors import ExportError
from tests.model_export.graph.graphs import ROWS, Graph, Rewritten

LENGTH, WIDTH = 6, 4


def fields(graph, users, items, width=WIDTH):
    names = [graph.input(f"id{number}", user=number < users) for number in range(users + items)]
    return graph.Concat(*(graph.Unsqueeze(graph.Gather(graph.table(width), each), [1]) for each in names), axis=1)


def test_the_users_share_of_a_layer_runs_once():
    graph = Graph()
    hidden = graph.Relu(graph.layer(graph.Flatten(fields(graph, 5, 2)), 7 * WIDTH, 10))
    rewritten = Rewritten(graph, graph.layer(hidden, 10, 1))
    rewritten.check()
    assert rewritten.described.summary == {
        "once for a request": f"{5 * WIDTH * 10} multiply-adds",
        "for each candidate": f"{2 * WIDTH * 10 + 10} multiply-adds",
        "on a CPU, by": "the tile kernel, or ONNX Runtime for a few candidates",
    }


def test_a_layer_over_products_with_the_user_gets_weights_of_its_own():
    graph = Graph()
    x = fields(graph, 12, 2, 16)
    products = graph.Reshape(graph.Einsum(x, x, equation="bhd,bmd->bhmd"), [-1, 14 * 14, 16])
    maps = graph.Relu(graph.Conv(products, graph.weights(200, 14 * 14, 1), graph.weights(200)))
    rewritten = Rewritten(graph, graph.layer(graph.ReduceMean(maps, [2], keepdims=0), 200, 1))
    assert "head/one user" in rewritten.files
    rewritten.check()


def test_the_tables_that_a_feature_reads_become_one_which_sharers_keep_sharing():
    graph = Graph()
    item, seen, shared = graph.input("item"), graph.input("seen", (LENGTH,), user=True), graph.table(WIDTH)
    graph.input("label")
    parts = graph.Gather(shared, item), graph.Gather(graph.table(1), item)
    pooled = graph.ReduceSum(graph.Gather(shared, seen), [1], keepdims=0)
    rewritten = Rewritten(graph, graph.layer(graph.Concat(*parts, pooled, axis=1), 2 * WIDTH + 1, 1))
    rewritten.check()
    assert {name: each.shape for name, each in rewritten.program.tables.items()} == {"item": (ROWS, WIDTH + 1)}
    assert {each.table for each in rewritten.program.ids.values()} == {"item"}
    assert rewritten.program.unused == ["label"]


@pytest.mark.parametrize(("rows", "tables"), [(12, {"item": 12, "user": ROWS}), (ROWS - 1, {"item": ROWS - 1})])
def test_a_feature_keeps_its_ids_if_one_that_shares_its_table_has_fewer(rows, tables):
    graph = Graph()
    item, user, shared = graph.input("item"), graph.input("user", user=True), graph.table(WIDTH)
    parts = graph.Gather(graph.weights(rows, 1), item), graph.Gather(shared, item), graph.Gather(shared, user)
    rewritten = Rewritten(graph, graph.layer(graph.Concat(*parts, axis=1), 2 * WIDTH + 1, 1))
    assert {name: len(each) for name, each in rewritten.program.tables.items()} == tables
    np.testing.assert_allclose(*rewritten.both([3], user=np.full(3, ROWS - 2)), atol=1e-5)


def test_a_clamp_to_a_short_table_leaves_a_longer_one_whole():
    graph = Graph()
    item = graph.input("item")
    parts = graph.Gather(graph.weights(12, 1), graph.Clip(item, 0, 11)), graph.Gather(graph.table(WIDTH), item)
    rewritten = Rewritten(graph, graph.layer(graph.Concat(*parts, axis=1), WIDTH + 1, 1))
    assert rewritten.program.tables["item"].shape == (ROWS, WIDTH)
    np.testing.assert_allclose(*rewritten.both([3], item=np.array([4, 12, ROWS - 1])), atol=1e-5)


def test_a_table_that_features_divide_by_offsets_is_divided():
    graph = Graph()
    ids = graph.Concat(*(graph.Unsqueeze(graph.input(name), [1]) for name in "abc"), axis=1)
    vectors = graph.Gather(graph.table(WIDTH), graph.Add(ids, [0, 10, 20]))
    rewritten = Rewritten(graph, graph.layer(graph.Flatten(vectors), 3 * WIDTH, 1))
    rewritten.check()
    assert {name: len(each) for name, each in rewritten.program.tables.items()} == dict.fromkeys("abc", 10)


def test_a_clamped_id_has_the_models_own_row_for_unknown_ids():
    graph = Graph()
    rewritten = Rewritten(graph, graph.Gather(graph.table(1), graph.Clip(graph.input("days"), 0, ROWS - 1)))
    rewritten.check()
    assert rewritten.program.ids["days"].unknown_row == ROWS - 1


def test_an_index_outside_a_table_that_stays_in_the_graph_gives_no_score():
    graph = Graph()
    index = graph.Cast(graph.Mul(graph.input("price", dtype=np.float32), 10.0), to=TensorProto.INT64)
    rewritten = Rewritten(graph, graph.Gather(graph.table(1), index))
    assert not rewritten.program.ids
    expected, got = rewritten.both([2], price=np.float32([-0.2, 0.2]))
    assert np.isnan(got[0]) and got[1] == expected[1]


def test_logits_are_recovered_from_probabilities_and_from_nothing_else():
    graph = Graph()
    price = graph.input("price", dtype=np.float32)
    rewritten = Rewritten(graph, graph.Sigmoid(graph.Mul(price, 30.0)), graph.Identity(price), logits=False)
    _, got = rewritten.both([4], price=np.float32([0, 0.5, 1, 1.5]))
    np.testing.assert_allclose(got[:, 0], [0, 15, 30, 45])
    np.testing.assert_allclose(1 / (1 + np.exp(-got[:, 1].astype(float))), [0, 0.5, 1, np.nan], atol=1e-7)


@pytest.mark.parametrize("op", ["ReduceMean", "ReduceMax", "Softmax", "CumSum"])
def test_a_score_that_depends_on_its_batch_is_refused(op):
    graph = Graph()
    x = graph.Flatten(fields(graph, 1, 1))
    across = graph.Softmax(x, axis=0) if op == "Softmax" else getattr(graph, op)(x, 0 if op == "CumSum" else [0])
    with pytest.raises(ExportError, match="depends on the other rows"):
        Rewritten(graph, graph.layer(graph.Sub(x, across), 2 * WIDTH, 1))


def test_a_shape_that_depends_on_the_data_is_left_as_it_was():
    graph = Graph()
    seen, item = graph.input("seen", (LENGTH,), user=True), graph.Gather(graph.table(WIDTH), graph.input("item"))
    real = graph.Cast(graph.Greater(seen, 0), to=TensorProto.FLOAT)
    longest = graph.ReduceMax(graph.Mul(real, np.arange(1.0, LENGTH + 1)))
    keys = graph.Mul(graph.Gather(graph.table(WIDTH), seen), graph.Unsqueeze(real, [2]))
    kept = graph.Slice(keys, [0], graph.Reshape(graph.Cast(longest, to=TensorProto.INT64), [1]), [1])
    Rewritten(graph, graph.layer(graph.Mul(graph.ReduceSum(kept, [1], keepdims=0), item), WIDTH, 1)).check()


def dice(graph, x, units):
    gate = graph.Sigmoid(graph.Div(graph.Sub(x, graph.weights(units)), 1 + graph.random.random(units)))
    return graph.Add(graph.Mul(gate, x), graph.Mul(graph.Mul(graph.Sub(1.0, gate), graph.weights(units)), x))


def layer_norm(graph, x, units):
    return graph.LayerNormalization(x, graph.weights(units), graph.weights(units), epsilon=0.01)


ACTIVATIONS = {
    "dice": dice,
    "relu": lambda graph, x, units: graph.Relu(x),
    "prelu": lambda graph, x, units: graph.PRelu(x, graph.constant(graph.random.normal(size=units) * 2)),
    "prelu by hand": lambda graph, x, units: graph.Where(graph.Greater(x, 0.0), x, graph.Mul(x, graph.weights(units))),
    "norm after relu": lambda graph, x, units: graph.Add(graph.Mul(graph.Relu(x), graph.weights(units)), 0.3),
    "layer norm, relu": lambda graph, x, units: graph.Relu(layer_norm(graph, x, units)),
    "tanh, layer norm": lambda graph, x, units: layer_norm(graph, graph.Tanh(x), units),
    "sigmoid": lambda graph, x, units: graph.Sigmoid(x),
    "tanh": lambda graph, x, units: graph.Tanh(x),
    "silu": lambda graph, x, units: graph.Mul(x, graph.Sigmoid(x)),
}


def guarded(graph, scores, real, ones):
    """As torch.nan_to_num."""
    weights = graph.Softmax(graph.Where(real, scores, -np.inf), axis=1)
    return graph.Where(
        graph.And(graph.Greater(weights, 0.0), graph.IsInf(weights)),
        3e38,
        graph.Where(graph.IsNaN(weights), 0.0, weights),
    )


WEIGHTINGS = {
    "guarded": guarded,
    "plain": lambda graph, scores, real, ones: scores,
    "zeroed": lambda graph, scores, real, ones: graph.Where(real, scores, 0.0),
    "multiplied": lambda graph, scores, real, ones: graph.Mul(graph.Sigmoid(scores), ones),
    "softmax": lambda graph, scores, real, ones: graph.Softmax(scores, axis=1),
    "filled": lambda graph, scores, real, ones: graph.Softmax(graph.Div(graph.Where(real, scores, -1e9), 2.0), axis=1),
    "added": lambda graph, scores, real, ones: graph.Softmax(
        graph.Add(scores, graph.Mul(graph.Sub(1.0, ones), -1e9)), axis=1
    ),
    "zeroed and added": lambda graph, scores, real, ones: graph.Softmax(
        graph.Add(graph.Mul(graph.Div(scores, 2.0), ones), graph.Mul(graph.Sub(1.0, ones), -1e4)), axis=1
    ),
    "decayed": lambda graph, scores, real, ones: graph.Softmax(
        graph.Sub(scores, np.arange(LENGTH)[:, None] / 3), axis=1
    ),
    "masked twice": lambda graph, scores, real, ones: graph.Mul(
        graph.Softmax(graph.Where(graph.Not(real), -1e4, scores), axis=1), ones
    ),
}


def din(activation, weighting, seed=0, normalised=False, by_product=False, additive=False):
    graph = Graph(seed)
    table, seen = graph.table(WIDTH), graph.input("seen", (LENGTH,), user=True)
    query, keys = graph.Gather(table, graph.input("item")), graph.Gather(table, seen)
    values = keys
    if normalised:
        query, keys = (graph.LayerNormalization(each, graph.weights(WIDTH)) for each in (query, keys))
    q = graph.Expand(graph.Unsqueeze(query, [1]), graph.Shape(keys))
    if additive:
        x = graph.Add(graph.layer(q, WIDTH, 5), graph.layer(keys, WIDTH, 5))
    else:
        x = graph.layer(graph.Concat(q, keys, graph.Sub(keys, q), graph.Mul(q, keys), axis=2), 4 * WIDTH, 5)
    scores = graph.layer(activation(graph, graph.layer(activation(graph, x, 5), 5, 3), 3), 3, 1)
    real = graph.Unsqueeze(graph.Greater(seen, 0), [2])
    weights = weighting(graph, scores, real, graph.Cast(real, to=TensorProto.FLOAT))
    if by_product:
        interest = graph.Flatten(graph.MatMul(graph.Transpose(weights, perm=[0, 2, 1]), values))
    else:
        interest = graph.ReduceSum(graph.Mul(weights, values), [1], keepdims=0)
    return Rewritten(graph, graph.layer(graph.Concat(interest, query, axis=1), 2 * WIDTH, 1))


@pytest.mark.parametrize("number", range(24))
def test_a_unit_is_fused_however_it_is_written(number):
    activation, weighting = [*ACTIVATIONS.values()][number % 10], [*WEIGHTINGS.values()][number % 11 % 10]
    rewritten = din(activation, weighting, number, number % 3 == 1, number % 5 < 2, number % 7 == 3)
    assert len(rewritten.described.units) == 1
    rewritten.check("fused")
    rewritten.check("onnx")


def test_a_unit_with_an_activation_that_the_kernels_lack_stays_in_the_graph():
    rewritten = din(lambda graph, x, units: graph.Softsign(x), WEIGHTINGS["filled"])
    assert not rewritten.described.units
    rewritten.check()


def test_a_fused_softmax_gives_no_score_for_an_offset_that_could_underflow():
    def decayed(graph, scores, real, ones):
        return graph.Softmax(graph.Sub(scores, graph.Mul(graph.Sub(1.0, ones), 200.0)), axis=1)

    expected, got = din(ACTIVATIONS["relu"], decayed).both([1, 1, 1])
    assert np.isfinite(expected).all() and np.isnan(got).all()
