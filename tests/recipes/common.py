"""What the recipes share: commands, the manual's text, an origin, resolvers and images."""

import http.server
import re
import socket
import ssl
import subprocess
import threading
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
KEY = "sk-real-7Hq2mVd9XbR4tLc8NfJ3hYp6GsA1uE5o"
ORIGIN = "11.0.0.1"

# The paths that the origin was asked for, and the names that either resolver was.
requested, looked_up = [], []


def sh(script, *, check=True):
    done = subprocess.run(["bash", "-ec", script], text=True, capture_output=True, check=False)
    assert not (check and done.returncode), f"{script}: {done.stdout}{done.stderr}"
    return done.stdout.strip()


def eventually(what, condition):
    deadline = time.monotonic() + 120
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.1)
    return result


def manual(page, heading):
    """The blocks of code under a heading of the manual, each with its language."""
    section = (ROOT / "docs" / page).read_text().split(f"\n## {heading}\n")[1]
    return re.findall(r"```(\w+)\n(.*?)```", section.split("\n## ")[0], re.DOTALL)


def assert_short(script):
    commands = re.sub(r"[\\|]\n", "", script).splitlines()
    assert len(commands) <= 5, commands


class Origin(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        requested.append(self.path)
        keys = {self.headers["authorization"], self.headers["x-api-key"]}
        body = b"the real key" if keys & {KEY, f"Bearer {KEY}"} else b"hello"
        self.send_response(200)
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


def resolve(server):
    """Gives every name the origin's address."""
    while True:
        query, client = server.recvfrom(512)
        end = query.index(0, 12)
        looked_up.append(query[12:end])
        is_a = query[end + 1 : end + 3] == b"\0\1"
        head = query[:2] + bytes([0x81, 0x80, 0, 1, 0, is_a, 0, 0, 0, 0])
        answer = bytes([0xC0, 12, 0, 1, 0, 1, 0, 0, 0, 60, 0, 4]) + socket.inet_aton(ORIGIN)
        server.sendto(head + query[12 : end + 5] + answer * is_a, client)


def start_servers(folder, *resolvers):
    """Gives the certificate of the origin's CA."""
    sh(f"""
        ip link set lo up
        for address in {ORIGIN} {" ".join(resolvers)}; do ip address replace $address dev lo; done
        mkdir -p {folder} && cd {folder}
        new='openssl req -x509 -days 2 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256'
        $new -subj /CN=root -keyout ca.key -out ca.crt
        $new -subj /CN=origin -CA ca.crt -CAkey ca.key -keyout origin.key -out origin.crt \
            -addext basicConstraints=CA:FALSE \
            -addext subjectAltName=DNS:api.test,DNS:api.anthropic.com""")
    plain, secure = (http.server.ThreadingHTTPServer((ORIGIN, port), Origin) for port in (80, 443))
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(f"{folder}/origin.crt", f"{folder}/origin.key")
    secure.socket = tls.wrap_socket(secure.socket, server_side=True)
    for server in (plain, secure):
        threading.Thread(target=server.serve_forever, daemon=True).start()
    for address in resolvers:
        server = socket.socket(type=socket.SOCK_DGRAM)
        server.bind((address, 53))
        threading.Thread(target=resolve, args=[server], daemon=True).start()
    return Path(folder, "ca.crt").read_text()


def image_layer(archive, program, prepare="true"):
    """Writes a tar file of BusyBox, and one program of this machine with its libraries."""
    sh(f"""
        cd $(mktemp -d) && chmod 755 .
        install -D /bin/busybox bin/busybox
        for name in $(/bin/busybox --list | grep -vx busybox); do ln -s busybox bin/$name; done
        install -D {program} -t usr/bin
        for library in $(ldd {program} | grep -o '/[^ ]*'); do cp -L --parents $library .; done
        mkdir -p etc && echo root:x:0:0::/:/bin/sh >etc/passwd
        {prepare}
        tar -cf {archive} . && rm -r "$PWD" """)
