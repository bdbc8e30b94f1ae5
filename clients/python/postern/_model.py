from collections.abc import Iterable
from typing import Any

from pydantic import BaseModel, ConfigDict

SECRET_FIELDS = {"token", "env", "placeholders"}


class Model(BaseModel):
    """The base of the generated types. Printing one shows no credential."""

    model_config = ConfigDict(hide_input_in_errors=True, defer_build=True)

    def __repr_args__(self) -> Iterable[tuple[str | None, Any]]:
        return [(name, it) for name, it in super().__repr_args__() if name not in SECRET_FIELDS]
