"""The reference scores through NVIDIA's client and TensorFlow Serving's API, from rows padded as in each framework."""

import base64
import json

import numpy as np
import pytest
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException, triton_to_np_dtype

from dinserve.bundle.features import Features, History, IdFeature, MultiIdFeature, Table, Vocabulary
from dinserve.bundle.reader import Bundle
from dinserve.cli.demo import DEMO_BUNDLE
from dinserve.errors import InvalidRequest
from dinserve.options import Limits
from dinserve.request.padded_rows import PaddedRows
from dinserve.scoring.model import Model
from tests.cases import DICE, SYNTHETIC_CASES, case_folder, case_lines, comparable_lines
from tests.models import assert_close, unpadded
from tests.servers import DINSERVE, running

OVER_HTTP = [DICE, "deepctr/hashed_groups_max", "deepctr/softmax_weighted_bn"]


def padded_lists(case):
    """Each list's padded length, padding and length input, from the framework's own arguments."""
    config = json.loads((case_folder(case) / "model.json").read_text())
    if config["framework"] == "recbole":
        return {"item_id_list": (config["args"]["MAX_ITEM_LIST_LENGTH"], 0, "item_length")}
    if config["framework"] == "fuxictr":
        features = json.loads((case_folder(case) / "feature_map.json").read_text())["features"]
        return {
            name: (spec["max_len"], 0, None) for each in features for name, spec in each.items() if "max_len" in spec
        }
    lists = {name: (length, 0, None) for name, length in config.get("maxlen", {}).items()}
    for each in config["args"].get("dnn_feature_columns", ()):
        if ids := each.get("sparsefeat"):
            lists[ids["name"]] = (each["maxlen"], "0" if ids.get("dtype") == "string" else 0, each.get("length_name"))
            lists |= {each["weight_name"]: (each["maxlen"], 0.0, None)} if "weight_name" in each else {}
    return lists


def padded_columns(case, lines):
    lists, columns = padded_lists(case), {}
    for line in lines:
        request, count = line["request"], len(line["scores"])
        own = {name: [each] * count for name, each in (request["user"] | request["history"]).items()} | request[
            "candidates"
        ]
        for name, (size, padding, length) in lists.items():
            own |= {length: [[len(each)] for each in own[name]]} if length else {}
            own[name] = [each + [padding] * (size - len(each)) for each in own[name]]
            if isinstance(padding, float):
                own[name] = [[[weight] for weight in each] for each in own[name]]
        for name, values in own.items():
            columns.setdefault(name, []).extend(each if isinstance(each, list) else [each] for each in values)
    return columns, [score for line in lines for score in line["scores"]]


def batches(case):
    """Some lines alone, whose rows share a history, and then all of them in one."""
    lines = comparable_lines(case)
    return [padded_columns(case, each) for each in [*([line] for line in lines[:12]), lines]]


def tensors(metadata, columns, binary, **datatypes):
    for each in metadata["inputs"]:
        name, datatype = each["name"], datatypes.get(each["name"], each["datatype"])
        values = np.array(columns[name], triton_to_np_dtype(datatype)).reshape(len(columns[name]), -1)
        yield triton.InferInput(name, list(values.shape), datatype).set_data_from_numpy(values, binary)


@pytest.fixture(scope="module")
def dice(case_bundle):
    with running([*DINSERVE, "serve", case_bundle(DICE), "--model-name", "ctr"]) as server:
        yield server


@pytest.mark.parametrize("case", OVER_HTTP)
def test_both_protocols_get_the_reference_scores(case_bundle, serve, case):
    server = serve(case_bundle(case))
    with triton.InferenceServerClient(server.url.removeprefix("http://")) as client:
        assert client.is_server_live() and client.is_server_ready() and client.is_model_ready("din")
        assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
        metadata = client.get_model_metadata("din")
        for columns, scores in batches(case):
            for binary in (False, True):
                outputs = None if binary else [triton.InferRequestedOutput("scores", binary_data=False)]
                result = client.infer("din", list(tensors(metadata, columns, binary)), outputs=outputs, request_id="7")
                assert result.as_numpy("scores").shape == (len(scores), 1) and result.get_response()["id"] == "7"
                assert_close(result.as_numpy("scores")[:, 0], scores)

            instances = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
            for body, key in [({"instances": instances}, "predictions"), ({"inputs": columns}, "outputs")]:
                reply = server.client.post("/v1/models/din:predict", json=body | {"signature_name": "serving_default"})
                assert list(reply.json()) == [key]
                assert_close(reply.json()[key], np.array(scores)[:, None])
        empty = [
            triton.InferInput(each["name"], [0, each["shape"][1]], each["datatype"]) for each in metadata["inputs"]
        ]
        for each in empty:
            each.set_data_from_numpy(np.empty(each.shape(), triton_to_np_dtype(each.datatype())))
        assert client.infer("din", empty).get_output("scores")["shape"] == [0, 1]
    if "hashed" in case:
        columns["item_id"] = [{"b64": base64.b64encode(each.encode()).decode()} for (each,) in columns["item_id"]]
        reply = server.client.post("/v1/models/din:predict", json={"inputs": columns})
        assert_close(reply.json()["outputs"], np.array(scores)[:, None])
        assert reply.headers["x-dinserve-notes"] == "unknown"


@pytest.mark.parametrize("case", SYNTHETIC_CASES)
def test_every_frameworks_padded_rows_mean_what_they_did(case_bundle, case):
    model = Model(Bundle.open(case_bundle(case)))
    for columns, expected in batches(case):
        scores = np.full(len(expected), np.nan)
        requests = unpadded(model.padded_rows, {name: np.array(each, object) for name, each in columns.items()})
        for rows, body in requests:
            scores[rows] = model.predict(body)["scores"]
        assert_close(scores, expected)
        assert len(requests) == 1 or len(expected) > 50


def only_request(inputs, history, columns, **rules):
    features = Features(
        tables={"ids": Table(rows=9, width=2, unknown_row=0)}, inputs=inputs, histories=[history], **rules
    )
    ((_, body),) = unpadded(PaddedRows(features, Limits()), columns)
    return body


@pytest.mark.parametrize(
    "sent, kept", [(np.array([[5, 0, 0]]), [5, 0, 0]), (np.array([["a", "0", ""]], object), ["a", "0"])]
)
def test_a_vocabulary_decides_whether_0_is_padding(sent, kept):
    seen = IdFeature(name="seen", table="ids", coding=Vocabulary(name="words"))
    history = History(name="history", features=[seen], max_length=3, masked_by=["seen"])
    body = only_request([IdFeature(name="item", table="ids")], history, {"item": np.array([1]), "seen": sent})
    assert body["history"] == {"seen": kept}


def test_ids_past_a_length_that_doesnt_hide_them_are_refused():
    inputs = [MultiIdFeature(name="tags", table="ids", max_length=3), IdFeature(name="seen_length", table="ids")]
    history = History(name="history", features=[IdFeature(name="seen", table="ids")], max_length=3, length_from="tags")

    def request(seen):
        columns = {"tags": [[1, 2, 3]], "tags_length": [3], "seen": [seen], "seen_length": [1]}
        arrays = {name: np.array(each) for name, each in columns.items()}
        return only_request(inputs, history, arrays, lengths_of={"seen_length": "seen"})

    assert request([4, 0, 0])["history"] == {"seen": [4]}
    with pytest.raises(InvalidRequest, match="seen_length: expected nothing but padding"):
        request([4, 5, 0])


def test_tensors_are_counted_before_they_are_read(dice):
    one = {"name": "item_id", "shape": [1], "datatype": "INT64", "data": [1]}
    for inputs, message in [
        ([one | {"shape": [10**18] * 9}], "at most 8 items"),
        ([one | {"shape": [10_001]}], "over the limit of [10000, 1]"),
        ([one] * 4097, "at most 4096 items"),
    ]:
        assert message in dice.client.post("/v2/models/ctr/infer", json={"inputs": inputs}).json()["error"]


def test_a_wrong_datatype_or_size_is_an_error(dice):
    columns, _ = padded_columns(DICE, case_lines(DICE)[8:9])
    with triton.InferenceServerClient(dice.url.removeprefix("http://")) as client:
        metadata = client.get_model_metadata("ctr")

        def refusal(inputs, model="ctr", **options):
            with pytest.raises(InferenceServerException) as raised:
                client.infer(model, list(inputs), **options)
            return f"{raised.value.status()} {raised.value.message()}"

        for binary in (False, True):
            for name, datatype in [("item_id", "FP64"), ("item_id", "INT32"), ("price", "INT32"), ("price", "FP16")]:
                assert f"400 {name}: has datatype {datatype}" in refusal(
                    tensors(metadata, columns, binary, **{name: datatype})
                )
            for name, values, message in [
                ("hist_item_id", [each[:9] for each in columns["hist_item_id"]], "has shape [4, 9]; expected [4, 10]"),
                ("price", columns["price"][:3], "has shape [3, 1]; expected [4, 1]"),
                ("seq_length", [[-1]] * 4, "expected whole numbers"),
            ]:
                assert f"400 {name}: {message}" in refusal(tensors(metadata, columns | {name: values}, binary))
            first, *others = tensors(metadata, columns, binary)
            assert "400 user_id: missing" in refusal(others)
            assert "400 user_id: its data aren't INT64 of shape [8, 1]" in refusal([first.set_shape([8, 1]), *others])
        inputs = list(tensors(metadata, columns, True))
        assert "404 no model is named 'din'" in refusal(inputs, "din")
        assert "404" in refusal(inputs, model_version="9") and not client.is_model_ready("ctr", "9")
        assert "expected scores" in refusal(inputs, outputs=[triton.InferRequestedOutput("logits")])
        assert "isn't compressed" in refusal(inputs, request_compression_algorithm="gzip")
        assert (
            client.infer("ctr", inputs, metadata["versions"][0]).get_response()["model_version"]
            == metadata["versions"][0]
        )

        body, size = client.generate_request_body(inputs)
    for content in (body[:-4], body + b"1234"):
        reply = dice.client.post(
            "/v2/models/ctr/infer", content=content, headers={"Inference-Header-Content-Length": str(size)}
        )
        assert reply.status_code == 400
    one = {"name": "item_id", "shape": [1], "datatype": "INT64"}
    for data in ([1.5], ["1"], [True], [2**63], 1, [[1], 2]):
        reply = dice.client.post("/v2/models/ctr/infer", json={"inputs": [one | {"data": data}]})
        assert reply.status_code == 400 and reply.json()["error"].startswith("item_id: its data aren't")


def test_tensorflow_servings_status_metadata_and_errors(dice):
    columns, scores = padded_columns(DICE, case_lines(DICE)[8:9])
    (status,) = dice.client.get("/v1/models/ctr").json()["model_version_status"]
    assert (status["state"], status["status"]) == ("AVAILABLE", {"error_code": "OK", "error_message": ""})
    signature = dice.client.get("/v1/models/ctr/metadata").json()["metadata"]["signature_def"]["signature_def"]
    assert signature["serving_default"]["inputs"].keys() == columns.keys()
    path = f"/v1/models/ctr/versions/{status['version']}:predict"
    scalars = {name: [each[0] if len(each) == 1 else each for each in values] for name, values in columns.items()}
    assert_close(dice.client.post(path, json={"inputs": scalars}).json()["outputs"], np.array(scores)[:, None])
    assert dice.client.post(path, json={"instances": []}).json() == {"predictions": []}

    deep = json.loads("[" * 300 + "]" * 300)
    for body, message in [
        ({"inputs": columns, "instances": []}, "either instances or inputs"),
        ({"instances": [{"user_id": 1}, {}]}, "instances[1].user_id: missing"),
        ({"inputs": columns | {"item_id": [[1], [2], [3], [4, 5]]}}, "item_id"),
        ({"inputs": columns | {"item_id": [1, 2, 3, 4.5]}}, "item_id[3]: expected an integer"),
        ({"inputs": columns | {"hist_item_id": [[deep] + [0] * 9] + [[0] * 10] * 3}}, "hist_item_id: expected equally"),
        ({"inputs": columns | {"hist_item_id": [[1] + [False] * 9] * 4}}, "hist_item_id: expected equally"),
        ({"instances": [{}] * 10_001}, "instances: over the limit"),
        ({"inputs": columns | {"price": 3}}, "price: has shape []"),
        ({"inputs": columns, "signature_name": "other"}, "signature_name"),
        ([], "expected a JSON object"),
    ]:
        reply = dice.client.post(path, json=body)
        assert reply.status_code == 400 and list(reply.json()) == ["error"] and message in reply.json()["error"]
    for reply in (dice.client.post("/v1/models/din:predict", json={}), dice.client.get("/v1/models/din")):
        assert reply.status_code == 404 and isinstance(reply.json()["error"], str)


def test_a_key_that_comes_twice_is_refused(dice):
    columns, _ = padded_columns(DICE, case_lines(DICE)[8:9])
    tensor = {"name": "item_id", "shape": [1], "datatype": "INT64", "data": [1]}
    for path, body, key in [
        ("/v1/models/ctr:predict", {"inputs": columns}, "price"),
        ("/v1/models/ctr:predict", {"instances": [{name: each[0] for name, each in columns.items()}]}, "price"),
        ("/v2/models/ctr/infer", {"inputs": [tensor]}, "data"),
    ]:
        reply = dice.client.post(path, content=json.dumps(body).replace(f'"{key}"', f'"{key}": [2], "{key}"'))
        assert reply.status_code == 400 and reply.json()["error"].startswith(f"{key}: sent twice")


def test_a_misspelt_optional_input_is_noted(serve):
    client = serve(DEMO_BUNDLE).client
    row = {
        "user_id": [52],
        "gender": [2],
        "item_id": [154],
        "hist_item_id": [34] + [0] * 49,
        "hist_item_id_length": [1],
    }
    for name, notes in [("cate_id", None), ("cateid", "ignored")]:
        own = row | {name: [4]}
        inputs = [
            {"name": key, "shape": [1, len(each)], "datatype": "INT64", "data": each} for key, each in own.items()
        ]
        for path, body in [
            ("/v1/models/din:predict", {"instances": [own]}),
            ("/v1/models/din:predict", {"inputs": {key: [each] for key, each in own.items()}}),
            ("/v2/models/din/infer", {"inputs": inputs}),
        ]:
            reply = client.post(path, json=body)
            assert (reply.status_code, reply.headers.get("x-dinserve-notes")) == (200, notes)
