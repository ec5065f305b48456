"""Accessors for string fields of protobuf messages, which may contain invalid UTF-8."""

from typing import Any


def as_text(value: str | bytes) -> str:
    """Return `value` as text. The protobuf library returns a string field as bytes if it is not UTF-8."""
    return value if isinstance(value, str) else value.decode(errors="replace")


def get_optional_text(message: Any, field: str) -> str | None:
    """Return the string `field` of `message`, or None if it is not set."""
    return as_text(getattr(message, field)) if message.HasField(field) else None
