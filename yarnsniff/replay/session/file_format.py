"""Reads and writes session files: JSON Lines with a header, then one call per line.

The format is specified in docs/session-files.md.
"""

import codecs
import difflib
import io
import json
import os
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO, get_args

import orjson

from yarnsniff.errors import YarnsniffError
from yarnsniff.replay.session.bodies import encode_without_tokens, name_enum_values, to_session_form
from yarnsniff.replay.session.model import (
    SUBMISSION_SETTINGS,
    Answer,
    Session,
    Step,
    get_session_methods,
    get_settings_type,
    is_session_method,
)
from yarnsniff.schema import BodyType
from yarnsniff.yarn import ids
from yarnsniff.yarn.protocols import Fields, Status

VERSION = 1
VERSION_KEY = "yarnsniff_session"
MAX_FILE_SIZE = 256 << 20  # bytes
MAX_SESSION_DURATION = 366 * 86400  # seconds

_BLOCK_SIZE = 1 << 20  # bytes
_STATUSES = get_args(Status.__value__)
SECONDS = (float, int)
_HEADER_TYPES: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(("attempt", "dialect", "era", "user", "queue", "name", "recorded", "note"), (str,)),
    "lossy": (bool,),
    **dict.fromkeys(("settings", "observations"), (dict,)),
}
_OBSERVATION_TYPES: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(("resource_manager_exit", "node_manager_exit"), SECONDS),
    "final_state": (str,),
    **dict.fromkeys(("container_count", "memory_mb", "vcores"), (int,)),
}
_CALL_TYPES: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(("method", "status", "exception", "error", "server", "note"), (str,)),
    **dict.fromkeys(("at", "latency"), SECONDS),
    **dict.fromkeys(("request", "response"), (dict,)),
    "connection": (int,),
    "garbled": (bool,),
}
# The keys that a call with each status cannot have.
_EXCLUDED_KEYS = {
    "SUCCESS": ("exception", "error"),
    "ERROR": ("response",),
    "FATAL": ("response",),
    "NO_RESPONSE": ("response", "exception", "error"),
}
_TYPE_NAMES = {
    str: "a string",
    dict: "an object",
    bool: "true or false",
    int: "an integer",
    float: "a number",
}
# Whitespace, commas, byte order marks, DOS end-of-file marks and comments between two records.
_SEPARATOR = re.compile(r"(?:[\s,\ufeff\x1a]+|(?:#|//).*)*")


def dumps(session: Session) -> bytes:
    """Return the contents of the session file for `session`."""
    output = io.BytesIO()  # not a list of lines: each result of orjson.dumps holds at least 4 KiB
    output.writelines(iter_lines(session))
    return output.getvalue()


def iter_lines(session: Session) -> Iterator[bytes]:
    """Yield the lines of the session file for `session`."""
    header = {VERSION_KEY: VERSION} | {name: getattr(session, name) or None for name in _HEADER_TYPES}
    for record in chain([header], map(format_record, session.steps)):
        present = {name: value for name, value in record.items() if value is not None}
        yield orjson.dumps(present, option=orjson.OPT_APPEND_NEWLINE)


def format_record(step: Step) -> Fields:
    record = {"at": step.at, "method": step.method, "request": step.request, "garbled": step.garbled or None}
    if answer := step.answer:
        record |= {"status": answer.status, "response": answer.response if answer.ok else None}
        record |= {"exception": answer.exception, "error": answer.error, "latency": answer.latency}
    return record | {"server": step.server, "connection": step.connection, "note": step.note}


def is_session_file(path: str | os.PathLike[str]) -> bool:
    """Return True if `path` has a JSON suffix or starts like JSON, and False for a capture."""
    file = Path(path)
    if file.suffix.lower() in (".jsonl", ".json"):
        return True
    if not file.is_file():
        return False
    with file.open("rb") as stream:
        head = stream.read(256)
    return head.decode(json.detect_encoding(head), "ignore").lstrip().startswith(("{", "#", "//"))


def load(path: str | os.PathLike[str]) -> Session:
    """Read the session file at `path`."""
    with open(path, "rb") as file:
        return loads(file.read(MAX_FILE_SIZE + 1), os.fspath(path))


def loads(data: bytes, name: str = "the session") -> Session:
    """Parse the session file `data`. A YarnsniffError has `name`, the line number and the field."""
    if len(data) > MAX_FILE_SIZE:
        raise YarnsniffError(f"{name} is larger than the limit of {MAX_FILE_SIZE >> 20} MiB")
    return parse_records(io.BytesIO(data), name, RecordReader.read_session)


def parse_records[Value](file: BinaryIO, name: str, parse: Callable[[RecordReader], Value]) -> Value:
    """Return the result of `parse` for the JSON Lines `file`, and add `name` and the line to its errors."""
    reader = RecordReader(file)
    try:
        return parse(reader)
    except RecursionError:
        raise YarnsniffError(f"{name}, line {reader.line}: nested too deeply") from None
    except (YarnsniffError, ValueError) as error:
        raise YarnsniffError(f"{name}, line {reader.line}: {error}") from error


class RecordReader:
    """Parses a session file block by block. `line` is the current line number, for error messages."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._decoder: io.IncrementalNewlineDecoder | None = None
        self._partial_line = ""  # follows the text that `_append_lines` has returned
        self._is_at_end = False
        self.line = 1

    def read_session(self) -> Session:
        records = self.iter_records()
        session = parse_header(next(records, {}))
        steps: list[Step] = []
        for record in records:
            steps.append(parse_step(record, session.era, steps[-1].at if steps else 0.0, self.line))
        if not steps:
            raise YarnsniffError("no call follows the header")
        return replace(session, steps=tuple(steps))

    def _append_lines(self, text: str) -> str:
        """Return `text`, which starts at `line`, followed by the complete lines of the next block."""
        text += self._partial_line
        if len(text) > MAX_FILE_SIZE:
            raise YarnsniffError(f"a record is larger than the limit of {MAX_FILE_SIZE >> 20} MiB")
        size = max(len(text), _BLOCK_SIZE)
        data = self._file.read(size)
        if self._decoder is None:
            decoder = codecs.getincrementaldecoder(json.detect_encoding(data))()
            self._decoder = io.IncrementalNewlineDecoder(decoder, translate=True)
        self._is_at_end = len(data) < size
        try:
            text += self._decoder.decode(data, self._is_at_end)
        except UnicodeDecodeError as error:
            self.line += (text + error.object[: error.start].decode(error.encoding, "replace")).count("\n")
            raise YarnsniffError(
                f"byte 0x{error.object[error.start]:02X} is not valid {error.encoding.upper()}; "
                "if the file has another encoding, such as Windows-1252, save it as UTF-8"
            ) from error
        end = len(text) if self._is_at_end else text.rfind("\n") + 1
        self._partial_line = text[end:]
        return text[:end]

    def iter_records(self) -> Iterator[Fields]:
        """Yield each top-level JSON object. An object may span several lines."""
        text, start, end = "", 0, 0
        decoder = json.JSONDecoder(object_pairs_hook=_build_object, parse_float=_parse_float)
        while separator := _SEPARATOR.match(text, end):
            if separator.end() == len(text) and self._is_at_end:
                return
            self.line += text.count("\n", start, separator.end())
            start = separator.end()
            try:
                record, end = decoder.raw_decode(text, start)
            except json.JSONDecodeError as error:
                if error.pos == len(text) and not self._is_at_end:
                    text, start, end = self._append_lines(text[start:]), 0, 0
                    continue
                # The parser notices a missing bracket only when the next call begins.
                is_unclosed = error.colno == 1 and error.pos > start
                self.line += (
                    text[start : error.pos].rstrip() if is_unclosed else text[start : error.pos]
                ).count("\n")
                cause = "a } or ] is missing" if is_unclosed else f"{error.msg} (column {error.colno})"
                raise YarnsniffError(f"not valid JSON: {cause}") from error
            if not isinstance(record, dict):
                raise YarnsniffError("expected one JSON object per line")
            try:
                orjson.dumps(record)
            except TypeError as error:  # an integer of more than 64 bits, or a lone surrogate
                raise YarnsniffError(str(error).lower()) from error
            yield record


def _parse_float(text: str) -> float:
    """Parse a JSON float. An integral value becomes an int, since some tools write 1024 as 1024.0."""
    number = float(text)
    return int(number) if number.is_integer() and abs(number) < 2**53 else number


def _build_object(pairs: list[tuple[str, Any]]) -> Fields:
    """Return `pairs` as a dict without null values. Raise YarnsniffError for a duplicate key."""
    fields = dict(pairs)
    if len(fields) < len(pairs):
        [(name, _)] = Counter(name for name, _ in pairs).most_common(1)
        raise YarnsniffError(f"{name}: duplicate key")
    return {name: value for name, value in pairs if value is not None} if None in fields.values() else fields


def validate_types(record: Fields, types: dict[str, tuple[type, ...]]) -> None:
    """Raise YarnsniffError if `record` has a key that `types` does not list, or an invalid value."""
    for name, value in record.items():
        if name not in types:
            raise YarnsniffError(f"{name}: unknown key{_suggest_name(name, types)}")
        if type(value) not in types[name]:
            raise YarnsniffError(f"{name}: expected {_TYPE_NAMES[types[name][0]]}")
        if types[name] is SECONDS and not 0 <= value <= MAX_SESSION_DURATION:
            raise YarnsniffError(
                f"{name}: expected seconds from 0 to {MAX_SESSION_DURATION} (one year), got {value}"
            )


def _suggest_name(name: str, known_names: Collection[str]) -> str:
    """Return a "did you mean" suffix with the closest of `known_names`, or "" if none is close."""
    return "".join(
        f"; did you mean {match}?" for match in difflib.get_close_matches(name, list(known_names), 1)
    )


def parse_header(record: Fields) -> Session:
    """Validate the header `record`, and return a session without steps."""
    version = record.pop(VERSION_KEY, None)
    if version is None:
        raise YarnsniffError(
            f'a session file starts with a line like {{"{VERSION_KEY}": {VERSION}}}; see `extract`'
        )
    validate_types({VERSION_KEY: version}, {VERSION_KEY: (int,)})
    if version != VERSION:
        raise YarnsniffError(f"{VERSION_KEY}: this release reads version {VERSION}, not {version!r}")
    if type(record.get("dialect")) is int:
        record["dialect"] = str(record["dialect"])
    validate_types(record, _HEADER_TYPES)
    session = Session((), **record)
    try:
        validate_types(session.observations, _OBSERVATION_TYPES)
    except YarnsniffError as error:
        raise YarnsniffError(f"observations.{error}") from error
    settings_type = get_settings_type(session.era)
    if unknown_keys := session.settings.keys() - set(SUBMISSION_SETTINGS):
        raise YarnsniffError(
            f"settings.{min(unknown_keys)}: only {', '.join(SUBMISSION_SETTINGS)} can be set"
        )
    parse_body("settings", settings_type, session.settings)
    try:
        return replace(
            session, attempt=session.attempt and ids.format_attempt_id(ids.parse_attempt_id(session.attempt))
        )
    except YarnsniffError as error:
        raise YarnsniffError(f"attempt: {error}") from error


def parse_step(record: Fields, era: str, min_timestamp: float, line: int) -> Step:
    """Validate the call `record` at `line`, and return its step, timed no earlier than `min_timestamp`."""
    if VERSION_KEY in record:
        raise YarnsniffError("duplicate header; a file contains one session")
    validate_types(record, _CALL_TYPES)
    method = record.get("method")
    if method is None:
        raise YarnsniffError("method: missing")
    if not is_session_method(era, method):
        known_names = [name for name in get_session_methods(era) if is_session_method(era, name)]
        suggestion = _suggest_name(method, known_names)
        raise YarnsniffError(f"method: {method} is not a method of an AM or a localizer{suggestion}")
    _reject_contradictions(record)
    operation = get_session_methods(era)[method]
    return Step(
        at=max(float(record.get("at", 0)), min_timestamp),  # the line order takes precedence
        method=method,
        request=parse_body("request", operation.request_type, record.get("request", {})),
        answer=parse_answer(record, operation.response_type),
        server=record.get("server"),
        connection=record.get("connection"),
        garbled=record.get("garbled", False),
        line=line,
        note=record.get("note"),
    )


def _get_status(record: Fields) -> Any:
    """Return the explicit `status`, or the one that the other keys imply."""
    is_error = record.get("exception") or record.get("error")
    return record.get("status", "ERROR" if is_error else "SUCCESS" if "response" in record else None)


def _reject_contradictions(record: Fields) -> None:
    """Raise YarnsniffError if `record` has a key that its status or `garbled` excludes."""
    status = _get_status(record)
    for key in _EXCLUDED_KEYS.get(status, ()):
        if record.get(key):
            cause = f"status {status}" if "status" in record else "an exception or error"
            raise YarnsniffError(f"{key}: contradicts {cause}; remove one of them")
    if record.get("garbled") and record.get("request"):
        raise YarnsniffError("request: contradicts garbled, which replaces the request; remove one of them")


def parse_answer(record: Fields, response_type: BodyType) -> Answer | None:
    """Return the result in `record`, or None if it has none."""
    status = _get_status(record)
    if status is None:
        return None
    if status not in _STATUSES:
        raise YarnsniffError(f"status: {status} is not one of {', '.join(_STATUSES)}")
    response = parse_body("response", response_type, record.get("response", {}))
    if status == "SUCCESS":
        return Answer(status, response, latency=record.get("latency"))
    return Answer(status, {}, record.get("exception"), record.get("error"), record.get("latency"))


def parse_body(key: str, body_type: BodyType, fields: Fields) -> Fields:
    """Validate `fields`, the value of `key`, and return them in canonical session form."""
    try:
        fields = to_session_form(body_type, fields)
        encode_without_tokens(body_type, fields)
    except YarnsniffError as error:
        raise YarnsniffError(f"{key}.{error}") from error
    return name_enum_values(body_type, fields)
