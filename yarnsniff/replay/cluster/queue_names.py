"""Renames queues for a lab whose Capacity scheduler knows them only by the last component of their path."""

from collections.abc import Mapping

from yarnsniff.lab.configuration import RM, SCHEDULERS
from yarnsniff.lab.releases import parse_version
from yarnsniff.replay.cluster.model import SUBMISSION_CONTEXT, ClusterSession, get_queue_name
from yarnsniff.replay.session.model import Step
from yarnsniff.yarn.protocols import Fields

_FIRST_RELEASE_WITH_PATHS = (3, 3)  # YARN-9879
_QUEUE_FIELDS = ("target_queue", "queueName")


def needs_short_names(release: str, properties: Mapping[str, object]) -> bool:
    """Return True if a lab of `release` with `properties` rejects a queue's full path."""
    scheduler_class = str(properties.get(f"{RM}.scheduler.class", SCHEDULERS["capacity"]))
    is_capacity = scheduler_class.endswith(SCHEDULERS["capacity"])
    return is_capacity and parse_version(release) < _FIRST_RELEASE_WITH_PATHS


class QueueShortener:
    """Shortens only the paths that the recorded scheduler accepted, so that a rejection recurs."""

    def __init__(self, session: ClusterSession) -> None:
        self._rejected_ids = {
            each.id
            for each in session.applications
            if each.state == "FAILED" and not (each.attempts or each.containers)
        }

    def rewrite_request(self, step: Step) -> Fields:
        request = step.request
        if not step.may_have_succeeded:
            return request
        context = request.get(SUBMISSION_CONTEXT, {})
        if "queue" in context and context.get("application_id") not in self._rejected_ids:
            return request | {SUBMISSION_CONTEXT: context | {"queue": get_queue_name(context["queue"])}}
        return request | {name: get_queue_name(request[name]) for name in _QUEUE_FIELDS if name in request}
