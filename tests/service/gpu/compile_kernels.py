"""Compiles the kernels for real cards, with none present, and prints what each needs as JSON.

It goes through the same call as a launch, so that arguments are specialised in the same way. It is a program
because a process can't both interpret and compile Triton.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from dinserve.gpu import kernels
from dinserve.gpu.attention import FusedAttention
from loadtest.gpu_cases import Case


def aim_at(capability):
    target = GPUTarget("cuda", capability, 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: target, get_current_device=lambda: capability, get_current_stream=lambda _: 0
        )
    )


def needs(kernel, arguments, constants):
    binary = kernel.warmup(*arguments, grid=(1,), **constants)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(binary.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    registers, stack, local = (int(re.search(rf"{name}:(\d+)", usage)[1]) for name in ("REG", "STACK", "LOCAL"))
    return {"registers": registers, "spilled": stack + local, "shared": binary.metadata.shared}


if __name__ == "__main__":
    network, precision, results = Case.load(Path(sys.argv[1])).network, sys.argv[2], {}
    floats, ints, longs = (torch.zeros(4, dtype=kind) for kind in (torch.float32, torch.int32, torch.int64))
    for capability in map(int, sys.argv[3:]):
        aim_at(capability)
        for unit in network.units:
            path = FusedAttention(network, unit, torch.device("cpu"), precision)
            for kernel, arguments, constants in [
                (kernels.score_pairs, [floats, floats, ints, ints, floats, ints, floats], path.score_constants),
                (kernels.pool_keys, [floats, floats, ints, ints, floats], path.pool_constants),
                (kernels.resolve_references, [floats, ints, longs, floats, network.input_width, 16], {}),
            ]:
                results[f"{unit.name} {kernel.__name__} sm_{capability}"] = needs(kernel, arguments, constants)
    print(json.dumps(results))
