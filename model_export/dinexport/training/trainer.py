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
import xxhash
from numpy.typing import NDArray
from torch import Tensor
from tqdm import tqdm

from dinexport.evaluation import evaluate, weights_or_ones
from dinexport.training.config import Config
from dinexport.training.data.dataset import Dataset
from dinexport.training.models.form import Model
from dinexport.training.objective import Objective, build_model
from dinexport.training.optimiser import Optimiser
from dinexport.training.processes import Exchange, Processes, RowGradients
from dinexport.training.resuming import Checkpoint
from dinexport.training.schedule import Training
from dinexport.training.warm_start.learnt import Learnt, grown_weights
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
_OFFSETS = "\0offsets"  # No table has this name.
_ALONE = Processes()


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
        """Counted from 1. With no validation, it is the last."""
        if not self.epochs[-1]["validation"]:
            return len(self.epochs)
        return int(
            min(self.epochs, key=lambda each: each.get("summed_logloss", each["validation"]["logloss"]))["epoch"]
        )


def _card(settings: Training, number: int = 0) -> cuda.Card | None:
    if settings.device == "cuda" and not cuda.torch_has_a_card():
        raise TrainingError(f"training.device is cuda, and torch {torch.__version__} finds no card that it can use")
    if settings.device == "cpu" or not cuda.torch_has_a_card():
        return None
    if number and number >= (count := cuda.count_cards()):
        raise TrainingError(f"each process needs a card, and there are {count}: start fewer, or set training.device")
    try:
        card = cuda.Card(number)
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


def is_for_new_users(config: Config, dataset: Dataset, start: Learnt | None = None) -> bool:
    """A DIN learns each user's click rate by recognising their history. For other users, that is noise.

    So if most users will be new, an offset for each user takes that rate up in training and is then dropped, and
    histories teach the item table less.
    """
    if config.training.for_new_users is not None:
        return config.training.for_new_users
    if start:
        return start.for_new_users
    users, splits = dataset.events.users.codes, dataset.splits
    return config.needs.learns_users and bool(np.isin(users[splits.validation], users[splits.train]).mean() < 0.5)


def _in_effect(settings: Training, is_warm: bool, processes: int) -> Training:
    """A warm start's rates begin anew each day, so that they never decay to nothing.

    Several processes make one large batch, and Adam's rates grow with the root of that.
    """
    share = (settings.warm_rate if is_warm else 1) * math.sqrt(processes)
    changes = {
        "epochs": settings.warm_epochs if is_warm else settings.epochs,
        "batch_size": settings.batch_size * processes,
        "learning_rate": settings.learning_rate * share,
        "embedding_learning_rate": settings.embedding_learning_rate * share,
    }
    return settings.model_copy(update=changes)


@contextmanager
def threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@torch.no_grad()
def predict(model: Model, dataset: Dataset, rows: Ints, every_output: bool = False) -> NDArray[np.float64]:
    """Probabilities, [rows, labels], or with a column for each of the bundle's outputs, of which those are the first.

    They are computed in float32, on the model's device.
    """
    device, labels = next(model.eval().parameters()).device, model.labels
    scores = np.empty((len(rows), len(labels.output_names)))
    for start in range(0, len(rows), _ROWS_SCORED_AT_ONCE):
        part = slice(start, start + _ROWS_SCORED_AT_ONCE)
        scores[part] = labels.outputs(model.towers(dataset.batch(rows[part], device))).double().sigmoid().cpu().numpy()
    return scores if every_output else scores[:, : len(labels.names)]


class Trainer:
    """All randomness after the first weights comes from the seed and the step, so a resumed run is the same run."""

    def __init__(
        self,
        config: Config,
        dataset: Dataset,
        seed: int,
        checkpoint: Checkpoint | None = None,
        start: Learnt | None = None,
        processes: Processes = _ALONE,
    ) -> None:
        """With a `start`, it goes on from that. The dataset's tables must then have grown from the ones it had."""
        self._dataset, self._seed, self._checkpoint, self._processes = dataset, seed, checkpoint, processes
        self._settings = _in_effect(config.training, start is not None, processes.size)
        self._loss_weights = config.loss_weights
        self._validates = not np.isin(dataset.splits.validation[0], dataset.splits.train)
        self.card = card = _card(config.training, processes.card)
        self.device = card.device if card else torch.device("cpu")
        keep_freed_memory(2**28)
        by_default = card is not None and card.capability >= _OLDEST_WITH_BF16
        self.mixed = by_default if self._settings.precision == "auto" else self._settings.precision == "bf16"
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            self._model = build_model(config, dataset)
            self._objective = Objective(self._model, config, dataset).to(self.device)
        self.for_new_users = is_for_new_users(config, dataset, start)
        self._user_offsets = torch.zeros(int(dataset.events.users.codes.max()) + 1, device=self.device)
        history_share = _HISTORY_SHARE_FOR_NEW_USERS if self.for_new_users else 1
        self._optimiser = Optimiser(
            self._objective, self._model, dataset.coded.counts, self._settings, history_share, on_cpu=not card
        )
        self.progress, self._best, self._beside_best = Progress(), dict[str, Any](), dict[str, Any]()
        if start:
            self._go_on_from(start)
        self._averaged = copy.deepcopy(self._model)
        if checkpoint and (saved := checkpoint.load()):
            self._resume(saved)
        self._exchange = None
        if processes.size > 1:
            processes.require_same(
                (self.device.type, self.mixed),
                "the processes differ in their device or precision: set both in [training]",
            )
            processes.require_same(self.progress.steps, "the processes found different checkpoints: share --out")
            widths = {name: each.shape[1] for name, each in self._model.tables.items()} | {_OFFSETS: 1}
            self._exchange = Exchange(processes, self._objective, self._optimiser.dense_parameters, widths)

    @torch.no_grad()
    def _go_on_from(self, start: Learnt) -> None:
        self._objective.load_state_dict(grown_weights(start.weights, self._objective.state_dict()))
        for name, vectors in self._dataset.coded.pretrained.items():
            table, known = self._model.tables[name], len(start.optimiser["moments"].get(name, [0])) - 1
            table[known:-1] = torch.from_numpy(vectors[known:-1])  # The file's, except for rows that were trained
        self._optimiser.load_state_dict(start.optimiser)
        self.progress.steps = start.steps
        if self.for_new_users:
            offsets = [start.user_offsets.get(each, 0.0) for each in self._dataset.events.users.texts]
            self._user_offsets[: len(offsets)] = torch.tensor(offsets)

    def _resume(self, saved: dict[str, Any]) -> None:
        self._objective.load_state_dict(saved["objective"])
        self._averaged.load_state_dict(saved["averaged"])
        self._user_offsets.copy_(saved["user_offsets"])
        self._optimiser.load_state_dict(saved["optimiser"])
        self.progress, self._best = Progress(**saved["progress"]), saved["best"]
        self._beside_best = saved.get("beside_best") or self._all_but_the_model()  # Release 0.1.0 had none.
        log.info("Resuming from step %d, in epoch %d", self.progress.steps, len(self.progress.epochs) + 1)

    def fit(self) -> Model:
        """The model of the epoch with the lowest validation log loss, on the CPU.

        If the validation rows are trained on too, it is the last epoch's.
        """
        settings, epochs = self._settings, self.progress.epochs
        with threads(settings.threads):
            while len(epochs) < settings.epochs and (
                not epochs or len(epochs) - self.progress.best_epoch < settings.patience
            ):
                self._run_epoch(len(epochs))
                self._save()
        self._model.load_state_dict(self._best)
        return self._model.cpu().eval()

    def learnt(self) -> Learnt:
        """After `fit`."""
        beside, users = self._beside_best, self._dataset.events.users.texts
        weights = {f"model.{name}": each for name, each in self._best.items()} | beside["heads"]
        offsets = {user: each for user, each in zip(users, beside["user_offsets"].tolist(), strict=False) if each}
        return Learnt(weights, beside["optimiser"], beside["steps"], self.for_new_users, offsets)

    def _all_but_the_model(self) -> dict[str, Any]:
        heads = {name: each for name, each in self._objective.state_dict().items() if not name.startswith("model.")}
        state = {"heads": heads, "optimiser": self._optimiser.state_dict(), "user_offsets": self._user_offsets}
        return copy.deepcopy(state | {"steps": self.progress.steps})

    def _rows_of(self, epoch: int) -> Ints:
        random, rows = np.random.default_rng([self._seed, 0, epoch]), self._dataset.splits.train
        if self._settings.negative_rate < 1:
            rows = rows[
                (self._dataset.events.labels[rows] == 1) | (random.random(len(rows)) < self._settings.negative_rate)
            ]
        if len(rows) < self._processes.size:
            raise TrainingError(f"an epoch has {len(rows)} rows, which is fewer than there are processes")
        return random.permutation(rows)

    def _run_epoch(self, epoch: int) -> None:
        progress, rows = self.progress, self._rows_of(epoch)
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
            disable=None if self._processes.is_first else True,
        ) as bar:
            for members in batches[progress.batches :]:
                started = time.monotonic()
                loss = self._step(self._processes.share(members), epoch + progress.batches / len(batches))
                progress.summed_loss += loss * len(members)
                progress.steps, progress.batches = progress.steps + 1, progress.batches + 1
                if (len(batches) - progress.batches) % (interval := -(-len(batches) // _AVERAGINGS_PER_EPOCH)) == 0:
                    self._average(interval / len(batches), epoch + progress.batches / len(batches))
                progress.seconds += time.monotonic() - started
                bar.update(len(members))
                if started > saved_at + SECONDS_BETWEEN_CHECKPOINTS:
                    self._save()
                    saved_at = time.monotonic()
        self._check_replicas()
        self._end_epoch(epoch + 1, len(rows))

    def _end_epoch(self, number: int, rows: int) -> None:
        progress, figures = self.progress, self._validation() if self._validates else {"validation": None}
        validation = figures["validation"]
        loss, speed = progress.summed_loss / rows, rows / progress.seconds
        progress.epochs.append({"epoch": number, **figures, "train_logloss": loss, "rows_per_second": speed})
        progress.batches, progress.summed_loss, progress.seconds = 0, 0.0, 0.0
        if progress.best_epoch == number:
            self._best, self._beside_best = copy.deepcopy(self._averaged.state_dict()), self._all_but_the_model()
        held_out = (
            validation and f" and {validation['logloss']:.4f} in validation, validation AUC {validation['auc']:.4f}"
        )
        log.info("Epoch %d: log loss %.4f in training%s, %d rows a second", number, loss, held_out or "", speed)

    def _validation(self) -> dict[str, Any]:
        """The first label's figures. Several labels are judged by the sum of their log losses, as they are trained."""
        dataset, rows = self._dataset, self._dataset.splits.validation
        scores = self._processes.joined(predict(self._averaged, dataset, self._processes.share(rows)))
        weights, users = weights_or_ones(dataset.weights(rows), len(rows)), dataset.events.users.codes[rows]
        first = evaluate(dataset.events.labels[rows], scores[:, 0], users, weights)
        if scores.shape[1] == 1:
            return {"validation": first}
        summed = first["logloss"]
        later = (each.T[1:] for each in (dataset.targets(rows), scores, dataset.label_weights(rows)))
        for targets, own, counted, factor in zip(*later, self._loss_weights[1:], strict=True):
            if (known := counted > 0).any():
                loss = evaluate(targets[known].astype(np.int8), own[known], None, counted[known])["logloss"]
                summed += factor * loss * counted.sum() / weights.sum()
        return {"validation": first, "summed_logloss": float(summed)}

    def _step(self, rows: Ints, epochs: float) -> float:
        dataset, device, (rank, size, _) = self._dataset, self.device, self._processes
        hiding = np.random.default_rng([self._seed, 1, self.progress.steps * size + rank]), self._settings.unknown_rate
        batch, targets = dataset.batch(rows, device, hiding), torch.from_numpy(dataset.targets(rows)).to(device)
        weights = None if (given := dataset.weights(rows)) is None else torch.from_numpy(given).to(device)
        users = torch.from_numpy(dataset.events.users.codes[rows]).to(device, torch.int64)
        offsets = self._user_offsets[users].requires_grad_(self.for_new_users)
        self._objective.begin_step(self.progress.steps)
        with torch.autocast(device.type, torch.bfloat16, enabled=self.mixed):
            loss, log_loss = self._objective(batch, targets, weights, offsets)
        loss.backward()
        by_row = self._optimiser.row_gradients()
        if offsets.grad is not None:
            by_row[_OFFSETS] = RowGradients(users, offsets.grad[:, None])
        if self._exchange:
            log_loss, by_row = self._exchange(log_loss, by_row)
        if by_user := by_row.pop(_OFFSETS, None):
            rate = _USER_OFFSET_RATE * len(by_user.rows) / size
            self._user_offsets.index_add_(0, by_user.rows, by_user.gradients[:, 0], alpha=-rate)
        self._optimiser.step(self.progress.steps, epochs, self._optimiser.mean(by_row, size))
        if not math.isfinite(value := log_loss.item()):
            raise TrainingError(f"the loss isn't finite at step {self.progress.steps}: lower training.learning_rate")
        return float(value)

    @torch.no_grad()
    def _average(self, interval: float, epochs: float) -> None:
        """A moving average of the weights is what gets validated and kept. Both arguments are in epochs."""
        memory = min(self._settings.averaging, epochs / 3) if self._model.needs.averaged else 0
        share = min(interval / memory, 1) if memory else 1
        for mean, latest in zip(self._averaged.state_dict().values(), self._model.state_dict().values(), strict=True):
            if mean.is_floating_point():
                mean.lerp_(latest, share)

    def _check_replicas(self) -> None:
        if self._exchange:
            digest = xxhash.xxh3_128()
            tensors: list[Tensor] = [*self._objective.state_dict().values(), self._user_offsets]
            for each in filter(Tensor.is_floating_point, tensors):
                digest.update(each.cpu().contiguous().numpy().data)
            problem = "the processes' weights have drifted apart: they need one kind of processor, and one torch"
            self._processes.require_same(digest.digest(), problem)

    def _save(self) -> None:
        if self._checkpoint and self._processes.is_first:
            weights = {"objective": self._objective.state_dict(), "averaged": self._averaged.state_dict()}
            state = {"optimiser": self._optimiser.state_dict(), "user_offsets": self._user_offsets}
            best = {"best": self._best, "beside_best": self._beside_best}
            self._checkpoint.save(weights | state | best | {"progress": asdict(self.progress)})
