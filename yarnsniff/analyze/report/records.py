"""The JSON that the page shows for an opened call, as fragments that calls share.

List items repeat at distances beyond zlib's window, so compression alone does not remove them.
"""

from collections import defaultdict
from itertools import count
from typing import NamedTuple

import orjson

from yarnsniff.dissect import Call, CallOrNotice

MAX_BODY_SIZE = 1 << 20  # on the wire
_SEPARATOR = b"},{"
_MAX_SHARED_SIZE = 16 << 20  # of the JSON whose fragments are shared


class Record(NamedTuple):
    """The array `[details, request, response]`. The details are what the index of calls lacks."""

    fragments: list[bytes]  # the array's JSON, split at _SEPARATOR
    size: int


class RecordRenderer:
    """Uses one object for equal fragments, so that they are pickled and hashed once."""

    def __init__(self) -> None:
        self._fragments: dict[bytes, bytes] = {}
        self._shared_size = 0

    def render_record(self, result: CallOrNotice) -> Record | None:
        """Return the record of `result`, or None if its bodies exceed MAX_BODY_SIZE."""
        if not isinstance(result, Call):
            json = b"[%b]" % result.to_json().rstrip()
        elif len(result.request_body or b"") + len(result.response_body or b"") <= MAX_BODY_SIZE:
            json = _render_call(result)
        else:
            return None
        if self._shared_size > _MAX_SHARED_SIZE:
            self._fragments, self._shared_size = {}, 0
        self._shared_size += len(json)
        fragments = json.split(_SEPARATOR)
        return Record(list(map(self._fragments.setdefault, fragments, fragments, strict=True)), len(json))


def _render_call(call: Call) -> bytes:
    request, response = call.request_json, call.response_json  # first, because they may set `problem`
    details = {
        "protocol": call.protocol,
        "exception": call.exception,
        "error": call.error,
        "problem": call.problem,
    }
    return b"".join((b"[", orjson.dumps(details), b",", request or b"null", b",", response or b"null", b"]"))


def encode_block(records: list[Record]) -> bytes:
    """Encode `records` with one line for each distinct fragment. The first line has the numbers of each."""
    line_numbers: defaultdict[bytes, int] = defaultdict(count(1).__next__)
    record_lines = [list(map(line_numbers.__getitem__, record.fragments)) for record in records]
    return b"\n".join([orjson.dumps(record_lines), *line_numbers])
