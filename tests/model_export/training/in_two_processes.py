"""Run by torchrun. Several commands share one launch, which is slow, and each process notes what it saw."""

import json
import sys
from contextlib import nullcontext, suppress
from pathlib import Path

import numpy as np
import torch

from dinexport.training import processes, run, trainer
from dinserve.cli import main

folder, step, noted = Path(sys.argv[1]), trainer.Trainer._step, {"rows": [], "without_history": 0}


def watched(self, rows, epochs):
    if self.progress.steps == stop_at:
        raise KeyboardInterrupt
    lengths = self._dataset.coded.windows["hist"].lengths[rows]
    noted["without_history"] += not lengths.any()
    noted["rows"] += rows.tolist() if self._validates else []
    return step(self, rows, epochs)


def rows_of(self, epoch):
    """In the first batch, only the first process has rows with a history."""
    rows = shuffled(self, epoch)
    lacking = rows[self._dataset.coded.windows["hist"].lengths[rows] == 0][:16]
    return np.insert(rows[~np.isin(rows, lacking)], 15, lacking)


def exchanged(rank):
    """Only the second process has a gradient for `weight` and for one table, and neither has one for `bias`."""
    norm = torch.nn.BatchNorm1d(2)
    norm.running_mean += 2 * rank
    by_row = {"both": processes.RowGradients(torch.tensor([7, rank]), torch.full((2, 1), rank + 1.0))}
    if rank:
        norm.weight.grad = torch.tensor([2.0, 6.0])
        by_row["one"] = processes.RowGradients(torch.tensor([2**24 + 1]), torch.tensor([[0.5, -1.0]]))
    exchange = processes.Exchange(together, norm, [norm.weight, norm.bias], {"one": 2, "none": 3, "both": 1})
    loss, by_row = exchange(torch.tensor(float(rank)), by_row)
    by_row = {name: [part.tolist() for part in each] for name, each in by_row.items()}
    return [loss.item(), norm.weight.grad.tolist(), norm.bias.grad, norm.running_mean.tolist(), by_row]


shuffled, trainer.Trainer._step, trainer.Trainer._rows_of = trainer.Trainer._rows_of, watched, rows_of
trainer.SECONDS_BETWEEN_CHECKPOINTS = float("inf")
with processes.started_together() as together:
    run.started_together = lambda: nullcontext(together)
    command = ["train", str(folder / "config.toml"), "--through-newest", "--out"]
    stop_at = None
    main([*command, str(folder / "whole")])
    seen = json.dumps(noted | {"exchanged": exchanged(together.rank)})
    stop_at, trainer.SECONDS_BETWEEN_CHECKPOINTS = 3, -1
    with suppress(SystemExit):
        main([*command, str(folder / "resumed")])
    stop_at, trainer.SECONDS_BETWEEN_CHECKPOINTS = None, float("inf")
    together.as_the_first("has saved")
    main([*command, str(folder / "resumed")])
    (folder / f"seen-{together.rank}.json").write_text(seen)
    if not together.is_first:  # It is as if this one alone had failed.
        sys.exit()
    main([*command, str(folder / "alone")])
