import json
from collections.abc import Iterable
from datetime import datetime
from typing import Any, Literal, Protocol, TypeAlias

from pydantic import ValidationError
from standardwebhooks.webhooks import Webhook, WebhookVerificationError

from . import models
from ._errors import WebhookError
from ._model import Model
from ._transport import adapter


class UnknownEvent(Model):
    """An event of a newer server. `raw` is its JSON."""

    type: Literal["unknown"] = "unknown"
    id: int
    time: datetime
    session: str | None = None
    pool: str | None = None
    raw: dict[str, Any]


Event: TypeAlias = models.Event | UnknownEvent


class Headers(Protocol):
    def items(self) -> Iterable[tuple[str, str]]: ...


def verify_webhook(secret: str, body: bytes, headers: Headers) -> Event:
    """Gives a delivery's event, or raises `WebhookError`. `body` must be the bytes as they came."""
    try:
        Webhook(secret.strip()).verify(body, dict(headers.items()), json_parse=False)
    except WebhookVerificationError as error:
        raise WebhookError(str(error)) from None
    return parse_event(json.loads(body))


def parse_event(raw: dict[str, Any]) -> Event:
    try:
        event: Event = adapter(models.Event).validate_python(raw)
    except ValidationError:
        return UnknownEvent.model_validate(raw | {"type": "unknown", "raw": raw})
    return event


class EventPage(Model):
    """A page whose events are parsed one by one, so that an unknown one stops nothing."""

    events: list[dict[str, Any]]
    next: int
    more: bool
