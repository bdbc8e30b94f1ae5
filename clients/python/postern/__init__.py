"""A client for Postern's admin API."""

from . import models
from ._async import AsyncPostern
from ._errors import ApiError, EventGap, PosternError, Unreachable, WebhookError
from ._events import Event, UnknownEvent, verify_webhook
from ._operations import __version__
from ._sync import Postern

__all__ = [
    "ApiError",
    "AsyncPostern",
    "Event",
    "EventGap",
    "Postern",
    "PosternError",
    "UnknownEvent",
    "Unreachable",
    "WebhookError",
    "__version__",
    "models",
    "verify_webhook",
]
