import json
import shutil

import numpy as np
import pytest

from dinexport.export.writing import write_bundle
from dinserve.bundle.fused_weights import FoldedUnit
from dinserve.bundle.reader import MANIFEST, Bundle
from dinserve.bundle.writer import BundleWriter
from dinserve.cli.describe import describe
from dinserve.errors import BundleError, DinserveError
from dinserve.scoring.model import Model
from tests.models import export_shop, on_cpu, shop_model, shop_request

BODY = json.dumps(shop_request()).encode()


@pytest.fixture
def copied(shop, tmp_path):
    return Bundle.open(shutil.copytree(shop.bundle.path, tmp_path / "bundle"))


@pytest.mark.parametrize("role", ["table/item", "vocabulary/brands", "head", "folded/interest", "probes"])
@pytest.mark.parametrize("damage", ["flipped", "truncated", "emptied", "removed"])
def test_a_damaged_file_is_refused_by_name(copied, role, damage):
    path = copied.file(role)
    data = path.read_bytes()
    path.unlink()
    if damage != "removed":
        path.write_bytes({"flipped": data[:-1] + bytes([data[-1] ^ 1]), "truncated": data[:-8], "emptied": b""}[damage])
    for use in (Model, describe):
        with pytest.raises(BundleError, match=path.name):
            use(copied)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"softmax": true', '"softmax": false', "changed after the export"),
        ('"format_version": 2', '"format_version": 3', "format version 3"),
        ('"softmax": true', '"softmax": tru', "damaged"),
        ('"table": "user"', '"table": "other"', "'other' is not a table"),
    ],
)
def test_a_changed_manifest_is_refused(copied, old, new, message):
    manifest = copied.path / MANIFEST
    manifest.write_text(manifest.read_text().replace(old, new))
    with pytest.raises(BundleError, match=message):
        Bundle.open(copied.path)


def test_an_engine_that_misses_the_probes_does_not_load(shop, tmp_path):
    with BundleWriter(tmp_path) as writer:
        for role in shop.bundle.manifest.files:
            writer.add(role, shop.bundle.read(role))
        folded = FoldedUnit.from_bytes(shop.bundle.read("folded/interest"))
        folded.query[:] *= 1.1
        writer.add("folded/interest", folded.to_bytes())
        bundle = writer.seal(shop.bundle.manifest.features, "", None)
        on_cpu(bundle, "onnx")
        with pytest.raises(DinserveError, match="probes"):
            on_cpu(bundle, "fused")


def test_the_version_follows_the_content_and_replacing_disturbs_nothing(shop, copied):
    serving = Model(copied)
    before = serving.predict(BODY)["scores"]
    (copied.path / "notes.txt").write_text("mine")

    other = export_shop(copied.path, seed=1).bundle
    assert other.manifest.model_version != shop.bundle.manifest.model_version
    assert {path.name for path in other.path.iterdir()} == {
        MANIFEST,
        "notes.txt",
        *(other.file(role).name for role in other.manifest.files),
    }
    np.testing.assert_array_equal(serving.predict(BODY)["scores"], before)
    assert export_shop(copied.path).bundle.manifest == shop.bundle.manifest


def test_a_folder_of_other_things_is_not_overwritten(tmp_path):
    (tmp_path / MANIFEST).write_text('{"name": "a web app"}')
    with pytest.raises(BundleError, match="won't overwrite"):
        write_bundle(shop_model(), tmp_path, "", (), {"brands": {"acme": 1}})
    assert [path.read_text() for path in tmp_path.iterdir()] == ['{"name": "a web app"}']


def test_graphs_hold_no_path_of_the_exporting_machine(shop):
    for role in ("head", "attention/interest"):
        assert b".py" not in shop.bundle.read(role)
