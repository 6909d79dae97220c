"""Comparing a bundle with a framework's scores."""

import json

from dinserve.bundle.reader import Bundle
from dinserve.cli import main
from tests.models import assert_close, on_cpu


def assert_scores(folder, lines):
    """`lines` are pairs of a request and the framework's scores."""
    assert any(0.02 < score < 0.98 for _, scores in lines for score in scores)
    for attention in ("fused", "onnx"):
        model = on_cpu(Bundle.open(folder), attention)
        for request, scores in lines:
            assert_close(model.predict(json.dumps(request).encode())["scores"], scores)


def check_file(folder, lines):
    with (path := folder / "check.jsonl").open("w") as file:
        file.writelines(json.dumps({"request": request, "scores": scores.tolist()}) + "\n" for request, scores in lines)
    return path


def export(checkpoint, out, *options):
    main(["export", *map(str, [checkpoint, "--out", out, *options])])
    return out
