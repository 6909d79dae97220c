"""How one user's events merge, and what goes."""

from random import Random

import pytest

from dinserve.errors import StoreError
from dinserve.events.event import SECOND, Event
from dinserve.events.record import MAX_ACTIONS, Past, Retention, tail_entry
from tests.service.events.made_up import ACTIONS, FOREVER, START, event, held, in_batches, made_up, standing

DAY, CLOCK = 86400, START // SECOND + 1000
ROOMY, TEN_DAYS = Retention(), Retention(days=10)


def tail_of(events, received=CLOCK):
    return b"".join(tail_entry(each, received) for each in events)


def folded(batches, retention=ROOMY):
    """All but the last."""
    base = b""
    for batch in batches[:-1]:
        base = Past(base, tail_of(batch), retention, CLOCK).as_base()
    return Past(base, tail_of(batches[-1]), retention, CLOCK)


@pytest.mark.parametrize("seed", range(30))
def test_a_read_gives_the_last_of_the_standing_events_before_now(seed):
    events = made_up(random := Random(seed), "ann", 90)
    past = folded(in_batches(random, events))
    for action in ACTIONS:
        now, most = START + random.randrange(50) * SECOND, random.choice([None, 1, 5, 100])
        earlier = [each for each in standing(events) if each.action == action and each.time < now]
        first = min(sorted(each.time for each in earlier)[-(most or 0) :], default=0)
        found = held(past, "ann", action, now, most)
        assert sorted(map(repr, found)) == sorted(repr(each) for each in earlier if each.time >= first)
        assert found == sorted(found, key=lambda each: (each.time, each.sequence))
        assert not past.before(action, now, most).is_partial


@pytest.mark.parametrize("seed", range(30))
def test_order_repeats_and_folding_change_nothing_at_the_bound(seed):
    events, retention = made_up(random := Random(seed), "ann", 90, lead=8), Retention(most_events=8)
    expected = folded([events], retention).describe()
    assert folded(in_batches(random, events), retention).describe() == expected
    assert "not_clicked" in expected["dropped"]


def test_a_read_is_partial_exactly_when_a_dropped_event_belongs_in_it():
    past = folded([[event(n, n) for n in range(2, 12)]], Retention(most_events=4))
    for second in range(14):
        for most in (None, *range(1, 7)):
            whole = list(range(2, min(second, 12)))[-(most or 0) :]
            recent = past.before("clicked", START + second * SECOND, most)
            assert recent.items == [each for each in whole if each >= 8]
            assert recent.is_partial == (recent.items != whole)


def test_skips_push_out_no_click_and_a_tie_is_cut_by_sequence():
    skips = [event(n, 1, "not_clicked", sequence=n) for n in range(20)]
    past = folded([[event("old"), *skips]], Retention(most_events=3))
    clicks, skipped = past.before("clicked", FOREVER), past.before("not_clicked", FOREVER, 2)
    assert (clicks.items, clicks.is_partial) == (["old"], False)
    assert (skipped.items, skipped.is_partial) == ([17, 18, 19], True)


@pytest.mark.parametrize(
    ("arrivals", "winner"),
    [
        ([(0, "not_clicked"), (0, "clicked"), (0, "not_clicked")], 1),
        ([(1, "not_clicked"), (0, "clicked")], 0),
        ([(0, "clicked"), (0, "clicked"), (0, "bought")], 2),
    ],
)
def test_which_of_the_events_with_one_id_stands(arrivals, winner):
    events = [event(n, second, action, id="a") for n, (second, action) in enumerate(arrivals)]
    longer_id = event("other", 5, id="ab")
    for batches in ([[longer_id, *events]], [[each] for each in (longer_id, *events)]):
        assert [each["item"] for each in folded(batches).describe()["events"]] == [winner, "other"]


def test_a_replaced_event_stays_hidden_after_its_winner_is_dropped():
    impression = event(1, 0, "not_clicked", id=1)
    batches = [[impression, event(1, 0, id=1)], [event(2, 1)], [impression]]
    assert folded(batches, Retention(most_events=1)).before("not_clicked", FOREVER).items == []


def test_events_expire_and_the_user_is_remembered_for_as_long_again():
    base = Past(b"", tail_of([event(1, 0), event(2, 5 * DAY)]), TEN_DAYS, CLOCK).as_base()
    seen = {}
    for day in (9, 11, 16, 24, 26):
        past = Past(base, b"", TEN_DAYS, CLOCK + day * DAY)
        recent, base = past.before("clicked", FOREVER, 5), past.as_base()
        seen[day] = recent.items, recent.is_partial, bool(base)
    assert seen == {
        9: ([1, 2], False, True),
        11: ([2], True, True),
        16: ([], True, True),
        24: ([], True, True),
        26: ([], False, False),
    }


def test_an_old_log_is_kept_for_a_whole_period_after_it_is_loaded():
    loaded = CLOCK + 1000 * DAY
    pasts = [Past(b"", tail_of([event(1)], loaded), TEN_DAYS, loaded + day * DAY) for day in (9, 11)]
    found = [each.before("clicked", FOREVER) for each in pasts]
    assert [(each.items, each.is_partial) for each in found] == [([1], False), ([], True)]


def test_too_many_actions_drop_the_stalest_and_never_the_clicks():
    past = folded([[event(0), *(event(n, n, f"line {n}") for n in range(1, MAX_ACTIONS + 3))], []])
    assert len(past.describe()["events"]) == MAX_ACTIONS + 1
    found = [past.before(action, FOREVER) for action in ("clicked", "line 2", "line 3")]
    assert [(each.items, each.is_partial) for each in found] == [([0], False), ([], True), ([3], False)]


def test_erasure_also_ignores_repeats_of_an_event_from_a_fast_clock():
    past = folded([[event(1, 0), event(2, 60)]])
    past.erase(START + 30 * SECOND)
    again = Past(past.as_base(), tail_of([event(1, 0), event(2, 60), event(3, 61)]), ROOMY, CLOCK)
    assert again.before("clicked", FOREVER).items == [3]


def test_any_changed_byte_is_found():
    tail = tail_of([event(1, id="a"), event(2, 1)])
    stored = Past(b"", tail, ROOMY, CLOCK).as_base(), tail
    for which, data in enumerate(stored):
        for place in range(len(data)):
            damaged = list(stored)
            damaged[which] = data[:place] + bytes([data[place] ^ 1]) + data[place + 1 :]
            with pytest.raises(StoreError, match="damaged"):
                Past(*damaged, ROOMY, CLOCK)


def test_format_version_1_is_still_read():
    base, tail = map(bytes.fromhex, (BASE_OF_FORMAT_1, TAIL_OF_FORMAT_1))
    assert held(Past(base, tail, ROOMY, CLOCK), "ann", "clicked") == [
        Event("ann", 7, START, "clicked", "a", 2, {"n": 0.5}),
        Event("ann", "b", START + SECOND, "clicked"),
    ]


BASE_OF_FORMAT_1 = (
    "a61374855a11de42e8f453650000000000000080ffffffffffffff7f0000000000000080070001000000ffffffffffffff7f000000000000"
    "008002000000020000000a00000004000000636c69636b656400401e18240a0600010a370a320a7b226e223a302e357d0a226122"
)
TAIL_OF_FORMAT_1 = "9c9f666a11000000e8f4536540822d18240a0600636c69636b65640a2262220a300a7b7d0a"
