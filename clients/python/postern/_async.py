import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Coroutine
from contextlib import aclosing, asynccontextmanager, suppress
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
from ._operations import AsyncOperations


class AsyncPostern(AsyncOperations):
    """`Postern` for asyncio, with the same arguments and methods."""

    @with_arguments_of(AsyncOperations.create_session)
    @asynccontextmanager
    async def session(self, **settings: Any) -> AsyncIterator[models.Credentials]:
        """Makes a session, keeps it alive during the block, and ends it even if cancelled."""
        scope = Scope(settings)
        # Cancelled half way, the creation could reach the server after the call that ends it.
        creation = asyncio.create_task(self.create_session(**scope.settings))
        try:
            credentials = await asyncio.shield(creation)
        except BaseException:
            await uncancelled(self._undo(scope, creation))
            raise
        keeper = asyncio.create_task(self._keep_alive(scope))
        try:
            yield credentials
        finally:
            keeper.cancel()
            await uncancelled(self._end(scope.id))

    async def follow_events(
        self,
        *,
        after: int | Literal["latest"] | None = None,
        type: list[str] | None = None,
        session: str | None = None,
        pool: str | None = None,
        retry_for: float = FOLLOW_WITHIN,
    ) -> AsyncGenerator[Event, None]:
        """See `Postern.follow_events`."""
        follower = Follower(after, {"type": type, "session": session, "pool": pool}, retry_for)
        while True:
            try:
                while not follower.caught_up:
                    page = await self._call(follower.page_call(), EventPage)
                    for event in follower.read_page(page):
                        yield event
                async with aclosing(self._lines(follower.stream_call(), STREAM_SILENCE)) as lines:
                    async for line in lines:
                        for event in follower.read_line(line):
                            yield event
                        if follower.is_stream_old():
                            break
                pause = follower.pause_after(None)
            except PosternError as error:
                pause = follower.pause_after(error)
            await asyncio.sleep(pause)

    async def export_ledger(
        self, *, after: int = 0, page_size: int = 1000
    ) -> AsyncIterator[models.Entry]:
        """Gives each entry after the cursor `after`, up to the newest."""
        while (page := await self.read_ledger(after=after, limit=page_size)).next != after:
            for entry in page.entries:
                yield entry
            after = page.next

    async def _keep_alive(self, scope: Scope) -> None:
        pause: float | None = 0
        while pause is not None:
            await asyncio.sleep(pause)
            try:
                pause = scope.pause_after(await self.keep_alive(scope.id))
            except PosternError as error:
                pause = scope.pause_after(error)

    async def _undo(self, scope: Scope, creation: asyncio.Task[models.Credentials]) -> None:
        await asyncio.wait([creation])
        error = asyncio.CancelledError() if creation.cancelled() else creation.exception()
        if error is None:
            await self._end(scope.id)
        elif scope.may_be_left_by(error):
            with suppress(PosternError):
                await self.end_session(scope.id)

    async def _end(self, id: str) -> None:
        backoff = Backoff(f"ending session {id}", END_WITHIN)
        while True:
            try:
                await self.end_session(id)
                return
            except PosternError as error:
                await asyncio.sleep(backoff.pause_after(error))


async def uncancelled(work: Coroutine[Any, Any, None]) -> None:
    """Finishes `work`, and only then passes on a cancellation that came meanwhile."""
    task, cancellation = asyncio.create_task(work), None
    while not task.done():
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError as error:
            cancellation = error
    task.result()
    if cancellation:
        raise cancellation
