"""Reads and writes cluster files: JSON Lines with a header, then queues, nodes, applications and calls.

Each attempt is embedded as a session file. The format is specified in docs/cluster-replay.md.
"""

import io
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import fields, replace
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO

import orjson

from yarnsniff.errors import YarnsniffError
from yarnsniff.replay.cluster.allowlist import EFFECTS_BY_METHOD
from yarnsniff.replay.cluster.model import (
    SUBMISSION_CONTEXT,
    Application,
    ClientCall,
    ClusterSession,
    ContainerRun,
    Node,
    NodeChange,
    NodeChangeKind,
    Queue,
    SchedulerSettings,
    get_cluster_methods,
)
from yarnsniff.replay.session import file_format
from yarnsniff.replay.session.file_format import SECONDS, RecordReader, validate_types
from yarnsniff.replay.session.model import Session, Step
from yarnsniff.replay.spool import SpooledList
from yarnsniff.yarn import ids
from yarnsniff.yarn.protocols import Fields, Method

VERSION = 1
VERSION_KEY = "yarnsniff_cluster"
_JSON_OPTIONS = orjson.OPT_APPEND_NEWLINE | orjson.OPT_PASSTHROUGH_DATACLASS
_HEADER_SIZE = 4096  # bytes in which `is_cluster_file` looks for VERSION_KEY

type _KeyTypes = dict[str, tuple[type, ...]]


def _declare_keys(types: tuple[type, ...], names: str) -> _KeyTypes:
    return dict.fromkeys(names.split(), types)


_TEXT, _INTEGER, _FLAG, _OBJECT, _LIST = (str,), (int,), (bool,), (dict,), (list,)
_HEADER_TYPES: _KeyTypes = {
    VERSION_KEY: _INTEGER,
    "duration": SECONDS,
    "recorded": _TEXT,
    "scheduler": _OBJECT,
    "assumptions": _LIST,
    "restarts": _LIST,
}
_SCHEDULER_TYPES = {
    **_declare_keys(_INTEGER, "min_allocation_mb max_allocation_mb max_allocation_vcores max_priority"),
    **_declare_keys(SECONDS, "node_expiry container_expiry preemption_wait"),
    "counts_vcores": _FLAG,
}
_QUEUE_TYPES = {"queue": _TEXT} | _declare_keys(
    (float, int), "capacity max_capacity max_am_percent max_user_am_percent"
)
_NODE_TYPES = {
    **_declare_keys(_TEXT, "node version rack state"),
    **_declare_keys(_LIST, "labels changes commands"),
    "resource": _OBJECT,
    "heartbeat_interval": SECONDS,
}
_CHANGE_TYPES: _KeyTypes = {"at": SECONDS, "resource": _OBJECT, "keeps_containers": _FLAG} | _declare_keys(
    _TEXT, "kind health_report"
)
_CONTAINER_TYPES = {
    **_declare_keys(_TEXT, "container node diagnostics"),
    **_declare_keys(SECONDS, "started ended"),
    "exit_status": _INTEGER,
    "is_am": _FLAG,
}
_CALL_TYPES = {
    **_declare_keys(_TEXT, "client method status exception error note"),
    **_declare_keys(SECONDS, "at latency"),
    **_declare_keys(_OBJECT, "request response"),
}
_APPLICATION_TYPES: _KeyTypes = {
    "application": _TEXT,
    "state": _TEXT,
    "is_assumed": _FLAG,
    "submission": _OBJECT,
    "activation_wait": SECONDS,
    "is_activated": _FLAG,
}


def dumps(session: ClusterSession) -> bytes:
    """Return the contents of the cluster file for `session`."""
    output = io.BytesIO()
    output.writelines(iter_lines(session))
    return output.getvalue()


def iter_lines(session: ClusterSession) -> Iterator[bytes]:
    """Yield the lines of the cluster file for `session`."""
    for record in _iter_records(session):
        if isinstance(record, Session):
            yield from file_format.iter_lines(record)
        else:
            yield orjson.dumps(record, _to_record, _JSON_OPTIONS)


def _iter_records(session: ClusterSession) -> Iterator[Fields | Session]:
    yield {VERSION_KEY: VERSION} | _to_record(session, omit="nodes applications calls queues")
    yield from ({"queue": queue.path} | _to_record(queue, omit="path") for queue in session.queues)
    yield from ({"node": node.id} | _to_record(node, omit="id") for node in session.nodes)
    for application in session.applications:
        details = _to_record(application, omit="id submission attempts containers")
        yield {"application": application.id, **details, "submission": _format_call(application.submission)}
        yield from ({"container": run.id} | _to_record(run, omit="id") for run in application.containers)
        yield from application.attempts
    yield from map(_format_call, session.calls)


def _to_record(instance: Any, omit: str = "") -> Fields:
    """Return the fields of the dataclass `instance` that are not in `omit` and differ from their default."""
    defaults = _list_defaults(instance.__class__, omit)
    return {name: value for name, default in defaults if (value := getattr(instance, name)) != default}


@cache
def _list_defaults(record_type: Any, omit: str) -> list[tuple[str, Any]]:
    return [(field.name, field.default) for field in fields(record_type) if field.name not in omit.split()]


def _format_call(call: ClientCall) -> Fields:
    record = file_format.format_record(call.step)
    return {"client": call.user or ""} | {
        name: value for name, value in record.items() if (value if name == "response" else value is not None)
    }


def is_cluster_file(path: str | os.PathLike[str]) -> bool:
    """Return True if `path` is a regular file that starts with the header of a cluster file."""
    if not (Path(path).is_file() and file_format.is_session_file(path)):
        return False
    with open(path, "rb") as file:
        return VERSION_KEY.encode() in file.read(_HEADER_SIZE).replace(b"\0", b"")


def load(path: str | os.PathLike[str]) -> ClusterSession:
    """Read the cluster file at `path`."""
    with open(path, "rb") as file:
        return _parse_file(file, os.fspath(path))


def loads(data: bytes, name: str = "the cluster file") -> ClusterSession:
    """Parse the cluster file `data`. A YarnsniffError has `name`, the line number and the key."""
    return _parse_file(io.BytesIO(data), name)


def _parse_file(file: BinaryIO, name: str) -> ClusterSession:
    return file_format.parse_records(file, name, lambda reader: _ClusterParser(reader).parse_cluster())


class _ClusterParser:
    def __init__(self, reader: RecordReader) -> None:
        self._reader = reader
        self._queues: list[Queue] = []
        self._nodes: dict[str, Node] = {}
        self._applications: dict[str, Application] = {}
        self._containers: dict[str | None, SpooledList[ContainerRun]] = defaultdict(
            SpooledList
        )  # by application id
        self._attempts: list[tuple[Session, SpooledList[Step]]] = []
        self._last_step_time = 0.0  # in the last attempt

    def parse_cluster(self) -> ClusterSession:
        records = self._reader.iter_records()
        session = _parse_header(next(records, {}))
        calls = SpooledList.from_unsorted(
            filter(None, map(self._add_record, records)), lambda call: call.step.at
        )
        attempts: dict[str | None, list[Session]] = {}
        for attempt, steps in self._attempts:
            if steps:
                attempts.setdefault(attempt.application, []).append(replace(attempt, steps=steps))
        applications = tuple(
            replace(
                application,
                attempts=tuple(attempts.get(application.id, ())),
                containers=self._containers.get(application.id, ()),
            )
            for application in self._applications.values()
        )
        if not (self._nodes or applications):
            raise YarnsniffError("no node and no application follows the header")
        nodes, queues = tuple(self._nodes.values()), tuple(self._queues)
        return replace(session, nodes=nodes, applications=applications, calls=calls, queues=queues)

    def _add_record(self, record: Fields) -> ClientCall | None:
        """Add a record, whose first matching key selects its kind, or return it if it is a client call."""
        line = self._reader.line
        if file_format.VERSION_KEY in record:
            attempt = file_format.parse_header(record)
            if not attempt.attempt or attempt.dialect != "9":
                raise YarnsniffError("an attempt's header requires `attempt`, and RPC version 9")
            self._attempts.append((attempt, SpooledList()))
            self._last_step_time = 0.0
        elif "container" in record:
            validate_types(record, _CONTAINER_TYPES)
            container_id = ids.format_container_id(ids.parse_container_id(record.pop("container")))
            if not -(2**31) <= record.get("exit_status", 0) < 2**31:
                raise YarnsniffError("exit_status: expected a 32-bit integer")
            self._containers[ids.get_application_id(container_id)].append(
                ContainerRun(container_id, **record)
            )
        elif "queue" in record:
            validate_types(record, _QUEUE_TYPES)
            self._queues.append(Queue(record.pop("queue"), **record))
        elif "node" in record:
            _add_unique(self._nodes, _parse_node(record))
        elif "application" in record:
            _add_unique(self._applications, _parse_application(record, line))
        elif "client" in record:
            return _parse_call(record, line)
        elif self._attempts:
            attempt, steps = self._attempts[-1]
            steps.append(step := file_format.parse_step(record, attempt.era, self._last_step_time, line))
            self._last_step_time = step.at
        else:
            raise YarnsniffError("expected one of the keys queue, node, application, container and client")
        return None


def _add_unique[Entry: (Node, Application)](entries: dict[str, Entry], entry: Entry) -> None:
    if entries.setdefault(entry.id, entry) is not entry:
        raise YarnsniffError(f"{entry.id} is defined twice")


def _parse_list[Item](record: Fields, key: str, item_type: type[Item]) -> tuple[Item, ...]:
    """Remove and return the list at `key`, which defaults to empty."""
    items = tuple(record.pop(key, ()))
    if not all(isinstance(item, item_type) for item in items):
        raise YarnsniffError(f"{key}: expected a list of {'strings' if item_type is str else 'objects'}")
    return items


def _parse_header(record: Fields) -> ClusterSession:
    if record.get(VERSION_KEY) != VERSION:
        raise YarnsniffError(
            f'a cluster file starts with a line like {{"{VERSION_KEY}": {VERSION}}}; see `extract --cluster`'
        )
    validate_types(record, _HEADER_TYPES)
    validate_types(scheduler := record.get("scheduler", {}), _SCHEDULER_TYPES)
    for restart_time in (restarts := record.get("restarts", ())):
        validate_types({"restarts": restart_time}, {"restarts": SECONDS})
    return ClusterSession(
        record.get("duration", 0.0),
        scheduler=SchedulerSettings(**scheduler),
        assumptions=_parse_list(record, "assumptions", str),
        recorded=record.get("recorded"),
        restarts=tuple(sorted(restarts)),
    )


def _validate_resource(record: Fields) -> None:
    request_type = get_cluster_methods()[Method.REGISTER_NODE].request_type
    file_format.parse_body("node", request_type, {"resource": record.get("resource", {})})


def _parse_node(record: Fields) -> Node:
    validate_types(record, _NODE_TYPES)
    _validate_resource(record)
    if not re.fullmatch(r".*:[0-9]{1,5}", node_id := record.pop("node")):
        raise YarnsniffError(f"node: expected HOST:PORT, got {node_id}")
    if "resource" not in record or not record.get("heartbeat_interval", 1):
        raise YarnsniffError("a node requires a resource, and a heartbeat_interval above 0")
    changes = tuple(map(_parse_change, _parse_list(record, "changes", dict)))
    labels, commands = (_parse_list(record, key, str) for key in ("labels", "commands"))
    return Node(node_id, labels=labels, changes=changes, commands=commands, **record)


def _parse_change(record: Fields) -> NodeChange:
    validate_types(record, _CHANGE_TYPES)
    _validate_resource(record)
    if (kind := record.pop("kind", None)) not in NodeChangeKind:
        raise YarnsniffError(f"changes: expected a kind among {', '.join(NodeChangeKind)}, got {kind}")
    return NodeChange(record.pop("at", 0.0), NodeChangeKind(kind), **record)


def _parse_application(record: Fields, line: int) -> Application:
    validate_types(record, _APPLICATION_TYPES)
    application_id = ids.format_application_id(ids.parse_application_id(record.pop("application")))
    call = _parse_call(record.pop("submission", {}) | {"method": Method.SUBMIT_APPLICATION.value}, line)
    context = call.step.request.get(SUBMISSION_CONTEXT, {}) | {"application_id": application_id}
    call = replace(call, step=replace(call.step, request={SUBMISSION_CONTEXT: context}))
    return Application(application_id, call, **record)


def _parse_call(record: Fields, line: int) -> ClientCall:
    validate_types(record, _CALL_TYPES)
    if (method := record.get("method")) not in EFFECTS_BY_METHOD:
        raise YarnsniffError(f"method: {method} is not a client or admin method that can be replayed")
    operation = get_cluster_methods()[method]
    request = file_format.parse_body("request", operation.request_type, record.get("request", {}))
    answer = file_format.parse_answer(record, operation.response_type)
    step = Step(float(record.get("at", 0)), method, request, answer, line=line, note=record.get("note"))
    return ClientCall(step, record.get("client") or None)
