"""Parses token identifiers and Credentials: protobuf from Hadoop 2.6 on, and Writables in all releases."""

import struct
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from yarnsniff.schema.byte_reader import ByteReader
from yarnsniff.schema.encoding import BodyError, read_fields
from yarnsniff.yarn import ids

CREDENTIALS_MAGIC = b"HDTS"
LOCALIZER_IDENTIFIER = b"\0\0\0\1"
_PARSE_ERRORS = (BodyError, ValueError, LookupError, TypeError, AttributeError, struct.error)


@dataclass(frozen=True)
class TokenIdentity:
    """The kind of a token, and the user and ids that its identifier names."""

    kind: str | None = None
    user: str | None = None
    application: str | None = None
    attempt: str | None = None
    container: str | None = None


@dataclass(frozen=True)
class HadoopToken:
    kind: str
    service: str
    identifier: bytes
    password: bytes = field(repr=False)


def parse_token_identifier(identifier: bytes, kind: str | None = None) -> TokenIdentity:
    """Return the identity in `identifier`, which is empty if the layout is unknown.

    If `kind` is None, it is inferred from the layout.
    """
    if identifier == LOCALIZER_IDENTIFIER:
        return TokenIdentity(kind or "Localizer")
    for parse in _IDENTIFIER_PARSERS:
        try:
            identity = parse(identifier)
        except _PARSE_ERRORS:
            continue
        return replace(identity, kind=kind) if kind else identity
    return TokenIdentity(kind)


def read_credentials(blob: bytes) -> list[HadoopToken]:
    """Return the tokens in `blob`, a launch context's `tokens` or a token file, or raise BodyError."""
    try:
        reader = _IdentifierReader(blob)
        if reader.read_bytes(4) != CREDENTIALS_MAGIC or (version := reader.read_bytes(1)[0]) > 1:
            raise ValueError
        if version == 0:
            return [_read_writable_token(reader) for _ in range(reader.read_vint())]
        storage = reader.read_bytes(reader.read_varint())
        entries = [value for number, _, value in read_fields(storage) if number == 1]
        tokens = [_parse_fields(_parse_fields(entry)[2]) for entry in entries]
        return [HadoopToken(token[3].decode(), token[4].decode(), token[1], token[2]) for token in tokens]
    except _PARSE_ERRORS as error:
        raise BodyError("not Hadoop Credentials") from error


class _IdentifierReader(ByteReader):
    """A ByteReader for Writable token identifiers. It raises ValueError if the layout does not match."""

    def read_attempt_id(self) -> dict[str, Any]:
        timestamp, application, attempt = struct.unpack(">qii", self.read_bytes(16))
        if not 0 <= timestamp < 1 << 44 or application < 0 or attempt < 0:
            raise ValueError
        return {"application_id": {"cluster_timestamp": timestamp, "id": application}, "attemptId": attempt}

    def expect_remaining(self, size: int = 0) -> None:
        if self.remaining_bytes != size:
            raise ValueError


def _read_writable_token(reader: _IdentifierReader) -> HadoopToken:
    _alias, identifier, password, kind, service = (reader.read_vint_blob() for _ in range(5))
    return HadoopToken(kind.decode(), service.decode(), identifier, password)


def _parse_fields(data: Any) -> dict[int, Any]:
    return {number: value for number, _, value in read_fields(data)}


def _build_identity(
    kind: str, user: str | None, attempt: dict[str, Any], number: int | None = None
) -> TokenIdentity:
    container = None if number is None else ids.format_container_id({"app_attempt_id": attempt, "id": number})
    application = ids.format_application_id(attempt["application_id"])
    return TokenIdentity(kind, user or None, application, ids.format_attempt_id(attempt), container)


def _parse_protobuf_attempt_id(data: bytes) -> dict[str, Any]:
    attempt = _parse_fields(data)
    application = _parse_fields(attempt[1])
    numbers = {"id": application[1], "cluster_timestamp": application[2] + 0}
    return {"application_id": numbers, "attemptId": attempt[2]}


def _parse_protobuf_container_token(data: bytes) -> TokenIdentity:
    token = _parse_fields(data)
    container = _parse_fields(token[1])
    return _build_identity(
        "ContainerToken", token.get(3, b"").decode(), _parse_protobuf_attempt_id(container[2]), container[3]
    )


def _parse_protobuf_attempt_token(data: bytes) -> TokenIdentity:
    """Parse an NM, client-to-AM or AM-RM token, all of which start with an attempt id."""
    token = _parse_fields(data)
    attempt = _parse_protobuf_attempt_id(token[1])
    if 3 in token:
        return _build_identity("NMToken", token[3].decode(), attempt)
    if isinstance(token.get(2), bytes):
        return _build_identity("YARN_CLIENT_TOKEN", token[2].decode(), attempt)
    return _build_identity("YARN_AM_RM_TOKEN", None, attempt)


def _parse_protobuf_delegation_token(data: bytes) -> TokenIdentity:
    token = _parse_fields(data)
    if not {1, 4, 5} <= token.keys():
        raise ValueError
    return TokenIdentity("delegation", token[1].decode())


def _parse_writable_delegation_token(data: bytes) -> TokenIdentity:
    reader = _IdentifierReader(data)
    version, owner, _renewer, _real_user = (
        reader.read_int(1),
        reader.read_vint_blob(),
        reader.read_vint_blob(),
        reader.read_vint_blob(),
    )
    for _dates_sequence_and_key in range(4):
        reader.read_vint()
    if version != 0 or not owner:
        raise ValueError
    return TokenIdentity("delegation", owner.decode())


def _parse_writable_id_token(data: bytes) -> TokenIdentity:
    """Parse a MapReduce job token or a 0.23 application token, which holds one id as text."""
    reader = _IdentifierReader(data)
    name = reader.read_vint_blob().decode()
    reader.expect_remaining()
    application = ids.get_application_id(name)
    if not application:
        raise ValueError
    kind = "mapreduce.job" if name.startswith("job_") else "YARN_APPLICATION_TOKEN"
    return TokenIdentity(kind, None, application, name if name.startswith("appattempt_") else None)


def _parse_writable_am_token(data: bytes) -> TokenIdentity:
    reader = _IdentifierReader(data)
    attempt = reader.read_attempt_id()
    reader.expect_remaining()
    return _build_identity("YARN_AM_RM_TOKEN", None, attempt)


def _parse_writable_client_token(data: bytes) -> TokenIdentity:
    reader = _IdentifierReader(data)
    attempt, user = reader.read_attempt_id(), reader.read_vint_blob().decode()
    reader.expect_remaining()
    return _build_identity("YARN_CLIENT_TOKEN", user, attempt)


def _parse_writable_nm_token(data: bytes) -> TokenIdentity:
    reader = _IdentifierReader(data)
    attempt, _node, user = reader.read_attempt_id(), reader.read_utf("strict"), reader.read_utf("strict")
    reader.expect_remaining(4)
    return _build_identity("NMToken", user, attempt)


def _parse_writable_container_token(data: bytes) -> TokenIdentity:
    reader = _IdentifierReader(data)
    attempt, number, _node = reader.read_attempt_id(), reader.read_int(4), reader.read_utf("strict")
    user = (
        reader.read_utf("strict") if reader.remaining_bytes > 4 else None
    )  # early 0.23 has only the memory here
    return _build_identity("ContainerToken", user, attempt, number)


# Tried in order. Each raises one of _PARSE_ERRORS if the identifier has another layout.
_IDENTIFIER_PARSERS: tuple[Callable[[bytes], TokenIdentity], ...] = (
    _parse_protobuf_container_token,
    _parse_protobuf_attempt_token,
    _parse_protobuf_delegation_token,
    _parse_writable_id_token,
    _parse_writable_delegation_token,
    _parse_writable_am_token,
    _parse_writable_client_token,
    _parse_writable_nm_token,
    _parse_writable_container_token,
)
