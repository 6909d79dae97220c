"""The page, in a real Chromium."""

import json
import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from dinserve.cli.demo import DEMO_BUNDLE, DEMO_EXAMPLE, DEMO_REQUEST, DEMO_REQUEST_BY_USER
from tests.cases import unavailable
from tests.own_graphs import feed_request

MARKUP = "<img src=x onerror='document.title=1'>"


@pytest.fixture
def page():
    if not (browser := os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("google-chrome")):
        unavailable("chromium")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=browser) as opened:
        yield opened.new_page()


def test_editing_ranking_and_removing_an_entry(page, serve, tmp_path):
    options = "--api-keys", "other", "--admin-key", "secret", "--events", tmp_path / "events.db"
    server, fetched, failures = serve(DEMO_BUNDLE, "--example", DEMO_EXAMPLE, *options), [], []
    page.on("request", lambda each: fetched.append(each.url))
    page.on("pageerror", failures.append)

    def expect_scores_of(request):
        scores = server.client.post("/predict", json=request, headers={"x-api-key": "secret"}).json()["scores"]
        expect(page.locator(".score")).to_have_text([f"{each:.4f}" for each in sorted(scores, reverse=True)])

    page.goto(server.url)
    page.get_by_label("API key").fill("secret")
    page.get_by_role("button", name="Use it").click()
    expect_scores_of(DEMO_REQUEST)
    expect(page.locator(".heat td")).to_have_count(5 * 6)

    page.locator(".heat button").nth(1).click()
    shorter = {name: each[:1] + each[2:] for name, each in DEMO_REQUEST["history"].items()}
    expect_scores_of(DEMO_REQUEST | {"history": shorter})
    expect(page.locator(".down").first).to_contain_text("0.")
    page.get_by_role("button", name="Undo").click()
    expect_scores_of(DEMO_REQUEST)

    event = {"user": "new", "item": 143, "time": 1, "action": "clicked"}
    server.client.post("/events", json={"events": [event]}, headers={"x-api-key": "secret"}).raise_for_status()
    page.get_by_label("Request").fill(json.dumps(DEMO_REQUEST_BY_USER | {"user_key": "new"}))
    page.get_by_label("Request").press("Control+Enter")
    expect(page.locator(".heat thead th").last).to_have_text("143")

    odd = {
        "history": {"hist_item_id": [MARKUP, 2**53 + 1, 34]},
        "candidates": {"item_id": [MARKUP, 154], MARKUP: [1, 2]},
    }
    page.get_by_label("Request").fill(json.dumps(DEMO_REQUEST | odd))
    page.get_by_label("Request").press("Control+Enter")
    expect(page.locator(".heat button")).to_have_text([MARKUP, str(2**53 + 1), "34"])
    expect(page.locator(".ranking")).to_contain_text(MARKUP)
    page.locator(".heat button").last.click()
    expect(page.locator(".heat button")).to_have_text([MARKUP, str(2**53 + 1)])

    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("() => document.documentElement.scrollWidth") <= 360
    page.get_by_label("Request").fill(json.dumps({MARKUP: 1}))
    page.get_by_role("button", name="Score").click()
    expect(page.get_by_role("alert")).to_contain_text(f"{MARKUP}: unknown key")
    assert page.title() == "dinserve" and not page.locator("img").count() and not failures
    assert all(each.startswith(server.url) for each in fetched)


def test_an_own_graphs_entry_is_removed_with_its_numbers(page, serve, feed, tmp_path):
    (example := tmp_path / "example.json").write_text(json.dumps(feed_request()))
    page.goto(serve(feed.bundle.path, "--example", example).url)
    expect(page.locator(".ranking")).to_contain_text("499")
    page.locator(".heat button").first.click()
    scores, _ = feed.scored(feed_request(seen=[99, 4, 8], dwell=[0.25, 0.0, 3.5]))
    expect(page.locator(".score")).to_have_text([f"{each:.4f}" for each in sorted(scores, reverse=True)])


def test_a_folder_of_models(page, serve, tmp_path):
    for name in ("ctr", "cvr"):
        shutil.copytree(DEMO_BUNDLE, tmp_path / name / "v1")
    page.goto(serve(tmp_path).url)
    expect(page.locator("#model")).to_contain_text("Model ctr")
    expect(page.locator(".score")).to_have_count(3)
    page.get_by_label("Request").fill(json.dumps(DEMO_REQUEST | {"model": ["cvr", "ctr"]}))
    page.get_by_label("Request").press("Control+Enter")
    expect(page.locator(".ranking thead")).to_contain_text("cvrctr")
    expect(page.locator(".heat td")).to_have_count(5 * 6)
