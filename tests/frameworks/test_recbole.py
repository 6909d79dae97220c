"""The real RecBole's DIN, from memory and from its trainer's checkpoint."""

import sys

import numpy as np
import pytest
import torch

from dinexport import export_model
from loadtest.peers.deepctr import randomize
from tests.frameworks.scoring import assert_scores, export

pytest.importorskip("recbole")
pytestmark = pytest.mark.filterwarnings("ignore")

ATTRIBUTES = {"shop": "token", "price": "float", "genres": "token_seq", "sizes": "float_seq", "weight": "float"}


def trainer_of(folder, monkeypatch, attributes, **settings):
    # RecBole uses names that NumPy 2 dropped, reads the command line, and writes logs where it runs.
    for old, new in {"float_": np.float64, "complex_": np.complex128, "unicode_": np.str_}.items():
        monkeypatch.setattr(np, old, new, raising=False)
    monkeypatch.setattr(sys, "argv", sys.argv[:1])
    monkeypatch.chdir(folder)
    from recbole.config import Config
    from recbole.data import create_dataset, data_preparation
    from recbole.model.sequential_recommender.din import DIN
    from recbole.trainer import Trainer

    def write(name, header, rows):
        (folder / "shop" / name).write_text("\n".join("\t".join(map(str, row)) for row in [header, *rows]))

    def some(prefix):
        return " ".join(f"{prefix}{each}" for each in rng.integers(1, 7, rng.integers(1, 4)))

    rng = np.random.default_rng(0)
    (folder / "shop").mkdir()
    clicks = [(f"u{at % 9}", f"i{rng.integers(30)}", at) for at in range(70)]
    write("shop.inter", ["user_id:token", "item_id:token", "timestamp:float"], clicks)
    write("shop.user", ["user_id:token", "city:token"], [(f"u{at}", at % 3) for at in range(9)])
    items = [(f"i{at}", f"s{at % 4}", rng.normal(), some("g"), some("0."), at) for at in range(30)]
    write("shop.item", ["item_id:token", *(f"{name}:{kind}" for name, kind in ATTRIBUTES.items())], items)
    columns = {"inter": ["user_id", "item_id", "timestamp"], "user": ["user_id", "city"]}
    settings |= {
        "load_col": columns | ({"item": ["item_id", *attributes]} if attributes else {}), "data_path": str(folder),
        "embedding_size": 3, "mlp_hidden_size": [8, 5], "MAX_ITEM_LIST_LENGTH": 5, "use_gpu": False,
    }  # fmt: skip
    config = Config("DIN", "shop", config_dict=settings)
    din = DIN(config, data_preparation(config, create_dataset(config))[0].dataset).eval()
    torch.manual_seed(0)
    randomize(din)
    return Trainer(config, din)


@torch.no_grad()
def scored(din, raw):
    tokens, rng, lines = din.embedding_layer.dataset.field2id_token["item_id"], np.random.default_rng(1), []
    for length in range(6):
        history, items = rng.integers(1, len(tokens), length), rng.integers(1, len(tokens), 4)
        inputs = {"item_id_list": [np.pad(history, (0, 5 - length))] * 4, "item_length": [length] * 4}
        inputs |= {"item_id": items, "user_id": [1, 2, 3, 4]}
        scores = din.predict({name: torch.tensor(np.array(each)) for name, each in inputs.items()})
        history, items = ((tokens[each] if raw else each).tolist() for each in (history, items))
        lines.append(({"history": {"item_id_list": history}, "candidates": {"item_id": items}}, scores.numpy()))
    return lines


@pytest.mark.parametrize(
    ("attributes", "settings"),
    [
        ([], {}),
        (list(ATTRIBUTES), {"pooling_mode": "sum", "numerical_features": ["price", "sizes"]}),
        (list(ATTRIBUTES), {"pooling_mode": "max", "numerical_features": ["sizes"]}),
        (
            ["price", "genres"],
            {"numerical_features": ["price"], "discretization": {"price": {"method": "ED", "bucket": 4}}},
        ),
    ],
)
def test_the_live_model_and_its_checkpoint_give_its_scores(tmp_path, monkeypatch, attributes, settings):
    trainer = trainer_of(tmp_path, monkeypatch, attributes, **settings)
    export_model(trainer.model, tmp_path / "live", raw_values=bool(attributes))
    assert_scores(tmp_path / "live", scored(trainer.model, raw=bool(attributes)))
    trainer._save_checkpoint(0, verbose=False)
    raw = "pooling_mode" not in settings
    bundle = export(trainer.saved_model_file, tmp_path / "bundle", *["--raw-values"] * raw)
    assert_scores(bundle, scored(trainer.model, raw))
