"""One small run, with all that makes a log hard to score: ties, repeats, dated items, weights and two labels."""

import numpy as np
import pytest
from filelock import FileLock

from dinserve.cli import main
from tests.model_export.offline.shop import ITEMS, SETTINGS, USERS
from tests.model_export.training.logs import DAY, FIRST_DAY, as_toml, clicks, write


def train_shop(folder):
    folder.mkdir(exist_ok=True)
    random, rows = np.random.default_rng(0), 1500
    log = {"time": FIRST_DAY + 3 * 3600 * random.integers(48, size=rows), "user": random.integers(USERS, size=rows)}
    log |= {"item": random.integers(ITEMS, size=rows), "tab": random.choice(["a", "b", "007"], rows)}
    log |= {"click": clicks(random, log["item"] % 3 - 1.5), "stay": random.integers(40, size=rows) / 2}
    log["bought"] = [None if each % 7 == 0 else int(click and each % 2) for each, click in enumerate(log["click"])]
    log |= {"weight": np.where(log["click"], 1, 3), "note": [f"=n{each}" for each in range(rows)]}
    twice, items = np.r_[np.arange(rows), np.arange(40)], np.r_[np.arange(ITEMS), np.arange(8)]
    since = FIRST_DAY + DAY * np.r_[[-9] * (ITEMS - 2), 5.5, 5.5, [5.25] * 8].astype(float)
    write(
        folder,
        log={
            name: [values[at] for at in twice] if name in ("bought", "note") else values[twice]
            for name, values in log.items()
        },
        items={
            "item": items,
            "since": since.astype(int),
            "kind": np.arange(len(items)) % 5,
            "tags": [f"x|{each % 3}" for each in items],
        },
        users={"user": np.arange(USERS), "age": 20 + np.arange(USERS)},
        earlier={"user": [0, 1], "time": [FIRST_DAY - DAY] * 2, "item": ["9 3 12 3 1 20 7 5", "2"]},
    )
    (folder / "shop.toml").write_text(as_toml(SETTINGS))
    main(["train", str(folder / "shop.toml"), "--out", str(folder / "run")])


@pytest.fixture(scope="session")
def shop(shared_folder):
    folder = shared_folder / "offline-shop"
    with FileLock(f"{folder}.lock"):  # The workers of one run share it.
        if not (folder / "run/state.pt").exists():
            train_shop(folder)
    return folder


@pytest.fixture
def run(capsys):
    """Runs the command, and gives all that it printed."""

    def command(*arguments):
        capsys.readouterr()
        main(list(map(str, arguments)))
        return "".join(capsys.readouterr())

    return command
