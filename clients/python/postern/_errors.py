class PosternError(Exception):
    """The base of this package's errors."""


class ApiError(PosternError):
    """Postern refused the call. `code` is for programs, and `message` for people."""

    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(status, code, message)
        self.status, self.code, self.message = status, code, message

    def __str__(self) -> str:
        return f"{self.message} ({self.status} {self.code})"


class EventGap(ApiError):
    """Events after the cursor are no longer held. Without `after`, reading starts at the oldest."""


class Unreachable(PosternError):
    """No whole response came in time. A change may or may not have been made."""


class WebhookError(PosternError):
    """The delivery is not signed with this secret, or its time is over five minutes off."""


def is_transient(error: BaseException) -> bool:
    return isinstance(error, Unreachable) or (isinstance(error, ApiError) and error.status >= 500)
