"""What import-linter's contracts can't say of the layout."""

import re
import subprocess
import sys
from collections import Counter

from tests.cases import ROOT

MODULES = [each for top in ("service", "model_export", "loadtest") for each in (ROOT / top).rglob("*.py")]


def test_no_folder_has_more_than_fifteen_modules():
    assert Counter(each.parent for each in MODULES).most_common(1)[0][1] <= 15


def test_the_internals_of_uvicorn_and_of_numba_are_used_in_one_module_each():
    for library, module in [(r"uvicorn\.\w+", "uvicorn_parts.py"), (r"(numba\.\w+|llvmlite)", "simd.py")]:
        using = [each.name for each in MODULES if re.search(rf"^ *(from|import) {library}", each.read_text(), re.M)]
        assert using == [module]


def test_help_loads_no_engine():
    ended = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "dinserve", "--help"], capture_output=True, text=True
    )
    assert "usage: dinserve" in ended.stdout
    assert "dinserve.settings" in ended.stderr
    assert not re.search(r"onnxruntime|numba|torch|dinserve\.engines", ended.stderr)
