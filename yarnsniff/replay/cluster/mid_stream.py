"""Reconstructs the submission and the containers of an application that preceded the recording."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from itertools import chain

from yarnsniff.replay.cluster.model import DEFAULT_QUEUE, SUBMISSION_CONTEXT, ClientCall
from yarnsniff.replay.session.model import Answer, Session, Step
from yarnsniff.replay.spool import SpooledList
from yarnsniff.yarn.protocols import Fields, Method
from yarnsniff.yarn.records import ANY_LOCATION, Resource

DEFAULT_CONTAINER_SIZE = Resource(1024, 1)
_AM_SIZE_PATTERN = re.compile(r"AM Resource Request = <memory:(\d{1,9}), vCores:(\d{1,9})")
_FIRST_ASSUMED_PRIORITY = 10_000
_NOTE = "assumed: these containers were running when the recording began"


def _to_fields(size: Resource) -> Fields:
    return {"memory": size.memory, "virtual_cores": size.vcores or 1}


def build_submission(
    application_id: str, report: Fields, session: Session | None, am_size: Resource | None
) -> ClientCall:
    """Return a submission from the application's first `report`, which may be empty, and its `session`.

    `am_size` is that of its running AM container, if a node reported one.
    """
    context: Fields = {
        "application_id": application_id,
        "queue": report.get("queue") or (session and session.queue) or DEFAULT_QUEUE,
        "am_container_spec": {},
    }
    names = {"name": "application_name", "applicationType": "applicationType", "priority": "priority"}
    context |= {name: report[key] for key, name in names.items() if key in report}
    if report.get("unmanaged_application", am_size is None and session is not None):
        context["unmanaged_am"] = True
    else:
        match = _AM_SIZE_PATTERN.search(report.get("diagnostics", ""))
        reported_size = Resource(int(match[1]), int(match[2])) if match else DEFAULT_CONTAINER_SIZE
        context["resource"] = _to_fields(am_size or reported_size)
    step = Step(0.0, Method.SUBMIT_APPLICATION.value, {SUBMISSION_CONTEXT: context})
    return ClientCall(step, report.get("user") or (session.user if session else None))


def add_running_containers(session: Session, sizes: Mapping[str, Resource]) -> Session:
    """Return `session` with two leading calls that obtain the containers in `sizes`, by container id.

    The planner adds the registration and the asks for the first call's grants. The second waits for them.
    """
    ids_by_size: dict[Resource, list[str]] = defaultdict(list)
    for container_id, size in sorted(sizes.items()):
        ids_by_size[size].append(container_id)
    asks, containers = [], []
    for number, (size, container_ids) in enumerate(ids_by_size.items(), _FIRST_ASSUMED_PRIORITY):
        priority, resource = {"priority": number}, _to_fields(size)
        asks.append(
            {"priority": priority, "resource_name": ANY_LOCATION, "capability": resource, "num_containers": 0}
        )
        containers += [{"id": each, "resource": resource, "priority": priority} for each in container_ids]
    method = Method.ALLOCATE.value
    steps = (
        Step(0.0, method, {}, Answer("SUCCESS", {"allocated_containers": containers}), note=_NOTE),
        Step(0.0, method, {"ask": asks}, Answer("SUCCESS"), note=_NOTE),
    )
    return replace(session, steps=SpooledList(chain(steps, session.steps)), lossy=True)
