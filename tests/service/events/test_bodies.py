"""The rules of a POST /events body."""

import time

import orjson
import pytest

from dinserve.errors import BodyTooLarge, InvalidRequest
from dinserve.events.event import MAX_BODY_BYTES, MAX_EVENTS, Event, parse_events, validate_events

GOOD = {"user": "ann", "item": 7, "time": 1_700_000_000, "action": "clicked"}


def test_every_spelling_of_an_event_is_one_event():
    spellings = [
        b'{"user":52,"item":7,"time":1700000000.25,"action":"clicked","id":3,"values":{"n":2,"tags":[1,"a"]}}',
        b'{"user":"52","item":"7","time":1.70000000025e9,"action":"clicked","id":"3","sequence":0,'
        b'"values":{"tags":["1","a"],"n":2.0}}',
        b'{"user":52.0,"item":7.0,"time":1700000000.2500001,"action":"clicked","id":3.0,"sequence":null,'
        b'"values":{"n":2,"tags":[1.0,"a"]}}',
    ]
    expected = Event(52, 7, 1_700_000_000_250_000, "clicked", 3, 0, {"n": 2, "tags": [1, "a"]})
    assert parse_events(b'{"events":[%b]}' % b",".join(spellings)) == [expected] * 3


@pytest.mark.parametrize(
    ("sent", "kept"),
    [
        (2**63 - 1, 2**63 - 1),
        (2**63, str(2**63)),
        (str(2**63), str(2**63)),
        (10**30 + 1, str(10**30 + 1)),
        ("-5", -5),
        ("007", "007"),
        ("-0", "-0"),
        ("5\n", "5\n"),
        ("٣", "٣"),
        ("", ""),
    ],
)
def test_an_id_keeps_its_exact_text(sent, kept):
    item = str(sent).encode() if isinstance(sent, int) else orjson.dumps(sent)
    [event] = parse_events(b'{"events":[{"user":1,"time":1,"action":"clicked","item":%b}]}' % item)
    assert event.item == kept


def test_another_business_line_needs_no_item():
    [event] = validate_events([{"user": 1, "time": 5, "action": "searched", "values": {"words": None}}])
    assert event == Event(1, None, 5_000_000, "searched", values={"words": None})


@pytest.mark.parametrize(
    ("change", "field", "words"),
    [
        ({"user": None}, "user", "an integer, or text"),
        ({"user": ""}, "user", "1 to 1024"),
        ({"user": True}, "user", "an integer"),
        ({"user": 2.0**53}, "user", "an integer"),
        ({"item": 1.5}, "item", "an integer"),
        ({"item": "x" * 1025}, "item", "1024"),
        ({"item": None}, "item", "missing"),
        ({"time": 1_700_000_000_000}, "time", "not milliseconds"),
        ({"time": "1700000000"}, "time", "Unix time"),
        ({"time": time.time() + 86400}, "time", "ahead"),
        ({"action": ""}, "action", "another name"),
        ({"action": "clicked\n"}, "action", "another name"),
        ({"action": "x" * 65}, "action", "64"),
        *(({"action": each}, "action", "expected clicked") for each in ("click", "Clicked", "CLICKS", "clicked ")),
        *(({"action": each}, "action", "expected not_clicked") for each in ("not clicked", "NotClicked", "no-click")),
        ({"id": ""}, "id", "1 to 1024"),
        ({"sequence": 0.5}, "sequence", "integer"),
        ({"price": 3}, "price", "under values"),
        ({"values": [1]}, "values", "an object"),
        ({"values": {"price": 1e39}}, "values.price", "finite in float32"),
        ({"values": {"tags": [[1]]}}, "values.tags", "a list of those"),
        ({"values": {"tags": ["x" * 1000] * 5}}, "values", "4096 bytes"),
    ],
)
def test_a_bad_event_is_refused_by_its_place_and_field(change, field, words):
    with pytest.raises(InvalidRequest, match=words) as refusal:
        parse_events(orjson.dumps({"events": [GOOD, GOOD | change]}))
    assert refusal.value.field == f"events[1].{field}"


@pytest.mark.parametrize(
    ("body", "field"),
    [
        (b"", "body"),
        (b"[]", "body"),
        (b"{}", "events"),
        (b'{"events":{}}', "events"),
        (b'{"events":[3]}', "events[0]"),
        (b'{"events":[],"more":1}', "more"),
        (b'{"events":[{"user":1,"item":1,"action":"clicked"}]}', "events[0].time"),
        (b'{"events":[{"user":1,"item":1,"action":"clicked","time":NaN}]}', "events[0].time"),
        (b'{"events":[{"user":1,"user":2,"item":1,"action":"clicked","time":1}]}', "user"),
        (b'{"events":[{"user":"\\ud800","item":1,"action":"clicked","time":1}]}', "body"),
        pytest.param(orjson.dumps({"events": [GOOD] * (MAX_EVENTS + 1)}), "events", id="too many"),
    ],
)
def test_a_bad_body_is_refused(body, field):
    with pytest.raises(InvalidRequest) as refusal:
        parse_events(body)
    assert refusal.value.field == field


def test_a_body_may_reach_its_limits():
    body = orjson.dumps({"events": [GOOD] * MAX_EVENTS}).ljust(MAX_BODY_BYTES)
    assert len(parse_events(body)) == MAX_EVENTS
    with pytest.raises(BodyTooLarge):
        parse_events(body + b" ")
