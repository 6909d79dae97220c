"""What is compared, and how settings and models are chosen. No choice here reads a test figure."""

import tomllib
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from dinexport.training.config import merged, read_settings
from loadtest.ablation.runs import MADE_VECTORS, Result, Run, Settings, Store

DATA_SETS = KUAIRAND, *_ = ("kuairand-pure", "movietweetings-100k", "ml-latest-small")
SEEDS = 3
JUDGED = ("auc", "frozen_gauc")
_EXAMPLES = Path(__file__).parents[2] / "examples"
_BEST_FEW = 3
_FOR_ALL = {"training": {"patience": 1, "device": "cpu"}}


class Row(NamedTuple):
    title: str
    example: str
    grid: tuple[Settings, ...] = ({},)
    """Changes to the example, each of which is tried on the first seed."""
    by_peer: bool = False

    @property
    def name(self) -> str:
        return "peer" if self.by_peer else self.example


_STRONGER: tuple[Settings, ...] = ({}, {"training": {"regularisation": 0.5}})
PEER = Row("DeepCTR-Torch's DIN", "din", by_peer=True)
PALM = Row("PALM", "palm", _STRONGER)
EVERYWHERE = (
    Row("DIN", "din", ({}, {"history": {"time_aware": True}, "training": {"regularisation": 0.01}})),
    PALM,
    Row("FB-PALM", "fb-palm", ({}, {"hits": None})),
    Row("GLA", "gla"),
)
CROSSING = (
    Row("Wide & Deep", "wide-deep", _STRONGER),
    Row("DeepFM", "deepfm", _STRONGER),
    Row("DCN", "dcn", _STRONGER),
    Row("DCN-V2", "dcn-v2", _STRONGER),
    Row("xDeepFM", "xdeepfm", _STRONGER),
    Row("PNN", "pnn", _STRONGER),
    Row("AutoInt", "autoint", _STRONGER),
    Row("FGCNN", "fgcnn", _STRONGER),
)
MODELS = (
    *EVERYWHERE,
    Row("FTRL", "ftrl", ({}, {"network": {"ftrl": {"alpha": 0.03}}})),
    *CROSSING,
    Row("DIEN", "dien"),
    Row("DSIN", "dsin"),
)
LABELS = (
    PALM,
    Row("PALM for long_view", "palm", tuple(each | {"log": {"label": "long_view"}} for each in _STRONGER)),
    Row("Both labels in one model", "two-labels", _STRONGER),
)

_FIVE_EPOCHS = {"epochs": 5, "patience": 5}
OPTIONS = tuple(
    Row(title, example, (changes,))
    for title, example, changes in (
        ("DIN for five epochs", "din", {"training": _FIVE_EPOCHS}),
        ("DIN without the regulariser", "din", {"training": _FIVE_EPOCHS | {"regularisation": 0}}),
        ("DIN with for_new_users off", "din", {"training": _FIVE_EPOCHS | {"for_new_users": False}}),
        ("DIN with PReLU for Dice", "din", {"network": {"activation": "prelu"}}),
        ("DIN with the category loss", "din", {"network": {"category_loss": "category"}}),
        ("DIN with time-aware attention", "din", {"history": {"time_aware": True}}),
        ("DIN with neighbours", "din", {"neighbours": {}}),
        ("DIN with pretrained vectors", "din", {"item_vectors": MADE_VECTORS}),
        ("DIN with half the negatives", "din", {"training": {"negative_rate": 0.5}}),
        ("PALM without hit features", "palm", {"hits": None}),
    )
)


def _example(data_set: str, name: str) -> Settings:
    """Where a data set has no example of a model, KuaiRand's gives the network, and what it extends the features."""
    if (path := _EXAMPLES / data_set / f"{name}.toml").exists():
        return read_settings(path)
    own = tomllib.loads((_EXAMPLES / KUAIRAND / path.name).read_text("utf-8"))
    own.get("network", {}).pop("crosses", None)  # They name KuaiRand's features.
    kept: Settings = {key: own[key] for key in ("model", "network", "training") if key in own}
    return merged(_example(data_set, Path(own["extends"]).stem), kept)


def grid_runs(row: Row, data_set: str) -> list[Run]:
    example = _example(data_set, row.example)
    if row.by_peer:
        return [Run(data_set, {key: example[key] for key in example if key not in ("network", "training")}, 0, True)]
    grid = [merged(merged(example, _FOR_ALL), changes) for changes in row.grid]
    return [Run(data_set, {key: value for key, value in each.items() if value is not None}) for each in grid]


def merit(result: Result) -> float:
    """The mean of AUC and frozen GAUC on validation."""
    return fmean(each["model"][key] for each in result["validation"].values() for key in JUDGED)


def winner(store: Store, row: Row, data_set: str) -> int | None:
    """Its place in the grid, once all of that has run."""
    merits = [merit(result) for run in grid_runs(row, data_set) if (result := store.get(run))]
    return merits.index(max(merits)) if len(merits) == len(row.grid) else None


def seed_runs(store: Store, row: Row, data_set: str) -> list[Run]:
    """The first is the grid's winning run itself."""
    if (place := winner(store, row, data_set)) is None:
        return []
    return [grid_runs(row, data_set)[place]._replace(seed=seed) for seed in range(SEEDS)]


def results(store: Store, row: Row, data_set: str) -> list[Result]:
    return [result for run in seed_runs(store, row, data_set) if (result := store.get(run))]


def best_few(store: Store) -> list[Row]:
    """The best on KuaiRand's validation rows by their first seed, and the best that crosses, once all have run."""
    if not all(found := [results(store, row, KUAIRAND) for row in MODELS]):
        return []
    merits = {row.title: merit(runs[0]) for row, runs in zip(MODELS, found, strict=True)}
    ranked = sorted(MODELS, key=lambda row: -merits[row.title])
    return [*ranked[:_BEST_FEW], next(row for row in ranked if row in CROSSING)]
