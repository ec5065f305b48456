"""The dialect-independent events that codecs parse frames into."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

ResponseStatus = Literal["SUCCESS", "ERROR", "FATAL"]

WRITABLE = "writable"
AVRO = "avro"  # as an era, "avro:CLIENT:SERVER" with the two protocol hashes, each empty if unknown
TRUNCATED_MESSAGE = "the capture lacks part of the message"


class MethodSignature(NamedTuple):
    """The method that a request calls. A name is None if it was not captured."""

    protocol: str | None
    method: str | None
    era: str  # the schema era of the bodies; WRITABLE if they have no schema


@dataclass(slots=True)
class Request:
    call_id: int
    retry_count: int
    signature: MethodSignature
    body: bytes | None
    size: int  # of the whole frame
    decode_error: str | None = None  # why the body is missing


class AvroResult(NamedTuple):
    """The parts of an Avro response that can be decoded only together with its request."""

    server_hash: str | None  # the server's protocol hash, if it differs from the one that the client sent
    failure: bytes | None  # the encoded error of a failed call


@dataclass(slots=True)
class Response:
    call_id: int
    retry_count: int
    status: ResponseStatus
    body: bytes | None
    size: int
    exception: str | None = None
    error: str | None = None
    decode_error: str | None = None
    avro_result: AvroResult | None = None


@dataclass(slots=True)
class Preamble:
    version: int
    uses_sasl: bool


@dataclass(slots=True)
class ConnectionContext:
    protocol: str | None
    user: str | None = None
    real_user: str | None = None


class SaslAuth(NamedTuple):
    """An authentication method that a server offers or a client selects."""

    method: str  # SIMPLE, TOKEN or KERBEROS
    mechanism: str
    protocol: str | None = None
    server_id: str | None = None
    challenge: bytes | None = None


@dataclass(slots=True)
class SaslMessage:
    state: str  # NEGOTIATE, INITIATE, CHALLENGE, RESPONSE or SUCCESS
    token: bytes | None = None
    auths: tuple[SaslAuth, ...] = ()


@dataclass(slots=True)
class WrappedMessage:
    """A signed or encrypted SASL token that carries a part of the inner frame stream."""

    token: bytes


@dataclass(slots=True)
class Ping:
    pass


@dataclass(slots=True)
class ResponseContinuation:
    """Further bytes of the previous response, whose Writable value has no length prefix."""


RpcEvent = (
    Request
    | Response
    | Preamble
    | ConnectionContext
    | SaslMessage
    | WrappedMessage
    | Ping
    | ResponseContinuation
)
