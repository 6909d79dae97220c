"""The bundle format, and reading it: a folder with a manifest and the files that it names."""

import json
import mmap
import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Self

import numpy as np
import xxhash
from numpy.typing import NDArray
from pydantic import AwareDatetime, Field, NonNegativeInt, ValidationError

from dinserve.arrays import Floats
from dinserve.bundle.calibration import Calibration, calibration_roles
from dinserve.bundle.features import Attention, Features, Frozen, FusedUnit, OwnGraph
from dinserve.bundle.fused_weights import FoldedUnit
from dinserve.bundle.layout import Layout
from dinserve.bundle.network import Encoder, Network, Unit
from dinserve.bundle.summary import Summary
from dinserve.bundle.tiled_head import TiledHead
from dinserve.errors import BundleError, first_problem

FORMAT_VERSION = 2
_READABLE_VERSIONS = (1, 2)  # The second only adds fields, whose defaults say what the first meant.
MANIFEST = "manifest.json"
_HASH: Any = xxhash.xxh3_128
_PART_BYTES = 2**18  # It stays in the processor's cache from reading to writing.

# A file's role is its kind, then a slash and a name where there can be several.
SUFFIXES = {
    "table": ".f32",  # [rows, width] little-endian float32
    "special_rows": ".f32",  # A table's padding row, then what stands in for its unknown ids
    "vocabulary": ".u64",  # See vocabulary.py.
    "catalogue": ".jsonl",  # See catalogue.py.
    "catalogue_index": ".u64",
    "head": ".onnx",
    "attention": ".onnx",
    "encoder": ".onnx",  # See network.py.
    "tiled_head": ".npz",  # See tiled_head.py.
    "queries": ".onnx",
    "entries": ".onnx",
    "folded": ".npz",  # See fused_weights.py. A unit that the fused kernels don't cover has none.
    "calibration": ".json",  # See calibration.py.
    "probes": ".npz",  # See probes.py.
    "summary": ".json",  # See summary.py.
}


NAME_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,63}$"
ModelName = Annotated[str, Field(pattern=NAME_PATTERN)]


class File(Frozen):
    checksum: str = Field(pattern="^[0-9a-f]{32}$")
    size: NonNegativeInt


def checksum(data: Any) -> str:
    return str(_HASH(data).hexdigest())


def file_name(role: str, file: File) -> str:
    """Files are named by their content, so that a new model's can be moved in beside the old one's."""
    kind = role.partition("/")[0]
    return f"{kind}-{file.checksum[:16]}{SUFFIXES[kind]}"


def _digest(*parts: Any) -> str:
    return checksum(json.dumps(parts, sort_keys=True).encode())[:12]


def _contents(files: Mapping[str, File], but: Collection[str]) -> dict[str, Any]:
    """`but` has kinds of file."""
    return {role: [file.checksum, file.size] for role, file in files.items() if role.partition("/")[0] not in but}


def model_version(features: Any, files: Mapping[str, File], name: str | None) -> str:
    """A digest of all that decides a score. The name does, by choosing the live updates."""
    return _digest(features, _contents(files, but=["probes", "summary"]), *filter(None, [name]))


class Identity(Frozen):
    """What tells one model's versions from another's."""

    name: ModelName | None = None
    purpose: str | None = None
    """A digest of what training was told to predict, which two models with the same features may differ in."""
    items_time: AwareDatetime | None = None
    """When the file of the catalogue was last written."""


class Manifest(Identity):
    format_version: int
    model_version: str
    description: str
    verified_against: str | None
    """What the export reproduced the scores of, or read every setting from. None if anything is in doubt."""
    unverified: tuple[str, ...] = ()
    """The settings that change scores and that no comparison has confirmed, each in words."""
    features: Features
    files: dict[Annotated[str, Field(pattern=f"^({'|'.join(SUFFIXES)})(/|$)")], File]
    left_out: tuple[str, ...] = ()
    """In a thin bundle, the roles whose content is only in Redis."""

    def count(self, role: str) -> int:
        """How many ids a vocabulary has."""
        return self.files[role].size // 24

    @property
    def signature(self) -> str:
        """A digest of the features' names and kinds, which retraining leaves as they are."""
        key = self.features.catalogue and self.features.catalogue.key
        return _digest(key, {name: each.kind for name, each in self.features.by_name.items()})

    @property
    def model(self) -> str:
        """Which model this is a version of, as far as the bundle can say."""
        return self.name or f"unnamed-{self.signature}"

    @property
    def weights_digest(self) -> str:
        """The same for every calibration and catalogue of one set of weights, and so for all that can share a row."""
        tables = {each.name: each.table for each in self.features.id_features}
        others = ["probes", "summary", "calibration", "catalogue", "catalogue_index"]
        return _digest(tables, _contents(self.files, but=others))

    @property
    def verification(self) -> str:
        if self.unverified:
            return f"unverified: no comparison on real rows has confirmed {'; '.join(self.unverified)}"
        if self.verified_against:
            return f"verified against {self.verified_against}"
        return (
            "unverified: its scores were never compared with the framework's, so a config with the wrong "
            "column order or softmax setting would go unnoticed. Export it with a check file of real requests"
        )


@dataclass(frozen=True)
class Bundle:
    """Every read checks the file against the manifest."""

    path: Path
    manifest: Manifest
    stored_features: Any
    """The description as its release wrote it, which the model version is a digest of."""
    resident: bool = True
    """Whether a mapped file stays in this process's memory once it is checked."""

    @classmethod
    def open(cls, path: Path) -> Self:
        try:
            stored = json.loads((path / MANIFEST).read_bytes())
            version = stored["format_version"]
        except OSError as error:
            raise BundleError(f"{path} is not a bundle: {MANIFEST}: {error.strerror}") from None
        except (ValueError, TypeError, KeyError):
            raise BundleError(f"{path} is not a bundle: its {MANIFEST} is damaged or isn't ours") from None
        if version not in _READABLE_VERSIONS:
            raise BundleError(f"{path} has format version {version}, and this release reads up to {FORMAT_VERSION}")
        try:
            manifest = Manifest.model_validate(stored)
        except ValidationError as error:
            raise BundleError(f"{path / MANIFEST} is damaged: {first_problem(error)}") from None
        if manifest.model_version != model_version(stored["features"], manifest.files, manifest.name):
            raise BundleError(f"{path / MANIFEST} was changed after the export")
        return cls(path, manifest, stored["features"])

    def file(self, role: str) -> Path:
        if role not in self.manifest.files:
            raise BundleError(f"{self.path} has no {role}")
        return self.path / file_name(role, self.manifest.files[role])

    @property
    def roles(self) -> list[str]:
        """Of the files that it hasn't left out."""
        return [role for role in self.manifest.files if role not in self.manifest.left_out]

    @contextmanager
    def _reading(self, role: str) -> Iterator[Path]:
        if role in self.manifest.left_out:
            raise BundleError(f"{self.path} is a thin bundle, whose {role} is only in Redis: it needs --redis-url")
        try:
            yield self.file(role)
        except (OSError, ValueError) as error:
            raise BundleError(f"can't read {self.file(role)} ({role}): {error}") from None

    def _damaged(self, role: str, what: str) -> BundleError:
        return BundleError(f"{self.file(role)} ({role}) is damaged or incomplete: its {what} differs")

    def status(self, role: str) -> os.stat_result:
        with self._reading(role) as path:
            return path.stat()

    def check_sizes(self) -> None:
        for role in self.roles:
            if self.status(role).st_size != self.manifest.files[role].size:
                raise self._damaged(role, "size")

    def parts(self, role: str) -> Iterator[memoryview]:
        """Each replaces the one before. Trust none until the end, where a damaged file raises BundleError."""
        digest, buffer = _HASH(), memoryview(bytearray(_PART_BYTES))
        with self._reading(role) as path, path.open("rb", buffering=0) as file:
            while size := file.readinto(buffer):
                digest.update(buffer[:size])
                yield buffer[:size]
        if digest.hexdigest() != self.manifest.files[role].checksum:
            raise self._damaged(role, "checksum")

    def check(self, role: str) -> None:
        for _ in self.parts(role):
            pass

    def read(self, role: str) -> bytes:
        return b"".join(map(bytes, self.parts(role)))

    def map(self, role: str) -> mmap.mmap:
        """The file itself, for a command. A server outlives its files, and maps copies: see copies.py."""
        with self._reading(role) as path, path.open("rb") as file:
            pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        if not self.resident:
            self.check(role)
        elif checksum(pages) != self.manifest.files[role].checksum:
            raise self._damaged(role, "checksum")
        return pages

    def contents(self, role: str) -> memoryview:
        """Of a large file that a model keeps."""
        return memoryview(self.map(role))

    def network(self) -> Network:
        features = self.manifest.features
        layout = Layout.of(features)
        plain = tuple(place for place, each in enumerate(features.outputs) if not each.is_probability)
        head, calibrations = self.read("head"), self.calibrations()
        network = Network(layout.input_width, [], [], [], head, (), calibrations, plain, layout.user_width)
        if "head/one user" in self.manifest.files:
            network = network._replace(one_user_head=self.read("head/one user"))
        if "tiled_head" in self.manifest.files:
            network = network._replace(tiled_head=TiledHead.from_bytes(self.read("tiled_head")))
        return self._own_graph(network, features.graph) if features.graph else self._din(network, layout)

    def _own_graph(self, network: Network, graph: OwnGraph) -> Network:
        features = self.manifest.features
        most = {name: each.max_length for each in features.histories for name in each.list_names}
        user = Layout.of(features).user
        return network._replace(
            longest={
                user[name].start: most[of] for name, of in features.lengths_of.items() if of in most and name in user
            },
            entry_widths=[unit.entry_width for unit in graph.units],
            max_lengths=[unit.length for unit in graph.units],
            units=[
                self._unit(unit, stream, list(unit.query), slice(*unit.interest))
                for stream, unit in enumerate(graph.units)
            ],
            queries=graph.queries and (self.read("queries"), slice(*graph.queries)),
            entries=self.read("entries") if graph.units else None,
            working_bytes=graph.working_bytes,
        )

    def _din(self, network: Network, layout: Layout) -> Network:
        features, units = self.manifest.features, []
        for unit in features.attention:
            stream = features.first_stream(features.history_of(unit)) + unit.stream
            units.append(self._unit(unit, stream, layout.column_numbers(unit.query), layout.candidate[unit.name]))
        streams = [history for history in features.histories for _ in range(history.streams)]
        return network._replace(
            entry_widths=[features.entry_width(each) for each in streams],
            max_lengths=[each.max_length for each in streams],
            units=units,
            encoders=[
                Encoder(self.read(f"encoder/{each.name}"), features.key_width(each), each.encoder_outputs)
                if each.encoder_outputs
                else None
                for each in features.histories
            ],
        )

    def _unit(self, unit: Attention | FusedUnit, stream: int, query: list[int], interest: slice) -> Unit:
        role = f"folded/{unit.name}"
        folded = FoldedUnit.from_bytes(self.read(role)) if role in self.manifest.files else None
        return Unit(unit.name, stream, query, interest, unit.softmax, self.read(f"attention/{unit.name}"), folded)

    def calibrations(self) -> dict[int, Calibration]:
        """By the output's place."""
        roles = enumerate(calibration_roles(self.manifest.features.output_names))
        return {place: Calibration.from_bytes(self.read(role)) for place, role in roles if role in self.manifest.files}

    def summary(self) -> Summary | None:
        """With scores as they are served. Only a bundle that `train` wrote has one."""
        summary = Summary.from_bytes(self.read("summary")) if "summary" in self.manifest.files else None
        return summary and summary.calibrated(self.calibrations())

    def special_rows(self, table: str) -> Floats:
        return np.frombuffer(bytearray(self.read(f"special_rows/{table}")), np.float32).reshape(2, -1)

    def vocabulary(self, role: str) -> NDArray[np.uint64]:
        return np.frombuffer(self.contents(role), np.uint64).reshape(3, -1)

    def table(self, name: str) -> Floats:
        table = self.manifest.features.tables[name]
        return np.frombuffer(self.contents(f"table/{name}"), np.float32).reshape(table.rows, table.width)
