"""A live torch model as a ranker: its example as arrays, its outputs by name, and its traced graph."""

import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import fields, is_dataclass
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor, nn

from dinexport.importers.interface import SIDES, Config
from dinexport.readers.pickles import class_name, origin_of
from dinexport.tracing import dien
from dinexport.tracing.examples import Histories, filler_in, histories_in, lists_in, matrix
from dinexport.tracing.frameworks import UNKNOWN, Framework, framework_of
from dinexport.tracing.ranker import Lists, Ranker, Rows, Score
from dinexport.tracing.running import PaddingIds, Runner
from dinexport.tracing.torch_graph import traced_graph, users_line
from dinserve.bundle.features import Output
from dinserve.engines.probes import TOLERANCE
from dinserve.errors import ExportError, first_line

_MOST_ROWS = 256
_MOVES = ("Cast", "Gather", "Identity", "Reshape", "Slice", "Squeeze", "Unsqueeze")


class Given(NamedTuple):
    """The keywords of `export_model` that are only for a traced model."""

    example: Mapping[str, Any] | None = None
    history: Histories = ()
    logits: bool = False
    outputs: Sequence[str] | Mapping[str, int | str] = ()
    regression: Collection[str] = ()


def _arrays(example: Any) -> dict[str, np.ndarray]:
    """What has a row for each row of the batch. Text and the like are left out."""
    if not isinstance(example, Mapping):
        raise ExportError(f"example is one batch, as a dictionary of tensors, and not a {origin_of(example)}")
    arrays = {}
    for name, value in example.items():
        if isinstance(value, Tensor):
            value = (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
        elif isinstance(value, list) or hasattr(value, "to_numpy"):
            with suppress(ValueError):  # Lists that aren't padded
                value = np.array(value)
        if isinstance(value, np.ndarray) and value.ndim and value.size and value.dtype.kind in "biuf":
            arrays[str(name)] = value
    if not arrays:
        raise ExportError("the example has no tensor with a row in it")
    ((count, _),) = Counter(map(len, arrays.values())).most_common(1)
    return {name: each[:_MOST_ROWS] for name, each in arrays.items() if len(each) == count}


def padded_lengths(example: Any) -> dict[str, int]:
    """Of its lists that are padded with 0, or are full."""
    lists = {name: each for name, each in _arrays(example).items() if each.ndim == 2}
    return {name: each.shape[1] for name, each in lists.items() if not filler_in(each)}


def _as_served(values: np.ndarray) -> np.ndarray:
    """Whole doubles stay, since they may be ids that float32 can't hold."""
    may_be_ids = values.dtype == np.float64 and not (values % 1).any()
    return values.astype(np.float32) if values.dtype.kind == "f" and not may_be_ids else values


def _numbers(result: Any, count: int) -> Iterator[tuple[str | int, Tensor]]:
    """Each of its parts that has one number for each row, by its key or place. A loss or a matrix is passed over."""
    if isinstance(result, Tensor):
        if result.dim() and result.shape[0] == count and result.is_floating_point():
            yield from enumerate((result.flatten(1) if result.dim() > 1 else result[:, None]).unbind(1))
        return
    if is_dataclass(result):
        result = {each.name: getattr(result, each.name) for each in fields(result)}
    parts = result._asdict() if hasattr(result, "_asdict") else result
    pairs = list(
        parts.items() if isinstance(parts, Mapping) else enumerate(parts if isinstance(parts, Sequence) else ())
    )
    found = [(key, own) for key, each in pairs if (own := list(_numbers(each, count)))]
    if found and all(len(own) > 1 for _, own in found):
        yield from found[0][1]
    else:
        yield from ((key, own[0][1]) for key, own in found if len(own) == 1)


def _pick(keys: Sequence[str | int], result: Any, count: int) -> list[Tensor]:
    numbers = dict(_numbers(result, count))
    return [numbers[key] for key in keys]


def chosen_outputs(
    numbers: Mapping[str | int, Tensor], given: Given, framework: Framework = UNKNOWN
) -> dict[str | int, Output]:
    """By key or place in the model's result."""
    keys = list(numbers)
    names = [key if isinstance(key, str) else f"output{key}" for key in keys]
    by_name = dict(zip(framework.names if len(framework.names) == len(keys) else names, keys, strict=True))
    wanted = [given.outputs] if isinstance(given.outputs, str) else given.outputs
    if isinstance(wanted, Mapping):
        chosen = {name: by_name.get(str(key), key) for name, key in wanted.items()}
    elif wanted and by_name.keys().isdisjoint(wanted) and len(wanted) == len(keys):
        chosen = dict(zip(wanted, keys, strict=True))
    else:
        chosen = {name: by_name.get(name, name) for name in wanted or by_name}
    if unknown := [key for key in chosen.values() if key not in numbers]:
        raise ExportError(f"outputs names {unknown[0]!r}, and the model's are {', '.join(by_name)}")
    regression = [given.regression] if isinstance(given.regression, str) else given.regression
    if unknown := [name for name in regression if name not in chosen]:
        raise ExportError(f"regression names {unknown[0]!r}, and the model's outputs are {', '.join(chosen)}")
    if not wanted and keys == [0, 1] and (numbers[0] + numbers[1] - 1).abs().max() < 2e-7 and not framework.columns:
        raise ExportError("the model gives the probabilities of two classes. Say which to serve: outputs={'click': 1}")
    return {
        key: Output(name=name, is_probability=name not in regression and key not in framework.regression)
        for name, key in chosen.items()
    }


def _ends_in_sigmoid(value: ir.Value | None) -> bool:
    node = value and value.producer()
    return bool(node and (node.op_type == "Sigmoid" or (node.op_type in _MOVES and _ends_in_sigmoid(node.inputs[0]))))


def served_outputs(graph: ir.Graph, outputs: Mapping[str | int, Output], given: Given) -> tuple[Output, ...]:
    """For a `Ranker`: none, if there is one probability that nobody named."""
    pairs = zip(graph.outputs, outputs.values(), strict=True)
    if given.logits and any(each.is_probability and _ends_in_sigmoid(value) for value, each in pairs):
        raise ExportError("the model ends in a sigmoid, so it gives probabilities: leave out logits=True")
    (key, first), *others = outputs.items()
    is_plain = not others and first.is_probability and not given.outputs and not isinstance(key, str)
    return () if is_plain else tuple(outputs.values())


def _try_out(runner: Runner, rows: Rows) -> tuple[dict[str | int, Tensor], dict[str, float]]:
    """What the model returns that could be an output, and what it takes for its lists' padding."""
    inputs = runner.tensors(rows)
    padding_ids = PaddingIds({name: each for name, each in zip(rows, inputs, strict=True) if each[0].numel() > 1})
    try:
        with torch.no_grad(), runner.precision(), padding_ids:
            result = runner(*inputs)
    except Exception as error:  # It is the user's code.
        where = f" at {line}" if (line := users_line(error)) else ""
        cause = f"{type(error).__name__}: {first_line(error)[:300]}"
        raise ExportError(f"the model fails on the example{where}, with {cause}") from error
    if not (numbers := dict(_numbers(result, len(inputs[0])))):
        got = f"tensor of shape {list(result.shape)}" if isinstance(result, Tensor) else class_name(result)
        raise ExportError(f"for {len(inputs[0])} rows the model returns a {got}: expected a number for each row")
    return numbers, padding_ids.found


def _takes_padding(runner: Runner, rows: Rows, name: str, filler: float) -> bool:
    """torch-rechub masks -1, for one, and can't look it up."""
    padded = rows[name].copy()
    padded[:, -1] = np.array(filler).astype(padded.dtype)
    return bool(np.isfinite(runner.own_scores({**rows, name: padded})).any())


def _lists(rows: Rows, known: Lists, given: Given, config: Config, score: Score) -> Lists:
    known = known._replace(histories=histories_in(given.history) or known.histories)
    shown = lists_in(rows, known, config, score)
    if given.example is None:  # Made-up rows show nothing, and only the names were to be checked.
        return known._replace(histories=shown.histories, fillers={name: it for name, it in known.fillers.items() if it})
    for name in filter(rows.__contains__, chain(shown.others, *shown.histories)):
        maxlen = config.maxlen if isinstance(config.maxlen, int) else config.maxlen.get(name)
        if maxlen not in (None, width := matrix(rows[name]).shape[1]):
            raise ExportError(f"maxlen is {maxlen}, and the example's {name} is padded to {width}")
    return shown


def ranker_of(model: nn.Module, given: Given, config: Config, raw_values: bool, casts: bool) -> Ranker:
    """`model` is ready `for_inference`. With `casts`, its weights were of another precision."""
    framework = framework_of(model, config, raw_values)
    shaped = framework.made_up_rows() if given.example is None else _arrays(given.example)
    for name in chain(*histories_in(given.history)):
        if name in shaped and math.prod(shaped[name].shape[2:]) > 1:
            raise ExportError(f"history names {name}, which has several values for each entry: give a list for each")
    exact = {name: matrix(each) if each.ndim > 2 else each for name, each in shaped.items()}
    rows = {name: _as_served(each) for name, each in exact.items()}

    runner = traced = Runner(model, framework.call, shaped, casts)
    if dien.is_dien(model):
        runner = Runner(model, partial(dien.beside_a_history, framework.call), shaped, casts)
        traced.model = dien.traceable(model)
    numbers, padding_ids = _try_out(runner, rows)
    outputs = chosen_outputs(numbers, given, framework)
    runner.pick = traced.pick = partial(_pick, list(outputs))
    many = {name: each[np.arange(_MOST_ROWS) % len(each)] for name, each in rows.items()}
    if not np.allclose(runner.scores(many), runner.scores(many), 0, TOLERANCE, equal_nan=True):
        raise ExportError(
            "the model's scores are random even in evaluation mode, as with F.dropout without training=self.training"
        )
    runner.check_precision(exact)

    fillers = {name: each for name, each in padding_ids.items() if _takes_padding(runner, rows, name, each)}
    known = framework.lists._replace(fillers={**fillers, **framework.lists.fillers})
    lists = _lists(rows, known, given, config, runner.own_scores)
    longest = {length: matrix(rows[names[0]]).shape[1] for length, names in lists.lengths.items() if length in rows}
    names = [each.name * (len(outputs) > 1) for each in outputs.values()]
    graph, guesses = traced_graph(traced, rows, names, longest)
    unsure = {*SIDES, "maxlen"} if framework.lacks_maxlen and given.example is None else SIDES
    return Ranker(
        f"the live {framework.title} model",
        f"a {framework.title} {class_name(model)}",
        graph,
        rows,
        runner.sure_scores if np.isfinite(runner.sure_scores(rows)).all(1).any() else runner.own_scores,
        lists,
        served_outputs(graph.graph, outputs, given),
        given.logits,
        config,
        suspects=guesses,
        **{"unsure": unsure, **framework.settings},
    )
