"""Outputs are replaced whole, whatever becomes of the disk or the process."""

import os
import resource
import subprocess
import sys
from contextlib import contextmanager

import pytest
import torch

from dinexport.training.resuming import Checkpoint
from dinserve.bundle.reader import MANIFEST, Bundle
from dinserve.bundle.writer import BundleWriter
from dinserve.errors import DinserveError
from dinserve.outputs import replace_text

WRITER = """
import sys
from pathlib import Path
from dinserve.bundle.writer import BundleWriter
with BundleWriter(Path(sys.argv[1])) as writer:
    writer.add("head", b"half")
    print(flush=True)
    input()
"""


@contextmanager
def room_for(size):
    """Writes past this size fail, as on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def copy(bundle, out):
    with BundleWriter(out) as writer:
        for role in bundle.manifest.files:
            writer.add(role, bundle.map(role))
        writer.seal_like(bundle)
        return writer.commit()


@pytest.mark.parametrize("exists", [True, False])
def test_a_killed_exports_folder_is_cleared_and_a_running_ones_is_kept(shop, tmp_path, exists):
    out = tmp_path / "bundle"
    if exists:
        out.mkdir()
    with subprocess.Popen([sys.executable, "-c", WRITER, out], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        (half,) = tmp_path.rglob("head-*")
        with BundleWriter(out):
            assert half.read_bytes() == b"half"
        other.kill()
    assert half.exists()
    assert copy(shop.bundle, out).manifest == shop.bundle.manifest
    assert not list(tmp_path.rglob(".*"))


def test_an_export_that_was_killed_before_its_manifest_moved_in_blocks_nothing(shop, tmp_path):
    copy(shop.bundle, tmp_path)
    (tmp_path / MANIFEST).unlink()
    (tmp_path / ".dinserve-0123456789ab").mkdir()
    assert copy(shop.bundle, tmp_path).manifest == shop.bundle.manifest
    assert not list(tmp_path.glob(".*"))


def test_a_full_disk_leaves_the_earlier_bundle(shop, tmp_path):
    copy(shop.bundle, tmp_path)
    with pytest.raises(DinserveError, match=r"can't write .*File too large"), room_for(100):
        copy(shop.bundle, tmp_path)
    assert Bundle.open(tmp_path).manifest == shop.bundle.manifest


@pytest.mark.parametrize("size", [10, 1000, 100_000])
def test_a_full_disk_leaves_the_earlier_checkpoint(tmp_path, size):
    checkpoint = Checkpoint(tmp_path / "checkpoint.pt", "run")
    checkpoint.save({"step": 1})
    with pytest.raises(DinserveError, match=r"can't write .*checkpoint\.pt.*File too large"), room_for(size):
        checkpoint.save({"step": 2, "weights": torch.zeros(100_000)})
    assert checkpoint.load()["step"] == 1
    assert list(tmp_path.iterdir()) == [checkpoint.path]


def test_a_link_a_files_mode_and_a_pipe_stay_what_they_are(tmp_path):
    (real := tmp_path / "real").touch(0o600)
    (link := tmp_path / "link").symlink_to(real)
    replace_text(link, "é")
    assert (link.is_symlink(), real.read_bytes(), real.stat().st_mode & 0o777) == (True, "é".encode(), 0o600)
    os.mkfifo(pipe := tmp_path / "pipe")
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        replace_text(pipe, "scores")
        assert reader.read() == b"scores"
