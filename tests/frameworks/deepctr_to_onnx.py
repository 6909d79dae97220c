"""Trains DeepCTR's models for a moment, and writes each as ONNX with raw rows that TensorFlow scored.

It runs in an environment of its own, with none of dinserve: python deepctr_to_onnx.py FOLDER
"""

import json
import sys
from pathlib import Path
from types import ModuleType

import numpy as np
import pandas as pd

# Importing the package asks PyPI for a newer version on a thread. This module is where that call lives.
sys.modules["deepctr.utils"] = ModuleType("deepctr.utils")
sys.modules["deepctr.utils"].check_version = lambda version: None

import tensorflow as tf  # noqa: E402
import tf2onnx  # noqa: E402
from deepctr import models  # noqa: E402
from deepctr.feature_column import DenseFeat, SparseFeat, VarLenSparseFeat  # noqa: E402

ROWS, WIDTH, LONGEST, MOST_TAGS = 2000, 8, 20, 4
ITEMS = [f"sku{number}" for number in range(150)]
FOLDER, random = Path(sys.argv[1]), np.random.default_rng(0)

raw = pd.DataFrame({"user_id": random.integers(100, size=ROWS), "item_id": random.choice(ITEMS, ROWS)})
raw["price"], raw["taste"] = random.uniform(1, 200, ROWS).round(2), random.random((ROWS, 3)).round(3).tolist()
raw["tags"] = [random.integers(1, 30, random.integers(MOST_TAGS + 1)).tolist() for _ in range(ROWS)]
raw["hist_item_id"] = [random.choice(ITEMS, random.integers(LONGEST + 1)).tolist() for _ in range(ROWS)]
row_of = {item: row for row, item in enumerate(ITEMS, 1)}
histories, pad = [[row_of[item] for item in each] for each in raw["hist_item_id"]], tf.keras.utils.pad_sequences
inputs = {
    "user_id": raw["user_id"].to_numpy(),
    "item_id": raw["item_id"].map(row_of).to_numpy(),
    "price": (np.log1p(raw["price"].to_numpy()) - 4) / 2,
    "taste": np.array(raw["taste"].tolist()),
    "tags": pad(raw["tags"], MOST_TAGS, padding="post"),
    "hist_item_id": pad(histories, LONGEST, padding="post"),
    "hist_len": np.array(list(map(len, histories))),
}
clicks = random.random(ROWS) < 0.15 + 0.5 * (inputs["item_id"] % 2) + 0.2 * (inputs["user_id"] % 2)
encoders = {"item_id": row_of, "price": {"log": "log1p", "subtract": 4, "divide": 2}}
(FOLDER / "encoders.json").write_text(json.dumps(encoders))

columns = [
    SparseFeat("user_id", 100, WIDTH),
    SparseFeat("item_id", len(ITEMS) + 1, WIDTH),
    DenseFeat("price"),
    DenseFeat("taste", 3),
    VarLenSparseFeat(SparseFeat("tags", 30, WIDTH), MOST_TAGS, "mean"),
    VarLenSparseFeat(
        SparseFeat("hist_item_id", len(ITEMS) + 1, WIDTH, embedding_name="item_id"), LONGEST, "sum", "hist_len"
    ),
]
convolutions = {"conv_kernel_width": (3, 2), "conv_filters": (2, 1), "new_maps": (2, 2), "pooling_width": (2, 2)}
for name, model in {
    "WDL": models.WDL(columns, columns),
    "DeepFM": models.DeepFM(columns, columns),
    "FGCNN": models.FGCNN(columns, columns, **convolutions),
    "MMOE": models.MMOE(columns, task_types=("binary", "regression"), task_names=("ctr", "seconds")),
    "DIN": models.DIN(columns, ["item_id"], att_weight_normalization=True),
}.items():
    several = name == "MMOE"
    model.compile(tf.keras.optimizers.Adam(0.01), ["binary_crossentropy", "mse"] if several else "binary_crossentropy")
    model.fit(inputs, [clicks, 5.0 * clicks] if several else clicks, batch_size=100, epochs=2, verbose=0)
    tf2onnx.convert.from_keras(model, output_path=str(FOLDER / f"{name}.onnx"))
    scores = np.reshape(model.predict(inputs, batch_size=ROWS, verbose=0), (-1, ROWS))
    scored = raw.assign(**dict(zip(["score_ctr", "score_seconds"] if several else ["score"], scores, strict=True)))
    for part, rows in {"check": scored[:300], "others": scored[300:]}.items():
        rows.to_json(FOLDER / f"{name}-{part}.jsonl", orient="records", lines=True)
