"""Tables through `train`, `score` and `calibrate`."""

import io
import json
import os
import subprocess
import sys

import polars as pl
import pytest

from dinserve.bundle.reader import Bundle
from dinserve.cli import main
from tests.model_export.training.logs import as_toml, clicks, impressions
from tests.service.test_outputs import room_for

COLUMNS, RANDOM = impressions(400, 20, 9)
LOG = pl.DataFrame(COLUMNS | {"click": clicks(RANDOM, COLUMNS["item"] * 0)}).with_columns(
    time=pl.from_epoch("time").dt.strftime("%y%m%d%H"),
    tags=pl.format("é{}^h{}", pl.col("item") % 3, pl.col("user") % 2),
    title=pl.Series(["Tray"] * 400).scatter([50, 200], 'Tray 14" wide'),
)
ROWS = LOG.select("item", "tags", "title", label="click", hist_item=pl.lit("1|2"))


def run(*arguments):
    main(list(map(str, arguments)))


def write_parts(folder, frame, kind):
    folder.mkdir()
    for number, part in enumerate(frame.iter_slices(35)):
        if kind == "tsv":
            part.write_csv(folder / f"part-{number}.tsv", separator="\t", quote_style="never", line_terminator="\r")
        else:
            part.write_ndjson(folder / f"part-{number}.jsonl")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parts")
    write_parts(folder / "log", LOG, "tsv")
    pl.DataFrame({"item": range(9), "price": range(9)}).write_ndjson(folder / "items-1.jsonl")
    features = {"tags": {"kind": "ids", "separator": "^"}, "price": "number"}
    settings = {"log": {"file": "log", "time_format": "%y%m%d%H"}, "items": {"file": "items-*"}, "features": features}
    (folder / "config.toml").write_text(as_toml(settings))
    run("train", folder / "config.toml", "--out", folder)
    return folder


def test_a_tables_scores_are_the_same_in_every_form(trained, tmp_path, capsys):
    ROWS.with_columns(pl.col("tags").str.split("^")).write_parquet(tmp_path / "rows.parquet")
    write_parts(tmp_path / "tabs", ROWS, "tsv")
    write_parts(tmp_path / "lines", ROWS.with_columns(request=pl.lit("an id")), "jsonl")
    printed = []
    for name in ("rows.parquet", "tabs", "tabs/*.tsv", "lines"):
        run("score", trained / "bundle", tmp_path / name)
        printed.append((output := capsys.readouterr()).out)
        assert "unknown" not in output.err
    assert len(set(printed)) == 1
    assert len(pl.read_csv(io.StringIO(printed[0]))) == len(ROWS)
    run("calibrate", trained / "bundle", tmp_path / "lines", "--out", tmp_path / "calibrated")
    assert "on 400 labelled rows" in Bundle.open(tmp_path / "calibrated").calibrations()[0].description
    with pytest.raises(SystemExit, match=r"--out would replace .*, which is to be read"):
        run("score", trained / "bundle", tmp_path / "tabs", "--out", tmp_path / "tabs/part-1.tsv")


def test_a_request_logs_folder_is_no_table_and_a_torn_line_is_told_of(trained, tmp_path, capsys):
    sample = (trained / "test_sample.jsonl").read_text()
    (tmp_path / "requests-1-1.jsonl").write_text(sample + '{"request": {')
    (tmp_path / "requests-2-1.jsonl").write_text(sample)
    (tmp_path / "scores.csv").write_text("score\n1\n")
    scores = [json.loads(each)["scores"][0] for each in sample.splitlines()] * 2
    for path in (tmp_path, tmp_path / "*.jsonl"):
        run("score", trained / "bundle", path)
        output = capsys.readouterr()
        assert pl.read_csv(io.StringIO(output.out))["score"].to_list() == pytest.approx(scores, abs=1e-5)
        assert output.err.count("is unfinished, and was skipped") == 1


def test_a_misspelt_column_and_what_the_catalogue_gave_are_named(trained, tmp_path, capsys):
    (tmp_path / "rows.csv").write_text("item,tags,hist_item,pirce\n1,h1,2,60\n")
    run("score", trained / "bundle", tmp_path / "rows.csv")
    notes = capsys.readouterr().err
    assert "Columns that the model doesn't use: pirce\n" in notes
    assert "Taken from the catalogue, since they have no column: price\n" in notes
    request = {"history": {"hist_item": [2]}, "candidates": {"item": [1], "tags": [["h1"]], "pirce": [60]}}
    (tmp_path / "log.jsonl").write_text(json.dumps({"request": request}) + "\n")
    run("score", trained / "bundle", tmp_path / "log.jsonl")
    assert "ignored:pirce 1" in capsys.readouterr().err


def test_calibrating_tells_of_unknown_ids(trained, tmp_path, capsys):
    ROWS.with_columns(tags=pl.lit("new")).write_csv(tmp_path / "rows.csv")
    run("calibrate", trained / "bundle", tmp_path / "rows.csv", "--out", tmp_path / "calibrated")
    assert "Stand-ins: unknown:tags" in capsys.readouterr().out


def test_a_value_that_the_model_refuses_is_reported_with_its_row(trained, tmp_path):
    (tmp_path / "rows.csv").write_text(f"item,tags,hist_item\n1,h1,2\n1,h1,3\n1,h1^{'x' * 1025},3\n")
    with pytest.raises(SystemExit, match=r"rows\.csv, row 3: tags\[1\]"):
        run("score", trained / "bundle", tmp_path / "rows.csv")


def test_text_is_utf8_in_an_ascii_locale(trained, tmp_path):
    (tmp_path / "rows.csv").write_bytes("item,tags,hist_item,cliqué,légende\n1,é1,2,1,é\n".encode())
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    command = [
        sys.executable,
        "-m",
        "dinserve",
        "score",
        trained / "bundle",
        tmp_path / "rows.csv",
        "--label",
        "cliqué",
    ]
    done = subprocess.run(command, env=os.environ | ascii_only, capture_output=True, encoding="utf-8", check=True)
    assert done.stdout.startswith("score,label\n0.")
    assert "doesn't use: légende" in done.stderr
    assert "unknown" not in done.stderr


@pytest.mark.parametrize("name", ["scores.csv", "scores.parquet"])
def test_a_full_disk_leaves_the_earlier_scores(trained, tmp_path, capsys, name):
    run(*(command := ("score", trained / "bundle", trained / "test_sample.jsonl", "--out", tmp_path / name)))
    before = (tmp_path / name).read_bytes()
    with pytest.raises(SystemExit, match=f"can't write .*{name}.*File too large"), room_for(200):
        run(*command)
    assert [each.read_bytes() for each in tmp_path.iterdir()] == [before]
