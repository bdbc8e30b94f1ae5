"""How a call is sent, and its response read."""

import json
import os
import re
import ssl
from collections.abc import AsyncGenerator, AsyncIterator, Generator, Iterator, Mapping
from contextlib import aclosing, contextmanager
from dataclasses import dataclass
from datetime import datetime, timedelta
from decimal import Decimal
from functools import cache
from typing import Any, Self
from urllib.parse import quote

import httpx
from pydantic import BaseModel, TypeAdapter, ValidationError

from ._errors import ApiError, EventGap, PosternError, Unreachable

DEFAULT_URL = "http://127.0.0.1:15000"
DEFAULT_TIMEOUT = 30.0


@dataclass
class Call:
    method: str
    path: str
    ids: Mapping[str, str]
    query: Mapping[str, object]
    body: Mapping[str, object] | None = None

    def arguments(self) -> dict[str, Any]:
        return {
            "method": self.method,
            "url": self.path.format_map({name: segment(it) for name, it in self.ids.items()}),
            "params": encode(self.query),
            "json": encode(self.body),
        }


class Transport:
    def __init__(
        self,
        url: str | None = None,
        token: str | None = None,
        *,
        timeout: float = DEFAULT_TIMEOUT,
        tls: ssl.SSLContext | None = None,
    ) -> None:
        self._http = httpx.Client(**settings(url, token, timeout, tls))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._http.close()

    def _call(self, call: Call, result: Any) -> Any:
        with reaching(self._http):
            return parse(self._http.request(**call.arguments()), result)

    def _lines(self, call: Call, silence: float | None) -> Generator[bytes, None, None]:
        timeout = httpx.Timeout(self._http.timeout.connect, read=silence)
        with reaching(self._http), self._http.stream(**call.arguments(), timeout=timeout) as stream:
            if not stream.is_success:
                stream.read()
                raise failure(stream)
            rest = b""
            for chunk in stream.iter_bytes():
                *lines, rest = (rest + chunk).split(b"\n")
                yield from lines

    def _objects(self, call: Call) -> Iterator[dict[str, Any]]:
        silence = None if call.query.get("follow") else self._http.timeout.read
        return (json.loads(line) for line in self._lines(call, silence) if line)


class AsyncTransport:
    def __init__(
        self,
        url: str | None = None,
        token: str | None = None,
        *,
        timeout: float = DEFAULT_TIMEOUT,
        tls: ssl.SSLContext | None = None,
    ) -> None:
        self._http = httpx.AsyncClient(**settings(url, token, timeout, tls))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._http.aclose()

    async def _call(self, call: Call, result: Any) -> Any:
        with reaching(self._http):
            return parse(await self._http.request(**call.arguments()), result)

    async def _lines(self, call: Call, silence: float | None) -> AsyncGenerator[bytes, None]:
        timeout = httpx.Timeout(self._http.timeout.connect, read=silence)
        with reaching(self._http):
            async with self._http.stream(**call.arguments(), timeout=timeout) as stream:
                if not stream.is_success:
                    await stream.aread()
                    raise failure(stream)
                rest = b""
                async for chunk in stream.aiter_bytes():
                    *lines, rest = (rest + chunk).split(b"\n")
                    for line in lines:
                        yield line

    async def _objects(self, call: Call) -> AsyncIterator[dict[str, Any]]:
        silence = None if call.query.get("follow") else self._http.timeout.read
        async with aclosing(self._lines(call, silence)) as lines:
            async for line in lines:
                if line:
                    yield json.loads(line)


def settings(
    url: str | None, token: str | None, timeout: float, tls: ssl.SSLContext | None
) -> dict[str, Any]:
    url = (url or os.environ.get("POSTERN_ADMIN_URL") or DEFAULT_URL).strip()
    if not re.match("https?://[^/@]+(/|$)", url):
        raise ValueError(f"the URL must be like {DEFAULT_URL}")
    # An empty token is a mistake, and must not fall back to a more powerful one.
    token = (os.environ.get("POSTERN_ADMIN_TOKEN", "") if token is None else token).strip()
    # The HTTP library would quote a bad header in its error.
    if not re.fullmatch("[ -~]+", token):
        raise ValueError("pass a token of printable ASCII, or set POSTERN_ADMIN_TOKEN")
    return {
        "base_url": url,
        "headers": {"authorization": f"Bearer {token}"},
        "timeout": timeout,
        "verify": tls or ssl.create_default_context(),
        # A proxy named in the environment would be sent the token.
        "trust_env": False,
        # Followers hold connections, and must not make a keepalive wait for one.
        "limits": httpx.Limits(max_connections=None, max_keepalive_connections=20),
    }


def segment(value: str) -> str:
    # No escape keeps these from naming another call's path.
    if value in ("", ".", ".."):
        raise ValueError(f"{value!r} is not an id")
    return quote(value, safe="")


def encode(value: object) -> Any:
    match value:
        case BaseModel():
            return encode(value.model_dump(by_alias=True))
        case Mapping():
            return {key: encode(it) for key, it in value.items() if it is not None}
        case list() | tuple():
            return [encode(it) for it in value]
        case Decimal():
            return format(value, "f")
        case timedelta():
            return f"{value // timedelta(milliseconds=1)}ms"
        case datetime() if value.utcoffset() is None:
            raise ValueError(f"{value} has no time zone")
        case datetime():
            return value.isoformat()
        case _:
            return value


@contextmanager
def reaching(http: httpx.Client | httpx.AsyncClient) -> Iterator[None]:
    try:
        yield
    except httpx.RequestError as error:
        raise Unreachable(f"no response from {http.base_url}: {error!r}") from error


@cache
def adapter(result: Any) -> TypeAdapter[Any]:
    return TypeAdapter(result)


def parse(response: httpx.Response, result: Any) -> Any:
    if not response.is_success:
        raise failure(response)
    try:
        return result and adapter(result).validate_json(response.content)
    except ValidationError as error:
        first = error.errors()[0]
        detail = f"{'.'.join(map(str, first['loc']))}: {first['msg']}"
    # Outside the handler, as the first error holds the response, and so perhaps a token.
    raise PosternError(f"{response.url} is not the API that this client was built for: {detail}")


def failure(response: httpx.Response) -> ApiError:
    try:
        problem = response.json()["error"]
        code, message = problem["code"], problem["message"]
    except (ValueError, LookupError, TypeError):
        code, message = "unexpected_response", "the response is not Postern's"
    kind = EventGap if response.status_code == 410 else ApiError
    return kind(response.status_code, code, message)
