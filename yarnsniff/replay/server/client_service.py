"""Serves ApplicationClientProtocol. A session records none of these responses, so they are generated."""

import itertools
import time
from collections.abc import Callable

from yarnsniff.replay.server.exchange import DecodedRequest, MatchedResponse, UnmatchedRequestError
from yarnsniff.replay.server.mock_application import MockApplication
from yarnsniff.replay.server.recording_index import RecordingIndex
from yarnsniff.yarn import ids
from yarnsniff.yarn.protocols import Fields, Method

_MAX_APPLICATION_COUNT = 1000
_REPLAY_APPLICATION_TYPE = "YARNSNIFF"


class MockClientService:
    """Owns the applications, each of which plays the whole recording. The first needs no submission."""

    def __init__(self, recording: RecordingIndex) -> None:
        self._recording = recording
        self._cluster_timestamp, self._application_numbers = round(time.time() * 1000), itertools.count(1)
        self.first_application = self.latest_application = MockApplication(recording, self._generate_id())
        self._applications = {self.first_application.application_id: self.first_application}
        self._handlers: dict[str, Callable[[Fields], Fields]] = {
            "getNewApplication": self._get_new_application,
            Method.SUBMIT_APPLICATION: self._submit_application,
            Method.GET_APPLICATION_REPORT: self._get_application_report,
            "getApplicationAttemptReport": self._get_attempt_report,
            "getContainers": lambda request: {
                "containers": self._require_application(request).build_container_reports()
            },
            Method.GET_CLUSTER_NODES: self._get_cluster_nodes,
            "getClusterMetrics": lambda _: {"cluster_metrics": {"num_node_managers": len(recording.nodes)}},
            Method.KILL_APPLICATION: self._kill_application,
        }

    def find_application(self, yarn_id: object) -> MockApplication | None:
        """Return the application that an application, attempt or container id belongs to."""
        return (
            self._applications.get(ids.get_application_id(yarn_id) or "")
            if isinstance(yarn_id, str)
            else None
        )

    def start_application(self, application_id: str, is_sequential: bool = False) -> MockApplication:
        """Start or restart an application. At the limit, evict the oldest other than `first_application`."""
        application = MockApplication(self._recording, application_id, is_sequential)
        self.latest_application = self._applications[application_id] = application
        if len(self._applications) > _MAX_APPLICATION_COUNT:
            first_id = self.first_application.application_id
            del self._applications[next(key for key in self._applications if key != first_id)]
        return application

    def handle_request(self, request: DecodedRequest) -> MatchedResponse:
        if request.is_malformed:
            raise UnmatchedRequestError.from_malformed_request()
        if request.method not in self._handlers:
            raise UnmatchedRequestError(f"unsupported method {request.method} on the client port")
        return MatchedResponse.from_body(self._handlers[request.method](request.body))

    def _generate_id(self) -> str:
        return ids.format_application_id(
            {"cluster_timestamp": self._cluster_timestamp, "id": next(self._application_numbers)}
        )

    def _require_application(self, request: Fields) -> MockApplication:
        yarn_id = request.get("application_id") or request.get("application_attempt_id")
        if application := self.find_application(yarn_id):
            return application
        raise UnmatchedRequestError(
            f"{yarn_id} was not submitted to this server", "ApplicationNotFoundException"
        )

    def _get_new_application(self, _: Fields) -> Fields:
        return {
            "application_id": self._generate_id(),
            "maximumCapability": self._recording.maximum_capability,
        }

    def _submit_application(self, request: Fields) -> Fields:
        context = request.get("application_submission_context", {})
        if not isinstance(application_id := context.get("application_id"), str):
            raise UnmatchedRequestError("the submission has no application id")
        if not context.get("unmanaged_am"):
            raise UnmatchedRequestError(
                "this server launches no AM; submit it as unmanaged, or start it with the token file"
            )
        if application_id not in self._applications:
            self.start_application(application_id, context.get("applicationType") == _REPLAY_APPLICATION_TYPE)
        return {}

    def _get_application_report(self, request: Fields) -> Fields:
        application, session = self._require_application(request), self._recording.plan.session
        state = _get_state(application, initial_state="ACCEPTED")
        report = {
            "applicationId": application.application_id,
            "currentApplicationAttemptId": application.attempt_id,
            "user": session.user or "",
            "queue": self._recording.queue,
            "name": session.name or "",
            "startTime": self._cluster_timestamp,
            "yarn_application_state": state,
            "final_application_status": (
                "APP_KILLED" if state == "KILLED" else application.scheduler.final_status or "APP_UNDEFINED"
            ),
            "unmanaged_application": True,
        }
        # The encoder replaces the empty token with a signed one.
        return {"application_report": report | ({"am_rm_token": {}} if state == "ACCEPTED" else {})}

    def _get_attempt_report(self, request: Fields) -> Fields:
        application = self._require_application(request)
        state = f"APP_ATTEMPT_{_get_state(application, initial_state='LAUNCHED')}"
        report = {"application_attempt_id": application.attempt_id, "yarn_application_attempt_state": state}
        return {"application_attempt_report": report}

    def _get_cluster_nodes(self, request: Fields) -> Fields:
        nodes = self._recording.nodes if "NS_RUNNING" in request.get("nodeStates", ["NS_RUNNING"]) else []
        common_fields = {
            "rackName": "/default-rack",
            "capability": self._recording.maximum_capability,
            "node_state": "NS_RUNNING",
        }
        return {"nodeReports": [common_fields | {"nodeId": node._asdict()} for node in nodes]}

    def _kill_application(self, request: Fields) -> Fields:
        self._require_application(request).scheduler.kill_application()
        return {"is_kill_completed": True}


def _get_state(application: MockApplication, initial_state: str) -> str:
    """Return the state of `application`, which is `initial_state` until its AM registers."""
    scheduler = application.scheduler
    if scheduler.is_killed:
        return "KILLED"
    return "FINISHED" if scheduler.final_status else "RUNNING" if scheduler.is_registered else initial_state
