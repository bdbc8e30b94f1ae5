import threading
import time
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any, Literal

from . import models
from ._errors import PosternError
from ._events import Event, EventPage
from ._lifecycle import (
    END_WITHIN,
    FOLLOW_WITHIN,
    STREAM_SILENCE,
    Backoff,
    Follower,
    Scope,
    with_arguments_of,
)
from ._operations import Operations


class Postern(Operations):
    """The admin API, with a method for each call. Threads may share one.

    `url` and `token` default to POSTERN_ADMIN_URL and POSTERN_ADMIN_TOKEN. `timeout` is the most
    seconds to wait for a connection or for more of a response. `tls` replaces the system's roots.
    """

    @with_arguments_of(Operations.create_session)
    @contextmanager
    def session(self, **settings: Any) -> Iterator[models.Credentials]:
        """Makes a session, keeps it alive during the `with` block, and ends it after."""
        scope = Scope(settings)
        try:
            credentials = self.create_session(**scope.settings)
        except BaseException as error:
            if scope.may_be_left_by(error):
                with suppress(PosternError):
                    self.end_session(scope.id)
            raise
        done = threading.Event()
        try:
            threading.Thread(target=self._keep_alive, args=[scope, done], daemon=True).start()
            yield credentials
        finally:
            done.set()
            self._end(scope.id)

    def follow_events(
        self,
        *,
        after: int | Literal["latest"] | None = None,
        type: list[str] | None = None,
        session: str | None = None,
        pool: str | None = None,
        retry_for: float = FOLLOW_WITHIN,
    ) -> Generator[Event, None, None]:
        """Gives each event after the id `after`, once and in order, and waits for more.

        It reconnects for up to `retry_for` seconds, and raises `EventGap` if events were lost.
        """
        follower = Follower(after, {"type": type, "session": session, "pool": pool}, retry_for)
        while True:
            try:
                while not follower.caught_up:
                    yield from follower.read_page(self._call(follower.page_call(), EventPage))
                with closing(self._lines(follower.stream_call(), STREAM_SILENCE)) as lines:
                    for line in lines:
                        yield from follower.read_line(line)
                        if follower.is_stream_old():
                            break
                pause = follower.pause_after(None)
            except PosternError as error:
                pause = follower.pause_after(error)
            time.sleep(pause)

    def export_ledger(self, *, after: int = 0, page_size: int = 1000) -> Iterator[models.Entry]:
        """Gives each entry after the cursor `after`, up to the newest."""
        while (page := self.read_ledger(after=after, limit=page_size)).next != after:
            yield from page.entries
            after = page.next

    def _keep_alive(self, scope: Scope, done: threading.Event) -> None:
        pause: float | None = 0
        while pause is not None and not done.wait(pause):
            try:
                pause = scope.pause_after(self.keep_alive(scope.id))
            except Exception as error:
                # By now the block may have ended the session, and closed the client.
                if done.is_set():
                    return
                if not isinstance(error, PosternError):
                    raise
                pause = scope.pause_after(error)

    def _end(self, id: str) -> None:
        backoff = Backoff(f"ending session {id}", END_WITHIN)
        while True:
            try:
                self.end_session(id)
                return
            except PosternError as error:
                time.sleep(backoff.pause_after(error))
