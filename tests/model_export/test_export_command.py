import json
import shutil

import pytest
import torch

from dinserve.cli import main
from tests.cases import DICE, case_folder, case_lines


class Case:
    """A copy of a reference case, to spoil."""

    def __init__(self, folder, name):
        self.folder = shutil.copytree(case_folder(name), folder / "case")
        self.out, self.checkpoint = folder / "out" / "bundle", self.folder / "weights.pt"
        self.config = json.loads((self.folder / "model.json").read_text())
        self.args = self.config["args"]

    def export(self, check=False, *more):
        (self.folder / "model.json").write_text(json.dumps(self.config), "utf-8-sig")
        options = ["--config", self.folder / "model.json", "--out", self.out, *more]
        main(
            list(
                map(str, ["export", self.checkpoint, *options, *(["--check", self.folder / "requests.jsonl"] * check)])
            )
        )

    def refusal(self, check=False):
        with pytest.raises(SystemExit) as stopped:
            self.export(check)
        assert not list(self.out.parent.glob("*"))
        assert "\n" not in str(stopped.value)
        return str(stopped.value)

    def change_tensors(self, change):
        tensors = torch.load(self.checkpoint)
        change(tensors)
        torch.save(tensors, self.checkpoint)


@pytest.fixture
def case(tmp_path):
    return Case(tmp_path, DICE)


def test_without_a_check_a_state_dict_is_exported_only_as_unverified(case, capsys, serve):
    case.config = {"framework": "deepctr-torch", "args": case.args}
    settings = [
        "the config's column order and activations",
        "softmax (off) over hist_item_id",
        "the maxlen (10) of hist_item_id",
    ]
    assert all(each in case.refusal() for each in (*settings, "check=", "--check", "--unverified"))

    case.export(False, "--unverified")
    main(["inspect", str(case.out)])
    assert capsys.readouterr().out.count("; ".join(settings)) == 2
    server = serve(case.out)
    described = server.client.get("/model").json()
    assert (described["verified_against"], described["unverified"]) == (None, settings)
    assert "; ".join(settings) in server.log


def test_a_check_verifies_in_spite_of_the_empty_max_pooled_list_and_of_windows(tmp_path, capsys):
    case = Case(tmp_path, "deepctr-torch/prelu_groups_max")
    requests = case.folder / "requests.jsonl"
    requests.write_text(requests.read_text().replace("\n", "\r\n\r\n"), "utf-8-sig")
    case.export(check=True)
    main(["inspect", str(case.out)])
    printed = capsys.readouterr().out
    assert printed.count("verified against the scores in requests.jsonl") == 2
    assert "unverified" not in printed


def test_candidates_that_are_not_compared_verify_nothing(tmp_path):
    case, line = Case(tmp_path, "deepctr-torch/prelu_groups_max"), case_lines("deepctr-torch/prelu_groups_max")[-1]
    (case.folder / "requests.jsonl").write_text(json.dumps(line | {"scores": [0.5] * 3}))
    assert "can't show a wrong export" in case.refusal(check=True)


@pytest.mark.parametrize("mistake", ["softmax", "column order"])
def test_a_check_catches_what_a_state_dict_cannot_reveal(case, mistake):
    if mistake == "softmax":
        case.args["att_weight_normalization"] = True
    else:
        case.args["dnn_feature_columns"].insert(0, case.args["dnn_feature_columns"].pop(1))
    assert "requests.jsonl line 1, candidate 0: the bundle scores" in case.refusal(check=True)


@pytest.mark.parametrize(
    ("arguments", "message"), [([False], r"softmax \(on\)"), ([True, "--unverified"], "the bundle scores")]
)
def test_a_wrong_softmax_leaves_the_bundle_that_was_there(case, case_bundle, arguments, message):
    shutil.copytree(case_bundle(DICE), case.out)
    before = {path.name: path.read_bytes() for path in case.out.iterdir()}
    case.args["att_weight_normalization"] = True
    with pytest.raises(SystemExit, match=message):
        case.export(*arguments)
    assert {path.name: path.read_bytes() for path in case.out.iterdir()} == before


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ([], "can't show a wrong export"),
        (case_lines(DICE)[:4], "can't show a wrong export"),
        ([{"request": {}}], "line 1: expected"),
        ([case_lines(DICE)[8] | {"scores": [0.5]}], "1 scores for 4 candidates"),
        ([case_lines(DICE)[8] | {"scores": [None] * 4}], "the bundle scores"),
    ],
)
def test_a_check_file_that_proves_nothing_is_refused(case, lines, message):
    (case.folder / "requests.jsonl").write_text("\n".join(map(json.dumps, lines)))
    assert message in case.refusal(check=True)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"dnn_hidden_units": [48, 25]}, "dnn.linears.1.weight has shape [24, 48] in the checkpoint, and [25, 48]"),
        ({"dnn_use_bn": True}, "dnn.bn.0.running_mean of shape [48], which the checkpoint lacks"),
        ({"att_activation": "relu"}, "no place for: attention.local_att.dnn.activation_layers.0.alpha [64, 1]"),
        ({"task": "regression"}, "task is 'regression'"),
        ({"att_weight_normalisation": True}, "args.att_weight_normalisation"),
        ({"att_activation": {"class": "Module"}}, "unknown activation"),
        ({"history_feature_list": ["item"]}, "history_feature_list must name"),
        ({"history_feature_list": ["item_id", "gender"]}, "query is 10 wide, and its keys are 8"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(case, args, message):
    case.args.update(args)
    assert message in case.refusal()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors.update(extra=torch.zeros(2)), "no place for: extra [2]"),
        (lambda tensors: tensors["embedding_dict.item_id.weight"][150].fill_(torch.nan), "item_id.weight holds NaN"),
        (lambda tensors: tensors.update({"out.bias": torch.tensor([3])}), "out.bias holds torch.int64"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused(case, change, message):
    case.change_tensors(change)
    assert message in case.refusal()
