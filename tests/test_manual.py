"""The manual's snippets. Those of a newcomer's path are run in order, and every other is at least parsed."""

import json
import re
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from dinexport.training.config import Config, merged
from dinserve.cli import _parser, main
from tests.cases import ROOT
from tests.model_export.test_live import small_din

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
WALK = ["README.md", "docs/api.md", "docs/client.md", "docs/protocols.md", "docs/training.md", "docs/exporting.md"]
SET_UP = ("make ", "pip ", "python3.14 -m venv", ". .venv/")
AROUND_A_PART = {  # The rest of a config, for a page that shows only a section
    "log": {"file": "log.csv", "user": "user_id", "item": "item_id", "time": "time", "label": "clicked"},
    "features": dict.fromkeys(["user_id", "category", "city", "hour"], "id"),
    "hits": {"liked": {"key": "category"}},
}


def snippets(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def commands(text):
    joined = re.sub(r"\\?\n\s+", " ", text).replace(" && ", "\n")
    return [shlex.split(line, comments=True) for line in joined.splitlines() if not line.startswith(SET_UP)]


def is_a_pattern(command):
    return "CHECKPOINT" in command


@pytest.mark.parametrize("page", PAGES, ids=lambda each: each.name)
def test_snippets_parse_and_links_lead_somewhere(page, monkeypatch):
    monkeypatch.setenv("DINSERVE_REDIS_URL", "redis://127.0.0.1")
    for language, text in snippets(page):
        if language == "sh":
            for command in commands(text):
                if command[:1] == ["dinserve"] and not is_a_pattern(command):
                    assert _parser().parse_args(command[1:]).run
        elif language == "python":
            compile(text, page, "exec")
        elif language == "toml":
            Config.model_validate(merged(AROUND_A_PART, tomllib.loads(text)))
        elif language == "json":
            assert [json.loads(each) for each in re.split(r"\n(?=\{)", text)]
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in titles]


def test_a_newcomers_path_runs(tmp_path, monkeypatch, serve):
    monkeypatch.chdir(tmp_path)
    for name in ("examples", "loadtest", "tests"):
        Path(name).symlink_to(ROOT / name)
    address, done = "", []
    for language, text in (each for page in WALK for each in snippets(ROOT / page)):
        text = text.replace("127.0.0.1:8000", address).replace("--run-time 10s", "--run-time 1s")
        if language == "python" and "item_encoder" not in text:  # Encoders of one's own have their own tests.
            exec(text, {"model": small_din()})
        for command in commands(text) if language == "sh" else ():
            if not command or command in done or is_a_pattern(command):
                continue
            done.append(command)
            if command[:2] == ["dinserve", "serve"]:
                address = serve(*command[2:]).url.removeprefix("http://")
            elif command[0] == "dinserve":
                main(command[1:])
            else:
                program = ["curl", "--fail"] if command[0] == "curl" else [sys.executable, "-m", command[0]]
                subprocess.run([*program, *command[1:]], check=True, capture_output=True)
    assert {each[1] for each in done if each[0] == "dinserve"} == {
        "train",
        "inspect",
        "serve",
        "export",
        "score",
        "calibrate",
    }
    assert {path.name for path in tmp_path.iterdir()} >= {"run", "my-bundle", "scores.csv", "calibrated"}
