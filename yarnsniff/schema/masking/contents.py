"""What bodies contain: the values that are masked in them, and the strings that are displayed."""

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from google.protobuf.descriptor import Descriptor
from google.protobuf.message import DecodeError

from yarnsniff.schema import secrets
from yarnsniff.schema.json_codec.field_converter import get_key_value_field_names
from yarnsniff.schema.json_codec.scalars import decode_utf8
from yarnsniff.schema.masking import values
from yarnsniff.schema.masking.matcher import ClassifiedValue
from yarnsniff.schema.masking.scanner import FieldRole, get_scanner
from yarnsniff.schema.views import get_flat_class

_MAX_SMALL_ITEM_SIZE, _MAX_LARGE_ITEM_SIZE = 8 << 10, 128 << 10
_MIN_USER_TOKEN_LENGTH = 12


class BodyContents(NamedTuple):
    values: set[ClassifiedValue]
    strings: set[bytes]


def read_contents(message: Descriptor, bodies: Sequence[bytes]) -> BodyContents:
    contents = BodyContents(set(), set())
    for role, field, items in get_scanner(message).scan_bodies(bodies):
        # A command's parts are classified together. No text contains NUL, since a shell cannot pass it.
        for item in [b"\0".join(items)] if role is FieldRole.COMMAND else set(items):
            item_values, item_strings = _select_item_reader(len(item))(role, field.message_type, item)
            contents.values.update(item_values)
            contents.strings.update(item_strings)
    return contents


def _read_item(role: FieldRole, message: Any, item: bytes) -> BodyContents:
    match role:
        case FieldRole.LAUNCH_CONTEXT:
            return read_contents(message, [item])
        case FieldRole.COMMAND:
            parts = decode_utf8(item).split("\0")
            return BodyContents(
                set(values.classify_command(parts)), {secrets.mask_command(" ".join(parts)).encode()}
            )
        case FieldRole.SECRET_TEXT:
            return BodyContents(set(values.classify_value(decode_utf8(item), is_marked=True)), set())
        case FieldRole.USER_INFO:
            return BodyContents(set(_classify_user_info(decode_utf8(item))), set())
        case FieldRole.NAME:
            return BodyContents(
                {*values.classify_text(decode_utf8(item)), *values.classify_names([decode_utf8(item)])},
                {item},
            )
        case FieldRole.TEXT:
            return BodyContents(set(values.classify_text(decode_utf8(item))), {item})
    try:
        return _read_entry(role, message, get_flat_class(message).FromString(item))
    except DecodeError:
        return BodyContents(set(), set())


_read_small_item = lru_cache(maxsize=2048)(_read_item)
# A launch context is read for its secrets and again for repeats, and containers share a long class path.
_read_large_item = lru_cache(maxsize=32)(_read_item)


def _select_item_reader(size: int) -> Callable[[FieldRole, Any, bytes], BodyContents]:
    if size <= _MAX_SMALL_ITEM_SIZE:
        return _read_small_item
    return _read_large_item if size <= _MAX_LARGE_ITEM_SIZE else _read_item


def _read_entry(role: FieldRole, message: Descriptor, entry: Any) -> BodyContents:
    key, value = (
        getattr(entry, name, b"") for name in get_key_value_field_names(message) or ("key", "value")
    )
    if role is FieldRole.SERVICE_DATA:
        return BodyContents(set(values.classify_binary(value)), {key})
    name = decode_utf8(key)
    if role is FieldRole.SECRET_ENTRY or (role is FieldRole.ENTRY and secrets.is_secret_name(name)):
        return BodyContents(set(values.classify_variable(name, decode_utf8(value))), {key})
    if role is FieldRole.ENTRY:
        return BodyContents(set(values.classify_text(decode_utf8(value))), {key, value})
    is_displayed = name in secrets.HADOOP_VARIABLES
    return BodyContents(
        set(_classify_environment(name, decode_utf8(value))), {key, value} if is_displayed else {key}
    )


def _classify_environment(name: str, value: str) -> Iterator[ClassifiedValue]:
    if name.endswith(("USER", "USER_NAME", "USERNAME", "LOGNAME")):
        yield from values.classify_names([value])
    if name in secrets.HADOOP_VARIABLES:
        yield from values.classify_text(value)
    else:
        yield from values.classify_variable(name, value)


def _classify_user_info(user_info: str) -> Iterator[ClassifiedValue]:
    """Without a password, it is a user name, an Azure container or an access token."""
    user, _, password = user_info.partition(":")
    yield from values.classify_value(password, is_marked=True)
    if len(user) >= _MIN_USER_TOKEN_LENGTH and not user.islower():
        yield from values.classify_value(user, is_marked=False)


def classify_fields(fields: Any, name: str = "") -> Iterator[ClassifiedValue]:
    """Yields the masked values of an Avro body, which is given as a dict with its secrets."""
    if isinstance(fields, str):
        yield from values.classify_text(fields)
    elif isinstance(fields, list) and name == "command":
        yield from values.classify_command([str(part) for part in fields])
    elif isinstance(fields, list):
        for item in fields:
            yield from classify_fields(item)
    elif isinstance(fields, dict):
        for key, item in fields.items():
            if name in ("env", "environment"):
                yield from _classify_environment(key, str(item))
            elif key == "userInfo":
                yield from _classify_user_info(str(item))
            else:
                yield from classify_fields(item, key)
