"""What the clients ask for, and what the scripted server responds."""

import gzip
import random
import zlib
from dataclasses import dataclass, field

TEXT = b"the same text\n" * 50
LARGE = random.Random(1).randbytes(300_000).hex().encode()
ARCHIVE = gzip.compress(LARGE, mtime=0)


@dataclass
class Case:
    # The bytes that the scripted server sends, or the path on another server.
    response: bytes = b""
    path: str = ""
    server: str = "scripted"
    # How the scripted server goes on: "keep", "close", "abrupt" (no close_notify), "reset",
    # "trickle" (a byte at a time) or "early" (it responds before it reads the body).
    ending: str = "keep"
    method: str = "GET"
    upload: int = 0
    headers: dict = field(default_factory=dict)
    # curl is not to decode it.
    raw: bool = False
    # No client that notices the fault may be kept from noticing it.
    broken: bool = False
    # It breaks off on the host with a secret, where the client could not see the fault itself.
    fails_decoded: bool = False
    # This client misreads it by itself. Through Postern it must get what curl gets directly.
    misread_by: str = ""
    # Postern refuses it, with these words.
    refused: str = ""


def message(head, body=b""):
    return f"{head}||".replace("|", "\r\n").encode("latin-1") + body


def sized(fields, body=TEXT, status="HTTP/1.1 200 OK"):
    return message(f"{status}|Content-Length: {len(body)}|{fields}", body)


def chunks(body=TEXT, line=b"%x\r\n", end=b"0\r\n\r\n"):
    halves = body[:100], body[100:]
    return b"".join(line % len(half) + half + b"\r\n" for half in halves) + end


def coded(coding, body, **options):
    return Case(sized(f"Content-Encoding: {coding}", body), **options)


OK = "HTTP/1.1 200 OK"
CHUNKED = "Transfer-Encoding: chunked"
GZIP = gzip.compress(TEXT, mtime=0)
PROBE = "X-Probe: 1"

HEADS = {
    "plain": Case(sized(PROBE)),
    "trickled": Case(sized(PROBE, b"ok"), ending="trickle"),
    "no-reason": Case(sized(PROBE, status="HTTP/1.1 200")),
    "latin-1-reason": Case(sized(PROBE, status="HTTP/1.1 404 Non trouv\xe9")),
    "spaced-status": Case(sized(PROBE, status="HTTP/1.1  200  OK")),
    "status-799": Case(sized(PROBE, status="HTTP/1.1 799 Odd")),
    "bare-lf": Case(b"HTTP/1.1 200 OK\nX-Probe: 1\nContent-Length: 2\n\nok"),
    "space-in-name": Case(sized(f"{PROBE}|Bad Name: 1")),
    "space-before-colon": Case(sized(f"{PROBE}|X-Other : 1")),
    "no-colon": Case(sized(f"{PROBE}|just words")),
    "empty-name": Case(sized(f"{PROBE}|: 1")),
    "folded": Case(sized(f"X-Other: a|\tb|{PROBE}")),
    "empty-value": Case(sized(f"X-Other:|{PROBE}")),
    "latin-1-value": Case(sized(f"Content-Disposition: inline; filename=caf\xe9|{PROBE}")),
    "control-in-value": Case(sized(f"X-Other: a\x01b|{PROBE}")),
    "many-cookies": Case(sized("|".join(f"Set-Cookie: c{n}=; Max-Age=0" for n in range(110)))),
    "long-header": Case(sized(f"Content-Security-Policy: {'a' * 60_000}")),
    "interim": Case(
        message("HTTP/1.1 100 Continue") + message("HTTP/1.1 103 Hints|Link: </a>") + sized(PROBE),
        misread_by="python",
    ),
    "upgrade-offer": Case(sized("Upgrade: h2,h2c|Connection: Upgrade, Keep-Alive")),
    "redirect": Case(sized("Location: /plain", b"", "HTTP/1.1 302 Found")),
}

FRAMING = {
    "http-1.0": Case(message("HTTP/1.0 200 OK", TEXT), ending="close"),
    "http-1.0-abrupt": Case(message("HTTP/1.0 200 OK", LARGE), ending="abrupt"),
    "http-1.0-keep-alive": Case(sized("Connection: keep-alive", status="HTTP/1.0 200 OK")),
    "http-1.0-chunked": Case(
        message(f"HTTP/1.0 200 OK|{CHUNKED}", chunks()), ending="close", misread_by="chromium"
    ),
    "no-length": Case(message(OK, TEXT), ending="abrupt"),
    "no-length-empty": Case(message(OK), ending="abrupt"),
    "length-twice": Case(sized(f"Content-Length: {len(TEXT)}")),
    "length-padded": Case(message(f"{OK}|Content-Length:   002  ", b"ok")),
    "length-and-chunked": Case(message(f"{OK}|Content-Length: 5|{CHUNKED}", chunks())),
    "longer-than-its-length": Case(sized("Connection: close") + b"\r\nmore", ending="close"),
    "204-with-length": Case(message("HTTP/1.1 204 No Content|Content-Length: 5"), ending="close"),
    "304-with-length": Case(message("HTTP/1.1 304 Same|Content-Length: 5"), ending="close"),
    "head-with-body": Case(sized("Connection: close"), method="HEAD", ending="close"),
    "head-chunked": Case(message(f"{OK}|{CHUNKED}"), method="HEAD"),
    "chunked-twice": Case(message(f"{OK}|{CHUNKED}|{CHUNKED}", chunks())),
    "identity": Case(sized("Transfer-Encoding: identity"), ending="close"),
    "chunk-extensions": Case(message(f"{OK}|{CHUNKED}", chunks(line=b"%x;a=b\r\n"))),
    "chunk-padding": Case(message(f"{OK}|{CHUNKED}", chunks(line=b"%08X  \r\n"))),
    "chunk-bare-lf": Case(message(f"{OK}|{CHUNKED}", b"2\nok\n0\n\n")),
    "trailers": Case(message(f"{OK}|{CHUNKED}", chunks(end=b"0\r\nX-Sum: 1\r\n\r\n"))),
    "cut-short": Case(sized(PROBE)[:-9], ending="close", broken=True),
    "cut-in-a-chunk": Case(message(f"{OK}|{CHUNKED}", chunks()[:-20]), ending="close", broken=True),
    "no-last-chunk": Case(message(f"{OK}|{CHUNKED}", chunks(end=b"")), ending="close", broken=True),
    "reset": Case(sized(PROBE)[:-9], ending="reset", broken=True),
    "no-response": Case(ending="close", broken=True),
    "early-413": Case(
        sized("Connection: close", status="HTTP/1.1 413 Too Large"),
        ending="early",
        method="POST",
        upload=2_000_000,
    ),
}

CODINGS = {
    "gzip": coded("gzip", GZIP),
    "gzip-unasked": coded("gzip", ARCHIVE, raw=True),
    "x-gzip": coded("x-gzip", GZIP),
    "gzip-and-padding": coded("gzip", GZIP + b"\0\0\r\n"),
    "gzip-twice": coded("gzip, gzip", gzip.compress(GZIP, mtime=0)),
    "gzip-without-trailer": coded("gzip", GZIP[:-8], fails_decoded=True),
    "gzip-empty": coded("gzip", b""),
    "gzip-that-is-not": coded("gzip", TEXT, raw=True),
    "gzip-until-close": Case(message(f"{OK}|Content-Encoding: gzip", GZIP), ending="abrupt"),
    "deflate": coded("deflate", zlib.compress(TEXT)),
    "deflate-raw": coded("deflate", zlib.compress(TEXT, wbits=-15)),
    "charset-as-coding": coded("UTF-8", TEXT, raw=True),
    "none-as-coding": coded("none", TEXT, raw=True),
}

REQUESTS = {
    "query": Case(path='/echo?q=stars:>100+"a"<b|{c}[d]^`'),
    "path": Case(path="/echo/<a>/{b}/c%2Fd//e;f=1"),
    "stray-percent": Case(path="/echo?q=100%&r=%zz"),
    "long-query": Case(path=f"/echo?q={'a' * 30_000}"),
    "many-headers": Case(path="/echo", headers={f"X-Field-{n}": "1" for n in range(120)}),
    "propfind": Case(path="/echo", method="PROPFIND", upload=100),
    "empty-post": Case(path="/echo", method="POST"),
    "delete-with-body": Case(path="/echo", method="DELETE", upload=100),
    "large-put": Case(path="/echo", method="PUT", upload=3_000_000),
}

REAL_SERVERS = {
    "nginx-file": Case(server="nginx", path="/large.html"),
    "nginx-head": Case(server="nginx", path="/large.html", method="HEAD"),
    "nginx-range": Case(server="nginx", path="/large.bin", headers={"Range": "bytes=9-99"}),
    "nginx-bad-range": Case(server="nginx", path="/large.bin", headers={"Range": "bytes=9999999-"}),
    "nginx-missing": Case(server="nginx", path="/missing"),
    "nginx-query": Case(server="nginx", path="/large.bin?q=>1"),
    "nginx-post": Case(server="nginx", path="/large.html", method="POST", upload=40_000),
    "nginx-too-large": Case(server="nginx", path="/large.html", method="POST", upload=1_100_000),
    "nginx-archive": Case(server="nginx", path="/a.tar.gz", raw=True),
    "nginx-resumed": Case(
        server="nginx", path="/a.tar.gz", raw=True, headers={"Range": "bytes=100000-"}
    ),
    "node-stream": Case(server="node", path="/stream"),
    "node-echo": Case(server="node", path="/echo?q=<1>", method="POST", upload=100_000),
    "node-head-too-large": Case(server="node", path="/echo", headers={"X-Field": "a" * 20_000}),
    "node-destroyed": Case(server="node", path="/destroy", broken=True),
    "python-file": Case(server="python", path="/large.html"),
    "python-post": Case(server="python", path="/", method="POST"),
    "tls-1.2": Case(server="tls-1.2", path="/plain"),
    "optional-client-certificate": Case(server="asks-certificate", path="/plain"),
}

REFUSED = {
    "two-lengths": Case(sized("Content-Length: 5"), ending="close", refused="is not one number"),
    "no-number": Case(
        message(f"{OK}|Content-Length: many", TEXT), ending="close", refused="is not one number"
    ),
    "transfer-gzip": Case(
        message(f"{OK}|Transfer-Encoding: gzip, chunked", chunks(ARCHIVE)),
        refused="transfer coding",
    ),
    "cbc-only": Case(server="cbc", path="/plain", refused="AES-GCM"),
    "rsa-key-exchange": Case(server="rsa", path="/plain", refused="ECDHE"),
    "tls-1.0": Case(server="tls-1.0", path="/plain", refused="TLS 1.2"),
}

CASES = HEADS | FRAMING | CODINGS | REQUESTS | REAL_SERVERS | REFUSED
