"""Odd servers and stock ones. Each has a port in the clear, a port with TLS, or both."""

import base64
import hashlib
import socket
import ssl
import struct
import subprocess
import sys
import threading
import time
import warnings
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from urllib.parse import unquote_to_bytes

import trustme

from differential.cases import ARCHIVE, CASES, LARGE, sized
from world import WEB_ADDRESS, eventually, listening

HOSTS = ["open.odd.test", "secret.odd.test"]
PORTS = {
    "scripted": {"http": 8100, "https": 8101},
    "nginx": {"http": 8102, "https": 8103},
    "node": {"http": 8104, "https": 8105},
    "python": {"http": 8106},
    "tls-1.2": {"https": 8107},
    "asks-certificate": {"https": 8108},
    "cbc": {"https": 8109},
    "rsa": {"https": 8110},
    "tls-1.0": {"https": 8111},
}
# An NTLM challenge with no target: its flags are Unicode and NTLM.
CHALLENGE = b"NTLMSSP\0" + struct.pack("<IHHII", 2, 0, 0, 48, 0x201) + b"12345678" + bytes(16)


class Connection:
    """One connection of the scripted server."""

    def __init__(self, stream):
        self.stream, self.reader = stream, stream.makefile("rb")
        self.is_challenged = self.is_logged_in = False

    def serve(self):
        """Serves one request, and says whether to go on."""
        if not (line := self.reader.readline()):
            return False
        method, target, _ = line.split()
        lines = iter(self.reader.readline, b"\r\n")
        pairs = (line.decode("latin-1").rstrip().split(": ", 1) for line in lines)
        fields = {name.lower(): value for name, value in pairs}
        length = int(fields.get("content-length", 0))
        case = CASES.get(target.decode("latin-1")[1:])
        if case and case.ending == "early":
            self.stream.sendall(case.response)
            self.reader.read(length)
            return False
        if "expect" in fields:
            self.stream.sendall(b"HTTP/1.1 100 Continue\r\n\r\n")
        body = self.reader.read(length)
        if case:
            return self.play(case)
        if target == b"/login":
            self.log_in(fields.get("authorization", ""))
        else:
            known = sum(name.startswith("x-field") for name in fields)
            seen = [method, unquote_to_bytes(target), hashlib.sha256(body).digest(), b"%d" % known]
            self.stream.sendall(sized("Cache-Control: no-store", b" ".join(seen)))
        return True

    def play(self, case):
        step = 1 if case.ending == "trickle" else len(case.response) + 1
        for at in range(0, len(case.response), step):
            self.stream.sendall(case.response[at : at + step])
        if case.ending == "reset":
            time.sleep(0.1)
            self.stream.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        elif case.ending == "close" and isinstance(self.stream, ssl.SSLSocket):
            self.stream.setblocking(False)
            self.stream.unwrap()
        return case.ending in ("keep", "trickle")

    def log_in(self, authorization):
        """The three messages of NTLM. The last counts only on the connection of the first."""
        scheme, _, token = authorization.partition(" ")
        step = base64.b64decode(token)[8:9]
        self.is_logged_in |= step == b"\3" and self.is_challenged
        self.is_challenged = step == b"\1"
        offer = f"{scheme} {base64.b64encode(CHALLENGE).decode()}" if self.is_challenged else "NTLM"
        denial = sized(f"WWW-Authenticate: {offer}", b"", "HTTP/1.1 401 Unauthorized")
        self.stream.sendall(sized("X-Probe: in", b"welcome") if self.is_logged_in else denial)


def start_scripted(port, context):
    listener = socket.create_server((WEB_ADDRESS, port))

    def serve(stream):
        stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with suppress(OSError, ValueError), stream:
            stream = context.wrap_socket(stream, server_side=True) if context else stream
            connection = Connection(stream)
            with stream, connection.reader:
                while connection.serve():
                    pass

    def accept():
        while True:
            threading.Thread(target=serve, args=[listener.accept()[0]], daemon=True).start()

    threading.Thread(target=accept, daemon=True).start()


def tls_context(pem, server):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(pem)
    ciphers = {"cbc": "ECDHE-RSA-AES128-SHA", "rsa": "AES128-GCM-SHA256", "tls-1.0": "ALL"}
    context.set_ciphers(f"{ciphers.get(server, 'DEFAULT')}:@SECLEVEL=0")
    if server in ("tls-1.2", "cbc", "rsa"):
        context.maximum_version = ssl.TLSVersion.TLSv1_2
    elif server == "tls-1.0":
        with warnings.catch_warnings(action="ignore"):
            context.minimum_version = context.maximum_version = ssl.TLSVersion.TLSv1
    elif server == "asks-certificate":
        context.verify_mode = ssl.CERT_OPTIONAL
    return context


def nginx_config(folder):
    kinds = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
    return f"""
        daemon off; master_process off; user root; pid {folder}/nginx.pid; events {{}}
        http {{
            access_log off; gzip on; {" ".join(f"{kind}_temp_path {folder};" for kind in kinds)}
            server {{
                listen {WEB_ADDRESS}:{PORTS["nginx"]["http"]};
                listen {WEB_ADDRESS}:{PORTS["nginx"]["https"]} ssl http2;
                ssl_certificate {folder}/odd.pem; ssl_certificate_key {folder}/odd.pem;
                root {folder}/www;
                location ~ gz$ {{ add_header Content-Encoding gzip; }}
            }}
        }}"""


@contextmanager
def running(root_ca, folder):
    pem = folder / "odd.pem"
    certificate = root_ca.issue_cert(*HOSTS, key_type=trustme.KeyType.RSA)
    certificate.private_key_and_cert_chain_pem.write_to_path(pem)
    (folder / "www").mkdir()
    for name, content in {"large.html": LARGE, "large.bin": LARGE, "a.tar.gz": ARCHIVE}.items():
        (folder / "www" / name).write_bytes(content)
    (folder / "nginx.conf").write_text(nginx_config(folder))
    node = [Path(__file__).with_name("server.mjs"), WEB_ADDRESS, *PORTS["node"].values(), pem]
    python = ["http.server", "-b", WEB_ADDRESS, "-d", folder / "www", PORTS["python"]["http"]]
    programs = {
        "nginx": ["nginx", "-e", folder / "nginx.log", "-c", folder / "nginx.conf"],
        "node": ["node", *node],
        "python": [sys.executable, "-m", *python],
    }
    with ExitStack() as stack:
        for server, ports in PORTS.items():
            if server in programs:
                process = stack.enter_context(subprocess.Popen(map(str, programs[server])))
                stack.callback(process.terminate)
                continue
            for scheme, port in ports.items():
                start_scripted(port, tls_context(pem, server) if scheme == "https" else None)
        ports = [port for server in programs for port in PORTS[server].values()]
        eventually(lambda: all(listening(WEB_ADDRESS, port) for port in ports))
        yield
