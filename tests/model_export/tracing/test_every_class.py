"""Every ranker of DeepCTR-Torch and torch-rechub, with weights and options drawn from a seed.

Tracing takes seconds for each, so only a few run unless DINSERVE_SEEDS says with how many seeds to run them all.
"""

import inspect
import os
import random
import sys

import pytest
import torch
from torch_rechub.basic.features import DenseFeature, SequenceFeature, SparseFeature
from torch_rechub.models import multi_task, ranking

from dinexport import export_model
from loadtest.peers.deepctr import DenseFeat, SparseFeat, VarLenSparseFeat
from tests.model_export.tracing.traffic import Ids, Numbers, Traffic, assert_serves

deepctr = sys.modules["deepctr_torch.models"]
CLASSES = {f"deepctr.{name}": each for name, each in vars(deepctr).items() if inspect.isclass(each)} | {
    f"rechub.{name}": getattr(module, name) for module in (ranking, multi_task) for name in module.__all__
}
ALWAYS = ["deepctr.DeepFM", "deepctr.MMOE", "rechub.DIEN"]
SEEDS = int(os.environ.get("DINSERVE_SEEDS", "0"))
WIDTH, LONGEST = 4, 5
USER, ITEM = {"user": Ids(40), "city": Ids(9)}, {"item": Ids(70), "cat": Ids(12)}


@torch.no_grad()
def randomize(model):
    """So that scores vary, and don't saturate."""
    for name, tensor in model.state_dict().items():
        if name.endswith("running_var"):
            tensor.uniform_(0.5, 1.5)
        elif tensor.dim() == 1 and name.endswith("weight"):
            tensor.uniform_(0.6, 1.2)
        elif tensor.dim() == 2 and name.endswith("weight") and "embed" not in name and tensor.shape[1] > 1:
            tensor.normal_(0, tensor.shape[1] ** -0.5)
        elif tensor.is_floating_point():
            tensor.normal_(0, 0.03 if "ltl" in name else 0.3)
    return model.eval()


def made(kind, choices):
    return kind(**{name: choices[name] for name in inspect.signature(kind).parameters if name in choices})


def deepctr_case(name, draw):
    def flag():
        return draw.random() < 0.5

    def units():
        return [draw.randint(8, 24) for _ in range(draw.randint(1, 2))]

    has_history, has_lists = name in ("DIN", "DIEN"), name not in ("ONN", "DIEN")
    columns = [SparseFeat(name, each.count, WIDTH) for name, each in (USER | ITEM).items()]
    user, item, history = dict(USER), dict(ITEM), {}
    if has_history:
        history = {f"hist_{name}": each._replace(max_length=LONGEST) for name, each in ITEM.items()}
        for each, ids in history.items():
            ids = SparseFeat(each, ids.count, WIDTH, embedding_name=each.removeprefix("hist_"))
            columns.append(VarLenSparseFeat(ids, LONGEST, length_name="hist_item_len"))
    if has_lists:
        combiner = draw.choice(["sum", "mean", "max"])
        shared = None if name in ("AFN", "AutoInt", "FiBiNET", "xDeepFM") else "item"  # These count fields by tables.
        columns += [
            VarLenSparseFeat(SparseFeat("tags", 15, WIDTH), 3, combiner),
            VarLenSparseFeat(SparseFeat("liked", 70, WIDTH, embedding_name=shared), 4, "mean", "liked_len"),
        ]
        item["tags"], user["liked"] = Ids(15, 3, fewest=combiner == "max"), Ids(70, 4)
    numbers = [DenseFeat("price"), DenseFeat("taste", 3)]
    item["price"], user["taste"] = Numbers(), Numbers(3)
    second_task = draw.choice(["binary", "regression"]) if name != "ESMM" else "binary"
    choices = {
        "linear_feature_columns": columns + numbers,
        "dnn_feature_columns": columns + numbers * (name not in ("AFM", "CCPM")),
        "region_feature_columns": columns + numbers,
        "history_feature_list": list(ITEM),
        "dnn_activation": draw.choice(["relu", "prelu", torch.nn.Tanh]),
        "dnn_dropout": 0.2,
        "att_head_num": draw.choice([1, 2]),
        "cin_layer_size": [6, 4],
        "cin_activation": draw.choice(["relu", "linear"]),
        "conv_kernel_width": [3, 2],
        "cross_parameterization": draw.choice(["vector", "matrix"]),
        "bilinear_type": draw.choice(["all", "each", "interaction"]),
        "kernel_type": draw.choice(["mat", "vec", "num"]),
        "gru_type": draw.choice(["GRU", "AIGRU", "AGRU", "AUGRU"]),
        "task_types": ["binary", second_task],
        "task_names": ["ctr", "ctcvr" if name == "ESMM" else "stay"],
        "ltl_hidden_size": 6,
        "low_rank": 3,
        "seed": draw.randrange(1000),
    }
    flags = ["dnn_use_bn", "use_bn", "use_fm", "use_attention", "att_res", "cin_split_half", "use_outter"]
    choices |= {each: flag() for each in (*flags, "att_weight_normalization")}
    choices |= {each: draw.randint(2, 3) for each in ("cross_num", "att_layer_num", "num_experts", "region_num")}
    choices |= {each: units() for each in inspect.signature(CLASSES[f"deepctr.{name}"]).parameters if "_units" in each}
    model = randomize(made(CLASSES[f"deepctr.{name}"], choices))

    def score(rows):
        matrix = torch.cat([rows[each].reshape(len(rows["item"]), -1).float() for each in model.feature_index], 1)
        return model(torch.cat([matrix, torch.ones_like(matrix[:1])]))[:-1]  # DIEN raises if every history is empty.

    return model, Traffic(user, item, history), score, {}


def rechub_case(name, draw):
    def sparse(kinds, width=WIDTH, rows=1):
        return [SparseFeature(name, each.count * rows, width) for name, each in kinds.items()]

    def mlp():
        return {"dims": [draw.randint(8, 24) for _ in range(draw.randint(1, 2))], "dropout": 0.2}

    def activated():
        return mlp() | {"activation": draw.choice(["relu", "prelu", "dice", "leakyrelu"])}

    def sequences(prefix):
        padding = draw.choice([0, None]) if name == "DIN" else 0
        return [SequenceFeature(prefix + each, ITEM[each].count, WIDTH, "concat", each, padding) for each in ITEM]

    has_history = name in ("BST", "DIN", "DIEN")
    users, items, user, item = sparse(USER), sparse(ITEM), dict(USER), dict(ITEM)
    history = {f"hist_{name}": each._replace(max_length=LONGEST) for name, each in ITEM.items() if has_history}
    numbers = []
    if name not in ("DeepFFM", "FatDeepFFM", "FiBiNet"):
        users.append(SequenceFeature("liked", 30, WIDTH, draw.choice(["sum", "mean"]), padding_idx=0))
        user["liked"] = Ids(30, LONGEST)
    if name not in ("DeepFFM", "FatDeepFFM", "FiBiNet", "AFM", "ESMM", "DIN"):
        numbers, item["price"] = [DenseFeature("price")], Numbers()
    choices = {
        "features": users + numbers + items * (not has_history),
        "history_features": sequences("hist_"),
        "neg_history_features": sequences("neg_"),
        "linear_features": sparse(USER | ITEM, 1),
        "cross_features": sparse(USER | ITEM, rows=4),
        "attention_mlp_params": {"dims": [9], "use_softmax": draw.random() < 0.5},
        "mlp_params": mlp() if has_history else activated(),
        "task_types": ["classification", draw.choice(["classification", "regression"])],
        "tower_params_list": [activated(), activated()],
        "model_structure": draw.choice(["crossnet_only", "stacked", "parallel"]),
        "bridge_type": draw.choice(["hadamard_product", "pointwise_addition", "concatenation", "attention_pooling"]),
        "bilinear_type": draw.choice(["field_all", "field_each", "field_interaction"]),
        "use_low_rank_mixture": draw.random() < 0.5,
        "use_regulation_module": draw.random() < 0.5,
        "embed_dim": WIDTH,
        "low_rank": 3,
    }
    choices |= dict.fromkeys(["fm_features", "sparse_features", "deep_features"], users + items)
    choices |= {"dense_features": numbers, "wide_features": numbers + items, "user_features": users}
    choices |= {"deep_features": users + items + numbers, "target_features": items, "item_features": items}
    choices |= dict.fromkeys(["nhead", "n_task", "reduction_ratio"], 2)
    choices |= {each: activated() for each in ("bottom_params", "expert_params", "cvr_params", "ctr_params")}
    counts = ["n_cross_layers", "num_layers", "n_level", "n_expert_specific", "n_expert_shared"]
    choices |= {each: draw.randint(1, 2) for each in counts} | {"n_expert": draw.randint(2, 3)}
    model = randomize(made(CLASSES[f"rechub.{name}"], choices))

    def score(rows):
        result = model(rows | {f"neg_{each}": rows.get(f"hist_{each}") for each in ITEM})
        return result[0] if name == "DIEN" else result

    # Only a check could confirm the padded length of a history.
    return (
        model,
        Traffic(user, item, history),
        score,
        {"maxlen": LONGEST, "padding": "right", "unverified": has_history},
    )


@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
@pytest.mark.parametrize("seed", range(SEEDS or 1))
@pytest.mark.parametrize("name", CLASSES if SEEDS else ALWAYS)
def test_it_serves_its_own_scores(tmp_path, name, seed):
    framework, kind = name.split(".")
    torch.manual_seed(seed)
    case = deepctr_case if framework == "deepctr" else rechub_case
    model, traffic, score, options = case(kind, random.Random(f"{name} {seed}"))
    export_model(model, tmp_path, user=list(traffic.user), **options)
    features = assert_serves(tmp_path, traffic, score).features
    assert features.output_names == tuple(getattr(model, "task_names", features.output_names))
    assert features.graph or kind == "DIN"
    assert {each.name for each in features.history_features} == traffic.history.keys()
