"""The state of a finished run, from which a later one goes on."""

from pathlib import Path
from typing import Any, NamedTuple

import torch

from dinexport.training.config import Config
from dinexport.training.data.fitting import Fits
from dinexport.training.resuming import CHECKPOINTS, load_tensors
from dinexport.training.warm_start.learnt import Learnt
from dinexport.training.warm_start.log_checks import LogMark
from dinserve.errors import TrainingError

FORMAT_VERSION = 1
STATE = "state.pt"
_ARRAYS = ("counts", "vectors")


class State(NamedTuple):
    """Of the model that was evaluated, even if the bundle was trained further."""

    model_version: str
    """That of the run's bundle."""
    trained_through: str | None
    """The newest row's time, if the bundle was trained further."""
    config: Config
    outline: dict[str, str]
    fits: Fits
    learnt: Learnt
    log: LogMark

    def as_stored(self) -> dict[str, Any]:
        """Only tensors and plain values, which torch loads without running any of a pickle's code."""
        arrays = {
            kind: {name: torch.from_numpy(each) for name, each in getattr(self.fits, kind).items()} for kind in _ARRAYS
        }
        return self._asdict() | {
            "format_version": FORMAT_VERSION,
            "config": self.config.model_dump_json(exclude_none=True),
            "fits": vars(self.fits) | arrays,
            "learnt": self.learnt._asdict(),
            "log": self.log._asdict(),
        }


def read_state(run: Path, out: Path) -> State:
    """`out` is the folder of the run that goes on from it, whose own checkpoint may be there."""
    if not run.is_dir():
        raise TrainingError(f"--from {run}: expected the folder that an earlier run had as its --out")
    unfinished = (run / CHECKPOINTS[0]).exists()
    if unfinished and (run.resolve() != out.resolve() or not (run / STATE).exists()):
        raise TrainingError(f"the run in {run} is unfinished: repeat its own command first, which resumes it")
    if not (run / STATE).exists():
        raise TrainingError(
            f"{run} has no {STATE} to go on from. A bundle has none, nor has a run of release 0.1.0, nor one that "
            "--require-pass rejected: name another run, or train once without --from"
        )
    stored = load_tensors(run / STATE, FORMAT_VERSION, "train without --from")
    arrays = {kind: {name: each.numpy() for name, each in stored["fits"][kind].items()} for kind in _ARRAYS}
    return State(
        stored["model_version"],
        stored["trained_through"],
        Config.model_validate_json(stored["config"]),
        stored["outline"],
        Fits(**stored["fits"] | arrays),
        Learnt(**stored["learnt"]),
        LogMark(**stored["log"]),
    )
