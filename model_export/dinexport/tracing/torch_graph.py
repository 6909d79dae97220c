"""Tracing a live torch model, or saying what is in the way."""

import io
import logging
import re
import traceback
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor, nn

from dinexport.export.graphs import OPSET
from dinexport.tracing.ranker import Rows
from dinexport.tracing.running import Runner
from dinexport.tracing.stand_ins import Line, StandIns, is_the_users, traceable_functions
from dinserve.errors import ExportError, first_line

_ROWS = 7
_MOST_CONDITIONS = 8
_SIZE_FROM_DATA = re.compile(r"data-dependent|\bu\d+\b")  # Torch calls such sizes u0, u1 and so on.
_FRAME = re.compile(r'File "([^"]+)", line (\d+)')


@contextmanager
def _silence() -> Iterator[None]:
    """Torch logs and prints whole graphs when a trace fails."""
    level = logging.root.manager.disable
    logging.disable()
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()), redirect_stdout(io.StringIO()):
            yield
    finally:
        logging.disable(level)


def users_line(error: BaseException) -> Line | None:
    """The innermost line of the model's own code on the way to the error."""
    lines = [Line(each.filename, each.lineno or 0) for each in traceback.extract_tb(error.__traceback__)]
    return next((each for each in reversed(lines) if is_the_users(each.file)), None)


class _Traced(nn.Module):
    def __init__(self, runner: Runner, stand_ins: StandIns, longest: Mapping[str, int]) -> None:
        super().__init__()
        self.runner, self.stand_ins, self.longest = runner, stand_ins, longest

    def forward(self, *inputs: Tensor) -> Any:
        named = dict(zip(self.runner.shapes, inputs, strict=True))
        self.stand_ins.longest |= {id(named[name]): (named[name], length) for name, length in self.longest.items()}
        with self.runner.precision(), self.stand_ins:
            return tuple(self.runner(*inputs))


def _exported(
    runner: Runner, example: Rows, longest: Mapping[str, int]
) -> tuple[torch.export.ExportedProgram, StandIns]:
    inputs = runner.tensors({name: each[:_ROWS] for name, each in example.items()}, _ROWS)
    shapes, answers = (tuple({0: torch.export.Dim.DYNAMIC} for _ in inputs),), dict[Line, bool]()
    while True:
        stand_ins = StandIns(answers)
        try:
            with traceable_functions(runner), torch.no_grad():
                return torch.export.export(
                    _Traced(runner, stand_ins, longest), inputs, dynamic_shapes=shapes
                ), stand_ins
        except Exception as error:  # Torch's errors have no common class, and the model may raise its own.
            if len(answers) >= _MOST_CONDITIONS or not (guard := _guard(error, stand_ins)) or guard[0] in answers:
                raise ExportError(f"can't trace the model: {_obstacle(error, stand_ins.reads)}") from None
            answers[guard[0]] = guard[1]


def _guard(error: Exception, stand_ins: StandIns) -> tuple[Line, bool] | None:
    """A condition whose only purpose is to raise, with the answer under which it doesn't."""
    if not (line := users_line(error)):
        return None
    if line.code.startswith("if ") and Line(line.file, line.number + 1).code.startswith("raise "):
        return line, line.code.startswith("if not ")
    if line.code.startswith("raise ") and stand_ins.conditions:
        asked, answer = stand_ins.conditions[-1]
        return (asked, not answer) if asked == Line(line.file, line.number - 1) else None
    return None


def _obstacle(error: BaseException, reads: list[Line]) -> str:
    kind, line = type(error).__name__, users_line(error)
    if "DataDependent" in kind or _SIZE_FROM_DATA.search(str(error)):
        line = line or next(iter(reads), None)
        cause = "its course or a shape depends on the data. Use masks and torch.where there"
    elif "specialized it to be a constant" in str(error):
        cause = "it fixes the number of rows, as int(x.shape[0]) or a loop over rows does"
    else:
        cause = f"{kind}: {first_line(error)[:300]}"
    return f"at {line}, {cause}" if line else cause


def _missing_operator(error: BaseException, program: torch.export.ExportedProgram, reads: list[Line]) -> str:
    while error.__cause__:
        error = error.__cause__
    if not (found := re.search(r"No ONNX function found for <OpOverload\(op='([\w.]+)'", str(error))):
        return _obstacle(error, reads)
    name = found[1].split(".")[1]
    traces = [node.stack_trace or "" for node in program.graph.nodes if name in str(node.target).split(".")]
    lines = [Line(file, int(number)) for file, number in _FRAME.findall("".join(traces[:1])) if is_the_users(file)]
    return f"ONNX has no operator for {name}" + "".join(f", at {each}" for each in lines[-1:])


def _name(graph: ir.Graph, inputs: list[str], outputs: list[str]) -> None:
    """Torch's own names for values, such as "cat" and "view", are also likely ones for features."""
    for index, value in enumerate(each for node in graph for each in node.outputs):
        if value.name in (*inputs, *outputs):
            value.name = f"value {index}"
    for value, name in zip((*graph.inputs, *graph.outputs), (*inputs, *outputs), strict=True):
        value.name = name


def traced_graph(
    runner: Runner, example: Rows, outputs: list[str], longest: Mapping[str, int]
) -> tuple[ir.Model, list[str]]:
    """The graph, which shares the model's weights, and a sentence on each guess that it rests on.

    `longest` has the padded length for each input that is a list's length.
    """
    with _silence(), torch.no_grad():
        program, stand_ins = _exported(runner, example, longest)
        try:
            exported = torch.onnx.export(program, opset_version=OPSET, optimize=False, verbose=False)
        except torch.onnx.OnnxExporterError as error:
            raise ExportError(f"can't trace the model: {_missing_operator(error, program, stand_ins.reads)}") from None
    assert exported is not None
    _name(exported.model.graph, list(runner.shapes), [f"output {name}".strip() for name in outputs])
    guesses = [f"The condition at {line} was traced as {answer}." for line, answer in stand_ins.conditions]
    guesses += stand_ins.guesses
    return exported.model, list(dict.fromkeys(guesses))
