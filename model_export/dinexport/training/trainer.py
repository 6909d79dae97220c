"""The training loop."""

import copy
import logging
import math
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from tqdm import tqdm

from dinexport.evaluation import evaluate
from dinexport.nn.model import Din
from dinexport.training.architectures import Objective, build_model
from dinexport.training.config import Config
from dinexport.training.data.dataset import Dataset
from dinexport.training.optimiser import Optimiser
from dinexport.training.resuming import Checkpoint
from dinexport.training.schedule import Training
from dinserve import cuda
from dinserve.arrays import Ints
from dinserve.errors import TrainingError, first_line
from dinserve.runtime.allocator import keep_freed_memory

log = logging.getLogger(__name__)

SECONDS_BETWEEN_CHECKPOINTS = 120.0
_AVERAGINGS_PER_EPOCH = 40
_ROWS_SCORED_AT_ONCE = 512
_OLDEST_WITH_BF16 = (8, 0)
_USER_OFFSET_RATE, _HISTORY_SHARE_FOR_NEW_USERS = 0.03, 0.3


@dataclass
class Progress:
    epochs: list[dict[str, Any]] = field(default_factory=list)
    """The figures of those that are finished."""
    steps: int = 0
    # These count within the current epoch.
    batches: int = 0
    summed_loss: float = 0.0
    seconds: float = 0.0

    @property
    def best_epoch(self) -> int:
        """Counted from 1."""
        return int(min(self.epochs, key=lambda each: each["validation"]["logloss"])["epoch"])


def _card(settings: Training) -> cuda.Card | None:
    if settings.device == "cuda" and not cuda.torch_has_a_card():
        raise TrainingError(f"training.device is cuda, and torch {torch.__version__} finds no card that it can use")
    if settings.device == "cpu" or not cuda.torch_has_a_card():
        return None
    try:
        card = cuda.Card(0)
        card.empty(1).zero_()  # Torch also lists a card that is full, or too old for its kernels.
    except RuntimeError as error:
        problem = f"torch can't compute on the card: {first_line(error)}"
        if settings.device == "cuda":
            raise TrainingError(f"training.device is cuda, and {problem}") from None
        log.warning("Training on the CPU, because %s", problem)
        return None
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # Without these, a seed doesn't reproduce on a card.
    torch.use_deterministic_algorithms(True, warn_only=True)
    log.info("Training on %s", card.name)
    return card


def is_for_new_users(config: Config, dataset: Dataset) -> bool:
    """A DIN learns each user's click rate by recognising their history. For other users, that is noise.

    So if most users will be new, an offset for each user takes that rate up in training and is then dropped, and
    histories teach the item table less.
    """
    if config.training.for_new_users is not None:
        return config.training.for_new_users
    users, splits = dataset.events.users.codes, dataset.splits
    return config.model == "din" and bool(np.isin(users[splits.validation], users[splits.train]).mean() < 0.5)


@contextmanager
def threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@torch.no_grad()
def predict(model: Din, dataset: Dataset, rows: Ints, shift: float = 0) -> NDArray[np.float64]:
    """In float32, on the model's device. `shift` is added to the logits."""
    device = next(model.eval().parameters()).device
    scores = np.empty(len(rows))
    for start in range(0, len(rows), _ROWS_SCORED_AT_ONCE):
        part = slice(start, start + _ROWS_SCORED_AT_ONCE)
        scores[part] = (model(dataset.batch(rows[part], device), ragged=True).double() + shift).sigmoid().cpu().numpy()
    return scores


class Trainer:
    """All randomness after the first weights comes from the seed and the step, so a resumed run is the same run."""

    def __init__(self, config: Config, dataset: Dataset, seed: int, checkpoint: Checkpoint | None = None) -> None:
        self._settings, self._dataset, self._seed, self._checkpoint = config.training, dataset, seed, checkpoint
        self.card = card = _card(config.training)
        self.device = card.device if card else torch.device("cpu")
        keep_freed_memory(2**28)
        by_default = card is not None and card.capability >= _OLDEST_WITH_BF16
        self.mixed = by_default if self._settings.precision == "auto" else self._settings.precision == "bf16"
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            self._model = build_model(config, dataset)
            self._objective = Objective(self._model, config.network.category_loss).to(self.device)
        self._averaged = copy.deepcopy(self._model)
        self.for_new_users = is_for_new_users(config, dataset)
        self._user_offsets = torch.zeros(int(dataset.events.users.codes.max()) + 1, device=self.device)
        history_share = _HISTORY_SHARE_FOR_NEW_USERS if self.for_new_users else 1
        self._optimiser = Optimiser(
            self._objective, self._model, dataset.coded.counts, config.training, history_share, on_cpu=not card
        )
        self.progress, self._best = Progress(), dict[str, Any]()
        if checkpoint and (saved := checkpoint.load()):
            self._objective.load_state_dict(saved["objective"])
            self._averaged.load_state_dict(saved["averaged"])
            self._user_offsets.copy_(saved["user_offsets"])
            self._optimiser.load_state_dict(saved["optimiser"])
            self.progress, self._best = Progress(**saved["progress"]), saved["best"]
            log.info("Resuming from step %d, in epoch %d", self.progress.steps, len(self.progress.epochs) + 1)

    def fit(self) -> Din:
        """The model of the epoch with the lowest validation log loss, on the CPU."""
        settings, epochs = self._settings, self.progress.epochs
        with threads(settings.threads):
            while len(epochs) < settings.epochs and (
                not epochs or len(epochs) - self.progress.best_epoch < settings.patience
            ):
                self._run_epoch(len(epochs))
                self._save()
        self._model.load_state_dict(self._best)
        with torch.no_grad():  # Keeping a share of the negatives multiplied the odds by its inverse.
            self._model.head.layers[-1].linear.bias.add_(math.log(settings.negative_rate))
        return self._model.cpu().eval()

    def _rows_of(self, epoch: int) -> Ints:
        random, rows = np.random.default_rng([self._seed, 0, epoch]), self._dataset.splits.train
        if self._settings.negative_rate < 1:
            rows = rows[
                (self._dataset.events.labels[rows] == 1) | (random.random(len(rows)) < self._settings.negative_rate)
            ]
        return random.permutation(rows)

    def _run_epoch(self, epoch: int) -> None:
        progress, dataset, rows = self.progress, self._dataset, self._rows_of(epoch)
        batches = np.array_split(rows, -(-len(rows) // self._settings.batch_size))
        self._objective.train()
        done, saved_at = sum(map(len, batches[: progress.batches])), time.monotonic()
        with tqdm(
            desc=f"Epoch {epoch + 1}",
            total=len(rows),
            initial=done,
            unit=" rows",
            unit_scale=True,
            leave=False,
            disable=None,
        ) as bar:
            for members in batches[progress.batches :]:
                started = time.monotonic()
                progress.summed_loss += self._step(members, epoch + progress.batches / len(batches)) * len(members)
                progress.steps, progress.batches = progress.steps + 1, progress.batches + 1
                if (len(batches) - progress.batches) % (interval := -(-len(batches) // _AVERAGINGS_PER_EPOCH)) == 0:
                    self._average(interval / len(batches), epoch + progress.batches / len(batches))
                progress.seconds += time.monotonic() - started
                bar.update(len(members))
                if started > saved_at + SECONDS_BETWEEN_CHECKPOINTS:
                    self._save()
                    saved_at = time.monotonic()

        members = dataset.splits.validation
        scores = predict(self._averaged, dataset, members, math.log(self._settings.negative_rate))
        validation = evaluate(dataset.events.labels[members], scores, dataset.events.users.codes[members])
        figures = {"train_logloss": progress.summed_loss / len(rows), "rows_per_second": len(rows) / progress.seconds}
        progress.epochs.append({"epoch": epoch + 1, "validation": validation} | figures)
        progress.batches, progress.summed_loss, progress.seconds = 0, 0.0, 0.0
        if progress.best_epoch == epoch + 1:
            self._best = copy.deepcopy(self._averaged.state_dict())
        log.info(
            "Epoch %d: log loss %.4f in training and %.4f in validation, validation AUC %.4f, %d rows a second",
            epoch + 1, figures["train_logloss"], validation["logloss"], validation["auc"], figures["rows_per_second"],
        )  # fmt: skip

    def _step(self, rows: Ints, epochs: float) -> float:
        hiding = np.random.default_rng([self._seed, 1, self.progress.steps]), self._settings.unknown_rate
        batch = self._dataset.batch(rows, self.device, hiding)
        labels = torch.from_numpy(self._dataset.events.labels[rows]).to(self.device, torch.float32)
        users = torch.from_numpy(self._dataset.events.users.codes[rows]).to(self.device, torch.int64)
        offsets = self._user_offsets[users].requires_grad_(self.for_new_users)
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.mixed):
            loss, log_loss = self._objective(batch, labels, offsets)
        loss.backward()
        if offsets.grad is not None:
            self._user_offsets.index_add_(0, users, offsets.grad, alpha=-_USER_OFFSET_RATE * len(rows))
        self._optimiser.step(self.progress.steps, epochs)
        if not math.isfinite(value := log_loss.item()):
            raise TrainingError(f"the loss isn't finite at step {self.progress.steps}: lower training.learning_rate")
        return float(value)

    @torch.no_grad()
    def _average(self, interval: float, epochs: float) -> None:
        """A moving average of the weights is what gets validated and kept. Both arguments are in epochs."""
        memory = min(self._settings.averaging, epochs / 3)
        share = min(interval / memory, 1) if memory else 1
        for mean, latest in zip(self._averaged.state_dict().values(), self._model.state_dict().values(), strict=True):
            if mean.is_floating_point():
                mean.lerp_(latest, share)

    def _save(self) -> None:
        if self._checkpoint:
            weights = {"objective": self._objective.state_dict(), "averaged": self._averaged.state_dict()}
            state = {"optimiser": self._optimiser.state_dict(), "user_offsets": self._user_offsets}
            self._checkpoint.save(weights | state | {"progress": asdict(self.progress), "best": self._best})
