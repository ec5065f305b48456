"""Extracts the strings and launch contexts of many bodies of one type, without a Python loop over fields.

The scanner's view declares each sub-message as singular and each string as repeated. When the parser merges
bodies into it, one message collects the strings of all of them.
"""

from collections.abc import Callable, Iterator, Sequence
from enum import Enum, auto
from functools import cache
from operator import attrgetter
from typing import Any

from google.protobuf.descriptor import Descriptor, FieldDescriptor
from google.protobuf.message import DecodeError
from google.protobuf.message_factory import GetMessageClass

from yarnsniff.schema import secrets
from yarnsniff.schema.encoding import MAX_NESTING_DEPTH
from yarnsniff.schema.json_codec.field_converter import (
    get_field_key,
    get_key_value_field_names,
    is_command_field,
)
from yarnsniff.schema.masking.overwrite import find_delimited_fields
from yarnsniff.schema.views import DescriptorBuilder

# These hold only identifiers, and make up most of a heartbeat.
_SKIPPED_MESSAGES = frozenset(
    """
    ApplicationAttemptIdProto ApplicationIdProto ApplicationResourceUsageReportProto ContainerIdProto
    NodeIdProto ResourceProto ResourceRequestProto ResourceUtilizationProto TokenProto
    """.split()  # noqa: SIM905
)
_SKIPPED_FIELDS = frozenset(
    """
    accessibleNodeLabels application_timeouts appTimeouts blacklist_additions blacklist_removals
    container_attributes httpAddress node_http_address queueConfigurationsMap rackName
    """.split()  # noqa: SIM905
)
_NAME_FIELDS = frozenset({"application_name", "name", "queue", "queueName", "user", "host"})
_MAX_RECURSION = 2  # levels of a recursive type that are parsed; deeper ones are scanned as one string


class FieldRole(Enum):
    TEXT = auto()
    NAME = auto()
    SECRET_TEXT = auto()
    USER_INFO = auto()
    COMMAND = auto()
    VARIABLE = auto()  # a message with a name and a value
    SECRET_ENTRY = auto()  # the same, in a map whose every value is masked
    ENTRY = auto()  # the same, in any other map
    SERVICE_DATA = auto()
    LAUNCH_CONTEXT = auto()  # scanned on its own, since the parts of one command belong together


class StringScanner:
    def __init__(self, message: Descriptor) -> None:
        self._leaves: list[tuple[FieldRole, Any, Callable[[Any], Any]]] = []
        view = self._declare_view(message, "", ())
        self._view_class = GetMessageClass(view) if view else None

    def scan_bodies(self, bodies: Sequence[bytes]) -> Iterator[tuple[FieldRole, Any, list[bytes]]]:
        """Yields the role, descriptor and values of each field that occurs."""
        if self._view_class is None:
            return
        merged = self._view_class()
        merge_body = merged.MergeFromString
        for body in bodies:
            try:  # noqa: SIM105 (suppress() costs more than the parse)
                merge_body(body)
            except DecodeError:
                pass  # the call reports it
        for role, field, get_values in self._leaves:
            if values := get_values(merged):
                yield role, field, values[:]

    def _declare_view(self, message: Descriptor, prefix: str, parents: tuple[Any, ...]) -> Descriptor | None:
        leaves, children = [], []
        for field, role in _list_fields(message):
            path = f"{prefix}f{field.number}"
            if role or parents.count(field.message_type) >= _MAX_RECURSION:
                leaves.append(field)
                self._leaves.append((role or FieldRole.TEXT, field, attrgetter(path)))
            elif view := self._declare_view(field.message_type, f"{path}.", (*parents, message)):
                children.append((field, view))
        if not leaves and not children:
            return None
        draft = DescriptorBuilder(message)
        for field in leaves:
            draft.add_flat_field(field, f"f{field.number}", is_repeated=True)
        for field, view in children:
            draft.add_field(field, f"f{field.number}", view, is_repeated=False)
        return draft.build()


get_scanner = cache(StringScanner)


def rewrite_strings(
    message: Descriptor, body: bytes, rewrite: Callable[[bytes], bytes], depth: int = 0
) -> bytes:
    """Applies `rewrite`, which must preserve length, to each string of `body`. Raises BodyError."""
    result = bytearray(body)
    for number, spans in find_delimited_fields(body).items():
        field: Any = message.fields_by_number.get(number)
        for span in spans if field else ():
            if _is_traversed(field) and depth < MAX_NESTING_DEPTH:
                result[span] = rewrite_strings(field.message_type, body[span], rewrite, depth + 1)
            elif field.type == FieldDescriptor.TYPE_STRING:
                result[span] = rewrite(body[span])
    return bytes(result)


@cache
def _list_fields(message: Descriptor) -> list[tuple[Any, FieldRole | None]]:
    """Returns the fields to scan, with their roles. A field without a role is a sub-message to traverse."""
    roles = ((field, _get_role(field)) for field in message.fields if field.name not in _SKIPPED_FIELDS)
    return [(field, role) for field, role in roles if role or _is_traversed(field)]


def _is_traversed(field: Any) -> bool:
    return bool(field.message_type) and field.message_type.name not in _SKIPPED_MESSAGES


def _get_role(field: Any) -> FieldRole | None:
    if field.type != FieldDescriptor.TYPE_STRING and not _is_traversed(field):
        return None
    key = get_field_key(field)
    if is_command_field(field):
        return FieldRole.COMMAND
    if field.type == FieldDescriptor.TYPE_STRING:
        if field.name == "userInfo":
            return FieldRole.USER_INFO
        if secrets.get_text_masker(*key) is secrets.mask_value:
            return FieldRole.SECRET_TEXT
        return FieldRole.NAME if field.name in _NAME_FIELDS else FieldRole.TEXT
    if field.name == "service_data":
        return FieldRole.SERVICE_DATA
    if (
        field.message_type.name,
        "command",
    ) in secrets.COMMAND_FIELDS and "command" in field.message_type.fields_by_name:
        return FieldRole.LAUNCH_CONTEXT
    if len(field.message_type.fields) == 2 and get_key_value_field_names(field.message_type):
        is_secret = key in secrets.SECRET_MAPS
        return (
            FieldRole.VARIABLE
            if key in secrets.ENVIRONMENTS
            else FieldRole.SECRET_ENTRY
            if is_secret
            else FieldRole.ENTRY
        )
    return None
