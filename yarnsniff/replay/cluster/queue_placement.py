"""Finds the applications that a placement rule put in another queue than their submission named.

The rules are not in the capture. By default, the Fair scheduler has one that gives each user a queue.
"""

from dataclasses import replace

from yarnsniff.analyze.formatting import format_count
from yarnsniff.dissect import Call
from yarnsniff.replay.cluster.model import PLACED_STATES, SUBMISSION_CONTEXT, Application, get_queue_name
from yarnsniff.yarn import events


class QueuePlacement:
    def __init__(self) -> None:
        self._first_queues: dict[str, str | None] = {}  # by application id; None if it was moved before
        self._changed_count = 0

    def add_call(self, call: Call, call_events: list[events.Event]) -> None:
        """Add a call of a client or an AM."""
        if call.method == "moveApplicationAcrossQueues" and call.status != "ERROR" and call.application:
            self._first_queues.setdefault(call.application, None)
        for event in call_events:
            if type(event) is events.ApplicationReported:
                if event.report.state in PLACED_STATES and event.report.queue:
                    self._first_queues.setdefault(event.report.application_id, event.report.queue)
            elif type(event) is events.AmRegistered and event.queue and call.application:
                self._first_queues.setdefault(call.application, event.queue)

    def redirect_submission(self, application: Application) -> Application:
        """Return `application` with a submission to the queue in which it was placed."""
        queue = self._first_queues.get(application.id)
        if not queue or get_queue_name(queue) == get_queue_name(application.queue):
            return application
        self._changed_count += 1
        call = application.submission
        request = call.step.request | {SUBMISSION_CONTEXT: application.context | {"queue": queue}}
        return replace(application, submission=replace(call, step=replace(call.step, request=request)))

    def list_assumptions(self) -> list[str]:
        if not self._changed_count:
            return []
        return [
            f"A placement rule selected the queue of {format_count(self._changed_count, 'application')}. "
            "Each is submitted to that queue."
        ]
