"""/explain's `values`, without a server."""

import asyncio
import json
import math

from dinserve.json_lines import reply_to_json
from dinserve.request.pacing import Pacer
from dinserve.scoring.origins import Origins


def values_of(model, body, past=None, sees_events=True, paced=False):
    """If it is `paced`, a large request is prepared in parts, as on a server."""

    async def read_events(_):
        return past

    async def prepare():
        if paced:
            Pacer(1).begin(math.inf, bool)
        await model.prepare(request, read_events, origins)

    origins = Origins(model.features, request := model.parse(json.dumps(body).encode()), sees_events)
    asyncio.run(prepare())
    return json.loads(reply_to_json(origins.reply()))


def as_sent(values, features):
    """A request that spells out all that the model saw."""
    sent = {each.name for each in features.sent_inputs}
    lists = [name for each in features.histories for name in each.list_names]
    return {
        "user": {name: each["value"] for name, each in values["user"].items() if name in sent},
        "history": {name: [each["value"] for each in values["history"][name]] for name in lists},
        "candidates": [{name: row[name]["value"] for name in sent & row.keys()} for row in values["candidates"]],
    }
