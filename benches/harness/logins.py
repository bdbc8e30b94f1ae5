"""What a user's credential costs once it is cached, beside a fixed key."""

import json
from collections.abc import Collection
from contextlib import closing
from dataclasses import replace
from statistics import median

from .h2load import Load
from .lab import KEY, PLACEHOLDER
from .postern import Postern
from .proxy import AUTHORIZATION, fetch
from .table import Table
from .turns import POSTERN, Bench, LoadTurn, paired_ratio

MOST = 1.1
FIXED = 'secret = "file:../../key"'
TOKEN_URL = "https://token.names.test/"
CLIENT = f'token_url = "{TOKEN_URL}", client_id = "bench"'
FEDERATION = f'token_url = "{TOKEN_URL}", federation_rule_id = "a", organization_id = "b"'
GOOGLE = {"type": "authorized_user", "token_uri": TOKEN_URL} | dict.fromkeys(
    ["client_id", "client_secret", "refresh_token"], "bench"
)
ISSUING = """operations.small = "GET /small"
operations.login = { request = "GET /token", issues = "/access_token" }"""
# The row's name, its title, and the keys of its service.
KINDS = {
    "issued-token": ("Issued by the service", f"{FIXED}\n{ISSUING}"),
    "session-secret": ("Given with the session", 'secret = "session:user"'),
    "token-exchange": (
        "Exchanged token",
        f'oauth2 = {{ grant = "token_exchange", subject_token = "session:user", {CLIENT} }}',
    ),
    "command": ("Printed by a command", f'secret = "command:echo {KEY}"'),
    "path-segment": ("In the path", f'{FIXED}\ncredential = ["/bot{{}}/"]'),
    # nginx checks no body, so the header has the key too, and is swapped as well.
    "body-field": (
        "In a JSON field",
        FIXED
        + '\ncredential = ["Authorization: Bearer {}", { field = "key", operations = "all" }]',
    ),
    "refresh-token": ("Login", f'oauth2 = {{ grant = "refresh_token", {CLIENT} }}'),
    "chatgpt-plan": (
        "ChatGPT plan",
        f'preset = "chatgpt"\noperations.small = "GET /small"\noauth2 = {{ {CLIENT} }}',
    ),
    "google": ("Google's token", 'google = true\nproject = "bench"\nsecret = "file:google.json"'),
    "workload-identity": (
        "Workload identity",
        f'provider = "anthropic"\n{FIXED}\nworkload_identity = {{ {FEDERATION} }}',
    ),
}


def configure(postern: Postern) -> None:
    services = {"fixed": FIXED} | {name: keys for name, (_, keys) in KINDS.items()}
    config = f"[profile.logins]\nservices = {list(services)}\nrequests_per_second = 10000000\n"
    config += "max_connections = 4096\n"
    for name, keys in services.items():
        config += f'[service.{name}]\nhosts = ["{name}.names.test"]\n'
        config += f'placeholder = "{PLACEHOLDER}"\n{keys}\n'
    (postern.folder / "extra/google.json").write_text(json.dumps(GOOGLE))
    (postern.folder / "extra/logins.toml").write_text(config)
    postern.admin("POST", "/v1/reload")
    for name in ("refresh-token", "chatgpt-plan"):
        postern.admin("PUT", f"/v1/logins/{name}/default", {"refresh_token": KEY[::-1]})
    change = {"profile": "logins", "secrets": {"user": KEY}}
    postern.admin("PATCH", f"/v1/sessions/{postern.session['id']}", change)


def load(service: str, row: str) -> Load:
    """Both sides of a row send the same body."""
    origin = f"https://{service}.names.test"
    if service == "path-segment":
        return Load(url=f"{origin}/bot{PLACEHOLDER}/small", headers={})
    if row == "body-field":
        body = json.dumps({"text": "a" * 1000, "key": PLACEHOLDER}).encode()
        headers = {**AUTHORIZATION, "content-type": "application/json"}
        return Load(url=f"{origin}/small", headers=headers, body=body)
    return Load(url=f"{origin}/small")


def issued_headers(postern: Postern) -> dict[str, str]:
    """With the placeholder of a token that the origin has just issued."""
    postern.take_traffic()
    with postern.recording(1), closing(postern.connect(host="issued-token.names.test")) as link:
        _, body = fetch(link, "/token")
    return {"authorization": f"Bearer {json.loads(body)['access_token']}"}


def measure(bench: Bench, chosen: Collection[str]) -> int:
    if not chosen:
        return 0
    table = Table("A user's credential (µs)", "Kind", "It", "A fixed key", "Ratio", "Target")
    with Postern(bench.lab, bench.options.binaries[POSTERN]) as postern:
        configure(postern)
        for name in chosen:
            loads = {it: load(it, name) for it in (name, "fixed")}
            if name == "issued-token":
                loads[name] = replace(loads[name], headers=issued_headers(postern))
            seconds = bench.options.seconds
            samples = bench.alternate({it: LoadTurn(postern, loads[it], seconds) for it in loads})
            own, fixed = samples[name], samples["fixed"]
            ratio = paired_ratio(own, fixed)
            cells = KINDS[name][0], median(own), median(fixed), ratio
            table.row(*cells, f"{MOST}: {table.verdict(met=ratio <= MOST)}")
    return table.missed
