"""Takes each connection on a local port through SOCKS5, which h2load and socat 1.7 lack."""

import os
import signal
import socket
import sys

from .process import expect


def counted(text: str) -> bytes:
    return bytes([len(text)]) + text.encode()


def main(port: str, host: str, proxy_address: str, proxy_port: str, token: str) -> None:
    steps = {
        b"\5\1\2": b"\5\2",
        b"\1" + counted("postern") + counted(token): b"\1\0",
        b"\5\1\0\3" + counted(host) + (443).to_bytes(2): b"\5\0\0\1" + bytes(6),
    }
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    listener = socket.create_server(("127.0.0.1", int(port)), backlog=256)
    while True:
        client, _ = listener.accept()
        with client, socket.create_connection((proxy_address, int(proxy_port))) as proxy:
            for message, success in steps.items():
                proxy.sendall(message)
                expect("a SOCKS5 reply", proxy.recv(len(success), socket.MSG_WAITALL), success)
            for end in (client, proxy):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                end.set_inheritable(True)
            ends = [f"FD:{end.fileno()}" for end in (client, proxy)]
            os.posix_spawnp("socat", ["socat", "-b262144", *ends], os.environ)


if __name__ == "__main__":
    main(*sys.argv[1:])
