"""`dinserve train`: from a config to a bundle and a report."""

import json
import logging
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np

from dinexport.evaluation import summary
from dinexport.exactness import exact_float32
from dinexport.export.checks import Expected
from dinexport.export.writing import Original, write_bundle
from dinexport.tables.columns import plain
from dinexport.tables.items import written_at
from dinexport.terminal import logging_to_the_terminal
from dinexport.training.config import read_config
from dinexport.training.data.designing import prepare
from dinexport.training.data.raw_rows import raw_request
from dinexport.training.figures import figures
from dinexport.training.report import report_page
from dinexport.training.resuming import Checkpoint, fingerprint
from dinexport.training.trainer import Trainer, predict, threads
from dinserve.bundle.reader import checksum
from dinserve.bundle.writer import BundleWriter
from dinserve.errors import TrainingError
from dinserve.outputs import replace_text

log = logging.getLogger(__name__)

REPORT_FORMAT_VERSION = 1
_SAMPLED_ROWS = 500


@logging_to_the_terminal()
@exact_float32()
def train(config_path: Path, out: Path, data: Path | None = None, seed: int = 0) -> dict[str, Any]:
    """Returns the report."""
    if not 0 <= seed < 2**63:
        raise TrainingError("--seed must be from 0 to 2^63 - 1")
    config = read_config(config_path)
    BundleWriter(out / "bundle")  # It refuses a folder that it mustn't overwrite, which is better known now.
    folder, began = data or config_path.parent, datetime.now(UTC)
    dataset = prepare(config, folder)
    if items := dataset.coded.items:  # Neighbours alone make a catalogue too.
        items = items._replace(time=min(written_at(folder / config.items.file), began) if config.items else began)
    events, test = dataset.events, dataset.splits.test
    log.info("%s rows to train on, %s to validate and %s to test", *(f"{len(each):,}" for each in dataset.splits))
    out.mkdir(parents=True, exist_ok=True)
    checkpoint = Checkpoint(out / "checkpoint.pt", fingerprint(config, dataset, seed))
    trainer = Trainer(config, dataset, seed, checkpoint)
    model = trainer.fit()
    with threads(config.training.threads):
        scores = predict(model.to(trainer.device), dataset, test)

    # The server must get the trainer's scores from raw rows, by its own reading of them.
    samples = [
        {
            "request": raw_request(config, dataset, int(test[at])),
            "scores": [scores[at]],
            "labels": [int(events.labels[test[at]])],
            "group": int(events.users.codes[test[at]]),
        }
        for at in np.unique(np.linspace(0, len(test) - 1, _SAMPLED_ROWS).astype(int))
    ]
    expected = [
        Expected("a test row", json.dumps(each["request"]).encode(), np.array(each["scores"])) for each in samples
    ]
    original = Original(
        "the trainer's scores of raw test rows", expected, "This is a fault in dinserve.", may_prove_nothing=True
    )
    description = config.description or f"a {config.model.upper()} trained on {config.log.file.name}"
    purpose = checksum(json.dumps([plain(config.log.label), config.log.positive_from, config.description]).encode())
    bundle = write_bundle(
        model.cpu(),
        out / "bundle",
        description,
        [original],
        dataset.coded.vocabularies,
        items,
        user=dataset.user_features(),
        model_name=config.name,
        purpose=purpose[:12],
    )

    report = {
        "format_version": REPORT_FORMAT_VERSION,
        "model": config.model,
        "model_version": bundle.manifest.model_version,
        "seed": seed,
        "device": "cuda" if trainer.card else "cpu",
        "for_new_users": trainer.for_new_users,
        "precision": "bf16" if trainer.mixed else "fp32",
        **figures(config, dataset, trainer.progress, scores),
        "config": config.model_dump(mode="json"),
    }
    replace_text(out / "report.json", json.dumps(report, indent=1) + "\n")
    replace_text(out / "report.html", report_page(report))
    replace_text(out / "test_sample.jsonl", "".join(json.dumps(each) + "\n" for each in samples))
    checkpoint.path.unlink()
    for title, key in (("Test", "test"), ("Item popularity", "popularity")):
        print(f"{title}: {summary(report[key])}")
    print(f"The report is {out / 'report.html'}. Serve the model with: dinserve serve {bundle.path}")
    return report
