"""`dinserve train`: from a config to a bundle and a report."""

import json
import logging
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from dinexport.exactness import exact_float32
from dinexport.tables.columns import plain
from dinexport.tables.items import written_at
from dinexport.tables.times import moment_text
from dinexport.terminal import logging_to_the_terminal
from dinexport.training.config import read_config
from dinexport.training.data.dataset import Dataset
from dinexport.training.data.designing import design
from dinexport.training.data.events import read_events
from dinexport.training.data.fitting import Fits, Fitter
from dinexport.training.data.raw_rows import raw_requests
from dinexport.training.data.splits import Splits, split
from dinexport.training.data.summarising import summarise
from dinexport.training.exporting import write_trained
from dinexport.training.judging.figures import figures
from dinexport.training.judging.leaks import Leak, find_leaks
from dinexport.training.judging.report import closing_lines, report_page
from dinexport.training.model_checks import ignored_settings
from dinexport.training.models.form import Model
from dinexport.training.processes import Processes, started_together
from dinexport.training.resuming import CHECKPOINTS, Checkpoint, fingerprint
from dinexport.training.trainer import Trainer, predict, threads
from dinexport.training.warm_start.config_checks import check_config, check_outline, outline
from dinexport.training.warm_start.learnt import Learnt
from dinexport.training.warm_start.log_checks import LogMark, note_awaited_labels
from dinexport.training.warm_start.state import STATE, State, read_state
from dinserve.bundle.reader import Bundle, checksum
from dinserve.bundle.writer import BundleWriter
from dinserve.errors import TrainingError
from dinserve.outputs import replace_text, replacing

log = logging.getLogger(__name__)

REPORT_FORMAT_VERSION = 1
_SAMPLED_ROWS = 500


class _Trained(NamedTuple):
    dataset: Dataset
    fits: Fits
    trainer: Trainer
    model: Model


@exact_float32()
def train(
    config_path: Path,
    out: Path,
    data: Path | None = None,
    seed: int = 0,
    *,
    earlier_run: Path | None = None,
    through_newest: bool = False,
    require_pass: bool = False,
) -> dict[str, Any] | None:
    """Returns the report. Under torchrun, only the first process has one."""
    if not 0 <= seed < 2**63:
        raise TrainingError("--seed must be from 0 to 2^63 - 1")
    with started_together() as processes, logging_to_the_terminal(quiet=not processes.is_first):
        run = _Run(config_path, out, data or config_path.parent, seed, earlier_run, processes)
        return run.finish(through_newest, require_pass)


class _Run:
    def __init__(
        self, config_path: Path, out: Path, folder: Path, seed: int, earlier_run: Path | None, processes: Processes
    ) -> None:
        self._config, self._out, self._folder, self._seed = read_config(config_path), out, folder, seed
        self._processes, self._began = processes, datetime.now(UTC)
        if processes.is_first:
            BundleWriter(out / "bundle")  # It refuses a folder that it mustn't overwrite, which is better known now.
        self._earlier = read_state(earlier_run, out) if earlier_run else None
        if self._earlier:
            check_config(self._earlier.config, self._config)
        if ignored := list(ignored_settings(self._config)):
            log.warning("As it is configured, %s doesn't use %s", self._config.model, ", ".join(ignored))
        self._events = read_events(self._config, folder)

    def finish(self, through_newest: bool, require_pass: bool) -> dict[str, Any] | None:
        earlier, is_first = self._earlier, self._processes.is_first
        dataset, fits = self._first_dataset()
        if earlier and earlier.trained_through and not through_newest:
            log.warning(
                "The earlier run's bundle was trained through %s. Without --through-newest, this one stops at %s",
                earlier.trained_through, moment_text(int(self._events.times[dataset.splits.train].max())),
            )  # fmt: skip
        leaks = find_leaks(self._config, dataset) if is_first else []
        evaluated = self._trained(dataset, fits, earlier.learnt if earlier else None, CHECKPOINTS[0])
        report = self._report(evaluated, leaks) if is_first else {}
        ships = self._processes.as_the_first(is_first and (report["verdict"]["passed"] or not require_pass))
        shipped = self._trained_on(evaluated) if ships and through_newest else evaluated
        if not is_first:
            return None

        bundle = self._write_bundle(shipped, was_evaluated=shipped is evaluated) if ships else None
        if bundle:
            newest = moment_text(int(self._events.times[dataset.splits.test].max()))
            report["model_version"] = bundle.manifest.model_version
            report["trained_through"] = newest if through_newest else None
        replace_text(self._out / "report.json", json.dumps(report, indent=1) + "\n")
        replace_text(self._out / "report.html", report_page(report))
        if bundle:
            self._write_state(evaluated, report)
        else:
            self._remove_checkpoints()
        print(closing_lines(report, self._out / "report.html", bundle.path if bundle else None))
        return report

    def _designed(self, splits: Splits, earlier: Fits | None) -> tuple[Dataset, Fits]:
        fitter = Fitter(earlier)
        return design(self._config, self._events, splits, self._folder, fitter), fitter.fits

    def _first_dataset(self) -> tuple[Dataset, Fits]:
        if not (earlier := self._earlier):
            dataset, fits = self._designed(split(self._events, self._config), None)
        else:
            earlier.log.check_rows(self._events)
            earlier.log.check_ids(self._events, earlier.fits)
            dataset, fits = self._designed(split(self._events, self._config, earlier.log.learnt_until), earlier.fits)
            check_outline(earlier.outline, dataset.features)
            earlier.log.check_pasts(dataset)
            news = ", ".join(f"{count:,} in {name}" for name, count in fits.new_ids(earlier.fits).items() if count)
            since = moment_text(earlier.log.learnt_until)
            log.info("Going on from the rows up to %s. New ids: %s", since, news or "none")
        note_awaited_labels(dataset)
        log.info("%s rows to train on, %s to validate and %s to test", *(f"{len(each):,}" for each in dataset.splits))
        return dataset, fits

    def _trained(self, dataset: Dataset, fits: Fits, start: Learnt | None, checkpoint_name: str) -> _Trained:
        processes = self._processes
        others = [f"from {self._earlier.model_version}"] if self._earlier else []
        others += [f"{processes.size} processes"] * (processes.size > 1)
        run = fingerprint(self._config, dataset, self._seed, *others)
        processes.require_same(run, "the processes have different data, settings or seeds")
        if processes.is_first:
            self._out.mkdir(parents=True, exist_ok=True)
        checkpoint = Checkpoint(self._out / checkpoint_name, run, is_warm=start is not None)
        trainer = Trainer(self._config, dataset, self._seed, checkpoint, start, processes)
        return _Trained(dataset, fits, trainer, trainer.fit())

    def _trained_on(self, evaluated: _Trained) -> _Trained:
        """A model of its own, so that the newest ids and rows reach neither the figures nor the next run's start."""
        dataset, fits = self._designed(evaluated.dataset.splits.through_newest(), evaluated.fits)
        log.info("Training on through the newest row, with the %s that were held out", f"{len(dataset.splits.train):,}")
        return self._trained(dataset, fits, evaluated.trainer.learnt(), CHECKPOINTS[1])

    def _report(self, evaluated: _Trained, leaks: list[Leak]) -> dict[str, Any]:
        config, earlier, (dataset, fits, trainer, model) = self._config, self._earlier, evaluated
        with threads(config.training.threads):
            scorer = partial(predict, model.to(trainer.device))
            judged = figures(config, dataset, trainer.progress, scorer(dataset, dataset.splits.test), scorer, leaks)
        return {
            "format_version": REPORT_FORMAT_VERSION,
            "model": config.model,
            "model_version": None,
            "warm_start": earlier and {"model_version": earlier.model_version, "new_ids": fits.new_ids(earlier.fits)},
            "trained_through": None,
            "seed": self._seed,
            "device": "cuda" if trainer.card else "cpu",
            "processes": self._processes.size,
            "for_new_users": trainer.for_new_users,
            "precision": "bf16" if trainer.mixed else "fp32",
            **judged,
            "config": config.model_dump(mode="json"),
        }

    def _write_bundle(self, shipped: _Trained, was_evaluated: bool) -> Bundle:
        """Also the sample of test rows, which has no labels if the model was trained on them."""
        config, dataset, events, test = self._config, shipped.dataset, self._events, shipped.dataset.splits.test
        if items := dataset.coded.items:  # Neighbours alone make a catalogue too.
            written = written_at(self._folder / config.items.file) if config.items else self._began
            items = items._replace(time=min(written, self._began))
        requests = raw_requests(config, dataset, test, _SAMPLED_ROWS)
        scorer = partial(predict, shipped.model.cpu(), dataset, every_output=True)
        with threads(config.training.threads):
            scores, summary = scorer(np.array(list(requests))), summarise(config, dataset, scorer)
        purpose = checksum(json.dumps([plain(config.log.label), config.log.positive_from, config.description]).encode())
        bundle = write_trained(
            shipped.model,
            dataset,
            self._out / "bundle",
            config.description or f"a {config.model.upper()} trained on {config.log.file.name}",
            requests,
            items,
            model_name=config.name,
            purpose=purpose[:12],
            summary=summary,
        )
        samples = (
            {"request": request, "scores": [score]}
            | ({"labels": [int(events.labels[row])], "group": int(events.users.codes[row])} if was_evaluated else {})
            | ({"weight": float(events.weights[row])} if was_evaluated and events.weights is not None else {})
            for (row, request), score in zip(requests.items(), scores[:, 0].tolist(), strict=True)
        )
        replace_text(self._out / "test_sample.jsonl", "".join(json.dumps(each) + "\n" for each in samples))
        return bundle

    def _write_state(self, evaluated: _Trained, report: dict[str, Any]) -> None:
        """It comes last, since a run can't be repeated once it has replaced the state that it went on from."""
        dataset, fits, trainer, _ = evaluated
        shipped = report["model_version"], report["trained_through"]
        state = State(*shipped, self._config, outline(dataset.features), fits, trainer.learnt(), LogMark.of(dataset))
        with replacing(self._out / STATE) as file:
            torch.save(state.as_stored(), file)
            self._remove_checkpoints()

    def _remove_checkpoints(self) -> None:
        for name in reversed(CHECKPOINTS):
            (self._out / name).unlink(missing_ok=True)
