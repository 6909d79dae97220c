"""The real commands, on a stand-in card."""

import json
import os
import re
import subprocess
import sys
from fnmatch import fnmatch

from dinserve import cuda
from loadtest.gpu import stand_in_card
from tests.cases import DICE, ROOT, SYNTHETIC_CASES, case_lines
from tests.models import assert_close
from tests.servers import DINSERVE, free_port


def test_the_rehearsal_passes(needs_redis, prepared, tmp_path):
    cases = [each for each in SYNTHETIC_CASES if fnmatch(each, "deepctr*_bn")]  # The interpreter takes 20 s over each.
    assert len(cases) > 1
    arguments = f"ARGS=--rehearse --cases 'deepctr*_bn' --folder {prepared} --report {tmp_path}/report"
    command = ["make", "gpu-check", f"PYTHON={sys.executable}", arguments]
    env = {name: each for name, each in os.environ.items() if name not in ("DINSERVE_WORKERS", "TRITON_INTERPRET")}
    env["DINSERVE_MAX_CANDIDATES"] = "40"  # Each worker's warm-up would take the interpreter a minute.
    ended = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    report = (tmp_path / "report").read_text()
    assert [each for each in cases if f"{each.replace('/', '-')} (fused): 2" not in report] == []
    for step in ("`train`, din in bf16", "`train`, gla", "`export_model`", "after an `update`", "| tiny | bf16 |"):
        assert step in report
    assert "own graph with two outputs (fused)" in report


def test_only_one_module_reaches_the_card_and_the_stand_in_replaces_all_of_it():
    sources = [*ROOT.glob("service/**/*.py"), *ROOT.glob("model_export/**/*.py")]
    reaching = re.compile(r"torch\.cuda\b|libcuda|CUDAExecutionProvider|pin_memory|/dev/nvidia|\.cuda\(")
    assert [each.name for each in sources if reaching.search(each.read_text())] == ["cuda.py"]
    replaced = set()
    stand_in_card.install(stand_in_card.Hardware(), lambda _, name, __: replaced.add(name))
    assert replaced == {name for name, each in vars(cuda).items() if getattr(each, "__module__", "") == cuda.__name__}


def served(serve, case_bundle, *options, **hardware):
    """The server, once it has given the framework's scores, with what /model says and the gauge of fallbacks."""
    server = serve(case_bundle(DICE), "--max-candidates", 40, *options, env=stand_in_card.environment(**hardware))
    for line in case_lines(DICE)[:6]:
        assert_close(server.client.post("/predict", json=line["request"]).json()["scores"], line["scores"])
    fallbacks = re.search(r"^dinserve_gpu_fallback_workers (\S+)", server.client.get("/metrics").text, re.MULTILINE)
    return server, server.client.get("/model").json(), float(fallbacks[1])


def test_a_t4_scores_in_onnx_runtime_without_triton(serve, case_bundle):
    server, model, fallbacks = served(serve, case_bundle, "--precision", "fp16", capability=(7, 5), miscalculates=True)
    assert (model["device"], model["gpu_failure"], fallbacks) == ("cuda:0", None, 0)
    assert list(model["attention"].values()) == ["onnx"]
    assert "in fp32. Tables on the card: none" in server.log


def test_auto_gives_way_to_the_cpu_if_the_card_fails_its_proof(serve, case_bundle):
    server, model, fallbacks = served(serve, case_bundle, miscalculates=True)
    assert (model["device"], fallbacks) == ("cpu", 1)
    assert re.match("cuda:0 failed its start-up proof: .* probes are up to", model["gpu_failure"])
    (said,) = [each for each in map(json.loads, server.log.splitlines()) if "Using the CPU" in each["message"]]
    assert said["level"].lower() == "error"
    assert model["gpu_failure"] in said["message"]


def test_an_explicit_card_that_fails_its_proof_stops_the_start(case_bundle):
    command = [*DINSERVE, "serve", case_bundle(DICE), "--port", str(free_port()), "--device", "cuda", "--workers", "2"]
    env = stand_in_card.environment(miscalculates=True)
    ended = subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)
    assert ended.returncode != 0
    assert "can't use cuda: cuda:0 failed its start-up proof" in ended.stderr
    assert "Traceback" not in ended.stderr
