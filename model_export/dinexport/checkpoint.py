"""Exporting from a checkpoint file, and its config if it needs one."""

import json
from pathlib import Path
from typing import Any

from dinexport.importers import Importer
from dinexport.importers.source import Config, Source
from dinexport.importers.torch_modules import unwrapped
from dinexport.importing import Options, export_source, importer_for
from dinexport.json_files import read_json
from dinexport.readers import read_checkpoint
from dinexport.readers.keras import parse_graph
from dinserve.bundle import Bundle


def read_config(path: Path) -> Config:
    stored = read_json(path, dict[str, Any])
    if "class_name" in stored or "output_layers" in stored:
        return Config(framework="deepctr", keras_graph=parse_graph(json.dumps(stored)))
    return read_json(path, Config)


def import_checkpoint(checkpoint: Path, config: Path | None, raw_values: bool = False) -> tuple[Importer, Source]:
    settings = read_config(config) if config else Config()
    model_folder = checkpoint.parent if checkpoint.name != "saved_model.pb" else checkpoint.parent.parent
    folders = (*([config.parent] if config else []), model_folder)
    source = Source(unwrapped(read_checkpoint(checkpoint)), settings, folders, raw_values)
    return importer_for(source), source


def export_checkpoint(
    checkpoint: Path, config: Path | None, out: Path, raw_values: bool = False, **options: Any
) -> Bundle:
    """`options` are the fields of `Options`."""
    importer, source = import_checkpoint(checkpoint, config, raw_values)
    return export_source(importer, source, out, f"a {importer.TITLE} DIN from {checkpoint.name}", Options(**options))
