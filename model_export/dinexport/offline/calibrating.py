"""`dinserve calibrate`: fitting a monotone correction of a bundle's scores to labelled rows."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from dinexport.evaluation import evaluate, summary, weights_or_ones
from dinexport.offline.questions import Choices
from dinexport.offline.replaying import Replay
from dinexport.offline.scoring import NO_LIMITS, scored, stand_ins
from dinexport.terminal import logging_to_the_terminal
from dinserve.bundle.calibration import Calibration, calibration_roles
from dinserve.bundle.reader import Bundle
from dinserve.bundle.writer import BundleWriter
from dinserve.engines.cpu.engine import CpuEngine
from dinserve.errors import DinserveError
from dinserve.scoring.model import Model

_FEWEST_OF_A_LABEL = 20
_ROWS_OF_A_LABEL_PER_PIECE, _MOST_PIECES = 300, 12
_LEAST_SLOPE = 0.01  # Above 0, so that the order of scores survives.
_PULL_TO_SLOPE_ONE, _PULL_TO_STRAIGHT = 1.0, 10.0  # In rows' worth of log loss
_CERTAINTY = 1e-30, 1 - 2**-24


def fit(
    logits: NDArray[np.float64], labels: NDArray[Any], title: str = "", weights: NDArray[Any] | None = None
) -> Calibration:
    """The likeliest rising, piecewise linear map of the logits. Few rows get one line, as in Platt's scaling.

    Only the ratios of the `weights` matter, which must be above 0. They don't make few rows count as many.
    """
    rarer = int(min(labels.sum(dtype=np.int64), len(labels) - labels.sum(dtype=np.int64)))
    if rarer < _FEWEST_OF_A_LABEL:
        raise DinserveError(
            f"calibrating needs at least {_FEWEST_OF_A_LABEL} rows of each label{title}, and one has {rarer}"
        )
    pieces = np.clip(rarer // _ROWS_OF_A_LABEL_PER_PIECE, 1, _MOST_PIECES)
    knots, counted = (
        np.unique(np.quantile(logits, np.linspace(0, 1, pieces + 1))),
        weights_or_ones(weights, len(labels)),
    )
    # The rarer label bears the evidence, so its rows weigh 1 on average against the pulls.
    is_rarer = labels == (2 * labels.sum(dtype=np.int64) < len(labels))
    shares = torch.tensor(counted / counted[is_rarer].mean())
    climbed = torch.tensor((logits[:, None] - knots[:-1]).clip(0, np.diff(knots)))
    middle, targets = climbed.mean(0), torch.tensor(labels, dtype=torch.float64)
    level = torch.logit(targets @ shares / shares.sum()).requires_grad_()
    log_slopes = torch.zeros(len(knots) - 1, dtype=torch.float64, requires_grad=True)

    def mapped(amounts: torch.Tensor) -> torch.Tensor:
        return level + (amounts - middle) @ (_LEAST_SLOPE + (1 - _LEAST_SLOPE) * log_slopes.exp())

    def loss() -> torch.Tensor:
        optimiser.zero_grad()
        total = torch.nn.functional.binary_cross_entropy_with_logits(mapped(climbed), targets, shares, reduction="sum")
        total = total + _PULL_TO_SLOPE_ONE * log_slopes.square().sum()
        total = total + _PULL_TO_STRAIGHT * log_slopes.diff().square().sum()
        torch.autograd.backward(total := total / rarer)
        return total

    optimiser = torch.optim.LBFGS([level, log_slopes], max_iter=200, line_search_fn="strong_wolfe")
    optimiser.step(loss)  # type: ignore[no-untyped-call]
    at_knots = mapped(torch.tensor((knots[:, None] - knots[:-1]).clip(0, np.diff(knots)))).detach().numpy()
    return Calibration(knots.tolist(), (at_knots - knots).tolist(), f"on {len(labels):,} labelled rows")


@logging_to_the_terminal(repeats=False)  # A request log is read twice.
def calibrate(bundle: Bundle, path: Path, out: Path, choices: Choices, replay: Replay) -> Bundle:
    """Each output that has labels gets one, fitted to its raw scores, in place of any it had. The rest keep theirs."""
    if out.exists() and out.samefile(bundle.path):
        raise DinserveError("--out is the bundle itself: give the new version a folder of its own")
    writer, manifest = BundleWriter(out), bundle.manifest
    raw = Model(bundle, CpuEngine(bundle.network()._replace(calibrations={})), NO_LIMITS, replay.source)
    _, labelled, notes = scored(raw, path, choices, bundle, replay)
    for line in replay.summary() + [stand_ins(notes)] * bool(notes):
        print(line)
    roles, before = calibration_roles(manifest.features.output_names), bundle.calibrations()
    fitted, lines = dict[str, Calibration](), []
    for place, title, labels, scores, _, weights in labelled:
        bounded = scores.astype(np.float64).clip(*_CERTAINTY)
        logits = np.log(bounded / (1 - bounded))
        fitted[roles[place]] = after = fit(logits, labels, title, weights)
        for when, correction in (("Before", before.get(place)), ("After", after)):
            metrics = evaluate(labels, 1 / (1 + np.exp(-(correction(logits) if correction else logits))), None, weights)
            rows = "rows" if weights is None else "weighted rows"
            lines.append(f"{when}, on these {len(labels):,} {rows}{title}: {summary(metrics)}")
    if not fitted:
        raise DinserveError(
            f"{path} has no labels that count: name a table's column with --label, or add labels to a log's records"
        )
    with writer:
        for role in (each for each in manifest.files if each not in fitted):
            writer.add(role, bundle.map(role))
        for role, calibration in fitted.items():
            writer.add(role, calibration.to_bytes())
        writer.seal_like(bundle)
        written = writer.commit()
    print(*lines, f"Wrote model {written.manifest.model_version} to {written.path}.", sep="\n")
    return written
