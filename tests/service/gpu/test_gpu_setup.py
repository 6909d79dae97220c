"""What can be shown of real cards without one."""

import ctypes.util
import json
import mmap
import os
import platform
import subprocess
import sys
import tomllib
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from dinserve import cuda
from dinserve.bundle.fused_weights import Activation, FoldedLayer
from dinserve.bundle.reader import Bundle
from dinserve.cli.demo import DEMO_BUNDLE
from dinserve.engines.cuda.engine import OUT_OF_MEMORY
from dinserve.engines.cuda.lane import cuda_options
from dinserve.errors import DeviceError
from loadtest.gpu.cases import Case
from tests.cases import ROOT
from tests.servers import DINSERVE, free_port

without_a_card = pytest.mark.skipif(ctypes.util.find_library("cuda") is not None, reason="this machine has a driver")
with_the_gpu_build = pytest.mark.skipif(platform.machine() != "x86_64", reason="onnxruntime-gpu is for x86-64")


def compiled(case, precision, *capabilities):
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"} | {"PYTHONPATH": str(ROOT)}
    command = [sys.executable, Path(__file__).with_name("compile_for_cards.py"), case, precision, *capabilities]
    return json.loads(subprocess.check_output(command, env=env))


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
def test_the_benchmarks_kernels_compile_without_spills(prepared, precision):
    spilled = dict.fromkeys(["score_pairs", "pool_keys", "resolve_references"], 0)
    cards = compiled(prepared / "benchmark.npz", precision, "80", "89", "90")
    assert cards == {each: {"attention": ["fused"], "spilled": spilled} for each in ("80", "89", "90")}


def test_every_activation_and_softmax_compile(prepared, tmp_path):
    """In one deep unit, since the interpreter accepts much that the compiler doesn't."""
    case = Case.load(prepared / "deepctr-torch-softmax_sigmoid_bn.npz")
    unit = case.network.units[0]
    first, *_, last = unit.folded.layers
    widths = [len(first.bias), *[40] * (len(Activation) - 1), len(last.weight)]
    between = [
        FoldedLayer(np.zeros((before, units), "f"), np.zeros(units, "f"), kind, np.zeros((12, units), "f"))
        for (before, units), kind in zip(pairwise(widths), Activation, strict=True)
    ]
    case.network.units[0] = unit._replace(folded=replace(unit.folded, layers=(first, *between, last)))
    case.save(tmp_path / "deep.npz")
    assert len(compiled(tmp_path / "deep.npz", "fp32", "90")["90"]["spilled"]) == 3


def test_a_unit_past_a_cards_tensor_memory_runs_in_onnx_runtime(prepared, tmp_path, capfd):
    """A 64-wide key with layers (200, 80). The graph stays the benchmark's, which nothing here compares."""
    case = Case.load(prepared / "benchmark.npz")
    unit = case.network.units[0]
    layers = [
        replace(layer, weight=np.zeros(shape, "f"), bias=np.zeros(shape[1], "f"), shape=np.zeros((4, shape[1]), "f"))
        for layer, shape in zip(unit.folded.layers, pairwise([64, 200, 80, 1]), strict=True)
    ]
    wide = replace(unit.folded, query=layers[0].weight, entry=layers[0].weight, layers=tuple(layers))
    case.network.units[0] = unit._replace(folded=wide)
    case.save(tmp_path / "wide.npz")
    assert compiled(tmp_path / "wide.npz", "fp32", "100")["100"]["attention"] == ["onnx"]
    assert "out of resource: tensor memory" in capfd.readouterr().err


def test_the_gpu_extra_admits_only_the_tested_releases():
    pins = dict(line.split("==") for line in (ROOT / "constraints.txt").read_text().split())
    extra = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]["gpu"]
    for requirement in map(Requirement, extra):
        major, minor, _ = Version(pins[requirement.name]).release
        assert pins[requirement.name] in requirement.specifier
        assert not list(requirement.specifier.filter([f"{major}.{minor + 1}.0", f"{major}.{minor - 1}.99"]))


@with_the_gpu_build
def test_the_installed_runtime_has_the_options_and_messages_that_we_rely_on():
    def holds(pattern, texts):
        (path,) = Path(onnxruntime.__file__).parent.glob(f"capi/{pattern}")
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as binary:
            return {text: binary.find(text.encode()) >= 0 for text in texts}

    options = [f"{name}\0" for name in cuda_options(0, 0, 0)]
    assert holds("libonnxruntime_providers_cuda.so", options) == dict.fromkeys(options, True)
    assert all(holds("onnxruntime_pybind11_state*.so", OUT_OF_MEMORY[:2]).values())


@with_the_gpu_build
@without_a_card
def test_a_cuda_session_never_falls_back_to_the_cpu():
    with pytest.raises(DeviceError, match="can't load its CUDA provider"):
        cuda.open_provider_session(Bundle.open(DEMO_BUNDLE).read("head"), cuda_options(0, 0, 2**20))


@without_a_card
@pytest.mark.parametrize(
    ("options", "message"),
    [(["--device", "cuda:1"], "can't use cuda:1: there is no NVIDIA driver"), (["--precision", "fp16"], "needs a GPU")],
)
def test_asking_for_what_is_missing_stops_the_start(options, message):
    command = [*DINSERVE, "serve", DEMO_BUNDLE, "--port", str(free_port()), *options]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert result.returncode != 0
    assert message in result.stderr
    assert "Traceback" not in result.stderr


@without_a_card
def test_auto_says_what_it_chose_and_why(serve):
    assert "Using the CPU, because there is no NVIDIA driver" in serve(DEMO_BUNDLE).log


def test_the_gpu_check_needs_none_of_the_servers_libraries(prepared, tmp_path):
    absent = "pydantic pydantic_core pydantic_settings numba llvmlite fastapi starlette uvicorn httpx orjson xxhash"
    absent += " farmhash redis cachetools onnx onnxscript polars dinexport"
    for name in absent.split():
        (tmp_path / f"{name}.py").write_text("raise ImportError")
    arguments = "ARGS=--rehearse --parts parity speed --cases '*sigmoid_bn'"
    arguments += f" --folder {prepared} --report {tmp_path}/report.md"
    command = ["make", "gpu-check", f"PYTHON={sys.executable}", arguments]
    subprocess.run(command, cwd=ROOT, env=os.environ | {"PYTHONPATH": str(tmp_path)}, check=True, capture_output=True)
    report = (tmp_path / "report.md").read_text()
    assert "| deepctr-torch-softmax_sigmoid_bn |" in report
    assert "| tiny | bf16 |" in report
    assert report.endswith("None.\n")
