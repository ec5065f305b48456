"""The input and the declaration of a method's decoder."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from yarnsniff.yarn.events import Event
from yarnsniff.yarn.protocols import Fields, Status


class CallFields(NamedTuple):
    """One call with its bodies as dicts. Ids may be in their protobuf form or their text form."""

    method: str
    request: Fields
    response: Fields  # empty unless the call succeeded
    status: Status | None  # None if the result is unknown
    attempt_key: str = ""
    application_id: str | None = None
    user: str | None = None
    client: str = ""
    server: str | None = None

    @property
    def has_succeeded(self) -> bool:
        return self.status == "SUCCESS"

    @property
    def has_failed(self) -> bool:
        return self.status not in ("SUCCESS", None)


class Decoder(NamedTuple):
    """The paths list the fields that the analysis of a capture needs, so that no others are decoded."""

    decode: Callable[[CallFields], Iterator[Event]]
    request_paths: Sequence[str] = ()
    response_paths: Sequence[str] = ()


def join_paths(prefix: str, names: str) -> list[str]:
    """Return a dotted path below `prefix` for each of the space-separated `names`."""
    return [f"{prefix}.{name}" for name in names.split()]
