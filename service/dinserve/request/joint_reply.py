"""The reply to a request that names a list of models, for the server and the client alike."""

from collections.abc import Mapping
from typing import Any

from dinserve.arrays import Floats
from dinserve.request.ranking import Ranking

VERSION_SEPARATOR = ","
"""In `model_version`, which has an entry for each model in a list."""
_OUTPUT_SEPARATOR = "/"
FOR_EACH_MODEL = ("model_version", "unknown", "degraded", "attention", "values")


def output_name(model: str, output: str) -> str:
    return f"{model}{_OUTPUT_SEPARATOR}{output}"


def joined_reply(replies: Mapping[str, dict[str, Any]], ranking: Ranking | None) -> dict[str, Any]:
    """Of each model's own. Its notes are theirs together, so that a caller who heeds those misses nothing."""
    outputs: dict[str, Floats] = {}
    for name, own in replies.items():
        outputs[name] = own["scores"]
        for output, values in own.get("outputs", {}).items():
            outputs[output_name(name, output)] = values
    first, *others = replies.values()
    reply = {
        "scores": first["scores"],
        "model_version": VERSION_SEPARATOR.join([each["model_version"] for each in replies.values()]),
        "outputs": outputs,
        "models": {name: {key: own[key] for key in FOR_EACH_MODEL if key in own} for name, own in replies.items()},
    }
    if ranking:
        reply |= ranking.of(first["scores"], outputs)
    for key in ("unknown", "degraded"):
        if notes := [each[key] for each in replies.values() if key in each]:
            reply[key] = _united(notes, in_order=key == "degraded")
    if ignored := first.get("ignored"):
        by_all = set(ignored).intersection(*(each.get("ignored", ()) for each in others))
        if by_all:
            reply["ignored"] = [name for name in ignored if name in by_all]
    return reply


def own_reply(reply: dict[str, Any], model: str) -> dict[str, Any]:
    """One model's part of a joint reply."""
    start = output_name(model, "")
    outputs = {name.removeprefix(start): each for name, each in reply["outputs"].items() if name.startswith(start)}
    return {"scores": reply["outputs"][model], "outputs": outputs, **reply["models"][model]}


def _united(notes: list[dict[str, list[Any]]], in_order: bool) -> dict[str, list[Any]]:
    united = dict(notes[0])
    for own in notes[1:]:
        for key, values in own.items():
            if united.setdefault(key, values) != values:
                both = {str(each): each for each in (*united[key], *values)}.values()  # 52 and "52" are one id.
                united[key] = sorted(both) if in_order else list(both)
    return united
