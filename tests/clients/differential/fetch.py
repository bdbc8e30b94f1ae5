"""Makes the requests in a JSON file with the client that is named, and prints their outcomes.

An outcome is a status with a header and the body's digest, an error, or a refusal of Postern's.
"""

import hashlib
import json
import subprocess
import sys
from pathlib import Path

import requests

client, file = sys.argv[1:]
session = requests.Session()


def with_curl(request):
    Path("upload").write_bytes(b"a" * request["upload"])
    Path("body").write_bytes(b"")
    command = ["curl", "-sSg", "-m", "30", "--path-as-is", "-o", "body", request["url"]]
    command += ["-w", "%{response_code}\n%header{x-probe}\n%header{x-postern-refusal}"]
    command += ["--http1.1"] * (client == "curl-http1") + ["--compressed"] * (not request["raw"])
    command += ["-I"] if request["method"] == "HEAD" else ["-X", request["method"]]
    command += ["--data-binary", "@upload"] * bool(request["upload"])
    command += [f"-H{name}: {value}" for name, value in request["headers"].items()]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise OSError(done.stderr)
    status, probe, refusal = done.stdout.split("\n")
    body = b"" if request["method"] == "HEAD" else Path("body").read_bytes()
    return int(status), probe or None, refusal, body


def with_requests(request):
    response = session.request(
        request["method"],
        request["url"],
        headers=request["headers"],
        data=b"a" * request["upload"],
        allow_redirects=False,
        timeout=30,
    )
    probe, refusal = map(response.headers.get, ["x-probe", "x-postern-refusal"])
    return response.status_code, probe, refusal, response.content


def outcome(request):
    try:
        status, probe, refusal, body = (with_requests if client == "python" else with_curl)(request)
    except OSError as error:
        return {"error": str(error)}
    if refusal:
        return {"refusal": body.decode()}
    return {"status": status, "probe": probe, "body": hashlib.sha256(body).hexdigest()}


print(json.dumps({it["name"]: outcome(it) for it in json.loads(Path(file).read_text())}))
