"""Clients that put their key in a path, a form or a JSON body."""

from urllib.parse import parse_qs

from origins.web import Response, files
from world import REAL_KEY

TELEGRAM = """
import os, telebot
bot = telebot.TeleBot(os.environ["TELEGRAM_BOT_TOKEN"])
bot.get_me()
bot.send_message(7, bot.token)
print(bot.download_file(bot.get_file("f").file_path).decode())
bot.log_out()
"""
ABILITIES = """can_join_groups can_read_all_group_messages supports_guest_queries
    supports_inline_queries can_connect_to_business has_main_web_app has_topics_enabled
    allows_users_to_create_topics has_topic_sidebar can_manage_bots supports_join_request_queries
    needs_inline_query_location""".split()
APPRISE = """
import os, apprise
token = os.environ["PUSHOVER_TOKEN"]
assert apprise.Apprise(f"pover://user@{token}").notify(token)
"""
POSTHOG = """
import os, posthog
key = os.environ["POSTHOG_KEY"]
properties = {"note": key, "url": "/?a=1&b=2"}
print(posthog.Posthog(key).get_all_flags("ada", person_properties=properties))
"""


def python(sandbox, program, **options):
    (sandbox.home / "program.py").write_text(program)
    return sandbox.run("python program.py", **options)


def test_a_telegram_bot_has_its_token_in_the_path(world, new_sandbox):
    results = {
        "getMe": {"id": 1, "is_bot": True, "first_name": "Bot"} | dict.fromkeys(ABILITIES, False),
        "sendMessage": {"message_id": 1, "date": 1, "chat": {"id": 7, "type": "private"}},
        "getFile": {"file_id": "f", "file_unique_id": "u", "file_path": "a.txt"},
    }
    paths = {f"/bot{REAL_KEY}/{name}": {"ok": True, "result": it} for name, it in results.items()}
    paths[f"/file/bot{REAL_KEY}/a.txt"] = f"from {REAL_KEY}".encode()
    seen = world.serve("api.telegram.org", files(paths))
    sandbox = new_sandbox(profile="places")
    output = python(sandbox, TELEGRAM, succeeds=False)
    assert "from ****" in output
    assert [request.path for request in seen] == list(paths)
    assert parse_qs(seen[1].query)["text"][0].startswith("1234567890:")
    sandbox.record(path="/botREDACTED/logOut", decision="deny")
    assert REAL_KEY not in str(sandbox.audit())


def test_apprise_sends_a_form_to_pushover(world, new_sandbox):
    seen = world.serve("api.pushover.net", lambda _: Response.json({"status": 1}))
    sandbox = new_sandbox(profile="places")
    python(sandbox, APPRISE)
    form = parse_qs(seen[0].body.decode())
    assert form["token"] == [REAL_KEY]
    assert form["message"] == [sandbox.run("printf $PUSHOVER_TOKEN")]


def test_posthog_sends_json(world, new_sandbox):
    seen = world.serve("us.i.posthog.com", lambda _: Response.json({"featureFlags": {"new": True}}))
    assert "'new': True" in python(new_sandbox(profile="places"), POSTHOG)
    body = seen[0].json()
    assert body["api_key"] == REAL_KEY
    properties = body["person_properties"]
    assert properties["note"].startswith("postern-")
    assert properties["url"] == "/?a=1&b=2"
