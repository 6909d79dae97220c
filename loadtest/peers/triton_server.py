"""NVIDIA's Triton server over the stock export, from an environment that has nvidia-pytriton and onnxruntime.

python -m loadtest.peers.triton_server ENVIRONMENT GRAPH --port PORT
"""

import argparse
import json
import os
import shutil
import subprocess
from pathlib import Path

_INPUTS = ("user_id", "item_id", "cate_id", "price", "hist_item_id", "hist_cate_id")
_ABOUT_PYTHON = "import sysconfig; print(sysconfig.get_python_version(), sysconfig.get_config_var('LIBDIR'), end='')"


def _write_repository(folder: Path, graph: Path) -> None:
    """Waiting requests reach the back end's process together, though the stock graph must take them one by one."""
    lines = [
        'backend: "python"',
        "max_batch_size: 16",
        "dynamic_batching {}",
        "instance_group { kind: KIND_CPU count: 1 }",
    ]
    for name in _INPUTS:
        kind = "FP32" if name == "price" else "INT64"
        lines.append(f'input {{ name: "{name}" data_type: TYPE_{kind} dims: -1 allow_ragged_batch: true }}')
    lines.append('output { name: "scores" data_type: TYPE_FP32 dims: -1 }')
    parameters = {"graph": str(graph), "project": str(Path(__file__).parents[2])}
    for key, value in parameters.items():
        lines.append(f'parameters {{ key: "{key}" value {{ string_value: {json.dumps(value)} }} }}')
    (folder / "din" / "1").mkdir(parents=True, exist_ok=True)
    (folder / "din" / "config.pbtxt").write_text("\n".join(lines))
    shutil.copy(Path(__file__).with_name("triton_model.py"), folder / "din" / "1" / "model.py")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("environment", type=Path)
    parser.add_argument("graph", type=Path)
    parser.add_argument("--port", required=True)
    arguments = parser.parse_args()
    graph, home = arguments.graph.resolve(), arguments.environment.resolve()
    about = subprocess.check_output([home / "bin" / "python", "-c", _ABOUT_PYTHON], text=True)  # It is older than ours.
    version, _, python_library = about.partition(" ")
    packages = home / "lib" / f"python{version}" / "site-packages"
    server, repository = packages / "pytriton" / "tritonserver", graph.with_name("triton_models")
    _write_repository(repository, graph)
    stub = server / "python_backend_stubs" / version / "triton_python_backend_stub"
    if not (server / "backends" / "python" / stub.name).exists():
        shutil.copy(stub, server / "backends" / "python")
    options = {
        "model-repository": repository,
        "backend-directory": server / "backends",
        "http-address": "127.0.0.1",
        "http-port": arguments.port,
        "http-thread-count": 1,
        "allow-grpc": "false",
        "allow-metrics": "false",
    }
    libraries = [python_library, str(packages / "nvidia_pytriton.libs")]
    # The back end takes the packages of the first python3 on the PATH. With numpy 2, its outputs would be empty.
    environment = os.environ | {"PATH": f"{home / 'bin'}:{os.environ['PATH']}", "LD_LIBRARY_PATH": ":".join(libraries)}
    binary = server / "bin" / "tritonserver"
    flags = [f"--{name}={value}" for name, value in options.items()]
    os.execve(binary, [binary, "--disable-auto-complete-config", *flags], environment)


if __name__ == "__main__":
    main()
