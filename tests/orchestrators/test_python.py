"""The installed wheel. Most tests run once with each of its two clients."""

import asyncio
import inspect
import json
import re
import threading
import time
import traceback
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from itertools import islice

import httpx
import postern
import pytest
from anyio.from_thread import start_blocking_portal
from postern import (
    ApiError,
    AsyncPostern,
    EventGap,
    Postern,
    PosternError,
    Unreachable,
    WebhookError,
    verify_webhook,
)
from standardwebhooks import Webhook

from origins.web import Response
from support import COST_OF_A_CALL, INSTALLED, WEBHOOK_SECRET, operation_ids
from world import WEB_ADDRESS, eventually


class Blocking:
    """Gives the async client the other's interface, by running it on another thread's loop."""

    def __init__(self, portal, client):
        self._portal, self._client = portal, client

    def __getattr__(self, name):
        def method(*arguments, **keywords):
            result = getattr(self._client, name)(*arguments, **keywords)
            if inspect.isasyncgen(result):
                return iter(lambda: self._portal.call(lambda: anext(result, None)), None)
            if inspect.iscoroutine(result):
                return self._portal.call(lambda: result)
            return self._portal.wrap_async_context_manager(result)

        return method


@pytest.fixture(params=["sync", "async"])
def connect(request):
    if request.param == "sync":
        yield Postern
    else:
        with start_blocking_portal() as portal:
            yield lambda *it, **more: Blocking(portal, AsyncPostern(*it, **more))
            portal.call(portal.stop, True)


@pytest.fixture
def client(connect, node, relay):
    return connect(relay.url, node.token)


@pytest.fixture
def name():
    return f"n{uuid.uuid4().hex}"


@contextmanager
def refused(status, message=""):
    with pytest.raises(ApiError) as caught:
        yield
    assert caught.value.status == status
    assert message in caught.value.message in str(caught.value)


def in_background(work):
    return ThreadPoolExecutor(1).submit(work)


def test_the_wheel_is_of_this_version_and_has_every_call(admin):
    assert postern.__file__.startswith(str(INSTALLED))
    assert postern.__version__ == admin.get_status().version
    for operation in operation_ids():
        method = re.sub("([A-Z])", r"_\1", operation).lower()
        assert getattr(Postern, method).__doc__ == getattr(AsyncPostern, method).__doc__ is not None


@pytest.mark.usefixtures("ledger")
def test_every_response_that_needs_no_argument_has_its_type(client):
    called = 0
    for name, method in inspect.getmembers(Postern, inspect.isfunction):
        signature = inspect.signature(method)
        required = [it for it in signature.parameters.values() if it.default is it.empty]
        if len(required) == 1 and re.match("(get|list|read|report|check|who|reload)", name):
            assert isinstance(getattr(client, name)(), signature.return_annotation)
            called += 1
    assert called >= 14


def test_a_session_outlives_its_idle_timeout_and_ends_with_its_block(client, admin):
    with client.session(profile="default", idle_timeout=timedelta(seconds=2)) as session:
        idle = admin.create_session(profile="default", idle_timeout="3s")
        eventually(lambda: admin.get_session(idle.id).state == "expired")
        assert admin.get_session(session.id).state == "active"
        assert session.token in session.env["HTTPS_PROXY"]
    assert admin.get_session(session.id).state == "ended"


@pytest.mark.parametrize("failure", [ZeroDivisionError, KeyboardInterrupt])
def test_a_session_ends_when_its_block_fails(node, admin, failure):
    with pytest.raises(failure), admin.session(profile="default") as session:
        raise failure
    assert admin.get_session(session.id).state == "ended"


def test_a_session_is_ended_through_an_outage(client, admin, relay, caplog):
    with pytest.raises(ZeroDivisionError), client.session(profile="default") as session:
        relay.set("down")
        in_background(
            lambda: (eventually(lambda: "ending session" in caplog.text), relay.set(None))
        )
        raise ZeroDivisionError
    assert admin.get_session(session.id).state == "ended"


def test_keepalives_go_on_after_a_failure_and_stop_once_the_session_is_over(
    client, admin, relay, caplog
):
    with client.session(profile="default", idle_timeout="3s") as session:
        eventually(lambda: b"/keepalive" in relay.sent)
        relay.set("lose_response")
        eventually(lambda: "no response" in caplog.text)
        admin.end_session(session.id)
        eventually(lambda: "has ended" in caplog.text)


def test_a_session_whose_creation_was_not_heard_of_is_ended(client, admin, relay, name):
    relay.set("lose_response")
    with pytest.raises(Unreachable), client.session(profile="default", labels={"test": name}):
        pass
    assert [it.state for it in admin.list_sessions(label=[f"test={name}"]).sessions] == ["ended"]


@pytest.mark.parametrize("fault", [None, "lose_response"])
def test_a_failed_creation_does_not_end_the_session_that_has_the_id(
    client, admin, relay, name, fault
):
    admin.create_session(profile="default", id=name)
    relay.set(fault)
    with pytest.raises(PosternError), client.session(profile="default", id=name, budget_usd=1):
        pass
    assert admin.get_session(name).state == "active"


@pytest.mark.parametrize("turns", [1, None], ids=["while it is made", "in its block"])
def test_a_session_ends_however_often_its_task_is_cancelled(node, admin, name, turns):
    async def job(client, started):
        async with client.session(profile="default", id=name):
            started.set()
            await asyncio.Future()

    async def main():
        async with AsyncPostern(node.url, node.token) as client:
            task = asyncio.create_task(job(client, started := asyncio.Event()))
            await (asyncio.sleep(0) if turns else started.wait())
            while task.cancel():
                await asyncio.sleep(0.001)
            assert task.cancelled()

    asyncio.run(main())
    assert admin.get_session(name).state == "ended"


def test_a_session_leaves_no_thread(node):
    with Postern(node.url, node.token) as client, client.session(profile="default"):
        keepers = [it for it in threading.enumerate() if "_keep_alive" in it.name]
    assert keepers
    eventually(lambda: not any(it.is_alive() for it in keepers))


def test_a_grant_is_added_and_revoked(client):
    with client.session(profile="default") as session:
        grant = client.create_grant(
            session.id, allow="a.example.com", expires_in=timedelta(hours=1)
        )
        assert [it.id for it in client.list_grants(session.id).grants] == [grant.id]
        client.revoke_grant(session.id, grant.id)
        assert client.list_grants(session.id).grants == []
        with refused(403, "grantable"):
            client.create_grant(session.id, allow="example.org")


def test_following_misses_and_repeats_nothing_across_a_crash(client, admin, node, relay, name):
    admin.put_pool(name, budget_usd=1)
    start = admin.list_events(after="latest").next
    events = client.follow_events(after=start, pool=name, type=["pool.changed"])
    seen = []
    reader = in_background(lambda: seen.extend(it.data.new.budget_usd for it in islice(events, 3)))
    eventually(lambda: b"follow=true" in relay.sent)
    admin.put_pool(name, budget_usd=2)
    eventually(lambda: seen)
    relay.set("down")
    admin.put_pool(name, budget_usd=3)
    node.kill()
    node.start()
    relay.set(None)
    eventually(lambda: b"follow=true" in relay.sent)
    admin.put_pool(name, budget_usd=4)
    reader.result(60)
    assert seen == [2, 3, 4]


def test_following_from_the_latest_keeps_its_place_before_any_event(client, admin, relay, name):
    reader = in_background(lambda: next(client.follow_events(after="latest", type=["pool.*"])))
    eventually(lambda: b"follow=true" in relay.sent)
    relay.set("down")
    admin.put_pool(name, budget_usd=1)
    relay.set(None)
    assert reader.result(60).pool == name


def test_following_tells_of_a_gap(client):
    with pytest.raises(EventGap):
        next(client.follow_events(after=10**9))


def test_following_gives_up(client, relay):
    reader = in_background(
        lambda: next(client.follow_events(type=["token.*"], after="latest", retry_for=0.3))
    )
    eventually(lambda: b"follow=true" in relay.sent)
    relay.set("down")
    assert isinstance(reader.exception(60), Unreachable)
    # It does not wait at all for a server that has never answered.
    assert isinstance(
        in_background(lambda: next(client.follow_events())).exception(60), Unreachable
    )


def test_following_stops_when_its_token_is_revoked(connect, admin, relay, name):
    viewer = connect(relay.url, admin.create_token(name=name, role="viewer").token)
    reader = in_background(lambda: next(viewer.follow_events(after="latest", type=["pool.*"])))
    eventually(lambda: b"follow=true" in relay.sent)
    admin.revoke_token(name)
    assert reader.exception(60).status == 401


@pytest.mark.usefixtures("ledger")
def test_the_ledger_is_exported_in_pages(client):
    entries = list(client.export_ledger(page_size=2))
    assert [it.cost_usd for it in entries] == [Decimal(COST_OF_A_CALL)] * 5
    assert len({it.request_id for it in entries}) == 5
    assert entries[0].labels == {"team": "red"}
    assert list(client.export_ledger(after=entries[2].cursor)) == entries[3:]
    assert client.report_usage(by=["model", "label:team"], since=entries[1].time).rows[0].calls == 4


def test_audit_lines_are_read(client, admin):
    with admin.session(profile="default", way="gateway") as session:
        url = f"{session.env['ANTHROPIC_BASE_URL']}/nowhere"
        assert httpx.get(url, headers={"x-api-key": session.token}).is_error
    lines = eventually(
        lambda: [it for it in client.follow_audit(session=session.id) if "gap" not in it]
    )
    assert [(it["via"], it["decision"]) for it in lines] == [("gateway", "deny")]


@pytest.mark.parametrize("amount", ["1E-9", "1E+3", "8999999999.999999999"])
def test_money_is_exact(client, name, amount):
    assert client.put_pool(name, budget_usd=Decimal(amount)).budget_usd == Decimal(amount)


def test_a_time_without_a_zone_is_refused(client):
    with pytest.raises(ValueError, match="time zone"):
        client.report_usage(since=datetime(2027, 1, 1))


def test_an_error_has_the_message_of_the_api(client, connect, node):
    with refused(404, "there is no pool nowhere"):
        client.get_pool("nowhere")
    with refused(400, "nonesuch"):
        client.create_session(profile="nonesuch")
    with refused(401):
        connect(node.url, "wrong").list_pools()


def test_an_id_cannot_name_another_path(client, admin, name):
    admin.create_session(profile="default", id=name)
    for id in [f"{name}?", f"{name}#", f"x/../{name}", f"{name}/keepalive"]:
        with refused(400, id):
            client.end_session(id)
    for id in ["", ".", ".."]:
        with pytest.raises(ValueError, match="not an id"):
            client.revoke_grant(name, id)
    assert admin.get_session(name).state == "active"


def test_a_silent_server_times_out(connect, node, relay):
    relay.set("silent")
    with pytest.raises(Unreachable, match="Timeout"):
        connect(relay.url, node.token, timeout=0.2).list_pools()


@pytest.mark.parametrize(
    "response",
    [
        Response(b"<html>", 502),
        Response(b"<html>"),
        Response.json({"token": "a-secret"}),
        Response(status=307, headers={"location": "/elsewhere"}),
    ],
)
def test_another_server_gives_a_clear_error(connect, stand_ins, response):
    seen = stand_ins.serve("other.test", lambda _: response)
    with pytest.raises(PosternError, match="not Postern's|not the API") as caught:
        connect("http://other.test", "token").get_credentials("run-7")
    assert len(seen) == 1
    assert "a-secret" not in f"{caught.value} {caught.value.__context__}"


def test_tls_is_verified_and_no_proxy_is_used(connect, stand_ins, monkeypatch):
    seen = stand_ins.serve("admin.test", lambda _: Response.json({"pools": []}))
    monkeypatch.setenv("HTTPS_PROXY", f"http://{WEB_ADDRESS}:1")
    monkeypatch.setenv("POSTERN_ADMIN_URL", "https://admin.test/")
    monkeypatch.setenv("POSTERN_ADMIN_TOKEN", "from-the-environment\n")
    with pytest.raises(Unreachable, match="CERTIFICATE_VERIFY_FAILED"):
        connect().list_pools()
    monkeypatch.setenv("SSL_CERT_FILE", f"{stand_ins.folder}/roots.pem")
    assert connect().list_pools().pools == []
    assert [it.headers["authorization"] for it in seen] == ["Bearer from-the-environment"]
    with pytest.raises(ValueError, match="token"):
        connect(token="")


def test_no_token_is_printed(admin, node, name):
    made = admin.create_token(name=name, role="viewer")
    with admin.session(profile="default") as session, pytest.raises(ValueError) as caught:
        Postern(node.url, f"{node.token}\n{node.token}")
    printed = f"{made} {made!r} {session} {[session]} {vars(admin)}"
    printed += "".join(traceback.format_exception(caught.value))
    assert name in printed and session.id in printed
    assert not [it for it in [made.token, session.token, node.token] if it in printed]


def signed(body, at):
    signature = Webhook(WEBHOOK_SECRET).sign("1", datetime.fromtimestamp(at, UTC), body)
    return {"Webhook-Id": "1", "Webhook-Timestamp": str(at), "Webhook-Signature": signature}


def test_a_delivery_is_verified(delivery):
    body, headers = delivery
    event = verify_webhook(WEBHOOK_SECRET, body, headers)
    assert (event.type, event.data.budget_usd) == ("pool.created", Decimal("12.5"))
    for arguments in [
        (WEBHOOK_SECRET, body.replace(b"12.5", b"99.5"), headers),
        (WEBHOOK_SECRET.replace("YSB", "ZSB"), body, headers),
        (WEBHOOK_SECRET, body, {}),
        (WEBHOOK_SECRET, body, headers | {"webhook-signature": "v1,é"}),
        (WEBHOOK_SECRET, body, signed(body, int(time.time()) - 600)),
    ]:
        with pytest.raises(WebhookError):
            verify_webhook(*arguments)


def test_the_events_of_a_newer_server_are_read(delivery):
    def read(changes):
        body = json.dumps(json.loads(delivery[0]) | changes).encode()
        return verify_webhook(WEBHOOK_SECRET, body, signed(body, int(time.time())))

    assert read({"weather": "fine"}).type == "pool.created"
    event = read({"type": "pool.painted"})
    assert (event.type, event.pool, event.raw["type"]) == ("unknown", "delivered", "pool.painted")
