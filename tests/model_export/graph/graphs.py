"""Making small ONNX graphs by hand, and running them both untouched and rewritten."""

import itertools

import numpy as np
import onnx_ir as ir
from onnx import ValueInfoProto, helper, numpy_helper

from dinexport.graph.lifting import lift
from dinexport.graph.rewriting import rewrite
from dinserve.bundle.features import DenseFeature, Features, IdFeature, MultiIdFeature, Output, OwnGraph, Table
from dinserve.bundle.fused_weights import FoldedUnit
from dinserve.bundle.job import COUNT, Job
from dinserve.bundle.layout import Layout
from dinserve.bundle.network import Network, Unit
from dinserve.bundle.tiled_head import TiledHead
from dinserve.engines.cpu.engine import CpuEngine
from dinserve.onnx_session import open_session

ROWS = 30


class Graph:
    """`graph.Add(a, b)` adds a node. An argument is a name, or a constant."""

    def __init__(self, seed=0):
        self.random, self.nodes, self.stored, self.inputs, self.user = np.random.default_rng(seed), [], [], {}, []
        self._names = (f"v{number}" for number in itertools.count())

    def __getattr__(self, op):
        def add(*inputs, outputs=1, **attributes):
            names = [next(self._names) for _ in range(outputs)]
            self.nodes.append(helper.make_node(op, list(map(self.constant, inputs)), names, **attributes))
            return names if outputs > 1 else names[0]

        return add

    def constant(self, value):
        if isinstance(value, str):
            return value
        array = np.asarray(value)
        array = array.astype(np.float32) if array.dtype.kind == "f" else array
        self.stored.append(numpy_helper.from_array(array, next(self._names)))
        return self.stored[-1].name

    def input(self, name, shape=(), dtype=np.int64, user=False):
        self.inputs[name] = np.dtype(dtype), shape
        self.user += [name] * user
        return name

    def weights(self, *shape):
        return self.constant(self.random.normal(size=shape) / np.sqrt(shape[0] if shape else 1))

    def table(self, width):
        return self.constant(self.random.normal(size=(ROWS, width)))

    def layer(self, x, inputs, units):
        return self.Add(self.MatMul(x, self.weights(inputs, units)), self.weights(units))

    def model(self, *outputs):
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), ["rows", *shape])
            for name, (dtype, shape) in self.inputs.items()
        ]
        graph = helper.make_graph(
            self.nodes, "test", inputs, [ValueInfoProto(name=each) for each in outputs], self.stored
        )
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=10)

    def rows(self, count):
        """Lists are padded with 0, and the first is all padding."""
        rows = {}
        for name, (dtype, shape) in self.inputs.items():
            rows[name] = (self.random.random((count, *shape)) * (2 if dtype.kind == "f" else ROWS // 3)).astype(dtype)
            if shape and dtype.kind == "i":
                rows[name] *= np.arange(shape[0]) < np.arange(count)[:, None] * 2
        return rows


class Rewritten:
    def __init__(self, graph, *outputs, logits=True):
        self.graph, model = graph, graph.model(*outputs)
        self._untouched = open_session(model.SerializeToString(), optimised=False)
        self.program = program = lift(ir.from_proto(model), graph.rows(4))
        inputs = []
        for name, (_, shape) in graph.inputs.items():
            if use := program.ids.get(name):
                given = {"name": name, "table": use.table, "numbered": use.numbered}
                lists = {"max_length": shape[0], "pooling": "none", "pools": "padded"} if shape else None
                inputs.append(MultiIdFeature(**given, **lists) if lists else IdFeature(**given))
            else:
                inputs.append(DenseFeature(name=name, width=int(np.prod(shape))))
        features = Features(
            tables={name: Table(rows=len(each), width=each.shape[1]) for name, each in program.tables.items()},
            inputs=inputs,
            user=graph.user,
            outputs=[Output(name=each) for each in outputs],
            graph=OwnGraph(),
        )
        self.described, self.files = rewrite(program, features, logits)
        self._layout = Layout.of(features.model_copy(update={"graph": self.described}))

    def engine(self, attention="fused"):
        files, units, queries = self.files, self.described.units, self.described.queries
        return CpuEngine(
            Network(
                self._layout.input_width,
                [each.entry_width for each in units],
                [each.length for each in units],
                [
                    Unit(
                        each.name,
                        index,
                        list(each.query),
                        slice(*each.interest),
                        each.softmax,
                        files[f"attention/{each.name}"],
                        FoldedUnit.from_bytes(files[f"folded/{each.name}"]),
                    )
                    for index, each in enumerate(units)
                ],
                files["head"],
                user_width=self._layout.user_width,
                queries=queries and (files["queries"], slice(*queries)),
                entries=files.get("entries"),
                one_user_head=files.get("head/one user"),
                tiled_head=TiledHead.from_bytes(files["tiled_head"]) if "tiled_head" in files else None,
            ),
            attention,
        )

    def _row(self, spans, width, rows):
        count = len(next(iter(rows.values())))
        matrix = np.zeros((count, width), np.float32)
        for name, span in spans.items():
            use, values = self.program.ids.get(name), rows[name].reshape(count, -1)
            vectors = [self.program.tables[use.table][values].reshape(count, -1)] if use else []
            matrix[:, span] = np.hstack(vectors + [values] * (not use or use.numbered))
        return matrix

    def both(self, sizes, attention="fused", **given):
        """What the untouched graph and the rewritten one give for a batch of requests."""
        owners, layout, engine = np.arange(len(sizes)).repeat(sizes), self._layout, self.engine(attention)
        rows = self.graph.rows(len(owners)) | given
        rows |= {name: rows[name][owners] for name in self.graph.user}
        inputs, user = (
            self._row(layout.candidate, layout.input_width, rows),
            self._row(layout.user, layout.user_width, rows),
        )
        jobs = [engine.encode(Job(inputs[owners == each], (), user[owners == each][:1])) for each in range(len(sizes))]
        assert all((entries[:, COUNT] != 0).all() for job in jobs for entries in job.histories)
        expected = np.stack([each.ravel() for each in self._untouched.run(None, rows)], axis=1)
        return expected, engine.logits(jobs).reshape(expected.shape)

    def check(self, attention="fused"):
        for sizes in ([1], [7], [2, 1, 5, 1, 3], [1] * 4, [30, 1, 2, 70]):
            expected, got = self.both(sizes, attention)
            np.testing.assert_allclose(got, expected, rtol=2e-5, atol=2e-5 * max(1, np.abs(expected).max()))
