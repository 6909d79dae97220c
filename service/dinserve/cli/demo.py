"""`dinserve demo`: serve the shipped model, and show a request being scored."""

import csv
import gzip
import json
import logging
import shlex
import tempfile
import threading
import time
from pathlib import Path

import httpx
from pydantic import SecretStr

from dinserve.api.server import serve
from dinserve.errors import DinserveError
from dinserve.events.event import CLICKED, validate_events
from dinserve.events.record import Retention
from dinserve.events.store import load_events
from dinserve.settings import Settings

DEMO_BUNDLE = Path(__file__).with_name("demo_bundle")

# Someone who mostly clicks on categories 4 and 9, and ads of those categories, of others, and one that is new
DEMO_EXAMPLE = Path(__file__).with_name("demo_request.json")
DEMO_REQUEST = json.loads(DEMO_EXAMPLE.read_bytes())
DEMO_REQUEST_BY_USER = {"user_key": 52, "user": {"gender": 1}, "candidates": {"item_id": [154, 143, 134]}}

DEMO_CLICKS = Path(__file__).with_name("demo_clicks.csv.gz")
"""Those of the log that the model was trained on. It reads no other events."""


def load_clicks(settings: Settings) -> None:
    if not settings.events:
        raise DinserveError("--only-load needs --events")
    with gzip.open(DEMO_CLICKS, "rt") as file:
        clicks = [
            {"user": row["user_id"], "item": row["item_id"], "time": int(row["time"]), "action": CLICKED}
            for row in csv.DictReader(file)
        ]
    retention = Retention(settings.events_per_action, settings.events_days)
    load_events(settings.events.get_secret_value(), [validate_events(clicks)], retention, prefix=settings.events_prefix)


def _is_ready(client: httpx.Client) -> bool:
    try:
        return client.get("/readyz").is_success
    except httpx.TransportError:
        return False


def _scored(client: httpx.Client, url: str, request: object) -> str:
    start = time.perf_counter()
    reply = client.post("/predict", json=request)
    milliseconds = (time.perf_counter() - start) * 1000
    command = f"curl {url}/predict -d {shlex.quote(json.dumps(request))}"
    return f"{command}\n\ngot this reply in {milliseconds:.1f} ms:\n\n{reply.text}"


def _show_requests(url: str, headers: dict[str, str]) -> None:
    """The port is ours, so there is no certificate to doubt."""
    with httpx.Client(base_url=url, headers=headers, trust_env=False, verify=False) as client:
        while not _is_ready(client):
            time.sleep(0.1)
        with_history, by_user = _scored(client, url, DEMO_REQUEST), _scored(client, url, DEMO_REQUEST_BY_USER)
    print(
        "\nThis demo model was trained on synthetic clicks. The request",
        with_history,
        "The server also keeps the events that you POST to /events, so a request may just name its user:",
        by_user,
        f"Open {url}/ to edit a request and see the attention behind its scores. The API is described at {url}/docs.",
        "Ctrl-C stops the server.\n",
        sep="\n\n",
        flush=True,
    )


def run_demo(settings: Settings) -> None:
    """A store that the settings name may hold real users, so only the demo's own gets the synthetic clicks."""
    with tempfile.TemporaryDirectory(prefix="demo-events-") as folder:
        if not settings.events:
            settings = settings.model_copy(update={"events": SecretStr(f"{folder}/events.db"), "create_events": False})
            logging.getLogger("dinserve").addHandler(logging.NullHandler())  # That the store is new needs no warning.
            load_clicks(settings)
        _serve_and_show(settings)


def _serve_and_show(settings: Settings) -> None:
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(settings.host, settings.host)
    url = str(httpx.URL(scheme="https" if settings.tls_cert else "http", host=host, port=settings.port))
    headers = {"X-API-Key": settings.scoring_keys[0]} if settings.scoring_keys else {}
    serve(settings, on_bound=threading.Thread(target=_show_requests, args=(url, headers), daemon=True).start)
