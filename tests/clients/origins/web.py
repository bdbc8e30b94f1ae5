"""One ASGI application that stands in for every host, over HTTP/1.1, HTTP/2 and WebSocket."""

import inspect
import json
from collections.abc import AsyncIterable
from dataclasses import dataclass, field


@dataclass
class Request:
    method: str
    path: str  # as sent
    query: str
    headers: dict
    version: str
    body: bytes = b""
    socket: "Socket | None" = None

    def json(self):
        return json.loads(self.body)


@dataclass
class Response:
    body: bytes | AsyncIterable[bytes] = b""
    status: int = 200
    headers: dict = field(default_factory=dict)

    @classmethod
    def json(cls, value, status=200):
        return cls(json.dumps(value).encode(), status, {"content-type": "application/json"})

    @classmethod
    def events(cls, events):
        """A stream of server-sent events, each named by its `type` if it has one."""

        async def stream():
            for event in events:
                name = (
                    f"event: {event['type']}\n"
                    if isinstance(event, dict) and "type" in event
                    else ""
                )
                data = event if isinstance(event, str) else json.dumps(event)
                yield f"{name}data: {data}\n\n".encode()

        return cls(stream(), headers={"content-type": "text/event-stream"})


class Socket:
    """An accepted WebSocket. Iterating gives its messages."""

    def __init__(self, receive, send):
        self._receive, self._send = receive, send

    async def __aiter__(self):
        while (event := await self._receive())["type"] == "websocket.receive":
            yield event["bytes"] if event.get("text") is None else event["text"]

    async def send(self, message):
        kind = "text" if isinstance(message, str) else "bytes"
        await self._send({"type": "websocket.send", kind: message})


class Web:
    def __init__(self):
        self._hosts = {}

    def add(self, host, handler):
        """`handler`, async or not, gives a Request's Response or talks over its `socket`."""
        seen = []
        self._hosts[host] = handler, seen
        return seen

    async def __call__(self, scope, receive, send):
        if scope["type"] == "lifespan":
            return
        request = Request(
            scope.get("method", "GET"),
            scope["raw_path"].decode(),
            scope["query_string"].decode(),
            {name.decode(): value.decode() for name, value in scope["headers"]},
            scope["http_version"],
        )
        handler, seen = self._hosts.get(request.headers["host"], (files({}), []))
        if scope["type"] == "websocket":
            await receive()
            if not getattr(handler, "has_sockets", True):
                await send({"type": "websocket.http.response.start", "status": 426, "headers": []})
                await send({"type": "websocket.http.response.body"})
                return
            await send({"type": "websocket.accept"})
            request.socket = Socket(receive, send)
        else:
            request.body = await read_body(receive)
        seen.append(request)
        response = await call(handler, request)
        if not request.socket:
            await respond(response, send)


async def call(handler, request):
    response = handler(request)
    return await response if inspect.isawaitable(response) else response


async def read_body(receive):
    pieces, more = [], True
    while more:
        event = await receive()
        pieces.append(event.get("body", b""))
        more = event.get("more_body")
    return b"".join(pieces)


async def respond(response, send):
    whole = isinstance(response.body, bytes)
    headers = ({"content-length": str(len(response.body))} if whole else {}) | response.headers
    headers = [(name.encode(), value.encode()) for name, value in headers.items()]
    await send({"type": "http.response.start", "status": response.status, "headers": headers})
    if not whole:
        async for piece in response.body:
            await send({"type": "http.response.body", "body": piece, "more_body": True})
    await send({"type": "http.response.body", "body": response.body if whole else b""})


def files(by_path):
    """A handler that serves bytes or a Response for each path, and anything else as JSON."""

    def handler(request):
        match by_path.get(request.path):
            case None:
                return Response(status=404)
            case Response() as response:
                return response
            case bytes() as content:
                return Response(content)
            case value:
                return Response.json(value)

    return handler


def first_of(*handlers):
    """A handler that gives the first response that is not a 404."""

    async def handler(request):
        for each in handlers:
            response = await call(each, request)
            if response is None or response.status != 404:
                break
        return response

    return handler
