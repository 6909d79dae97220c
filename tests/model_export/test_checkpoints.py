"""Every way of saving a model gives the same model, and a file that can't be trusted gives one line."""

import json
import pickle
import shutil
import sys
import zipfile
from pathlib import Path
from types import SimpleNamespace

import h5py
import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from dinexport.export.checkpoint import export_checkpoint, import_checkpoint
from dinexport.export.importing import model_of
from dinexport.importers.fuxictr_preprocessing import read_preprocessing
from dinexport.readers import read_checkpoint
from dinserve.bundle.features import Features, IdFeature, Table
from dinserve.cli import main
from dinserve.errors import ExportError
from loadtest.peers.deepctr import DIN
from tests.cases import DICE, SYNTHETIC_CASES, case_checkpoints, case_folder
from tests.model_export.test_live import small_din

SELF_DESCRIBING = ("model.h5", "saved_model", "whole_model.pt", "DIN.pth")
FILES = [path for case in SYNTHETIC_CASES for path in case_checkpoints(case)]
WEIGHTS, CONFIG = case_folder(DICE) / "weights.pt", case_folder(DICE) / "model.json"


def imported(checkpoint, config=None):
    return model_of(*import_checkpoint(checkpoint, config))[0]


def assert_same(one, other):
    assert one.features == other.features
    torch.testing.assert_close(one.state_dict(), other.state_dict(), rtol=0, atol=0)


def refusal(checkpoint, config=None):
    with pytest.raises(ExportError) as raised:
        imported(checkpoint, config)
    assert "\n" not in str(raised.value)
    return str(raised.value)


def with_config(tmp_path, case, change):
    folder = shutil.copytree(case_folder(case), tmp_path / "case")
    config = json.loads((folder / "model.json").read_text())
    change(config)
    (folder / "model.json").write_text(json.dumps(config))
    return folder


def name_of(path):
    return "/".join(path.parts[-3:])


@pytest.mark.parametrize("path", [each for each in FILES if each.name in SELF_DESCRIBING], ids=name_of)
def test_a_checkpoint_that_describes_itself_gives_the_model_whose_scores_are_tested(path):
    config = path.with_name("model.json")
    first = imported(path.with_name(json.loads(config.read_text())["checkpoints"][0]), config)
    assert_same(imported(path), first)
    assert_same(imported(path, config), first)


def as_if_from_cuda(tensors, path):
    torch.save(tensors, path.with_name("cpu"))
    with zipfile.ZipFile(path.with_name("cpu")) as source, zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as out:
        for name in source.namelist():
            data = source.read(name)
            assert b"X\3\0\0\0cpu" in data or not name.endswith("data.pkl")
            out.writestr(name, data.replace(b"X\3\0\0\0cpu", b"X\6\0\0\0cuda:1"))


def prefixed(tensors, prefix):
    return {prefix + name: tensor for name, tensor in tensors.items()}


def as_npz(tensors, path):
    with path.open("wb") as file:
        np.savez_compressed(file, **{name: tensor.numpy() for name, tensor in tensors.items()})


WRAPPERS = {
    "data parallel": lambda tensors, path: torch.save(prefixed(tensors, "module."), path),
    "compiled": lambda tensors, path: torch.save(prefixed(tensors, "module._orig_mod."), path, pickle_protocol=5),
    "a part compiled": lambda tensors, path: torch.save(
        {name.replace("attention.", "attention._orig_mod."): each for name, each in tensors.items()}, path
    ),
    "trainer": lambda tensors, path: torch.save(
        {
            "epoch": np.int64(3),
            "folder": Path("runs"),
            "loss": torch.tensor(0.3),
            "state_dict": prefixed(tensors, "model."),
            "optimizer": {"state": {0: {"exp_avg": torch.zeros(3)}}},
        },
        path,
    ),
    "parameters": lambda tensors, path: torch.save({k: torch.nn.Parameter(v, False) for k, v in tensors.items()}, path),
    "strided": lambda tensors, path: torch.save({k: torch.stack([v, v], -1)[..., 1] for k, v in tensors.items()}, path),
    "double": lambda tensors, path: torch.save({name: each.double() for name, each in tensors.items()}, path),
    "old format": lambda tensors, path: torch.save(tensors, path, _use_new_zipfile_serialization=False),
    "cuda": as_if_from_cuda,
    "safetensors": lambda tensors, path: save_file(prefixed(tensors, "_orig_mod."), path),
    "npz": as_npz,
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_the_usual_wrappers_change_nothing(tmp_path, wrapper):
    WRAPPERS[wrapper](torch.load(WEIGHTS), tmp_path / "saved")
    assert_same(imported(tmp_path / "saved", CONFIG), imported(WEIGHTS, CONFIG))


@pytest.mark.parametrize("precision", [torch.float16, torch.bfloat16])
def test_half_precision_keeps_its_values(tmp_path, precision):
    halves = {name: each.to(precision) for name, each in torch.load(WEIGHTS).items()}
    torch.save(halves, tmp_path / "half")
    torch.save({name: each.float() for name, each in halves.items()}, tmp_path / "full")
    assert_same(imported(tmp_path / "half", CONFIG), imported(tmp_path / "full", CONFIG))


def test_of_two_models_in_a_checkpoint_one_must_be_chosen(tmp_path):
    tensors = torch.load(WEIGHTS)
    torch.save({"model": {name: each * 2 for name, each in tensors.items()}, "ema": {"of": tensors}}, tmp_path / "two")
    assert "each of ['model', 'ema/of']" in refusal(tmp_path / "two", CONFIG)
    folder = with_config(tmp_path, DICE, lambda config: config.update(state_key="ema/of"))
    assert_same(imported(tmp_path / "two", folder / "model.json"), imported(WEIGHTS, CONFIG))


def test_keras_layer_numbers_mean_only_their_order(tmp_path):
    folder = shutil.copytree(case_folder("deepctr/softmax_weighted_bn"), tmp_path / "case")
    expected = imported(folder / "weights.h5", folder / "model.json")
    with h5py.File(folder / "weights.h5", "r+") as file:
        file.move("dnn/dnn/dice", "dnn/dnn/dice_9")
        file.move("dnn/dnn/dice_1", "dnn/dnn/dice_10")
        names = file["dnn"].attrs["weight_names"]
        file["dnn"].attrs["weight_names"] = [
            n.replace("dice_1/", "dice_10/").replace("dice/", "dice_9/") for n in names
        ]
        file.move("dnn", "dnn_7")
        file.attrs["layer_names"] = [name + "_7" * (name == "dnn") for name in file.attrs["layer_names"]]
    with h5py.File(folder / "model.h5") as file:
        (folder / "keras.json").write_text(file.attrs["model_config"])
    assert_same(imported(folder / "weights.h5", folder / "keras.json"), expected)


class CreatesAFile:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("form", ["alone", "beside weights", "old format", "plain pickle", "npz", "processor"])
def test_a_checkpoint_runs_no_code(tmp_path, form):
    trap, saved = CreatesAFile(tmp_path / "created"), tmp_path / "saved.npz"
    if form == "beside weights":
        torch.save({"model": torch.load(WEIGHTS), "callback": trap}, saved)
        assert_same(imported(saved, CONFIG), imported(WEIGHTS, CONFIG))
    elif form == "processor":
        folder = shutil.copytree(case_folder("fuxictr/paired_dice"), tmp_path / "case")
        names = ["user_id", "item_id", "cate_id", "hist_item_id", "hist_cate_id"]
        (folder / "feature_vocab.json").write_text(json.dumps({name: {"a": 1} for name in names}))
        (folder / "feature_processor.pkl").write_bytes(pickle.dumps(trap))
        with pytest.raises(ExportError, match="isn't laid out"):
            export_checkpoint(folder / "DIN.model", folder / "model.json", tmp_path / "out", raw_values=True)
    else:
        {
            "alone": lambda: torch.save(trap, saved),
            "old format": lambda: torch.save(trap, saved, _use_new_zipfile_serialization=False),
            "plain pickle": lambda: saved.write_bytes(pickle.dumps(trap)),
            "npz": lambda: np.savez(saved, weights=np.array([trap])),
        }[form]()
        assert refusal(saved, CONFIG)
    assert not trap.path.exists()
    pickle.loads(pickle.dumps(trap))
    assert trap.path.exists()


def test_the_old_format_gives_a_whole_model_and_is_refused_if_cut_short(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2))
    torch.save(model, saved := tmp_path / "saved", _use_new_zipfile_serialization=False)
    torch.testing.assert_close(read_checkpoint(saved).state_dict(), dict(model.state_dict()), rtol=0, atol=0)
    saved.write_bytes(saved.read_bytes()[:-1])
    assert "cut short" in refusal(saved, CONFIG)


def test_no_framework_is_imported():
    before = set(sys.modules)
    for path in FILES:
        imported(path, path.with_name("model.json"))
    added = {name.partition(".")[0] for name in set(sys.modules) - before}
    assert not added & {"tensorflow", "keras", "deepctr", "deepctr_torch", "torch_rechub", "fuxictr", "recbole"}


@pytest.mark.parametrize(
    "path", [each for each in FILES if "dice" in str(each) or each.name in SELF_DESCRIBING], ids=name_of
)
def test_a_truncated_checkpoint_is_refused(tmp_path, path):
    copy = shutil.copytree(path.parent, tmp_path / "case") / path.name
    for file in [*copy.glob("variables/*"), *copy.glob("keras_*")] or [copy]:
        whole = file.read_bytes()
        for size in (0, 10, len(whole) // 2, len(whole) - 30):
            file.write_bytes(whole[:size])
            assert refusal(copy, copy.with_name("model.json"))
        file.write_bytes(whole)


@pytest.mark.parametrize(
    ("case", "file"), [(DICE, "weights.pt"), ("deepctr/relu_savedmodel", "saved_model/variables/variables.data-*")]
)
def test_a_changed_byte_is_noticed_where_the_format_has_checksums(tmp_path, case, file):
    folder = shutil.copytree(case_folder(case), tmp_path / "case")
    (path,), checkpoint = folder.glob(file), folder / file.partition("/")[0]
    weights = next(iter(imported(checkpoint, folder / "model.json").tables.values())).detach().numpy().tobytes()
    path.write_bytes(path.read_bytes().replace(weights, bytes([weights[0] ^ 1]) + weights[1:]))
    assert "checksum" in refusal(checkpoint, folder / "model.json")


def test_each_checkpoint_with_any_other_cases_config_is_refused():
    for path in FILES:
        for case in SYNTHETIC_CASES:
            if case_folder(case) != path.parent:
                assert refusal(path, case_folder(case) / "model.json")


def test_a_refusal_leaves_the_bundle_and_the_onnx_file_that_were_there(tmp_path, case_bundle):
    out = shutil.copytree(case_bundle(DICE), tmp_path / "out")
    (tmp_path / "model.onnx").write_text("earlier")
    (tmp_path / "cut.h5").write_bytes((case_folder("deepctr/default_dice") / "model.h5").read_bytes()[:9000])
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    for checkpoint, message in [("cut.h5", "is damaged"), ("absent.pt", "No such file"), (WEIGHTS, "needs --config")]:
        with pytest.raises(SystemExit, match=message):
            main(["export", str(tmp_path / checkpoint), "--out", str(out), "--onnx", str(tmp_path / "model.onnx")])
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == before


class Edited(DIN):
    pass


class Squared(torch.nn.Module):
    pass


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda din: setattr(din, "__class__", Edited), "test_checkpoints.Edited, and not the DIN of"),
        (lambda din: din.dnn.activation_layers.__setitem__(0, Squared()), "activation_layers.0 is a custom layer"),
        (lambda din: din.dnn.activation_layers.__setitem__(0, torch.nn.LeakyReLU(0.2)), "negative_slope=0.2"),
        (lambda din: setattr(din.attention.local_att.dnn.activation_layers[0].bn, "eps", 1e-3), "eps=0.001"),
        (lambda din: din.dnn.register_forward_hook(print), "dnn has a hook"),
        (lambda din: setattr(din.out, "task", "regression"), "task is 'regression'"),
    ],
)
def test_a_whole_model_that_was_altered_is_refused_by_name(tmp_path, change, message):
    change(din := small_din())
    torch.save(torch.nn.DataParallel(din), tmp_path / "whole.pt")
    assert message in refusal(tmp_path / "whole.pt")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"NoMask"', '"Lambda"', "transform_fn"),
        ('"NoMask"', '"Transformer"', "no Transformer layer"),
        ('"att_activation": "dice"', '"att_activation": "mine"', "unknown activation 'mine'"),
        ('"output_activation": null', '"output_activation": "tanh"', "output_activation='tanh'"),
        ('"task": "binary"', '"task": "regression"', "task is 'regression'"),
    ],
)
def test_another_keras_model_is_refused_by_name(tmp_path, old, new, message):
    path = shutil.copy(case_folder("deepctr/default_dice") / "model.h5", tmp_path)
    with h5py.File(path, "r+") as file:
        file.attrs["model_config"] = file.attrs["model_config"].replace(old, new)
    assert message in refusal(Path(path))


@pytest.mark.parametrize(
    ("case", "change", "message"),
    [
        (DICE, lambda c: c["args"].update(att_weight_normalization=True), "softmax is False by the checkpoint"),
        (DICE, lambda c: c.update(framework="pytorch"), "expected one of deepctr, "),
        (
            "deepctr/default_dice",
            lambda c: c["args"]["dnn_feature_columns"][4].update(transform_fn="f"),
            "transform_fn",
        ),
        ("deepctr/default_dice", lambda c: c["args"].update(dnn_activation="tanh"), "'Tanh' by the config"),
        ("recbole/item_features_mean", lambda c: c["args"].update(pooling_mode="sum"), "pooling_mode is 'mean'"),
        ("torch-rechub/tutorial_dice", lambda c: c.pop("maxlen"), "padded length of hist_item_id"),
        (
            "torch-rechub/tutorial_dice",
            lambda c: c["args"]["history_features"][0].update(padding_idx=7),
            "padding_idx=7",
        ),
        ("fuxictr/paired_dice", lambda c: c["args"].update(task="regression"), "args.task"),
        ("fuxictr/paired_dice", lambda c: c.update(feature_map="other.json"), "can't find the feature map"),
        (
            "fuxictr/softmax_two_units_bn",
            lambda c: c["args"].update(feature_specs=[{"name": "tags", "feature_encoder": "exit()"}]),
            "feature_encoder 'exit()'",
        ),
    ],
)
def test_a_config_that_cannot_be_followed_is_refused_by_name(tmp_path, case, change, message):
    folder = with_config(tmp_path, case, change)
    assert message in refusal(folder / case_checkpoints(case)[-1].name, folder / "model.json")


def test_a_keras_vocabulary_must_be_there_and_fit(tmp_path):
    folder = shutil.copytree(case_folder("deepctr/hashed_groups_max"), tmp_path / "case")
    path, expected = folder / "cate_vocab.csv", model_of(*import_checkpoint(folder / "model.h5", None))[1]
    text = path.read_text()
    path.write_text(text.replace("\n", "\r\n") + "\r\n", "utf-8-sig")
    assert model_of(*import_checkpoint(folder / "model.h5", None))[1] == expected
    for more, message in [
        ("25,new", "rows 0 to 24"),
        ("3,c1", "another row"),
        ("3,0", "padding"),
        ("c;3", "row,token"),
    ]:
        path.write_text(text + more)
        assert message in refusal(folder / "model.h5")
    path.unlink()
    assert "put cate_vocab.csv in" in refusal(folder / "model.h5")


def test_a_saved_models_table_is_found_by_its_layer(tmp_path):
    """Without eager execution, the variables of a process's second model have other names than their layers."""
    original = case_folder("deepctr/relu_savedmodel") / "saved_model"
    metadata = shutil.copytree(original, tmp_path / "saved") / "keras_metadata.pb"
    metadata.write_bytes(metadata.read_bytes().replace(b"sparse_emb_", b"sparse_EMB_"))
    for name, table in imported(original).tables.items():
        assert torch.equal(imported(tmp_path / "saved").tables[name.replace("sparse_emb_", "sparse_EMB_")], table)


def fuxictr_vocabularies(folder):
    return model_of(*import_checkpoint(folder / "DIN.model", folder / "model.json", raw_values=True))[1]


def test_fuxictrs_tokens_keep_their_types_and_its_preprocessing_is_refused(tmp_path):
    folder = shutil.copytree(case_folder("fuxictr/paired_dice"), tmp_path / "case")
    specs = json.loads((folder / "feature_map.json").read_text())["features"]
    columns = [{"name": name, "type": spec["type"], "dtype": "int"} for each in specs for name, spec in each.items()]
    tokenizer = SimpleNamespace(vocab={7: 1, "__PAD__": 0, "7": 2, "__OOV__": 3}, _splitter="^", padding="pre")
    tokenizers = {f"{column['name']}::tokenizer": tokenizer for column in columns}
    processor, path = SimpleNamespace(feature_cols=columns, processor_dict=tokenizers), folder / "feature_processor.pkl"
    with pytest.raises(ExportError, match=r"can't find .*feature_processor\.pkl"):
        fuxictr_vocabularies(folder)
    path.write_bytes(pickle.dumps(processor))
    assert list(fuxictr_vocabularies(folder).values()) == [{"7": 1}, {"7": 2}]
    columns[0]["preprocess"] = "to_bucket"
    path.write_bytes(pickle.dumps(processor))
    with pytest.raises(ExportError, match="has the preprocess 'to_bucket'"):
        fuxictr_vocabularies(folder)


def test_fuxictrs_json_vocabulary_serves_alone_unless_it_repeats_an_id(tmp_path):
    features = Features(tables={"item": Table(rows=4, width=2)}, inputs=(IdFeature(name="item", table="item"),))
    (tmp_path / "feature_vocab.json").write_text('{"item": {"__PAD__": 0, "7.0": 1, "7.5": 2, "__OOV__": 3}}')
    assert read_preprocessing(tmp_path, features) == {
        "item": {"vocabulary": {"7.0": 1, "7": 1, "7.5": 2}, "unknown_row": 3}
    }
    (tmp_path / "feature_vocab.json").write_text('{"item": {"7": 1, "7": 2}}')
    with pytest.raises(ExportError, match="both as a number and as text"):
        read_preprocessing(tmp_path, features)
