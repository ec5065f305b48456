"""The session form of a request or response body, and the one walker over it.

The session form is the dict that `read --json` prints, with each id as text and a stub for each token.
A malformed id, which its text would not reproduce, keeps its fields.
"""

from base64 import b64decode
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, auto
from functools import cache, lru_cache
from typing import Any

from google.protobuf.descriptor import Descriptor, FieldDescriptor
from google.protobuf.message import DecodeError

from yarnsniff.dissect.projection import FieldProjection
from yarnsniff.errors import YarnsniffError
from yarnsniff.schema import MASK, BodyError, BodyType, load_era
from yarnsniff.schema.views import find_nested_types
from yarnsniff.yarn import ids
from yarnsniff.yarn.decoding.legacy import CURRENT_ERA
from yarnsniff.yarn.protocols import Fields
from yarnsniff.yarn.tokens import parse_token_identifier

CONTAINER_ID_TYPE = "ContainerIdProto"
ATTEMPT_ID_TYPE = "ApplicationAttemptIdProto"
LAUNCH_CONTEXT_TYPE = "ContainerLaunchContextProto"
TOKEN_TYPE = "TokenProto"
TOKEN_TYPES = (TOKEN_TYPE, "ContainerTokenProto")  # releases up to 2.0.2 use the second

# The formatter and the parser of each id type.
_ID_CODECS: dict[str, tuple[Callable[[Any], str], Callable[[str], Fields]]] = {
    CONTAINER_ID_TYPE: (ids.format_container_id, lru_cache(maxsize=4096)(ids.parse_container_id)),
    ATTEMPT_ID_TYPE: (ids.format_attempt_id, ids.parse_attempt_id),
    "ApplicationIdProto": (ids.format_application_id, ids.parse_application_id),
}
# The claims of a container token that a replay needs if the container's grant was not recorded.
_TOKEN_CLAIMS = ("resource", "priority", "containerType")
_STUB_KEYS = {"kind", "container", *_TOKEN_CLAIMS}

_RESOURCE_FIELDS = {"memory", "virtual_cores", "resource_value_map"}
_STANDARD_RESOURCE_ENTRIES = (
    {"key": "memory-mb", "value": 0, "units": "Mi", "type": "COUNTABLE"},
    {"key": "vcores", "value": 0, "units": "", "type": "COUNTABLE"},
)

type FieldPath = tuple[str | int, ...]  # field names, and indexes into repeated fields
type RewriteRules = Mapping[str, Callable[[Any], Any]]  # by type name: returns the replacement of a message


@dataclass(frozen=True, slots=True)
class BodyField:
    """The schema of one field that `walk_body` visits."""

    parent_name: str  # the name of the message type that contains the field
    name: str  # a decimal number for a field that the schema does not define
    descriptor: FieldDescriptor | None = None
    message_type: Descriptor | None = None  # None unless the field holds messages
    nested_type_names: frozenset[str] = frozenset()  # of `message_type`, and of all messages within it

    def has_standard_resource(self, value: Any) -> bool:
        """Return True if `value` is a resource with only memory and vcores, which has nothing to rewrite.

        Most fields of a session are in such resources, so a visitor that skips them is twice as fast.
        """
        if not (isinstance(value, dict) and "resource_value_map" in value):
            return False
        try:
            memory, vcores = value["resource_value_map"]
            entries = (memory | {"value": 0}, vcores | {"value": 0})
        except TypeError, ValueError:
            return False
        return entries == _STANDARD_RESOURCE_ENTRIES and value.keys() <= _RESOURCE_FIELDS


class WalkAction(Enum):
    """What a visitor returns instead of a replacement value."""

    DESCEND = auto()  # keep the field, and visit the messages that it holds
    OMIT = auto()  # remove the field


# Receives a field, its value (the whole list if it is repeated), and the path of the message that has it.
type FieldVisitor = Callable[[BodyField, Any, FieldPath], Any]


def walk_body(
    message: Descriptor | None,
    value: Any,
    visit: FieldVisitor | None = None,
    rules: RewriteRules | None = None,
    path: FieldPath = (),
) -> Any:
    """Return a copy of `value`, a body of type `message`, transformed top-down in field order.

    `rules` replace whole messages. `visit` returns the replacement of each field, or a `WalkAction`; it also
    sees the claims in a token stub. A value that does not fit the schema is left for the encoder to report.
    Without `visit`, the copy shares the sub-messages to which no rule can apply.
    """
    if message is None:
        return value
    type_name, fields = _describe_message(message)
    if rules and (rule := rules.get(type_name)):
        try:
            return rule(value)
        except YarnsniffError as error:
            raise BodyError(f"{_format_path(path) or type_name}: {error}") from error
    if not isinstance(value, dict):
        return value
    if visit and "container" in value and type_name in TOKEN_TYPES:
        type_name, fields = _describe_message(get_container_token_type().descriptor)
    copy = dict(value)
    for name, item in value.items():
        field = fields.get(name) or BodyField(type_name, name)
        if visit and (replacement := visit(field, item, path)) is not WalkAction.DESCEND:
            if replacement is WalkAction.OMIT:
                del copy[name]
            else:
                copy[name] = replacement
            continue
        child_type = field.message_type
        if (
            child_type is None
            or item is None
            or (not visit and field.nested_type_names.isdisjoint(rules or ()))
        ):
            continue
        if isinstance(item, list):
            copy[name] = [
                walk_body(child_type, element, visit, rules, (*path, name, index))
                for index, element in enumerate(item)
            ]
        else:
            copy[name] = walk_body(child_type, item, visit, rules, (*path, name))
    return copy


def map_values(convert: Callable[[Any], Any], value: Any) -> Any:
    """Apply `convert` to each element of a repeated field's `value`, or to a singular field's `value`."""
    return list(map(convert, value)) if isinstance(value, list) else convert(value)


@cache
def _describe_message(message: Descriptor) -> tuple[str, dict[str, BodyField]]:
    """Return the name of `message`, and the fields that it defines by name."""
    return message.name, {
        field.name: BodyField(
            message.name, field.name, field, field.message_type, _list_type_names(field.message_type)
        )
        for field in message.fields
    }


@cache
def _list_type_names(message: Descriptor | None) -> frozenset[str]:
    """Return the names of `message` and of all message types within it."""
    return frozenset(each.name for each in (find_nested_types(message) if message else ()))


def can_contain(message: Descriptor, type_names: frozenset[str]) -> bool:
    """Return True if `message`, or a message at any depth within it, has one of `type_names`."""
    return not type_names.isdisjoint(_list_type_names(message))


def _format_path(path: FieldPath) -> str:
    """Format `path` like `ask[0].priority`."""
    return "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in path).removeprefix(".")


def find_messages(message: Descriptor, value: Any, *type_names: str) -> Iterator[Any]:
    """Iterate over the messages with one of `type_names` in `value`, a body of type `message`."""
    matches: list[Any] = []
    walk_body(message, value, rules=dict.fromkeys(type_names, matches.append))
    return iter(matches)


def _make_text_rule(
    format_id: Callable[[Any], str], parse_id: Callable[[str], Fields]
) -> Callable[[Any], Any]:
    """Return a rule that converts an id to its canonical text, unless the id is malformed."""

    def convert_id(value: Any) -> Any:
        if isinstance(value, str):
            return format_id(parse_id(value))
        with suppress(YarnsniffError, TypeError, ValueError):
            if parse_id(text := format_id(value)) == value:
                return text
        return value

    return convert_id


def _make_fields_rule(parse_id: Callable[[str], Fields]) -> Callable[[Any], Any]:
    """Return a rule that converts an id from text to fields."""
    return lambda value: parse_id(value) if isinstance(value, str) else value


IDS_AS_TEXT: RewriteRules = {name: _make_text_rule(*codec) for name, codec in _ID_CODECS.items()}
IDS_AS_FIELDS: RewriteRules = {name: _make_fields_rule(parse) for name, (_, parse) in _ID_CODECS.items()}
_EMPTY_TOKEN_RULES: RewriteRules = {**IDS_AS_FIELDS, **dict.fromkeys(TOKEN_TYPES, lambda _: {})}


def get_container_token_type() -> BodyType:
    """Return the type of a container token's identifier."""
    return load_era(CURRENT_ERA).type("hadoop.yarn.ContainerTokenIdentifierProto")


def _make_token_stub(token: Any) -> Fields:
    """Return the container and claims of `token`, or else its kind. A stub cannot authenticate anyone."""
    if not isinstance(token, dict):
        raise BodyError('expected a token, such as {"container": "container_1700000000000_0001_01_000002"}')
    if "identifier" not in token:
        return _validate_token_stub(token)
    with suppress(ValueError, TypeError):
        if stub := _read_container_claims(b64decode(token["identifier"])):
            return stub
    return {"kind": token["kind"]} if "kind" in token else {}


def _read_container_claims(identifier: bytes) -> Fields | None:
    """Return the stub for a container token's `identifier`, or None if it is that of another token."""
    projection = _get_claims_projection()
    with suppress(DecodeError):
        message = projection.parse(identifier)
        if message.containerId.HasField("id") and message.containerId.HasField("app_attempt_id"):
            container_id = ids.format_container_id(message.containerId)
            message.ClearField("containerId")  # the rest repeats, so its decoding is cached
            return {"container": container_id} | (projection.decode_message(message) or {})
    container = parse_token_identifier(identifier).container  # a Writable, before 2.6
    return {"container": container} if container else None


@cache
def _get_claims_projection() -> FieldProjection:
    return FieldProjection(get_container_token_type(), ("containerId", *_TOKEN_CLAIMS))


def _validate_token_stub(token: Fields) -> Fields:
    """Return a stub from a session file in canonical form. Raise YarnsniffError if it is invalid."""
    if unknown_keys := token.keys() - _STUB_KEYS - {"password", "service"}:
        raise BodyError(f"a token has no field {min(unknown_keys)}; it has {', '.join(sorted(_STUB_KEYS))}")
    stub = {name: value for name, value in token.items() if name in _STUB_KEYS and value is not None}
    get_container_token_type().from_dict({name: stub[name] for name in _TOKEN_CLAIMS if name in stub})
    if not isinstance(stub.get("kind", ""), str):
        raise BodyError("kind: expected a string")
    if "container" in stub:
        stub["container"] = IDS_AS_TEXT[CONTAINER_ID_TYPE](str(stub["container"]))
    return stub


_SESSION_FORM_RULES: RewriteRules = {**IDS_AS_TEXT, **dict.fromkeys(TOKEN_TYPES, _make_token_stub)}


def to_session_form(body_type: BodyType, fields: Fields) -> Fields:
    """Return `fields` with ids as text and a stub for each token."""
    return rewrite_body(body_type, fields, _SESSION_FORM_RULES)


def rewrite_body(body_type: BodyType, fields: Fields, rules: RewriteRules) -> Fields:
    """Return `fields` with `rules` applied.

    A body that is itself an id, like the request of restartContainer, becomes `{"container_id": TEXT}`.
    """
    result = walk_body(body_type.descriptor, _unwrap_id_body(body_type, fields), rules=rules)
    return result if isinstance(result, dict) else {"container_id": result}


def _unwrap_id_body(body_type: BodyType, fields: Fields) -> Any:
    """Return the id if the body is itself a container id, and `fields` otherwise."""
    return fields.get("container_id", fields) if body_type.descriptor.name == CONTAINER_ID_TYPE else fields


def encode_body(body_type: BodyType, fields: Fields, rules: RewriteRules = IDS_AS_FIELDS) -> bytes:
    """Encode `fields` as protobuf. `rules` must convert every id and token stub in it to fields."""
    return body_type.from_dict(rewrite_body(body_type, fields, rules))


def encode_without_tokens(body_type: BodyType, fields: Fields, omit_unknown: bool = False) -> bytes:
    """Encode a body in session form, with its tokens and masked bytes empty.

    With `omit_unknown`, it lacks the fields that are known only by number.
    """
    visit = _clear_unknown_and_masked if omit_unknown else _clear_masked_bytes
    body = _unwrap_id_body(body_type, fields)
    cleared = walk_body(body_type.descriptor, body, visit, _EMPTY_TOKEN_RULES)
    return body_type.from_dict(cleared)


def _clear_unknown_and_masked(field: BodyField, value: Any, path: FieldPath) -> Any:
    return WalkAction.OMIT if field.name.isdigit() else _clear_masked_bytes(field, value, path)


def _clear_masked_bytes(field: BodyField, value: Any, _path: FieldPath) -> Any:
    if value == MASK and (field.descriptor is None or field.descriptor.type == FieldDescriptor.TYPE_BYTES):
        return ""
    return value if field.has_standard_resource(value) else WalkAction.DESCEND


def find_container_ids(body_type: BodyType, fields: Fields) -> list[str]:
    """Return the distinct, well-formed container ids in id fields, token stubs and `localizer_id`."""
    body = _unwrap_id_body(body_type, fields)
    matches = find_messages(body_type.descriptor, body, CONTAINER_ID_TYPE, TOKEN_TYPE)
    container_ids = [match.get("container") if isinstance(match, dict) else match for match in matches]
    with suppress(YarnsniffError):
        if "localizer_id" in fields:
            container_ids.append(IDS_AS_TEXT[CONTAINER_ID_TYPE](fields["localizer_id"]))
    return list(dict.fromkeys(filter(None, container_ids)))


def name_enum_values(body_type: BodyType, fields: Fields) -> Fields:
    """Return a copy of valid `fields` in which each enum number that the schema defines is its name."""

    def convert_field(field: BodyField, value: Any, _path: FieldPath) -> Any:
        if field.descriptor is None or field.descriptor.enum_type is None:
            return value if field.has_standard_resource(value) else WalkAction.DESCEND
        names = {member.number: member.name for member in field.descriptor.enum_type.values}
        return map_values(lambda number: names.get(number, number), value)

    named: Fields = walk_body(body_type.descriptor, fields, convert_field)
    return named
