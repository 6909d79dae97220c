"""`dinserve demo`: serve the shipped model, and show a request being scored."""

import json
import shlex
import threading
import time
from pathlib import Path

import httpx

from dinserve.api.server import serve
from dinserve.settings import Settings

DEMO_BUNDLE = Path(__file__).with_name("demo_bundle")

# Someone who mostly clicks on categories 4 and 9, and ads of those categories, of others, and one that is new
DEMO_EXAMPLE = Path(__file__).with_name("demo_request.json")
DEMO_REQUEST = json.loads(DEMO_EXAMPLE.read_bytes())


def _is_ready(client: httpx.Client) -> bool:
    try:
        return client.get("/readyz").is_success
    except httpx.TransportError:
        return False


def _show_request(url: str, headers: dict[str, str]) -> None:
    """The port is ours, so there is no certificate to doubt."""
    with httpx.Client(base_url=url, headers=headers, trust_env=False, verify=False) as client:
        while not _is_ready(client):
            time.sleep(0.1)
        start = time.perf_counter()
        reply = client.post("/predict", json=DEMO_REQUEST)
        milliseconds = (time.perf_counter() - start) * 1000
    print(
        "\nThis demo model was trained on synthetic clicks. The request",
        f"curl {url}/predict -d {shlex.quote(json.dumps(DEMO_REQUEST))}",
        f"got this reply in {milliseconds:.1f} ms:",
        reply.text,
        f"Open {url}/ to edit it and see the attention behind its scores. The API is described at {url}/docs.",
        "Ctrl-C stops the server.\n",
        sep="\n\n",
        flush=True,
    )


def run_demo(settings: Settings) -> None:
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(settings.host, settings.host)
    url = str(httpx.URL(scheme="https" if settings.tls_cert else "http", host=host, port=settings.port))
    headers = {"X-API-Key": settings.scoring_keys[0]} if settings.scoring_keys else {}
    serve(settings, on_bound=threading.Thread(target=_show_request, args=(url, headers), daemon=True).start)
