"""The decisions that the blocking and the async client share. Nothing here sends or waits."""

import json
import logging
import math
import time
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Concatenate, ParamSpec, TypeVar

from . import models
from ._errors import ApiError, PosternError, is_transient
from ._events import Event, EventPage, parse_event
from ._transport import Call

P = ParamSpec("P")
R = TypeVar("R")

log = logging.getLogger("postern")

# In seconds.
END_WITHIN = 30.0
FOLLOW_WITHIN = 300.0
# The server sends a line every 10 s.
STREAM_SILENCE = 45.0
# Only a page moves the cursor past what a filter leaves out. Left behind, it would tell of a gap.
STREAM_LIFETIME = 300.0


def with_arguments_of(
    _: Callable[Concatenate[Any, P], object],
) -> Callable[[Callable[..., R]], Callable[Concatenate[Any, P], R]]:
    """Tells type checkers that a method takes the same arguments as this one."""
    return lambda method: method


@dataclass
class Backoff:
    """Paces the attempts at one job, until they have failed for `limit` seconds on end."""

    job: str
    limit: float
    failing_since: float | None = None

    def pause_after(self, error: PosternError) -> float:
        """Raises `error` if another attempt is of no use."""
        if self.failing_since is None:
            self.failing_since = time.monotonic()
        elapsed = time.monotonic() - self.failing_since
        if not is_transient(error) or elapsed >= self.limit:
            raise error
        log.warning("%s failed, and will be tried again: %s", self.job, error)
        return min(max(elapsed, 0.1), 5, self.limit - elapsed)


class Scope:
    """A session that lasts for a `with` block."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self._has_own_id = settings.get("id") is None
        # With an id of its own, it can be ended even if the response to its creation is lost.
        self.id: str = uuid.uuid4().hex if self._has_own_id else settings["id"]
        self.settings = settings | {"id": self.id}
        self._interval = 1.0

    def may_be_left_by(self, error: BaseException) -> bool:
        """Whether a creation that failed thus may have made a session, and no one else's."""
        was_refused = isinstance(error, ApiError) and not is_transient(error)
        return self._has_own_id and not was_refused

    def pause_after(self, keepalive: models.Session | PosternError) -> float | None:
        """Until the next keepalive, if there is to be one."""
        if isinstance(keepalive, PosternError):
            log.warning("session %s was not kept alive: %s", self.id, keepalive)
            return min(self._interval, 5) if is_transient(keepalive) else None
        # Both times are the server's. Look again within a minute, as the profile may change.
        expiry, now = keepalive.expires_at, keepalive.last_active
        left = (expiry - now).total_seconds() if expiry else math.inf
        self._interval = min(max(left / 3, 0.1), 60)
        return self._interval


@dataclass
class Follower:
    """Reads pages until it has caught up, and then a stream. When that stops, it starts over."""

    after: int | str | None
    filters: dict[str, object]
    retry_for: float
    caught_up: bool = False
    # A wrong address fails at once. Only a server that has answered is waited for.
    _backoff: Backoff = field(default_factory=lambda: Backoff("following events", 0))
    _stream_ends: float = 0

    def page_call(self) -> Call:
        return Call("GET", "/v1/events", {}, self.filters | {"after": self.after})

    def stream_call(self) -> Call:
        self.caught_up, self._stream_ends = False, time.monotonic() + STREAM_LIFETIME
        return Call("GET", "/v1/events", {}, self.filters | {"after": self.after, "follow": True})

    def read_page(self, page: EventPage) -> Iterator[Event]:
        self._backoff = Backoff(self._backoff.job, self.retry_for)
        self.after, self.caught_up = page.next, not page.more
        return map(parse_event, page.events)

    def read_line(self, line: bytes) -> Iterator[Event]:
        if line:
            event = parse_event(json.loads(line))
            self.after = event.id
            yield event

    def is_stream_old(self) -> bool:
        return time.monotonic() > self._stream_ends

    def pause_after(self, error: PosternError | None) -> float:
        """After a stream has ended, or anything has failed."""
        return self._backoff.pause_after(error) if error else 0.1
