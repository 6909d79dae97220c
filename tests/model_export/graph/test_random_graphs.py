"""The pass against the untouched graph, on graphs of operators drawn at random."""

import math
import os
from typing import NamedTuple

import numpy as np
import pytest
from onnx import TensorProto

from tests.model_export.graph.graphs import Graph, Rewritten


class Value(NamedTuple):
    name: str
    shape: tuple
    """-1 stands where the rows are."""

    @property
    def rows(self):
        return self.shape.index(-1)

    @property
    def size(self):
        return -math.prod(self.shape)


class RandomGraph(Graph):
    def __init__(self, seed):
        super().__init__(seed)
        self.for_tiles = seed % 3 > 0
        """Whether it keeps to what the tile kernel has."""
        width, shared, self.values = self.pick([1, 2, 4]), None, []
        for number in range(self.pick([2, 3, 5])):
            shape, is_user = self.pick([(), (), (3,), (4,)]), self.pick([True, False]) if number else False
            shared = shared if shared and self.pick([True, False]) else self.table(width)
            ids = self.input(f"id{number}", shape, user=is_user)
            index = self.pick([ids, ids, self.Add(ids, 10)], self.Mod(ids, 7))
            vectors = self.Gather(shared, index)
            if self.pick([True, False]):
                vectors = self.Mul(vectors, self.Unsqueeze(self.Cast(self.Greater(ids, 0), to=TensorProto.FLOAT), [-1]))
            self.values.append(self.reshaped(Value(vectors, (-1, *shape, width)), (*shape, 1)[0], width))
        fields = self.Concat(*(each.name for each in self.values), axis=1)
        numbers = self.input("numbers", (2,), np.float32, user=self.pick([True, False]))
        self.values += [Value(numbers, (-1, 2)), Value(fields, (-1, sum(each.shape[1] for each in self.values), width))]
        steps = [getattr(self, name) for name in dir(type(self)) if name.startswith("step_")]
        steps += [] if self.for_tiles else [self.index_by_row]
        for _ in range(self.pick([5, 15, 30])):
            x = self.pick(self.values[-3:] * 4 + self.values)
            axis = self.pick([each for each in range(len(x.shape)) if each != x.rows])
            if (made := self.pick(steps)(x, axis)).size <= 600:
                self.values.append(made if len(made.shape) > 1 else self.reshaped(made, 1))

    def pick(self, choices, *not_for_tiles):
        choices = choices if self.for_tiles else [*choices, *not_for_tiles]
        return choices[self.random.integers(len(choices))]

    def output(self):
        parts = [self.reshaped(each, each.size) for each in self.values[-2:] + self.values[::4]]
        return self.layer(self.Concat(*(each.name for each in parts), axis=1), sum(each.size for each in parts), 1)

    def turned(self, x, order):
        return Value(self.Transpose(x.name, perm=order), tuple(x.shape[each] for each in order))

    def reshaped(self, x, *shape):
        """With the rows first."""
        x = self.turned(x, [x.rows, *(each for each in range(len(x.shape)) if each != x.rows)])
        rows = self.pick([[-1], self.Shape(x.name, end=1)])
        return Value(self.Reshape(x.name, self.Concat(rows, shape, axis=0)), (-1, *shape))

    def other(self, size):
        """Of any value, so many numbers for each row."""
        y = self.pick(self.values)
        return Value(self.Gather(self.reshaped(y, y.size).name, np.arange(size) % y.size, axis=1), (-1, size))

    def like(self, shape):
        rows, rest = shape.index(-1), [each for each in shape if each != -1]
        order = [*range(1, rows + 1), 0, *range(rows + 1, len(shape))]
        return self.turned(self.reshaped(self.other(math.prod(rest)), *rest), order).name

    @staticmethod
    def resized(x, axis, *size):
        return *x.shape[:axis], *size, *x.shape[axis + 1 :]

    def step_transpose(self, x, axis):
        return self.turned(x, self.random.permutation(len(x.shape)).tolist())

    def step_reshape(self, x, axis):
        first = self.pick([each for each in range(1, x.size + 1) if x.size % each == 0])
        return self.reshaped(x, first, x.size // first)

    def step_slice(self, x, axis):
        start, step = int(self.random.integers(x.shape[axis])), self.pick([1, 1, 2, -1])
        size = len(range(x.shape[axis])[start::step])
        return Value(self.Slice(x.name, [start], [step * 999], [axis], [step]), self.resized(x, axis, size))

    def step_gather(self, x, axis):
        places = self.random.integers(x.shape[axis], size=self.pick([1, 3, 6]))
        return Value(self.Gather(x.name, places, axis=axis), self.resized(x, axis, len(places)))

    def step_concat(self, x, axis):
        joined = self.Concat(self.like(self.resized(x, axis, 2)), x.name, axis=axis)
        return Value(joined, self.resized(x, axis, x.shape[axis] + 2))

    def step_pad(self, x, axis):
        return Value(self.Pad(x.name, [1, 2], self.pick([0.0, 0.5]), [axis]), self.resized(x, axis, x.shape[axis] + 3))

    def step_tile(self, x, axis):
        times = self.resized(Value("", (1,) * len(x.shape)), axis, 2)
        return Value(self.Tile(x.name, times), self.resized(x, axis, 2 * x.shape[axis]))

    def step_unbind(self, x, axis):
        return Value(self.SequenceAt(self.SplitToSequence(x.name, axis=axis, keepdims=0), -1), self.resized(x, axis))

    def step_activation(self, x, axis):
        op = self.pick(["Relu", "Tanh", "Sigmoid", "Neg", "Abs", "LeakyRelu"], "Softplus", "Gelu")
        return x._replace(name=getattr(self, op)(x.name))

    def step_bound(self, x, axis):
        positive = self.Add(self.Pow(self.Clip(x.name, -0.5, 2.0), 2.0), 1.0)
        return x._replace(name=getattr(self, self.pick(["Sqrt", "Log", "Reciprocal"]))(positive))

    def step_arithmetic(self, x, axis):
        shape = tuple(self.pick([each, each, 1]) if each > 0 else each for each in x.shape)
        other = self.pick([self.like(shape), self.weights(*map(abs, shape))])
        return x._replace(
            name=getattr(self, self.pick(["Add", "Sub", "Mul", "Max", "Min"]))(
                *self.pick([(x.name, other), (other, x.name)])
            )
        )

    def step_fill(self, x, axis):
        filling = self.pick([self.ConstantOfShape(self.Shape(x.name)), self.Expand(0.5, self.Shape(x.name))])
        return x._replace(
            name=self.Where(
                self.Greater(
                    self.Unsqueeze(
                        self.Gather("numbers", 0, axis=1), [each for each in range(len(x.shape)) if each != x.rows]
                    ),
                    1.0,
                ),
                x.name,
                filling,
            )
        )

    def step_reduce(self, x, axis):
        keeps, op = self.pick([0, 1]), self.pick(["ReduceSum", "ReduceMean", "ReduceMax"], "ReduceL2")
        return Value(getattr(self, op)(x.name, [axis], keepdims=keeps), self.resized(x, axis, *[1] * keeps))

    def step_softmax(self, x, axis):
        return x._replace(name=self.Softmax(x.name, axis=axis))

    def step_norm(self, x, axis):
        x = self.step_reshape(x, axis)
        both = [self.weights(x.shape[1]) for _ in range(3)]
        normal = self.BatchNormalization(x.name, *both, 1 + self.random.random(x.shape[1]))
        return x._replace(name=self.LayerNormalization(normal, self.weights(x.shape[2]), epsilon=0.5))

    def step_layer(self, x, axis):
        x, units = self.turned(x, [*(each for each in range(len(x.shape)) if each != axis), axis]), self.pick([1, 3, 9])
        layer = self.layer(x.name, x.shape[-1], units)
        return Value(self.pick([layer, self.Mul(layer, self.weights(units))]), (*x.shape[:-1], units))

    def step_layer_on_merged_rows(self, x, axis):
        x = self.turned(self.step_reshape(x, axis), self.pick([[0, 1, 2], [1, 0, 2]]))
        merged = self.Gemm(self.Reshape(x.name, [-1, x.shape[2]]), self.weights(2, x.shape[2]), transB=1)
        merged = self.pick([merged], self.CumSum(merged, 1))
        return Value(self.Reshape(merged, (*x.shape[:2], 2)), (*x.shape[:2], 2))

    def step_convolution(self, x, axis):
        x, width = self.step_reshape(x, axis), self.pick([1], 3)
        name = self.Conv(x.name, self.weights(2, x.shape[1], width), self.weights(2), pads=[width // 2] * 2)
        return Value(self.Tanh(name), (-1, 2, x.shape[2]))

    def step_product(self, x, axis):
        x = self.step_reshape(x, axis)
        _, rows, width = x.shape
        return self.pick(
            [
                lambda: Value(self.MatMul(x.name, self.like((-1, width, 2))), (-1, rows, 2)),
                lambda: Value(self.MatMul(self.weights(3, rows), x.name), (-1, 3, width)),
                lambda: Value(
                    self.Einsum(x.name, self.like((-1, 3, width)), equation="bhd,bmd->bhmd"), (-1, rows, 3, width)
                ),
                lambda: Value(self.Einsum(x.name, self.like((2, -1, width)), equation="bhd,mbd->hbm"), (rows, -1, 2)),
                lambda: Value(
                    self.Einsum(x.name, self.weights(rows, width, 2), equation="...hd,hde->...he"), (-1, rows, 2)
                ),
            ]
        )()

    def index_by_row(self, x, axis):
        """As `x[arange(len(x)), places]`."""
        x = self.step_reshape(x, axis)
        rows = self.Unsqueeze(self.Range(0, self.Squeeze(self.Shape(x.name, end=1)), 1), [1])
        places = self.Cast(self.Mul(self.Slice("numbers", [1], [2], [1]), x.shape[1] / 2.01), to=TensorProto.INT64)
        return Value(self.GatherND(x.name, self.Concat(rows, places, axis=1)), (-1, x.shape[2]))


@pytest.mark.parametrize("seed", range(int(os.environ.get("RANDOM_GRAPHS", "40"))))
def test_a_rewritten_graph_gives_what_the_untouched_one_does(seed):
    graph = RandomGraph(seed)
    rewritten = Rewritten(graph, *(graph.output() for _ in range(1 + seed % 2)))
    assert "tiled_head" in rewritten.files or not graph.for_tiles
    rewritten.check()
