"""Keeps the calls of all AMs on disk until the capture has ended, and each attempt's calls are known.

Only then are all secrets known. Most bodies repeat none, so their session form is computed in advance.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import orjson

from yarnsniff.analyze.call_transfer import PackedCall, pack_call, unpack_call
from yarnsniff.analyze.sessions import CapturedSession
from yarnsniff.dissect import Call, Connection
from yarnsniff.dissect.call import Operation
from yarnsniff.replay.session.extraction import build_session
from yarnsniff.replay.session.model import Session, get_session_methods
from yarnsniff.replay.session.scrubber import convert_plain_body
from yarnsniff.replay.spool import SpooledGroups
from yarnsniff.schema import BodyError, BodyType
from yarnsniff.yarn.protocols import KILL_METHODS, Fields, Method, Role, get_role

_CLIENT_METHODS = (Method.SUBMIT_APPLICATION, *KILL_METHODS)

type PlainForms = dict[tuple[str, bytes], str]  # JSON, by the name of a body's type and the body


def is_am_call(call: Call) -> bool:
    return get_role(call.interface) is Role.RM and call.connection.dialect == "9"


def compute_plain_forms(call: Call) -> PlainForms:
    """Return the result of `convert_plain_body` for each valid body of the AM's call `call`."""
    forms = {}
    if method := get_session_methods(call.operation.era).get(call.method or ""):
        for body_type, body in (
            (method.request_type, call.request_body),
            (method.response_type, call.response_body),
        ):
            with suppress(BodyError):
                if body is not None:
                    forms[body_type.name, body] = orjson.dumps(convert_plain_body(body_type, body)).decode()
    return forms


class CallSpool:
    """Stores an AM's calls by connection, and the successful submissions and kills by application id."""

    def __init__(self, get_plain_forms: Callable[[Call], PlainForms]) -> None:
        self._get_plain_forms = get_plain_forms
        self._calls = SpooledGroups[Connection | str, tuple[int, PackedCall, PlainForms]]()
        # Calls share these, and a connection's fields are set later, so a stored call has only their index.
        self._indexes: dict[tuple[Connection, Operation], int] = {}
        self._shared: list[tuple[Connection, Operation]] = []

    def add_call(self, call: Call) -> None:
        if is_am_call(call):
            self._store_call(call.connection, call, self._get_plain_forms(call))
        elif call.method in _CLIENT_METHODS and call.status == "SUCCESS" and call.application:
            self._store_call(call.application, call, {})

    def build_session(self, attempt: CapturedSession) -> Session:
        """Return the session of `attempt`, with the calls that `find_sessions` would have kept."""
        calls: list[Call] = []
        plain_forms: PlainForms = {}
        keys: list[Connection | str] = [*attempt.connections, attempt.application or ""]
        for key in keys:
            for index, values, forms in self._calls.iter_items(key):
                calls.append(unpack_call(*self._shared[index], values))
                plain_forms |= forms
        calls.sort(key=lambda call: (call.time, call.packet_number))

        def load_plain_body(body_type: BodyType, body: bytes) -> Fields | None:
            json = plain_forms.pop((body_type.name, body), None)
            return orjson.loads(json) if json else convert_plain_body(body_type, body)

        return build_session(replace(attempt, calls=calls), convert_body=load_plain_body)

    def _store_call(self, key: Connection | str, call: Call, forms: PlainForms) -> None:
        shared = (call.connection, call.operation)
        if (index := self._indexes.setdefault(shared, len(self._shared))) == len(self._shared):
            self._shared.append(shared)
        size = call.request_size + call.response_size + sum(map(len, forms.values()))
        self._calls.append(key, (index, pack_call(call), forms), size)
