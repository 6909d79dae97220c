import subprocess
import sys

import pytest
from filelock import FileLock

from tests.cases import ROOT

collect_ignore_glob = [] if sys.platform == "linux" else ["*.py"]  # Triton is made for Linux only.


@pytest.fixture(scope="session")
def prepared(shared_folder):
    """A folder with the few cases that these tests need."""
    names, folder = ["benchmark", "deepctr-torch-softmax_sigmoid_bn"], shared_folder / "gpu-cases"
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            command = [sys.executable, "-m", "loadtest.prepare_gpu_cases", "--out", folder, *names]
            subprocess.run(command, cwd=ROOT, check=True)
    return folder
