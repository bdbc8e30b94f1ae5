"""What nginx cannot play: a model provider, a WebSocket echo and a resolver.

It runs as a process of its own. The origin relays to it, so it speaks only plain HTTP/1.1.
"""

import asyncio
import json
import random
import socket
import struct
import urllib.request
import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cache
from urllib.parse import parse_qsl, urlsplit

# Looks public, as a provider's address does. It exists only on the lab's own loopback.
ADDRESS = "93.184.215.14"
PORT = 8080
INPUT_TOKENS = 20
OUTPUT_TOKENS = 5
MESSAGE = {"id": "msg_bench", "type": "message", "role": "assistant", "model": "bench-model"}
ANSWER = json.dumps(
    MESSAGE
    | {
        "content": [{"type": "text", "text": "word " * 170}],
        "stop_reason": "end_turn",
        "usage": {"input_tokens": INPUT_TOKENS, "output_tokens": OUTPUT_TOKENS},
    }
).encode()
# RFC 6455's own example, so that no client here has to compute it.
SOCKET_KEY, SOCKET_ACCEPT = "dGhlIHNhbXBsZSBub25jZQ==", "s3pPLMBiTxaQ9kYGzzhZRbK+xOo="


@dataclass
class Streams:
    """Counts since the start. Each event is one output token."""

    open: int = 0
    events: int = 0
    bytes: int = 0
    generation: int = 0


def streams(*, finish: bool = False) -> Streams:
    """Asks the running stand-in for its counts. Its streams go on until told to finish."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://127.0.0.1:{PORT}/{'finish' if finish else 'streams'}") as answer:
        return Streams(**json.load(answer))


def prompt(size: int, *, stream: bool = False) -> bytes:
    """A request of about `size` bytes, made of turns of 1 KiB as an agent's history is."""
    turn = {"role": "user", "content": [{"type": "text", "text": 'say "word"\n ' * 65}]}
    turns = [turn] * max(1, size // len(json.dumps(turn)))
    call = {"model": "bench-model", "max_tokens": 64000, "messages": turns, "stream": stream}
    return json.dumps(call).encode()


class Provider:
    def __init__(self) -> None:
        self.streams = Streams()
        self.phases = random.Random(3)

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(ConnectionError, asyncio.IncompleteReadError):
            head = (await reader.readuntil(b"\r\n\r\n")).decode("latin-1")
            length = head.lower().partition("content-length:")[2].split()
            await reader.readexactly(int(length[0]) if length else 0)
            url = urlsplit(head.split()[1])
            query = dict(parse_qsl(url.query))
            if url.path in ("/streams", "/finish"):
                self.streams.generation += url.path == "/finish"
                answer(writer, json.dumps(asdict(self.streams)).encode())
            elif url.path in ("/socket", "/v1/responses"):
                await echo_frames(reader, writer)
            elif "gap_ms" in query:
                gap, words = int(query["gap_ms"]) / 1000, int(query.get("words", 1))
                await self.stream(writer, gap, words, int(query.get("events", 1 << 60)))
            elif "act" in query:
                await misbehave(query["act"], reader, writer)
            else:
                answer(writer, ANSWER)
            await writer.drain()
        writer.close()

    async def stream(self, writer: asyncio.StreamWriter, gap: float, words: int, most: int) -> None:
        def send(data: bytes) -> None:
            writer.write(data)
            self.streams.bytes += len(data)

        writer.write(head_of("text/event-stream"))
        usage = {"input_tokens": INPUT_TOKENS, "output_tokens": 1}
        send(event("message_start", message=MESSAGE | {"content": [], "usage": usage}))
        text = {"type": "text_delta", "text": " word" * words}
        delta = event("content_block_delta", index=0, delta=text)
        clock = asyncio.get_running_loop().time
        generation, sent = self.streams.generation, 0
        # Real streams are not in step, so no proxy gets their events in one batch.
        due = clock() + self.phases.random() * gap
        self.streams.open += 1
        try:
            while sent < most and generation == self.streams.generation:
                await asyncio.sleep(due - clock())
                due = max(due + gap, clock())
                send(delta)
                sent += 1
                self.streams.events += 1
                await writer.drain()
        finally:
            self.streams.open -= 1
        stop = {"stop_reason": "end_turn"}
        send(event("message_delta", delta=stop, usage={"output_tokens": sent}))
        send(event("message_stop"))


async def misbehave(act: str, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    if act == "hang":
        await reader.read()
    elif act == "bomb":
        writer.write(head_of("text/event-stream", "content-encoding: gzip\r\n") + bomb())
    else:
        writer.write(head_of("text/event-stream") + b'event: message_delta\ndata: {"usage":"')
        while True:
            writer.write(b"a" * 65536)
            await writer.drain()
            await asyncio.sleep(0)


@cache
def bomb() -> bytes:
    """A gzip stream of one JSON string: a mebibyte that unpacks to a gibibyte, and never ends."""
    packer = zlib.compressobj(9, wbits=31)
    start = packer.compress(b'{"model":"') + packer.flush(zlib.Z_FULL_FLUSH)
    block = packer.compress(b"a" * (1 << 20)) + packer.flush(zlib.Z_FULL_FLUSH)
    return start + block * 1024


async def echo_frames(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    accept = f"connection: upgrade\r\nupgrade: websocket\r\nsec-websocket-accept: {SOCKET_ACCEPT}"
    writer.write(f"HTTP/1.1 101 Switching Protocols\r\n{accept}\r\n\r\n".encode())
    while True:
        first, second = await reader.readexactly(2)
        extended = await reader.readexactly({126: 2, 127: 8}.get(second & 127, 0))
        length = int.from_bytes(extended) if extended else second & 127
        mask = await reader.readexactly(4)
        payload = masked(await reader.readexactly(length), mask)
        writer.write(bytes([first, second & 127]) + extended + payload)
        await writer.drain()


def masked(payload: bytes, mask: bytes) -> bytes:
    pad = (mask * (len(payload) // 4 + 1))[: len(payload)]
    return (int.from_bytes(payload) ^ int.from_bytes(pad)).to_bytes(len(payload))


def event(kind: str, **fields: object) -> bytes:
    data = json.dumps({"type": kind} | fields, separators=(",", ":"))
    return f"event: {kind}\ndata: {data}\n\n".encode()


def head_of(content_type: str, more: str = "") -> bytes:
    headers = f"connection: close\r\ncontent-type: {content_type}\r\n{more}"
    return f"HTTP/1.1 200 OK\r\n{headers}\r\n".encode()


def answer(writer: asyncio.StreamWriter, body: bytes) -> None:
    writer.write(head_of("application/json", f"content-length: {len(body)}\r\n") + body)


def resolve(server: socket.socket, address_of: Callable[[str], str | None]) -> None:
    """Answers one query. No name has a record of any type but A."""
    query, sender = server.recvfrom(4096)
    question = query[12 : query.index(0, 12) + 5]
    labels, rest = [], question
    while length := rest[0]:
        labels.append(rest[1 : length + 1].decode("latin-1").lower())
        rest = rest[length + 1 :]
    record = b""
    if question[-4:-2] == b"\0\1" and (address := address_of(".".join(labels))):
        record = struct.pack("!3HIH", 0xC00C, 1, 1, 3600, 4) + socket.inet_aton(address)
    head = query[:2] + struct.pack("!5H", 0x8180, 1, bool(record), 0, 0)
    server.sendto(head + question + record, sender)


async def main() -> None:
    resolver = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
    resolver.bind(("127.0.0.1", 53))
    asyncio.get_running_loop().add_reader(resolver, resolve, resolver, lambda _: ADDRESS)
    server = await asyncio.start_server(Provider().serve, "127.0.0.1", PORT, backlog=16384)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(main())
