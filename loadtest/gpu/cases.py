"""Networks and jobs in plain files, for checking a GPU on a machine that has none of the server's libraries."""

import fnmatch
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from dinserve.arrays import archive
from dinserve.bundle.fused_weights import FoldedUnit
from dinserve.bundle.network import Network, Unit

FOLDER, BENCHMARK = Path("build/gpu-check"), "benchmark"
_SIZES = ("input_width", "user_width", "entry_widths", "max_lengths", "plain_outputs")


def reference_folders(pattern: str = "*") -> dict[str, Path]:
    """By name: the project's cases, and those of the outside data if that is there."""
    root = Path(__file__).parents[2]
    outside = Path(os.environ.get("OUTSIDE_DATA", root.parent / "shared"))
    found = [*outside.glob("reference/*/*/model.json"), *root.glob("tests/reference/*/*/model.json")]
    folders = {f"{each.parts[-3]}-{each.parts[-2]}": each.parent for each in found}
    return {name: folders[name] for name in sorted(fnmatch.filter(folders, pattern))}


def case_file(folder: Path, name: str) -> Path:
    """It is made if it is missing, which takes the `dev` extra."""
    if not (path := folder / f"{name}.npz").exists():
        subprocess.run([sys.executable, "-m", "loadtest.prepare_gpu_cases", "--out", folder, name], check=True)
    return path


class Case(NamedTuple):
    network: Network
    probes: bytes
    """Jobs with the framework's scores, as `dinserve.engines.probes` stores them."""
    stock_graph: bytes = b""
    """The framework's own layers from `user`, `query`, `price` and `keys` to the scores."""

    def save(self, path: Path) -> None:
        network, files = self.network, {"probes": self.probes, "stock": self.stock_graph, "head": self.network.head}
        units = []
        for index, unit in enumerate(network.units):
            units.append(
                [unit.name, unit.history, unit.query_columns, unit.interest.start, unit.interest.stop, unit.softmax]
            )
            files |= {f"graph{index}": unit.graph, f"folded{index}": unit.folded.to_bytes() if unit.folded else b""}
        files["queries"], queries = network.queries or (b"", slice(0))
        files["entries"] = network.entries or b""
        layout = {name: getattr(network, name) for name in _SIZES} | {"queries": [queries.start, queries.stop]}
        files["layout"] = json.dumps(layout | {"units": units}).encode()
        path.write_bytes(archive({name: np.frombuffer(data, np.uint8) for name, data in files.items()}))

    @classmethod
    def load(cls, path: Path) -> Self:
        with np.load(path) as saved:
            files = {name: saved[name].tobytes() for name in saved}
        layout, units = json.loads(files["layout"]), []
        for index, (name, history, query, start, stop, softmax) in enumerate(layout["units"]):
            folded = FoldedUnit.from_bytes(data) if (data := files[f"folded{index}"]) else None
            units.append(Unit(name, history, query, slice(start, stop), softmax, files[f"graph{index}"], folded))
        network = Network(
            units=units,
            head=files["head"],
            queries=(files["queries"], slice(*layout["queries"])) if files["queries"] else None,
            entries=files["entries"] or None,
            **{name: layout[name] for name in _SIZES},
        )
        return cls(network, files["probes"], files["stock"])
