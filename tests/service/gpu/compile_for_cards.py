"""Starts the engine as on real cards, with none present, and prints how attention runs and what each kernel needs.

Triton really compiles, and checks each kernel against the card's limits. Only loading and running it do nothing.
It is a program because a process can't both interpret and compile Triton.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import triton
from triton.backends.compiler import GPUTarget

from dinserve.engines.cuda.engine import GpuEngine
from dinserve.engines.cuda.tables import CardTables, Place
from loadtest.gpu.cases import Case
from loadtest.gpu.stand_in_card import Hardware, StandInCard, install

SHARED_MEMORY = {80: 166_912, 89: 101_376, 90: 232_448, 100: 232_448}


def aim_at(capability, usages):
    def load_binary(name, cubin, shared, device):
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            Path(file.name).write_bytes(cubin)
            usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
        usages[name] = sum(int(re.search(rf"{kind}:(\d+)", usage)[1]) for kind in ("STACK", "LOCAL"))
        return object(), object(), 0, 0, 1024

    limits = {"max_shared_mem": SHARED_MEMORY[capability]}
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        get_current_device=lambda: capability,
        get_current_stream=lambda _: 0,
        launcher_cls=lambda *_: lambda *_: None,
        utils=SimpleNamespace(get_device_properties=lambda _: limits, load_binary=load_binary, unload_module=id),
    )
    triton.runtime.driver.set_active(driver)


if __name__ == "__main__":
    install(Hardware())
    GpuEngine._prove_tables = lambda *_: None  # No kernel runs.
    network, precision, results = Case.load(Path(sys.argv[1])).network, sys.argv[2], {}
    for capability in map(int, sys.argv[3:]):
        aim_at(capability, spilled := {})
        tables = CardTables({"item": np.zeros((2, 2), "f")}, [Place("item", "item", None, 0)], card := StandInCard())
        engine = GpuEngine(network, card, "fused", precision, tables)
        results[capability] = {"attention": list(engine.paths.values()), "spilled": spilled}
    print(json.dumps(results))
