"""Reuses the messages that bodies are parsed into.

A new message has an arena of its own. upb calls `malloc_trim` after freeing 10,000 arenas, and the pages
that this returns to the kernel must then be faulted in again.
"""

from typing import Any

from google.protobuf.message import Message

_MAX_PARSED_SIZE = 64 << 10  # a message frees no memory until it is deleted
_PARSE_OVERHEAD = 256


class MessagePool:
    """Messages of `message_class`. It is safe for threads, and for recursive use."""

    def __init__(self, message_class: type[Message]) -> None:
        self._message_class = message_class
        self._parse_into = message_class.ParseFromString  # looking up a method on a message is slow
        self._idle_messages: list[Message] = []
        self._parsed_size = 0

    def parse(self, data: bytes) -> Any:
        """Return `data` as a message, which is valid until it is released. Raise DecodeError."""
        try:
            message = self._idle_messages.pop()
        except IndexError:
            message, self._parsed_size = self._message_class(), 0
        self._parsed_size += self._parse_into(message, data) + _PARSE_OVERHEAD
        return message

    def release(self, message: Message) -> None:
        if self._parsed_size < _MAX_PARSED_SIZE:
            self._idle_messages.append(message)
