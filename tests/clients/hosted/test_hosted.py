"""Real SOCKS5 clients, and Vercel's own verifier as the reference for forwarded requests."""

import http.client
import json
import shutil
from contextlib import closing
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from origins.web import Response
from world import PROGRAMS, PROXY, REAL_KEY, WEB_ADDRESS

HERE = Path(__file__).parent
MODULES = Path(shutil.which("go-fetch")).parent.parent / "node_modules"
NODE = f"NODE_PATH={MODULES} NODE_USE_ENV_PROXY= node"
CURL = 'curl -sS -H "Authorization: Bearer $ECHO_KEY"'
# With socks5:// the client resolves the name, and the proxy is given an address.
CLIENTS = {
    "curl-name": ("socks5h", CURL),
    "curl-address": ("socks5", f"{CURL} --resolve api.echo.test:443:{WEB_ADDRESS}"),
    "curl-ipv6": ("socks5", f"{CURL} --resolve 'api.echo.test:443:[2001:db8::1]'"),
    "requests": ("socks5h", f"python {PROGRAMS}/fetch.py requests"),
    "httpx": ("socks5", f"python {PROGRAMS}/fetch.py httpx"),
    "node": ("socks5h", f"{NODE} {HERE}/fetch.cjs"),
}
ISSUER, AUDIENCE = "https://oidc.vercel.com/acme", "https://egress.test/vercel"


@pytest.fixture
def way():
    return "connect"


def through_socks(scheme, password="$POSTERN_TOKEN"):
    url = f"{scheme}://postern:{password}@{PROXY}"
    return f"export https_proxy={url} HTTPS_PROXY={url}\n"


@pytest.mark.parametrize("client", CLIENTS)
def test_the_key_is_swapped_and_scrubbed_over_socks5(world, sandbox, client):
    seen = world.serve("api.echo.test", lambda it: Response(it.headers["authorization"].encode()))
    scheme, command = CLIENTS[client]
    assert "Bearer " in sandbox.run(f"{through_socks(scheme)}{command} https://api.echo.test/")
    assert [request.headers["authorization"] for request in seen] == [f"Bearer {REAL_KEY}"]
    sandbox.record(via="socks", host="api.echo.test", status=200)


def test_curl_reads_why_it_is_refused(sandbox):
    answer = sandbox.run(f"{through_socks('socks5h')}curl -si https://other.test/")
    assert "x-postern-refusal: not_allowed" in answer.lower()
    wrong = f"{through_socks('socks5h', 'wrong')}curl -sS https://www.echo.test/"
    assert "rejected by the SOCKS5 server" in sandbox.run(wrong, succeeds=False)


def test_forwarded_requests_are_read_as_vercels_verifier_reads_them(world, new_sandbox):
    sandbox = new_sandbox(settings={"id": "vercel-a"})
    reference = json.loads(sandbox.run(f"{NODE} {HERE}/vercel.cjs {ISSUER} {AUDIENCE}"))
    assert sum(bool(request["url"]) for request in reference["requests"]) == 5
    world.serve("oidc.vercel.com", lambda _: Response.json(reference["keys"]))
    seen = world.serve("www.echo.test", lambda _: Response(b"ok"))
    with (world.folder / "postern.toml").open("a") as config:
        config.write(
            f'[[issuer]]\nplatform = "vercel"\nurl = "{ISSUER}"\naudience = "{AUDIENCE}"\n'
            'claims = { team_id = "team_1", project_id = "prj_1" }\n'
        )
    world.admin("POST", "/v1/reload")
    for request in reference["requests"]:
        headers, url = request["headers"], request["url"]
        with closing(http.client.HTTPConnection(PROXY)) as connection:
            connection.request("GET", f"/vercel{headers['vercel-forwarded-path']}", None, headers)
            response = connection.getresponse()
            assert response.status == (200 if url else 403), response.read()
        if url:
            got = seen.pop()
            sent = urlsplit(url)
            assert (got.headers["host"], got.path, got.query) == sent[1:4]
            assert not any(name.startswith("vercel") for name in got.headers)
            sandbox.record(via="forwarded", scheme=sent.scheme, path=sent.path)
    assert not seen
