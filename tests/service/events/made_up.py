"""Events that tie, repeat and replace each other, and what a store must hold of them, worked out the slow way."""

from collections import defaultdict
from itertools import pairwise

from dinserve.events.event import SECOND, Event

ACTIONS = "clicked", "not_clicked", "searched"
START = 1_700_000_000 * SECOND
FOREVER = 2**62


def event(item, second=0, action="clicked", user="ann", **more):
    return Event(user, item, START + second * SECOND, action, **more)


def made_up(random, user, count, lead=None):
    """With `lead`, events replace only those that are not_clicked, and only so many are clicked."""
    events, ranks = [], set()
    for _ in range(count):
        action, second = random.choice(ACTIONS), random.randrange(count // 2)
        event_id = random.choice([None, random.randrange(count // 3)])
        if lead is not None and event_id is not None:
            action, second = "clicked" if event_id < lead and random.random() < 0.5 else "not_clicked", event_id
        elif lead is not None and action == "clicked":
            continue
        rank = event_id, second, action == "not_clicked"
        if event_id is None or rank not in ranks:  # Between two of one rank, it is the order of arrival that decides.
            ranks.add(rank)
            item, values = random.choice([1, 2, 10, 'a,\n"é']), random.choice([None, {"n": random.choice([None, 0.5])}])
            events.append(event(item, second, action, user, id=event_id, sequence=random.choice([0, 0, -1, 2, 10])))
            events[-1] = events[-1]._replace(values=values)
    return events


def standing(events):
    """Without bounds."""
    by_id = defaultdict(list)
    for each in events:
        by_id[repr(each) if each.id is None else each.id].append(each)
    return [max(rivals, key=lambda each: (each.time, each.action != "not_clicked")) for rivals in by_id.values()]


def held(past, user, action, now=FOREVER, most=None):
    recent = past.before(action, now, most)
    rows = zip(recent.items, recent.times, recent.ids, recent.sequences, recent.values, strict=True)
    return [Event(user, item, time, action, id, sequence, values or None) for item, time, id, sequence, values in rows]


def in_batches(random, events):
    """Shuffled, and a third of them twice."""
    sent = events + random.sample(events, len(events) // 3)
    random.shuffle(sent)
    cuts = [0, *sorted(random.sample(range(len(sent)), random.randrange(len(sent) // 4))), len(sent)]
    return [sent[start:stop] for start, stop in pairwise(cuts)]
