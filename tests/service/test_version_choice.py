"""Which bundle of a folder is chosen, by a worker that is running and by one that is starting."""

import random
import shutil
import time

import pytest

from dinserve.bundle.reader import MANIFEST
from dinserve.runtime.version_choice import Chooser
from dinserve.runtime.version_folder import Entry, VersionFolder
from tests.service.relabelled import relabelled


@pytest.fixture(scope="module")
def manifests(tmp_path_factory):
    """Of different versions: 0 to 5 have no name."""
    folder, names = tmp_path_factory.mktemp("bundles"), [None] * 6 + ["clicks", "clicks", "installs"]
    return [relabelled(folder / str(at), at, name=name).path / MANIFEST for at, name in enumerate(names)]


@pytest.fixture
def add(manifests, tmp_path):
    def add(name, number):
        (tmp_path / name).mkdir()
        shutil.copyfile(manifests[number], tmp_path / name / MANIFEST)
        time.sleep(0.005)  # Longer than a tick of the file system's clock

    return add


class Worker:
    """Takes the first in line, as one does whose bundles all load."""

    def __init__(self, path):
        self.folder, self.chooser, self.entry = VersionFolder(path), Chooser(), None

    def look(self, pinned=None):
        self.choice = self.chooser.choose(self.folder.entries(), pinned, self.entry and self.entry.model_version, False)
        if self.choice.line:
            self.entry = self.choice.entries[self.choice.line[0][0]]
            self.chooser.settle(self.choice, self.entry.model_name)
        return self.entry and self.entry.name


@pytest.mark.parametrize(
    "names",
    [
        "v9 v10 v100",
        "1.9.0 1.10.0 2.0.0",
        "999 1000 2027 2028",
        "model_009 model_10",
        "ckpt-90000 ckpt-100000 ckpt-250000 ckpt-20000000",
        "20261231 20270104",
        "261231 270104",
        "2026-12-31 2027-01-04",
        "20261231-235959 20270104-093000 20270104-200101",
        "2026-12-31T23:00:00Z 2027-01-04T09:30:00Z",
        "1798761600 1799000000",
        "1798761600000 1799000000000",
        "v9-fe9d48b v10-0a1b2c3 v11-1234567 v12-abcdefa",
        "20261231_ffe9d48b2c69 20270104_0a1b2c3d4e5f",
        "1-wide 2-deep 3-calibrated",
        "din2-epoch9_step900 din2-epoch10_step1000",
        "feed01 feed02",
        "temp-scaled-1 temp-scaled-2",
    ],
)
def test_an_ordinary_scheme_is_followed(add, tmp_path, names):
    running = Worker(tmp_path)
    for number, name in enumerate(names.split()):
        add(name, number)
        assert running.look() == Worker(tmp_path).look() == name
        assert not running.choice.held


SPARE = [("v1 v2 v3", each) for each in ("v2.bak", "v2-old", "v2 (copy)", "v2~", "v9.tmp", "Copy of v2")]
SPARE += [("1 2 3", each) for each in ("backup", "2_bak", "tmp", "backup-20270104")]
SPARE += [("v1-wide v2-deep v3-wide", "v9-tmp")]
STRAY = [("v1 v2 v3", each) for each in ("v2.1", "v2b", "v9-final", "w1", "V9", "9", "experiment")]
STRAY += [("6 7 8", each) for each in ("20270104", "270104", "202701", "1799000000", "9f2c41d")]
STRAY += [("20261230 20261231 20270105", each) for each in ("2027-01-04", "2027010409", "1799000000", "31122026")]
STRAY += [("1.9.0 1.10.0 1.11.0", each) for each in ("1.11.0-rc1", "2027.01.04", "1.12")]
STRAY += [("v1-fe9d48b v2-0a1b2c3 v3-372e989", each) for each in ("v9-test", "v2-ffe9d48")]
STRAY += [("v1-wide v2-deep v3-wide", "v2-wide")]


@pytest.mark.parametrize("is_a_copy", [True, False])
@pytest.mark.parametrize(("names", "odd"), SPARE + STRAY)
def test_an_odd_name_is_never_promoted_and_a_start_agrees_or_says_that_it_cannot_tell(
    add, tmp_path, names, odd, is_a_copy
):
    (first, second, third), running, starting = names.split(), Worker(tmp_path), Worker(tmp_path)
    add(first, 0), add(second, 1), running.look(), add(odd, 0 if is_a_copy else 5)
    assert running.look() == second
    assert set(running.choice.held) == {odd}
    if is_a_copy or (names, odd) in SPARE:
        assert starting.look() == second
        assert not running.choice.held[odd].needs_attention
    else:
        assert starting.look() is None
        assert odd in starting.choice.doubt and second in starting.choice.doubt
        assert running.choice.held[odd].needs_attention
        assert starting.look(pinned=odd) == odd
    add(third, 2)
    assert running.look() == third


@pytest.mark.parametrize("names", ["31-12-2026 04-01-2027", "12.31.2026 01.04.2027", "9f2c41d 0a1b2c3", "green blue"])
def test_names_that_have_no_order_are_not_given_one(add, tmp_path, names):
    first, second = names.split()
    add(first, 0), add(second, 1)
    assert Worker(tmp_path).look() is None


def test_a_stray_does_not_take_over_when_the_others_go(add, tmp_path):
    add("1", 0), (running := Worker(tmp_path)).look(), add("experiment", 1), shutil.rmtree(tmp_path / "1")
    assert running.look() == "1"
    add("2", 2)
    assert running.look() == "2"


def test_a_folder_that_had_only_a_backup_goes_on_to_real_versions(add, tmp_path):
    add("backup", 0)
    assert (running := Worker(tmp_path)).look() == "backup"
    add("3", 1)
    assert running.look() == Worker(tmp_path).look() == "3"


def test_a_copy_keeps_its_originals_place_even_once_that_is_gone(add, tmp_path):
    add("1", 0), add("2", 1), (running := Worker(tmp_path)).look(), add("3", 0)
    assert running.look() == Worker(tmp_path).look() == "2"
    shutil.rmtree(tmp_path / "1")
    assert running.look() == "2"
    assert running.choice.held["3"].needs_attention
    add("4", 2)
    assert running.look() == "4"
    assert not running.choice.held["3"].needs_attention


def test_the_newest_version_may_be_renamed(add, tmp_path):
    add("1", 0), add("2", 1), (running := Worker(tmp_path)).look(), (tmp_path / "2").rename(tmp_path / "5")
    assert running.look() == "5"
    add("3", 2)
    assert running.look() == Worker(tmp_path).look() == "5"


def test_a_copy_under_a_lower_name_does_not_demote_its_original(add, tmp_path):
    add("1", 0), add("2", 1), (running := Worker(tmp_path)).look(), add("0", 1)
    assert running.look() == "2"
    assert (starting := Worker(tmp_path)).look() is None
    assert "0 is the same model as 2" in starting.choice.doubt


def test_dated_backups_do_not_bring_back_a_deleted_version(add, tmp_path):
    add("2", 1), add("20270103", 1), add("3", 2), add("20270104", 2), (running := Worker(tmp_path)).look()
    assert Worker(tmp_path).look() == "3"
    shutil.rmtree(tmp_path / "3")
    assert running.look() == "2"
    assert Worker(tmp_path).look() is None


def test_another_model_needs_a_pin(add, tmp_path):
    add("1", 0), (running := Worker(tmp_path)).look(), add("2", 6)
    assert running.look() == "2"
    add("3", 8)
    assert running.look() == "2"
    assert "the model installs, and the model in service is clicks" in running.choice.held["3"].reason
    assert (starting := Worker(tmp_path)).look() is None
    assert "3 (installs), 2 (clicks)" in starting.choice.doubt
    add("4", 7)
    assert running.look() == "4"
    assert [names[0] for names in running.choice.line] == ["4", "2", "1"]
    assert running.look(pinned="3") == running.look() == "3"


def test_whatever_is_added_a_start_agrees_with_a_running_worker_or_offers_nothing(add, tmp_path):
    names = [*"12345", "backup", "2.bak", "20270104", "20270105", "v1", "v2", "3-wide", "3-deep", "latest"]
    agreed = 0
    for seed in range(40):
        chance, running = random.Random(seed), Worker(tmp_path)
        for name in [chance.choice(["6", "v3", "2-wide"]), *chance.sample(names, 4)]:
            add(name, chance.randrange(9))
            running.look()
            if (starting := Worker(tmp_path)).look():
                assert starting.entry.model_version == running.entry.model_version, seed
                agreed += 1
        for each in list(tmp_path.iterdir()):
            shutil.rmtree(each)
    assert agreed > 60


def test_overwriting_an_old_version_does_not_promote_its_copy(add, manifests, tmp_path):
    add("1", 1), add("2", 2), add("3", 1)
    worker = Worker(tmp_path)
    assert worker.look() == "2"
    for text in (b"", manifests[1].read_bytes()):
        (tmp_path / "1" / MANIFEST).write_bytes(text)
        assert worker.look() == "2"


def test_only_so_many_versions_that_are_gone_are_remembered():
    chooser = Chooser()
    for number in range(1000):
        chooser.choose([Entry(f"v{number}", (), f"model {number}")], None, None, False)
    assert len(chooser._first_names) == 101
