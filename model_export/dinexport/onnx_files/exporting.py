"""From an ONNX file and its config to a bundle."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from numpy.typing import NDArray
from onnx_ir.passes.common import NameFixPass, ShapeInferencePass
from onnxscript.rewriter import RewriteRule, RewriteRuleSet

from dinexport.export.importing import Options
from dinexport.importers.interface import SIDES, Setting
from dinexport.onnx_files.config import OnnxConfig
from dinexport.onnx_files.inputs import file_inputs, free_the_rows, with_an_input_for_each_feature
from dinexport.onnx_files.made_up_rows import lists_of, made_up_rows, with_fractions
from dinexport.onnx_files.reading import read_onnx
from dinexport.onnx_files.untouched import Column, UntouchedFile
from dinexport.tables.json_files import read_json
from dinexport.tracing.exporting import export_ranker
from dinexport.tracing.ranker import Ranker
from dinexport.tracing.torch_ranker import Given, chosen_outputs, served_outputs
from dinserve.bundle.reader import Bundle
from dinserve.errors import ExportError, first_line


def _columns(matrices: Mapping[str, NDArray[np.float64]]) -> dict[str | int, Column]:
    """What could be served: the outputs with one number a row, or else the columns of the first that has more."""
    single = [name for name, each in matrices.items() if each.shape[1] == 1]
    if len(single) > 1:
        return {name.removesuffix(":0"): Column(name, 0) for name in single}
    if not (name := next(iter(single or matrices), None)):
        raise ExportError("none of the graph's outputs has floating-point numbers for each row")
    return {place: Column(name, place) for place in range(matrices[name].shape[1])}


def _with_only(graph: ir.Graph, columns: Sequence[Column], matrices: Mapping[str, NDArray[np.float64]]) -> None:
    """Makes each of these columns an output."""
    by_name = {each.name: each for each in graph.outputs}
    graph.outputs.clear()
    for output, place in columns:
        value = by_name[output]
        if (width := matrices[output].shape[1]) > 1:
            shape, index = (
                ir.node("Constant", [], {"value": ir.tensor(np.array(each))}) for each in ([-1, width], place)
            )
            matrix = ir.node("Reshape", [value, shape.outputs[0]])
            column = ir.node("Gather", [matrix.outputs[0], index.outputs[0]], {"axis": 1})
            graph.extend([shape, index, matrix, column])
            value = column.outputs[0]
        graph.outputs.append(value)


def _with_plain_choices(model: ir.Model) -> None:
    """tf2onnx writes `where` as arithmetic, in which a mask wouldn't be recognised, nor the attention under it."""

    def arithmetic(op: Any, condition: Any, chosen: Any, other: Any) -> Any:
        return op.Add(op.Mul(op.Cast(condition), chosen), op.Mul(op.Cast(op.Not(condition)), other))

    def choice(op: Any, condition: Any, chosen: Any, other: Any) -> Any:
        return op.Where(condition, chosen, other)

    RewriteRuleSet([RewriteRule(arithmetic, choice, remove_nodes=False)], commute=True).apply_to_model(model)


def _ranker(path: Path, config: OnnxConfig) -> Ranker:
    model = read_onnx(path)
    inputs = file_inputs(model.graph, config)
    file = UntouchedFile(path, inputs)
    widths = {name: width for each in inputs for name, width in each.features.items()}
    lists = lists_of(config, widths)
    rows = made_up_rows(config, lists, widths, {name: each.dtype for each in inputs for name in each.features})
    try:
        matrices = file.matrices(rows)
    except Exception as error:  # ONNX Runtime's errors have no common class.
        raise ExportError(f"{path} fails on rows of 0 and 1: {first_line(error)[:400]}") from None

    columns = _columns(matrices)
    given = Given(logits=config.logits, outputs=config.outputs, regression=config.regression)
    numbers = np.stack([matrices[name][:, place] for name, place in columns.values()])
    numbers = numbers[:, np.isfinite(numbers).all(0) | (np.arange(numbers.shape[1]) == 0)]
    outputs = chosen_outputs(dict(zip(columns, torch.from_numpy(numbers), strict=True)), given)
    score = partial(file.scores, chosen := [columns[key] for key in outputs])

    suspects = []
    if file.fixed_rows:
        free_the_rows(model.graph, file.fixed_rows)
        suspects.append(f"The file is for batches of {file.fixed_rows}: write it again with a dynamic first axis.")
    _with_only(model.graph, chosen, matrices)
    with_an_input_for_each_feature(model.graph, inputs)
    _with_plain_choices(model)
    NameFixPass()(model)
    if lists.fillers:  # Putting other padding in needs each value's type, which a file needn't declare.
        ShapeInferencePass(check_type=False, strict_mode=False, data_prop=False)(model)

    unpacked = [name for name in widths if not any(name in each for each in config.columns.values())]
    unsure: set[Setting] = {*SIDES, "filling"}
    if any(len(each.features) > 1 for each in inputs):
        unsure.add("layout")
    if any(each.has_open_length for each in inputs):
        unsure.add("maxlen")
    return Ranker(
        f"{path.name} in ONNX Runtime",
        f"the graph of {path.name}",
        model,
        with_fractions(rows, lists, unpacked, score),
        score,
        lists,
        served_outputs(model.graph, outputs, given),
        config.logits,
        config.sides,
        unsure,
        unpacked=unpacked,
        suspects=suspects,
    )


def export_onnx(path: Path, config: Path | None, out: Path, raw_values: bool = False, **options: Any) -> Bundle:
    """`options` are the fields of `Options`, but for `user`, which the config gives."""
    if raw_values:
        raise ExportError("--raw-values is for FuxiCTR and RecBole, which keep their tokens: give --encoders")
    settings = read_json(config, OnnxConfig) if config else OnnxConfig()
    checked = Options(**options, user=settings.user)
    return export_ranker(_ranker(path, settings), out, checked)
