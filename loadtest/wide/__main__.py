"""What each feature costs through each interface, at sizes drawn from a seed.

    python -m loadtest.wide [--seed N] [--parts shapes features commands]

Needs Linux, two idle cores, 12 GiB of memory and redis-server.
"""

import argparse
import os
import secrets
import tempfile
from pathlib import Path

import numpy as np

from loadtest.wide import commands, features, shapes
from tests.servers import CORES

_PARTS = {"shapes": shapes.measure, "features": features.measure, "commands": commands.measure}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=secrets.randbelow(10**6), help="by default, a new one")
    parser.add_argument("--parts", nargs="+", choices=list(_PARTS), default=list(_PARTS))
    arguments = parser.parse_args()
    print(f"Seed {arguments.seed}")
    os.sched_setaffinity(0, CORES[1:2])
    for name in arguments.parts:
        with tempfile.TemporaryDirectory() as folder:
            _PARTS[name](Path(folder), np.random.default_rng(arguments.seed))


if __name__ == "__main__":
    main()
