"""Installs the package in a container with systemd, and upgrades it under load."""

import http.client
import http.server
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from common import eventually
from debian_host import from_manual, inside, install, start

stream_may_end = threading.Event()


class Origin(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.send_header("content-length", "5")
        self.end_headers()
        if self.path == "/stream":
            stream_may_end.wait()
        with suppress(ConnectionError):
            self.wfile.write(b"hello")

    def log_message(self, *_):
        pass


def main_pid():
    return inside("systemctl show --value -p MainPID postern")


def get(token, path):
    connection = http.client.HTTPConnection("127.0.0.1", 3128, timeout=60)
    login = {"proxy-authorization": f"Bearer {token}"}
    connection.request("GET", f"http://origin.test{path}", headers=login)
    response = connection.getresponse()
    assert response.status == 200, response.read()
    return response


def upgrade_under_load(token):
    stream_may_end.clear()
    old, stream, done = main_pid(), get(token, "/stream"), threading.Event()

    def load():
        while not done.wait(0.01):
            assert get(token, "/").read() == b"hello"

    with ThreadPoolExecutor() as pool:
        loads = [pool.submit(load) for _ in range(2)]
        try:
            assert "now serves" in inside("dpkg --install /postern.deb")
            time.sleep(1)
        finally:
            done.set()
        for it in loads:
            it.result()
    assert main_pid() not in (old, "0")
    return old, stream


def check_upgrade(token):
    old, stream = upgrade_under_load(token)
    new = main_pid()
    stream_may_end.set()
    assert stream.read() == b"hello"
    eventually("the old process to end", lambda: not inside(f"ls /proc/{old}", check=False))
    inside("systemctl is-active postern && systemctl reload postern")
    assert main_pid() == new
    assert get(token, "/").read() == b"hello"


def check_crash_beside_the_old_process(token):
    _, stream = upgrade_under_load(token)
    crashed, began = main_pid(), time.monotonic()
    inside(f"kill -9 {crashed}")
    eventually("a restart", lambda: main_pid() not in (crashed, "0"))
    eventually("its start", lambda: inside("systemctl is-active postern", check=False) == "active")
    assert time.monotonic() - began < 25, "the restart waited for the old process's drain"
    stream.close()
    assert get(token, "/").read() == b"hello"


install()
origin = http.server.ThreadingHTTPServer(("11.0.0.1", 80), Origin)
threading.Thread(target=origin.serve_forever, daemon=True).start()
inside("""echo 'profile.default.allow = ["origin.test:80"]' >/etc/postern/policy.d/agents.toml""")
start()
session = json.loads(inside("postern session create --way connect --format json"))
check_upgrade(session["POSTERN_TOKEN"])
check_crash_beside_the_old_process(session["POSTERN_TOKEN"])
inside(from_manual(".socket postern"))
check_upgrade(session["POSTERN_TOKEN"])
print("The package runs and upgrades under systemd, with and without its socket units.")
