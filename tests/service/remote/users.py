"""Redis users with the permissions that the manual gives."""

import re

from tests.cases import ROOT

PASSWORD = "s3cret-word"
_MANUAL = (ROOT / "docs" / "redis.md").read_text()


def documented(user, *needs):
    """The rules of the `server` or the `publisher`, with those in the table's rows that start with `needs`."""
    rules = re.search(rf"^user {user} on >PASSWORD (.*(\n  .*)*)", _MANUAL, re.MULTILINE)[1].split()
    for need in needs:
        rules += re.search(rf"^\| {need}.*? \| `(.*)` \|", _MANUAL, re.MULTILINE)[1].replace("\\", "").split()
    return rules


SENTINEL_RULES = re.search(r"A Sentinel's user needs `(.*)`", _MANUAL)[1].split()
UNDANGEROUS = ["~*", "+@all", "-@dangerous"]


def user_options(**users):
    """For redis-server, so that they outlast a restart."""
    return [each for name, rules in users.items() for each in ("--user", name, "on", f">{PASSWORD}", *rules)]


def url_as(user, server):
    return f"redis://{user}:{PASSWORD}@127.0.0.1:{server.port}"


def refusals(*servers):
    return [(each["username"], each["object"]) for server in servers for each in server.client.acl_log()]
