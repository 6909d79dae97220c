"""The feature description: what a model takes, as the exporter writes it and the server obeys it."""

from dinserve.bundle.features.description import Catalogue, Features, Output, in_a_row
from dinserve.bundle.features.histories import Attention, History, Sessions, Times
from dinserve.bundle.features.inputs import (
    Buckets,
    DenseFeature,
    Feature,
    Frozen,
    Hashed,
    Hit,
    IdFeature,
    MapFeature,
    MultiIdFeature,
    RowNumbers,
    Scaling,
    Table,
    Vocabulary,
    WeightsFeature,
)
from dinserve.bundle.features.own_graph import FusedUnit, OwnGraph
from dinserve.bundle.features.recall import Recall
from dinserve.bundle.features.seen import Seen, SeenMap

__all__ = [
    "Attention",
    "Buckets",
    "Catalogue",
    "DenseFeature",
    "Feature",
    "Features",
    "Frozen",
    "FusedUnit",
    "Hashed",
    "History",
    "Hit",
    "IdFeature",
    "MapFeature",
    "MultiIdFeature",
    "Output",
    "OwnGraph",
    "Recall",
    "RowNumbers",
    "Scaling",
    "Seen",
    "SeenMap",
    "Sessions",
    "Table",
    "Times",
    "Vocabulary",
    "WeightsFeature",
    "in_a_row",
]
