"""Two models on one Redis, through random operations with no flags set. A reply is a dictionary's, or is flagged."""

import copy
import os
import random
from collections import Counter
from contextlib import closing, suppress
from dataclasses import dataclass, field
from itertools import count

import pytest

from dinserve.bundle.reader import Bundle
from dinserve.errors import Unavailable
from dinserve.rows.update_log import changes as update_log
from dinserve.updates import UpdateError, Updater
from tests.models import assert_close
from tests.service.remote.days import Worker, calibrated, dinserve, items_file, retrained, scores_with

CHANGING = [1, 2, 3, 4, 90001, 90002]
DELETED = "deleted"


@dataclass
class Version:
    full: Bundle
    file: dict
    updated: dict
    """(item, attribute) to a value. The key (item, DELETED) hides the file's entry."""
    twins: dict
    """Shared by the versions that have these weights."""
    thin: Bundle = None

    def items(self):
        items = {item: dict(values) for item, values in self.file.items() if (item, DELETED) not in self.updated}
        for (item, name), value in self.updated.items():
            if name != DELETED:
                items.setdefault(item, {})[name] = value
        return items


@dataclass
class Shop:
    file: dict
    versions: list = field(default_factory=list)
    latest: Version = None
    """The one with the newest items file."""


class Team:
    def __init__(self, base, redis_server, folder, seed):
        self.base, self.redis, self.folder, self.draw = base, redis_server, folder, random.Random(seed)
        self.shops, self.workers = [Shop(items_file(0)), Shop(items_file(107))], []
        self.numbers, self.outcomes = count(1), Counter()

    def place(self):
        """Each bundle has a folder of its own, as each run of training does."""
        return self.folder / str(next(self.numbers)) / "bundle"

    def publish(self, shop, version=None, *answer):
        version, thin = version or self.draw.choice(shop.versions), self.place()
        dinserve("publish", version.full.path, "--redis-url", self.redis.url, "--thin", thin, *answer)
        version.thin = Bundle.open(thin)

    def retrain(self, shop):
        before, shop.file = shop.file, copy.deepcopy(shop.file)
        for item in self.draw.sample(CHANGING, 2):
            if self.draw.random() < 0.2:
                shop.file.pop(item, None)
            else:
                shop.file[item] = before.get(item, before[9]) | {"price": self.draw.choice([0.5, 1.5])}
        bundle = retrained(self.base, self.place(), shop.file, next(self.numbers))

        def is_overtaken(item, name):
            old, new = before.get(item), shop.file.get(item)
            return old != new if name == DELETED or not new else (old or {}).get(name) != new[name]

        standing = shop.latest.updated if shop.latest else {}
        version = Version(
            bundle, shop.file, {key: each for key, each in standing.items() if not is_overtaken(*key)}, {}
        )
        is_second_shop = not shop.versions and any(each.versions for each in self.shops)
        shop.latest = version
        if shop.versions and self.draw.random() < 0.5:  # It is later than the file, though the file is published last.
            self.update(shop, version)
        shop.versions.append(version)
        self.publish(shop, version, *["--new-model"] * is_second_shop)

    def calibrate(self, shop):
        old = self.draw.choice(shop.versions)
        bundle = calibrated(old.full, self.place(), next(self.numbers) / 100)
        shop.versions.append(Version(bundle, old.file, dict(old.updated), old.twins))
        self.publish(shop, shop.versions[-1])

    def update(self, shop, *unpublished):
        draw, named = self.draw, self.draw.choice(shop.versions)
        changes = [None, {"price": draw.random()}, {"cate_id": draw.randrange(20), "price": draw.random()}]
        items = {item: draw.choice(changes) for item in draw.sample(CHANGING, draw.randint(1, 3))}
        twins = {item: draw.choice([-1, 20, 21, 22]) for item in draw.sample(CHANGING, draw.randint(0, 2))}
        rows = {item: None if twin < 0 else named.full.table("item")[twin] for item, twin in twins.items()}
        try:
            Updater(draw.choice([named.full, named.thin]).path, self.redis.url).update(
                items=items, rows={"item_id": rows}
            )
        except UpdateError as error:
            assert "is recorded in" in str(error)
        named.twins |= twins
        for version in (*shop.versions, *unpublished):
            for item, values in items.items():
                if values is None:
                    version.updated = {key: each for key, each in version.updated.items() if key[0] != item}
                version.updated |= {(item, name): each for name, each in (values or {DELETED: True}).items()}

    def roll_back(self, shop):
        """A worker starts on any version, and another stops."""
        version = self.draw.choice(shop.versions)
        self.workers.append((version, Worker(self.draw.choice([version.full, version.thin]), self.redis.url)))
        if len(self.workers) > 3:
            self.workers.pop(self.draw.randrange(3))[1].close()

    def flush(self, _):
        self.redis.client.flushall()

    def save(self, _):
        self.redis.client.save()

    def restart(self, _):
        self.redis.kill()
        self.redis.start()

    def check(self, version, worker):
        with suppress(Unavailable):
            reply = worker.predict(CHANGING)
            if "stale:updates" not in reply.get("degraded", {}):
                assert_close(reply["scores"], scores_with(version.full, CHANGING, version.items(), version.twins))
                return "right"
        return "flagged"

    def step(self):
        weights = {self.update: 9, self.retrain: 3, self.calibrate: 2, self.publish: 5, self.roll_back: 3}
        weights |= {self.flush: 0.7, self.save: 1.5, self.restart: 1}
        (operation,) = self.draw.choices(list(weights), list(weights.values()))
        print(operation.__name__)
        operation(self.draw.choice(self.shops))
        for each in self.workers:
            if self.draw.random() < 0.7:
                self.outcomes[self.check(*each)] += 1


@pytest.mark.parametrize("seed", range(int(os.environ.get("RANDOM_DAYS", 2))))
def test_every_reply_is_right_or_flagged(stocked_shop, redis_server, tmp_path, monkeypatch, seed):
    monkeypatch.setattr(update_log, "KEPT_REPLACED_CHANGES", 2)
    team = Team(stocked_shop.bundle, redis_server, tmp_path, seed)
    try:
        for shop in team.shops:
            team.retrain(shop)
            team.roll_back(shop)
        for _ in range(120):
            team.step()
        assert team.outcomes["right"] > 20
        everything = [(shop, version) for shop in team.shops for version in shop.versions]
        for shop, version in everything:
            team.publish(shop, version)
        assert {team.check(*each) for each in team.workers} == {"right"}
        for _, version in everything:
            with closing(Worker(version.thin, redis_server.url)) as worker:
                assert team.check(version, worker) == "right"
        assert len([each for each in tmp_path.rglob("*.sqlite") if not each.is_symlink()]) == 1
    finally:
        for _, worker in team.workers:
            worker.close()
