"""Converts the bytes of one protobuf message type to a Message, JSON or a dict, and back."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import orjson
from google.protobuf.descriptor import Descriptor
from google.protobuf.message import DecodeError, Message
from google.protobuf.message_factory import GetMessageClass

from yarnsniff.schema.encoding import BodyError
from yarnsniff.schema.json_codec.json_cache import JsonCache
from yarnsniff.schema.json_codec.renderer import JsonRenderer, get_renderer
from yarnsniff.schema.views import build_view_class

_MAX_CACHED_BODY_SIZE = (
    32  # larger bodies nearly always contain a counter or timestamp, so they do not repeat
)


class BodyType:
    """A protobuf message type. Its conversions raise BodyError for invalid input."""

    is_protobuf = True

    def __init__(self, descriptor: Descriptor) -> None:
        self.descriptor = descriptor
        self.name: str = descriptor.full_name
        self._renderers: dict[bool, tuple[JsonRenderer, JsonCache]] = {}
        self._views: dict[tuple[tuple[str, ...], ...], type[Message]] = {}

    def __repr__(self) -> str:
        return f"<BodyType {self.name}>"

    @cached_property
    def message_class(self) -> type[Message]:
        return GetMessageClass(self.descriptor)

    def parse(self, body: bytes) -> Message:
        """Return `body` as a Message, with nothing masked. A string that is not UTF-8 reads as bytes."""
        try:
            return self.message_class.FromString(body)
        except DecodeError as error:
            raise BodyError(f"not a valid {self.name}") from error

    def to_json(self, body: bytes, show_secrets: bool = False) -> bytes:
        """Return `body` as a JSON object, with secrets masked unless `show_secrets` is true."""
        try:
            renderer, json_cache = self._renderers[show_secrets]
        except KeyError:
            renderer = get_renderer(self.descriptor, bool(show_secrets))
            _, json_cache = self._renderers[show_secrets] = renderer, JsonCache(renderer.__call__)
        try:
            return renderer.render(body) if len(body) > _MAX_CACHED_BODY_SIZE else json_cache[body]
        except DecodeError as error:
            raise BodyError(f"not a valid {self.name}") from error
        except (BodyError, RecursionError) as error:
            raise BodyError(f"not a valid {self.name}: {error}") from error

    def to_dict(self, body: bytes, show_secrets: bool = False) -> dict[str, Any]:
        fields: dict[str, Any] = orjson.loads(self.to_json(body, show_secrets))
        return fields

    def from_dict(self, fields: dict[str, Any]) -> bytes:
        """Encode `fields`; the inverse of `to_dict`. `encode_message` lists the irregular input that it
        accepts.
        """
        from yarnsniff.schema.json_codec.encoder import encode_message

        return encode_message(self.descriptor, fields)

    def view(self, *paths: str, raw: Sequence[str] = ()) -> type[Message]:
        """Return a message class with only the dotted `paths`, for reading a few fields quickly.

        Paths that this type lacks are ignored. The message fields in `raw` are declared as bytes, so they are
        not parsed.
        """
        key = (paths, tuple(raw))
        if key not in self._views:
            self._views[key] = build_view_class(self.descriptor, paths, raw)
        return self._views[key]
