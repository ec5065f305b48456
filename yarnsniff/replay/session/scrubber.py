"""Removes the secrets from a session's bodies, and keeps every other value, which may be the incident.

Strings and bytes come from the masked form that `read` prints. A recorded value is restored only if it is
known to be harmless.
"""

import re
from base64 import b64decode, b64encode
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from itertools import starmap
from typing import Any

import orjson
from google.protobuf.descriptor import FieldDescriptor

from yarnsniff.replay.session.bodies import (
    LAUNCH_CONTEXT_TYPE,
    TOKEN_TYPES,
    BodyField,
    FieldPath,
    WalkAction,
    can_contain,
    encode_without_tokens,
    map_values,
    to_session_form,
    walk_body,
)
from yarnsniff.replay.session.model import Session, Step, get_session_methods, get_settings_type
from yarnsniff.schema import MASK, BodyError, BodyType
from yarnsniff.schema.encoding import LENGTH_DELIMITED, VARINT, read_fields
from yarnsniff.schema.masking.known import KnownSecrets
from yarnsniff.schema.masking.values import classify_names
from yarnsniff.yarn.protocols import Fields
from yarnsniff.yarn.tokens import read_credentials

MALFORMED_CREDENTIALS = b64encode(b"not credentials").decode()  # replaces a `tokens` blob that does not parse
_ERROR_FIELDS = {"error", "diagnostics", "message", "trace", "health_report"}
_SPECIAL_TYPES = frozenset({"URLProto", LAUNCH_CONTEXT_TYPE})  # a session does not store their masked form
_UNKNOWN_FIELD_KEY = re.compile(rb'"[0-9]+":')
_MIN_SECRET_LENGTH = 6
_MAX_UNKNOWN_FIELD_LENGTH = 256  # the bytes of a longer unknown field are always zeroed

type _EncodedStep = tuple[Step, bytes, bytes]
type BodyConverter = Callable[[BodyType, bytes], Fields | None]  # `convert_plain_body`, or a cache of it


def scrub_session(session: Session, keep_commands: bool = False) -> Session:
    """Return a loaded or constructed `session` with the secrets masked that `extract` masks in a capture."""
    steps = [_encode_step(step, session.era) for step in session.steps]
    scrubber = SecretScrubber(_find_secrets(session, steps), keep_commands)
    operations = get_session_methods(session.era)

    def scrub_step(step: Step, request_body: bytes, response_body: bytes) -> Step:
        operation, answer = operations[step.method], step.answer
        if answer:
            response = scrubber.scrub_body(operation.response_type, response_body, answer.response)
            exception, error = map(scrubber.scrub_text, (answer.exception, answer.error))
            answer = replace(answer, response=response, exception=exception, error=error)
        request = scrubber.scrub_body(operation.request_type, request_body, step.request)
        server, note = map(scrubber.scrub_text, (step.server, step.note))
        return replace(step, request=request, answer=answer, server=server, note=note)

    name, note = map(scrubber.scrub_text, (session.name, session.note))
    settings = scrubber.scrub_fields(get_settings_type(session.era), session.settings)
    return replace(session, steps=tuple(starmap(scrub_step, steps)), name=name, note=note, settings=settings)


def mask_recorded_errors(session: Session) -> Session:
    """Return a loaded `session` with the secrets masked in its errors and diagnostics, which reports quote.

    Its requests are unchanged.
    """
    steps = (_encode_step(step, session.era) for step in session.steps)
    scrub_text = SecretScrubber(_find_secrets(session, steps)).scrub_text

    def mask_field(field: BodyField, value: Any, _path: FieldPath) -> Any:
        is_error_text = field.name in _ERROR_FIELDS and field.message_type is None
        return map_values(scrub_text, value) if is_error_text else WalkAction.DESCEND

    def mask_step(step: Step) -> Step:
        if not (answer := step.answer):
            return step
        response_type = get_session_methods(session.era)[step.method].response_type
        response = walk_body(response_type.descriptor, answer.response, mask_field)
        return replace(step, answer=replace(answer, response=response, error=scrub_text(answer.error)))

    return replace(session, steps=tuple(map(mask_step, session.steps)))


def _find_secrets(session: Session, steps: Iterable[_EncodedStep]) -> KnownSecrets:
    """Collect the secret values in the bodies, errors and notes of `session`, whose steps are `steps`."""
    secrets = KnownSecrets()
    secrets.add_values(classify_names(filter(None, (session.user, session.queue, session.name))))
    secrets.add_text_secrets(session.note or "")
    for step, request_body, response_body in steps:
        operation = get_session_methods(session.era)[step.method]
        secrets.add_body_secrets(operation.request_type, request_body)
        secrets.add_body_secrets(operation.response_type, response_body)
        for text in filter(None, (step.note, step.answer.error if step.answer else None)):
            secrets.add_text_secrets(text)
    return secrets


def _encode_step(step: Step, era: str) -> _EncodedStep:
    """Return `step`, and its request and response without tokens and unknown fields."""
    operation = get_session_methods(era)[step.method]
    return (
        step,
        encode_without_tokens(operation.request_type, step.request, omit_unknown=True),
        encode_without_tokens(operation.response_type, step.response, omit_unknown=True),
    )


def convert_plain_body(body_type: BodyType, body: bytes) -> Fields | None:
    """Return the masked `body` in session form, or None if that would lack a value that a session keeps.

    The result is free of secrets only if `body` repeats no known one.
    """
    if can_contain(body_type.descriptor, _SPECIAL_TYPES):
        return None
    masked_json = body_type.to_json(body)
    if _UNKNOWN_FIELD_KEY.search(masked_json):
        return None
    return to_session_form(body_type, orjson.loads(masked_json))


class SecretScrubber:
    """Converts bodies to the session form without `secrets`.

    With `keep_commands`, each launch context keeps its command and environment unmasked.
    """

    def __init__(
        self,
        secrets: KnownSecrets,
        keep_commands: bool = False,
        convert_body: BodyConverter = convert_plain_body,
    ) -> None:
        self._secrets, self._keep_commands, self._convert_body = secrets, keep_commands, convert_body
        self._placeholders_by_path: dict[str, str] = {}

    def mask_body(self, body_type: BodyType, body: bytes) -> Fields:
        """Decode the protobuf `body`, and return it in session form without secrets."""
        is_plain = not self._secrets.is_repeated_in(body_type, [body])
        if is_plain and (fields := self._convert_body(body_type, body)) is not None:
            return fields
        return self.scrub_body(body_type, body, body_type.to_dict(body, show_secrets=True))

    def scrub_fields(self, body_type: BodyType, fields: Fields) -> Fields:
        """Return `fields`, a body in session form, without secrets."""
        return self.scrub_body(body_type, encode_without_tokens(body_type, fields, omit_unknown=True), fields)

    def scrub_text(self, text: str | None) -> str | None:
        """Return the free `text` with its secrets masked."""
        return text and self._secrets.mask_text(text)

    def scrub_body(self, body_type: BodyType, body: bytes, plaintext: Fields) -> Fields:
        """Merge `plaintext`, the unmasked fields of `body`, with the masked form of `body`."""
        masked_body = body_type.to_dict(self._secrets.replace_in_body(body_type, body))
        scrubbed = walk_body(body_type.descriptor, plaintext, partial(self._scrub_field, masked_body))
        return to_session_form(body_type, scrubbed)

    def _scrub_field(self, masked_body: Fields, field: BodyField, value: Any, path: FieldPath) -> Any:
        """Return the replacement of one field, whose plaintext is `value`."""
        parent_name = field.parent_name
        if parent_name == "URLProto" and field.name == "userInfo":
            return WalkAction.OMIT
        if parent_name == LAUNCH_CONTEXT_TYPE:
            if field.name == "tokens" and value not in ("", MASK) and not _is_credentials_blob(value):
                return MALFORMED_CREDENTIALS
            if self._keep_commands and field.name in ("command", "environment"):
                return value
        if field.message_type:
            # `to_session_form` reduces a token to its stub.
            is_final = field.message_type.name in TOKEN_TYPES or field.has_standard_resource(value)
            return value if is_final else WalkAction.DESCEND
        if field.descriptor is None:
            may_keep_bytes = parent_name != LAUNCH_CONTEXT_TYPE
            scrub_unknown = partial(self._scrub_unknown_value, may_keep_bytes=may_keep_bytes)
            return map_values(scrub_unknown, value) if field.name.isdigit() else value
        is_text = field.descriptor.type in (FieldDescriptor.TYPE_STRING, FieldDescriptor.TYPE_BYTES)
        if not is_text or value is None or value == []:
            return value
        masked = MASK if value == MASK else _get_value_at(masked_body, (*path, field.name))
        if isinstance(value, list) and field.name != "command":
            return [
                MASK if item == MASK else masked_item for masked_item, item in zip(masked, value, strict=True)
            ]
        if parent_name == "URLProto" and field.name == "file" and MASK in masked:
            # Distinct files must stay distinct.
            placeholder = f"masked-{len(self._placeholders_by_path) + 1}"
            return masked.replace(MASK, self._placeholders_by_path.setdefault(value, placeholder))
        return masked

    def _scrub_unknown_value(self, value: Any, may_keep_bytes: bool) -> Any:
        """Zero the bytes of an unknown field, unless `may_keep_bytes` and they cannot be a key or a token.

        The field's number, wire type and length are always kept.
        """
        if isinstance(value, dict):
            return {wire_type: "" if wire_type == "group" else item for wire_type, item in value.items()}
        if not isinstance(value, str) or value == MASK:
            return value
        data = b64decode(value + "==")
        return value if may_keep_bytes and self._is_harmless(data) else b64encode(bytes(len(data))).decode()

    def _is_harmless(self, data: bytes) -> bool:
        """Return True if `data` is too short for a secret, is text without one, or is a message of such."""
        if len(data) > _MAX_UNKNOWN_FIELD_LENGTH:
            return False
        if len(data) < _MIN_SECRET_LENGTH:
            return True
        if data.isascii() and (text := data.decode()).isprintable():
            return self.scrub_text(text) == text
        try:
            return all(
                wire_type == VARINT or (wire_type == LENGTH_DELIMITED and self._is_harmless(bytes(value)))
                for _, wire_type, value in read_fields(data)
            )
        except BodyError:
            return False


def _get_value_at(body: Any, path: FieldPath) -> Any:
    for key in path:
        body = body[key] if isinstance(key, int) else body.get(key)
    return body


def _is_credentials_blob(blob: str) -> bool:
    """Return True if the base64 `blob` parses as Hadoop's Credentials."""
    data = b64decode(blob + "==")
    try:
        read_credentials(data)
    except BodyError:
        return False
    return True
