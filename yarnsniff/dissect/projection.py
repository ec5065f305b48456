"""Decodes selected fields of a body to a dict, which is much faster than decoding all fields."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

from google.protobuf.message import DecodeError, Message

from yarnsniff.schema import BodyError, BodyType
from yarnsniff.yarn.protocols import Fields

MAX_CACHED_SIZE = 512


def serialize_known_fields(message: Message) -> bytes:
    """Return `message` without the fields that its view lacks."""
    message.DiscardUnknownFields()
    return message.SerializePartialToString()


class FieldProjection:
    """Decodes only those of `paths` that `body_type` has. Results are cached: do not modify them."""

    def __init__(self, body_type: BodyType, paths: Sequence[str]) -> None:
        self._body_type = body_type
        self.parse: Callable[[bytes], Any] = body_type.view(*paths).FromString
        self._to_dict_cached = lru_cache(maxsize=1024)(body_type.to_dict)

    def __call__(self, body: bytes | None) -> Fields | None:
        """Return the selected fields of `body`, or None if it is None or malformed."""
        return self.decode_fields(self.select_fields(body))

    def select_fields(self, body: bytes | None) -> bytes | None:
        """Return `body` with only the selected fields, or None if it is None or malformed."""
        if body is None:
            return None
        try:
            return serialize_known_fields(self.parse(body))
        except DecodeError:
            return None

    def decode_message(self, message: Message) -> Fields | None:
        """Decode a result of `parse`, from which the caller may have removed fields."""
        return self.decode_fields(serialize_known_fields(message))

    def decode_fields(self, body: bytes | None) -> Fields | None:
        """Decode a result of `select_fields`."""
        if body is None:
            return None
        try:
            return (
                self._to_dict_cached(body) if len(body) <= MAX_CACHED_SIZE else self._body_type.to_dict(body)
            )
        except BodyError:
            return None
