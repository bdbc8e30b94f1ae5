"""Each client makes the same requests directly and through Postern. The outcomes must match."""

import html
import json
import re
from pathlib import Path

import pytest

from differential import servers
from differential.cases import CASES, REFUSED
from differential.servers import HOSTS, PORTS
from test_streams import CHROMIUM
from world import RESOLVER, SUITE, checked_output, run_script

HERE = Path(__file__).parent
CLIENTS = ["curl", "curl-http1", "node", "python", "chromium"]
# By default, every one of the clients rejects these too.
NO_CLIENT = ["tls-1.0", "two-lengths"]
# Variant names, tuples and structs, as Rust's `Debug` prints them.
DEBUG_STRING = re.compile(r"[a-z][A-Z][a-z]{3}|\w\(|\{|os error")
# A page from a file may then call any host. Its clock stands still while a request is open.
BROWSER = f"""{CHROMIUM} --disable-web-security --allow-file-access-from-files
    --user-data-dir=profile --virtual-time-budget=600000 --dump-dom""".replace("\n", "")


class Direct:
    """Runs scripts beside the servers, with no Postern on the way."""

    def __init__(self, world, home):
        self.home, self.roots = home, str(world.folder / "roots.pem")
        (home / "resolv.conf").write_text(f"nameserver {RESOLVER}\n")
        self.run(f"{SUITE}/../../certs/trust.sh {self.roots} chromium")

    def run(self, script):
        names = ["CURL_CA_BUNDLE", "REQUESTS_CA_BUNDLE", "NODE_EXTRA_CA_CERTS", "SSL_CERT_FILE"]
        script = f"mount --bind resolv.conf /etc/resolv.conf\n{script}"
        env = dict.fromkeys(names, self.roots)
        return checked_output(run_script(["unshare", "--mount"], script, self.home, env), True, str)


@pytest.fixture(scope="module")
def direct(world, tmp_path_factory):
    with servers.running(world.root_ca, tmp_path_factory.mktemp("servers")):
        yield Direct(world, tmp_path_factory.mktemp("direct"))


@pytest.fixture(scope="module")
def expected(direct):
    """Gives a client's outcomes without Postern."""
    known = {}

    def of(client):
        if client not in known:
            known[client] = outcomes(direct, client, requests_for(CASES))
        return known[client]

    return of


@pytest.fixture
def sandbox(new_sandbox):
    return new_sandbox(profile="differential", trusting_image=True, by_address=True)


def requests_for(cases, hosts=HOSTS):
    return [
        {
            "name": f"{name} {scheme} {host}",
            "url": f"{scheme}://{host}:{port}{case.path or f'/{name}'}",
            **{key: getattr(case, key) for key in ["method", "upload", "headers", "raw"]},
        }
        for name, case in cases.items()
        for scheme, port in PORTS[case.server].items()
        for host in hosts
        # A service is reached only over TLS.
        if scheme == "https" or host == HOSTS[0]
    ]


def in_page(place, script, first=""):
    (place.home / "page.html").write_text(f'<body><script type="module">{script}</script>')
    page = place.run(f"{first}\n{BROWSER} file://$PWD/page.html")
    return html.unescape(re.search("<body>(.*)</body>", page, re.DOTALL)[1])


def outcomes(place, client, requests, first=""):
    (place.home / "requests.json").write_text(json.dumps(requests))
    if client == "chromium":
        call = f"document.body.textContent = await outcomes({json.dumps(requests)})"
        script = f'import {{ outcomes }} from "file://{HERE}/fetch.mjs"; {call}'
        return json.loads(in_page(place, script, first))
    program = f"node {HERE}/fetch.mjs" if client == "node" else f"python {HERE}/fetch.py {client}"
    return json.loads(place.run(f"{first}\n{program} requests.json"))


def matches(name, without, through):
    case = CASES[name.split()[0]]
    if case.fails_decoded and name.endswith(HOSTS[1]):
        return "error" in through
    if "refusal" in through:
        refusal = json.loads(through["refusal"])
        if DEBUG_STRING.search(refusal["message"]):
            return False
        if case.refused:
            return case.refused in refusal["message"] and "`tunnel`" in refusal["fix"]
        return "error" in without and refusal["code"] == "upstream_unreachable"
    if "error" in without:
        # Postern mends a sloppy response, so a strict client may now take it.
        return "error" in through or not (case.broken or case.refused)
    return without == through and not case.refused


@pytest.mark.parametrize("client", CLIENTS)
def test_the_outcome_is_the_same_through_postern(expected, new_sandbox, client):
    image = client == "chromium"
    sandbox = new_sandbox(profile="differential", trusting_image=image, by_address=True)
    without, through = expected(client), outcomes(sandbox, client, requests_for(CASES))
    misread = [name for name in without if CASES[name.split()[0]].misread_by == client]
    without = without | {name: expected("curl")[name] for name in misread}
    differences = [
        f"{name}: {without[name]}, but through Postern {through[name]}"
        for name in without
        if not matches(name, without[name], through[name])
    ]
    assert not differences, "\n".join(differences)


def test_every_sound_case_works_for_some_client(expected):
    """Or a broken server would pass for a match."""
    working = {name for it in CLIENTS for name, got in expected(it).items() if "status" in got}
    sound = {
        name: case for name, case in CASES.items() if not case.broken and name not in NO_CLIENT
    }
    assert {request["name"] for request in requests_for(sound)} - working == set()


@pytest.mark.parametrize("client", CLIENTS)
def test_the_advised_tunnel_gives_the_direct_outcome(world, expected, new_sandbox, client):
    sandbox = new_sandbox(profile="differential-tunnel", by_address=True)
    roots = world.folder / "roots.pem"
    trust = f"""export CURL_CA_BUNDLE={roots} REQUESTS_CA_BUNDLE={roots} NODE_EXTRA_CA_CERTS={roots}
        {SUITE}/../../certs/trust.sh {roots} chromium >&2"""
    requests = [it for it in requests_for(REFUSED, HOSTS[:1]) if " https " in it["name"]]
    for name, through in outcomes(sandbox, client, requests, trust).items():
        without = expected(client)[name]
        assert through == without or "error" in through.keys() & without.keys(), name


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_an_ntlm_login(direct, sandbox, scheme):
    url = f"{scheme}://{HOSTS[0]}:{PORTS['scripted'][scheme]}/login"
    for place in direct, sandbox:
        assert place.run(f"curl -fsS --ntlm -u user:password {url} {url}") == "welcome" * 2
        assert "welcome" in place.run(f"{BROWSER} {url.replace('//', '//user:password@')}")
        assert place.run(f"curl -sS -w '%{{response_code}}' {url}") == "401"


@pytest.mark.parametrize("way", ["transparent"])
@pytest.mark.parametrize("server", ["scripted", "nginx", "python"])
def test_a_client_that_half_closes(direct, sandbox, server):
    client = f"""python -c 'import socket
stream = socket.create_connection(("{HOSTS[0]}", {PORTS[server]["http"]}))
stream.send(b"GET /large.bin HTTP/1.0\\r\\nHost: {HOSTS[0]}\\r\\n\\r\\n", socket.MSG_MORE)
stream.shutdown(socket.SHUT_WR)
print(stream.makefile("rb").read().split(b"\\r\\n\\r\\n", 1)[1])'"""
    assert sandbox.run(client) == direct.run(client) != "b''\n"
