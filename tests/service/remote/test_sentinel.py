"""Redis behind Sentinels, with passwords and TLS for both, and a database number."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from types import SimpleNamespace
from urllib.parse import quote

import pytest
from redis import ResponseError

from dinserve.errors import RemoteError
from dinserve.rows.remote.connection import connected
from dinserve.rows.remote.connection.urls import address_of, check_url, sentinel_url
from dinserve.updates import UpdateError
from tests.models import by_ids, spelt_out
from tests.redis_servers import RedisServer, SentinelServer
from tests.servers import wait_for
from tests.service.remote.days import dinserve
from tests.service.remote.users import PASSWORD, SENTINEL_RULES, documented, refusals, user_options

SENTINEL_PASSWORD = "0ther s3cret&@/+"


@pytest.fixture
def watched(tls):
    """A primary, its two replicas and three Sentinels, which are quick to learn of each other."""
    secure, trust = [*tls[0], "--tls-replication", "yes"], tls[1]
    users = user_options(**{name: documented(name, "A database") for name in ("server", "publisher")})
    options = *secure, *users, "--masterauth", PASSWORD, "--repl-diskless-sync-delay", 0
    with ExitStack() as stack:
        nodes = [stack.enter_context(RedisServer(*options, password=PASSWORD, tls=True)) for _ in range(3)]
        for replica in nodes[1:]:
            replica.client.replicaof("127.0.0.1", nodes[0].port)
        wait_for(lambda: all(each.client.info()["master_link_status"] == "up" for each in nodes[1:]))
        sentinels = [stack.enter_context(SentinelServer([], *secure, password=PASSWORD, tls=True)) for _ in range(3)]
        for each in sentinels:
            send = each.client.execute_command
            send("ACL", "SETUSER", "asker", "on", f">{SENTINEL_PASSWORD}", *SENTINEL_RULES)
            send("SENTINEL", "DEBUG", "publish-period", 200, "info-period", 200, "ping-period", 200)
            send("SENTINEL", "DEBUG", "tilt-trigger", 60_000)  # A busy machine would make it stop acting.
            send("SENTINEL", "MONITOR", "ads", "127.0.0.1", nodes[0].port, 2)
            send("SENTINEL", "SET", "ads", "auth-pass", PASSWORD, "failover-timeout", 2000)
        wait_for(
            lambda: all((state(each)["num-other-sentinels"], state(each)["num-slaves"]) == (2, 2) for each in sentinels)
        )
        hosts = ",".join(f"127.0.0.1:{each.port}" for each in sentinels)
        login = f"sentinel_username=asker&sentinel_password={quote(SENTINEL_PASSWORD, safe='')}"
        url = f"rediss+sentinel://{{}}:{PASSWORD}@{hosts}/ads/3{trust}&{login}"
        yield SimpleNamespace(nodes=nodes, sentinels=sentinels, url=url.format)


def state(sentinel):
    return sentinel.client.sentinel_master("ads")


def fail_over(sentinel):
    with suppress(ResponseError):  # It may not yet know that a replica is good.
        return sentinel.client.execute_command("SENTINEL", "FAILOVER", "ads")


def assert_no_secret(*texts):
    assert "s3cret" not in " ".join(map(str, texts))


def test_failovers_under_load_give_no_wrong_score_and_no_silently_stale_one(watched, deploy, from_files, capsys):
    nodes, sentinels = watched.nodes, watched.sentinels
    updater = deploy(watched.url("publisher")).publish("--min-rows", 0).updater
    assert list(nodes[0].client.info("keyspace")) == ["db3"]
    server = deploy(watched.url("server")).serve("--cache-rows", 0)
    by_price = {from_files(spelt_out([1], [], price=[each]))["scores"][0]: each for each in (1, 2, 3, 4)}
    stop, outcomes = threading.Event(), []

    def ask():
        """Notes the price that each score shows, or how it was flagged."""
        while not stop.is_set():
            reply = server.client.post("/predict", json=by_ids([1], [])).json()
            if "error" in reply:
                outcomes.append(reply["error"]["code"])
                assert_no_secret(reply)
            else:
                price = by_price[reply["scores"][0]]
                outcomes.append("stale" if reply.get("degraded") == {"stale:updates": [0]} else price)

    def until(outcome):
        """Returns the outcomes up to then."""
        start = len(outcomes)
        wait_for(lambda: outcomes[start:][-10:] == [outcome] * 10 or any(each.done() for each in askers))
        return set(outcomes[start:])

    def reprice(price):
        def is_delivered():
            with suppress(UpdateError):
                return updater.update(items={1: {"price": price}})

        wait_for(is_delivered)

    def primary():
        return next(each for each in nodes if each.port == state(sentinels[-1])["port"])

    reprice(1)
    wait_for(lambda: server.client.post("/predict", json=by_ids([1], [])).json()["scores"][0] in by_price)
    with ThreadPoolExecutor(2) as pool:
        askers = [pool.submit(ask) for _ in range(2)]
        try:
            until(1)
            # The old primary stays up, and can't be told that it is deposed.
            nodes[0].client.execute_command("ACL", "SETUSER", "default", "-slaveof", "-replicaof", "-client|kill")
            with pytest.raises(RemoteError, match="failed over during"), connected(watched.url("publisher")):
                wait_for(lambda: fail_over(sentinels[0]))
                wait_for(lambda: all(state(each)["port"] != nodes[0].port for each in sentinels))
            assert "unavailable" not in until("stale")
            reprice(2)
            assert until(2) <= {"stale", 2}
            assert nodes[0].client.info()["role"] == "master"
            nodes[0].kill()

            # The next one dies with an update that its replica never got, and a Sentinel hangs.
            second, (last,) = primary(), [each for each in nodes[1:] if each is not primary()]
            wait_for(
                lambda: last.client.info()["master_repl_offset"] and last.client.info()["master_port"] == second.port
            )
            wait_for(lambda: last.client.info()["master_link_status"] == "up")
            last.client.config_set("masterauth", "wrong")
            second.client.client_kill_filter(_type="replica")
            sentinels[0].process.send_signal(signal.SIGSTOP)
            reprice(3)
            until(3)
            since = len(outcomes)
            for each in (second, sentinels[0]):
                each.kill()
            for each in sentinels[1:]:
                each.client.execute_command("SENTINEL", "SET", "ads", "down-after-milliseconds", 1000)
            wait_for(lambda: primary() is last)
            until("stale")
            assert set(outcomes[since:]) <= {3, "unavailable", "stale"}
            reprice(4)
            assert until(4) <= {"stale", 4}

            # The one Sentinel that is left can't know what the others have done.
            sentinels[1].kill()
            assert until("stale") <= {4, "stale"}
            with pytest.raises(UpdateError, match="it reaches only 1 of the 3 Sentinels") as refused:
                updater.catch_up()
        finally:
            stop.set()
            for each in askers:
                each.result()
    assert not refusals(last, sentinels[2])
    assert "no Sentinel can confirm the primary of 'ads'" in server.log
    assert "Traceback" not in server.log
    assert_no_secret(server.log, refused.value, capsys.readouterr())


def test_each_mistake_in_a_url_is_named_without_its_passwords(needs_redis):
    with (
        RedisServer(password=PASSWORD) as node,
        SentinelServer([f"monitor ads 127.0.0.1 {node.port} 1"], password=PASSWORD * 2) as sentinel,
    ):
        right = f"redis+sentinel://:{PASSWORD}@127.0.0.1:{sentinel.port}/ads?sentinel_password={PASSWORD * 2}"
        dinserve("versions", "--redis-url", right)
        for url, cause in [
            (right.replace(PASSWORD, "s3cret", 1), "Redis: invalid username-password"),
            (right + "x", f"{sentinel.port}: invalid username-password"),
            (right.partition("?")[0], f"{sentinel.port}: Authentication required"),
            (right.replace("/ads", "/other"), "No such master"),
            (sentinel.url, "this is a Sentinel"),
            *[
                (malformed, "percent-encoded")
                for malformed in (
                    right.replace("/ads", ""),
                    right.replace("/ads", "/ads/first"),
                    right.replace("/ads", ",/ads"),
                    right.replace("/ads", "x/ads"),
                    right.replace("-", "/", 1),
                    *(right + each for each in ("&s3cret", "&s3cret=1", "#s3cret", "@s3cret")),
                )
            ],
        ]:
            with pytest.raises(SystemExit, match=cause) as stopped:
                dinserve("versions", "--redis-url", url)
            assert_no_secret(stopped.value)


def test_the_update_log_is_found_by_the_sentinels_and_the_name_alone():
    url = check_url("redis+sentinel://one,[::1]:26380/ads")
    assert sentinel_url(url).hosts == [("one", 26379), ("::1", 26380)]
    assert address_of(url) == address_of("redis+sentinel://u:p@[::1]:26380,one:26379/ads/0?sentinel_password=q")
    assert len({address_of(each) for each in (url, f"{url}/1", f"{url}2")}) == 3
