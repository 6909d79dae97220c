"""Time and peak memory of `dinserve train` for one epoch of the demo's model, on ever larger synthetic logs.

python -m loadtest.training_scale [ROWS ...]
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from tests.servers import DINSERVE, measured

_DEMO = Path(__file__).parents[1] / "examples" / "demo"


def demo_config(folder: Path, rows: int, more: str = "") -> Path:
    """Writes a log, and a config that trains on it for one epoch."""
    subprocess.run([sys.executable, _DEMO / "make_log.py", folder, str(rows)], check=True)
    (config := folder / "once.toml").write_text(f"extends = '{_DEMO / 'din.toml'}'\ntraining.epochs = 1\n{more}")
    return config


def main() -> None:
    print("| Rows | Time | Peak memory |\n| --- | --- | --- |")
    for rows in sys.argv[1:] or ["1000000", "10000000"]:
        with tempfile.TemporaryDirectory() as folder:
            config = demo_config(Path(folder), int(rows))
            seconds, peak = measured([*DINSERVE, "train", config, "--out", "out"], folder)
            print(f"| {int(rows):,} | {seconds:.0f} s | {peak / 2**30:.1f} GiB |", flush=True)


if __name__ == "__main__":
    main()
