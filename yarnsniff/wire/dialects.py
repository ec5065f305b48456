"""The supported dialects and their detection. A legacy codec is imported only when traffic matches it."""

import re
from importlib import import_module

from yarnsniff.schema import Schema
from yarnsniff.wire import v9
from yarnsniff.wire.codec import Codec

# The schema eras that the protobuf bodies of a legacy dialect may use, most likely first.
ERAS_BY_DIALECT = {
    "5": ("0.23.5", "2.0.0", "2.0.2"),
    "7": ("2.0.2", "2.0.0"),
    "8": ("2.0.3",),
    "7 or 8": ("2.0.3", "2.0.2", "2.0.0"),
}

# Parts of legacy requests. Each pattern starts with a literal, because it scans all unrecognized traffic.
# Version 9's SASL header also has ten bytes, but its call id takes one of them, not five.
PAYLOAD_HEADER_PATTERN = re.compile(
    rb"\x10\x00\x18(?:(?<=[\x06-\x09]\x08[\x01\x02]...)|(?<=\x0a\x08[\x01\x02]...)(?=[\x80-\xff]))", re.DOTALL
)
ENVELOPE_PATTERN = re.compile(
    rb"\x0a[\x03-\x30][a-z](?<=\x00...[\x00-\x7f]...\x00......)\w{2,47}\x12", re.DOTALL
)
INVOCATION_PATTERN = re.compile(
    rb"\x01\x00[\x03-\x30][a-z](?<=\x00{7}....)\w{2,47}\x00{7}.{5}\x00\x00\x00[\x00-\x20]", re.DOTALL
)
AVRO_TUNNEL_PATTERN = re.compile(
    rb"call\x00\x00\x00\x01\x00\x36org\.apache\.hadoop\.ipc\.Avro"
    rb"|getProtocolVersion\x00\x00\x00\x02\x00\x10java\.lang\.String\x00\x32org\.apache\.hadoop\.ipc\.Avro"
)
# The maximum distance from the start of a frame, or of its enclosing token, to the end of such a match.
MAX_FRAME_PREFIX_LENGTH = 128

_AVRO_PACKAGE = re.compile(rb"\.ipc\.Avro")
_LEGACY_VERSIONS = (4, 5, 7, 8)
# The releases of the versions that have no codec, from CURRENT_VERSION in their ipc/Server.java.
_RELEASES_BEFORE_YARN = {1: "0.17 and earlier", 2: "0.18 and 0.19", 3: "0.20.0 to 0.20.2"}
_MID_STREAM_PATTERNS = (
    (PAYLOAD_HEADER_PATTERN, 8, "Version7Or8"),
    (ENVELOPE_PATTERN, 5, "Version5"),
    (_AVRO_PACKAGE, 4, "Version4"),
    (INVOCATION_PATTERN, 5, "Version5"),
)
# A response of version 4, 5, 7 or 8, optionally inside a DIGEST-MD5 token; or a Kerberos wrap token.
_LEGACY_RESPONSE = re.compile(
    rb"(?:\x00...)?(?:....(?:\x00\x00\x00[\x00\x01]|\xff{4})\x00(?:...[\x0a\x10]|.{1,3}[\[a-z]{3})"
    rb"|[\x04-\x0a]\x08[\x80-\xff]{0,4}[\x00-\x7f]\x10[\x00-\x02])"
    rb"|\x00...(?:\x05\x04.\xff|\x60.{1,4}\x06\x09)",
    re.DOTALL,
)
_LEGACY_RESPONSE_FIRST_BYTES = frozenset([0, *range(4, 11), 0xFF])


def get_codec_class(version: int) -> type[Codec] | None:
    """Return the codec class for the RPC `version` in a preamble, or None if it is unsupported."""
    if version == 9:
        return v9.Version9
    return _import_codec_class(version, f"Version{version}") if version in _LEGACY_VERSIONS else None


def get_dialect_codec_class(dialect: str) -> type[Codec] | None:
    """Return the codec class whose `name` is `dialect`, or None."""
    if dialect == "7 or 8":
        return _import_codec_class(8, "Version7Or8")
    return get_codec_class(int(dialect)) if dialect.isdecimal() else None


def describe_unsupported_version(version: int) -> str:
    """Return the counter name for connections in an RPC `version` that has no codec."""
    if releases := _RELEASES_BEFORE_YARN.get(version):
        return f"connections in RPC version {version} (Hadoop {releases}), which predates YARN"
    return f"connections in RPC version {version}, which no known release uses"


def detect_dialect(data: bytes, offset: int, sender: bool | None) -> tuple[type[Codec] | None, int, bool]:
    """Return the codec class, start offset and direction (True from a client) of the first frame found.

    `sender` restricts the direction; None accepts both. If no frame is found, the class is None, and the
    caller must retain the data from the returned offset on.
    """
    retain_offset, from_client = v9.Version9.find_frame_by_sender(data, offset, sender)
    if from_client is not None:
        return v9.Version9, retain_offset, from_client
    if sender is False:
        return None, retain_offset, False
    for pattern, version, name in _MID_STREAM_PATTERNS:
        if pattern.search(data, offset):
            dialect = _import_codec_class(version, name)
            start, from_client = dialect.find_frame(data, offset)
            if from_client:
                return dialect, start, True
    return None, min(retain_offset, max(offset, len(data) - MAX_FRAME_PREFIX_LENGTH)), False


def list_dialect_protocols(schema: Schema, dialect: str) -> list[str]:
    """Return the protocol names of `schema` that `dialect` uses.

    An era that is shared by two dialects has each protocol under two names.
    """
    return [
        name for name in schema.get_protocols() if name.endswith("$BlockingInterface") == (dialect == "5")
    ]


def is_possible_legacy_response(data: bytes, opens_stream: bool) -> bool:
    """Return whether `data` may start a legacy response. `opens_stream` means it is the server's first data.

    Only a request can confirm the dialect, because ZooKeeper replies, for example, have the same layout.
    """
    return data[0] in _LEGACY_RESPONSE_FIRST_BYTES if opens_stream else bool(_LEGACY_RESPONSE.match(data))


def _import_codec_class(version: int, name: str) -> type[Codec]:
    dialect: type[Codec] = getattr(import_module(f"yarnsniff.wire.legacy.v{version}"), name)
    return dialect
