"""Builders for short session files, and loaders for the sessions of the bundled captures."""

import json
import math
from dataclasses import replace
from functools import cache

import yarnsniff
from tests.support import CAPTURES
from yarnsniff.replay import Options, extract, loads, replay

ATTEMPT = "appattempt_1700000000000_0007_000001"
INCIDENTS = CAPTURES / "incidents"
REGISTER = {"method": "registerApplicationMaster", "request": {"host": "edge"}, "status": "SUCCESS"}
FINISH = {
    "method": "finishApplicationMaster",
    "request": {"final_application_status": "APP_SUCCEEDED"},
    "status": "SUCCESS",
}


@cache
def load_recorded_session(name, app=None):
    """Return the session that `app` selects in the bundled capture `name`."""
    return extract(yarnsniff.read(CAPTURES / name), app)


def filter_by_role(session, *roles):
    """Return `session` with only the steps of `roles`."""
    return replace(session, steps=tuple(step for step in session.steps if session.get_role(step) in roles))


def format_session(*calls):
    """Return the text of a session file with the call records `calls`."""
    return "\n".join(map(json.dumps, [{"yarnsniff_session": 1, "attempt": ATTEMPT, "user": "alice"}, *calls]))


def build_session_from_calls(*calls):
    """Return the session with the call records `calls`."""
    return loads(format_session(*calls).encode())


def make_container_id(number):
    """Return the id of container `number` of `ATTEMPT`."""
    return f"container_1700000000000_0007_01_{number:06d}"


def build_ask(count, name="*", memory=128, **extra_fields):
    """Return an ask for `count` containers at the location `name`."""
    fields = {"priority": {"priority": 1}, "resource_name": name, "capability": {"memory": memory}}
    return fields | {"num_containers": count, **extra_fields}


def build_allocate(at=0, granted=(), exit_statuses=None, **request):
    """Return an `allocate` record. `granted` has container numbers; `ended` maps them to exit statuses."""
    grants = [
        {"id": make_container_id(number), "priority": {"priority": 1}, "resource": {"memory": 128}}
        for number in granted
    ]
    exits = [
        {"container_id": make_container_id(number), "exit_status": status}
        for number, status in (exit_statuses or {}).items()
    ]
    response = {"allocated_containers": grants, "completed_container_statuses": exits}
    return {"at": at, "method": "allocate", "request": request, "response": response}


def build_start(number, **context):
    """Return a successful `startContainers` record for container `number`."""
    entry = {
        "container_launch_context": {"command": ["true"], **context},
        "container_token": {"container": make_container_id(number)},
    }
    return {"method": "startContainers", "request": {"start_container_request": [entry]}, "status": "SUCCESS"}


def replay_at_max_speed(session, cluster, observer=None, **options):
    """Replay `session` on `cluster`, at maximum speed unless `options` has another."""
    return replay(session, ",".join(cluster.rms), Options(**{"speed": math.inf} | options), observer=observer)


def list_differences(result):
    """Return the subject, expected text and actual text of each difference in a replay's `result`."""
    return [
        (difference.subject, difference.expected.text, difference.actual.text)
        for difference in result.verdict.differences
    ]
