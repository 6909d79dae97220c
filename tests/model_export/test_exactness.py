"""An export compares in real float32, whatever the user's process allows."""

import subprocess
import sys

import pytest
import torch

from dinexport import export_model
from dinexport.exactness import exact_float32
from dinserve.bundle.reader import Bundle
from tests.model_export.test_live import small_din

SETTINGS = [
    "pass",
    "torch.backends.cuda.matmul.allow_tf32 = True",
    "torch.set_float32_matmul_precision('medium')",
    "torch.backends.fp32_precision = 'tf32'",
    "torch.backends.fp32_precision = 'ieee'",
    "torch.backends.cudnn.fp32_precision = 'tf32'",
    "torch.backends.cudnn.conv.fp32_precision = 'ieee'",
    "torch.backends.cuda.matmul.fp32_precision = 'tf32'",
    "torch.backends.mkldnn.matmul.fp32_precision = 'bf16'",
]
PROGRAM = """
import os, sys, torch
from dinexport.exactness import exact_float32

b = torch.backends
def operators():
    return [each.fp32_precision for each in (b.cuda.matmul, b.cudnn.conv, b.cudnn.rnn, b.mkldnn.matmul, b.mkldnn.conv)]
def older():
    for read in (torch.get_float32_matmul_precision, lambda: b.cudnn.allow_tf32, lambda: b.cuda.matmul.allow_tf32):
        try:
            yield read()
        except RuntimeError:
            yield None

for setting in sys.argv[1:]:
    if not os.fork():  # Torch can't be put back to having no settings.
        exec(setting)
        before, older_before = operators(), list(older())
        with exact_float32():
            assert set(operators()) <= {"none", "ieee"} and list(older()) == ["highest", False, False], setting
        assert operators() == before, setting
        assert all(one in (None, other) for one, other in zip(older_before, older())), setting
        os._exit(0)
    assert not os.wait()[1]
"""


def test_every_way_to_allow_tf32_is_suspended_and_put_back():
    ended = subprocess.run([sys.executable, "-c", PROGRAM, *SETTINGS], capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr


@pytest.fixture
def tf32_on():
    torch.backends.cuda.matmul.allow_tf32 = True
    yield
    torch.backends.cuda.matmul.allow_tf32 = False


def test_a_live_model_under_tf32_and_autocast_is_verified(tmp_path, tf32_on):
    def round_as_a_card_would(_, inputs):
        return (inputs[0].view(torch.int32) & -0x2000).view(torch.float32) if matmul.allow_tf32 else None

    din, matmul = small_din(), torch.backends.cuda.matmul
    din.dnn_linear.register_forward_pre_hook(round_as_a_card_would)
    with torch.autocast("cpu", torch.bfloat16):
        export_model(din, tmp_path)
        assert torch.is_autocast_enabled("cpu")
    assert Bundle.open(tmp_path).manifest.verified_against == "the live DeepCTR-Torch model"
    assert matmul.allow_tf32


def test_tensors_are_made_on_the_cpu_whatever_the_default_device():
    with torch.device("meta"):
        with exact_float32():
            assert torch.zeros(1).is_cpu
        assert torch.zeros(1).is_meta


def test_a_live_model_is_verified_under_another_default_device(tmp_path):
    din = small_din()
    with torch.device("meta"):
        export_model(din, tmp_path)
    assert Bundle.open(tmp_path).manifest.verified_against
