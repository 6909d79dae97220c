"""Exporting from a checkpoint file, and its config if it needs one."""

import json
from pathlib import Path
from typing import Any

from dinexport.export.importing import Options, export_trained, importer_for
from dinexport.importers import Importer
from dinexport.importers.interface import Config, Trained
from dinexport.importers.torch_modules import unwrapped
from dinexport.readers import read_checkpoint
from dinexport.readers.keras import parse_graph
from dinexport.tables.json_files import read_json
from dinserve.bundle.reader import Bundle


def read_config(path: Path) -> Config:
    stored = read_json(path, dict[str, Any])
    if "class_name" in stored or "output_layers" in stored:
        return Config(framework="deepctr", keras_graph=parse_graph(json.dumps(stored)))
    return read_json(path, Config)


def import_checkpoint(checkpoint: Path, config: Path | None, raw_values: bool = False) -> tuple[Importer, Trained]:
    settings = read_config(config) if config else Config()
    model_folder = checkpoint.parent if checkpoint.name != "saved_model.pb" else checkpoint.parent.parent
    folders = (*([config.parent] if config else []), model_folder)
    trained = Trained(unwrapped(read_checkpoint(checkpoint)), settings, folders, raw_values)
    return importer_for(trained), trained


def export_checkpoint(
    checkpoint: Path, config: Path | None, out: Path, raw_values: bool = False, **options: Any
) -> Bundle:
    """`options` are the fields of `Options`."""
    importer, trained = import_checkpoint(checkpoint, config, raw_values)
    return export_trained(importer, trained, out, f"a {importer.TITLE} DIN from {checkpoint.name}", Options(**options))
