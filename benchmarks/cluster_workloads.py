"""The generated cluster sessions of benchmarks/cluster.py."""

from dataclasses import replace

from yarnsniff.replay.cluster.model import (
    ACTIVE_STATE,
    SUBMISSION_CONTEXT,
    Application,
    ClientCall,
    ClusterSession,
    ContainerRun,
    Node,
    Queue,
)
from yarnsniff.replay.session.model import Answer, Session, Step
from yarnsniff.yarn import ids

NODE_COUNT, APPLICATION_COUNT, CONTAINER_COUNT = 5000, 200, 10
HEARTBEAT_COUNT, SUBMISSION_INTERVAL = 40, 0.1
CONTAINER_SIZE = {"memory": 1024, "virtual_cores": 1}
SUCCESS = Answer("SUCCESS")
INCIDENT_QUEUE = "root.incident"


def build_application(number: int, at: float, queue: str, container_count: int | None) -> Application:
    """Return a managed application that is submitted at `at`.

    Its AM obtains `container_count` containers and sends one heartbeat a second. With None, it has no AM.
    """
    application_id = f"application_1700000000000_{number:04d}"
    context = {
        "application_id": application_id,
        "queue": queue,
        "am_container_spec": {},
        "resource": CONTAINER_SIZE,
    }
    submission = ClientCall(Step(at, "submitApplication", {SUBMISSION_CONTEXT: context}, SUCCESS), "alice")
    application = Application(application_id, submission, state=ACTIVE_STATE)
    if container_count is None:
        return application
    attempt = {"application_id": ids.parse_application_id(application_id), "attemptId": 1}
    runs = tuple(
        ContainerRun(ids.format_container_id({"app_attempt_id": attempt, "id": index + 2}), started=at + 4)
        for index in range(container_count)
    )
    priority = {"priority": 1}
    ask = {
        "priority": priority,
        "resource_name": "*",
        "capability": CONTAINER_SIZE,
        "num_containers": len(runs),
    }
    grants = [{"id": run.id, "resource": CONTAINER_SIZE, "priority": priority} for run in runs]
    bodies = {0: ({"ask": [ask]}, {}), 2: ({}, {"allocated_containers": grants})}
    steps = [Step(at + 1, "registerApplicationMaster", {"host": "", "rpc_port": -1}, SUCCESS)]
    for second in range(HEARTBEAT_COUNT):
        request, response = bodies.get(second, ({}, {}))
        steps.append(Step(at + 2 + second, "allocate", request, Answer("SUCCESS", response)))
    session = Session(tuple(steps), ids.format_attempt_id(attempt))
    return replace(application, attempts=(session,), containers=runs)


def build_large_cluster() -> ClusterSession:
    size = {"memory": 65536, "virtual_cores": 32}
    nodes = tuple(Node(f"worker{index}.example:8041", size, state="RUNNING") for index in range(NODE_COUNT))
    applications = tuple(
        build_application(number, number * SUBMISSION_INTERVAL, "default", CONTAINER_COUNT)
        for number in range(1, APPLICATION_COUNT + 1)
    )
    return ClusterSession(applications[-1].attempts[0].steps[-1].at, nodes, applications)


def add_incident(session: ClusterSession) -> ClusterSession:
    """Return `session` with a queue whose AM limit admits one application, and two applications in it."""
    at = session.duration / 5
    blocker = build_application(9001, at, INCIDENT_QUEUE, 1)
    blocked = build_application(9002, at + 5, INCIDENT_QUEUE, None)
    applications = sorted((*session.applications, blocker, blocked), key=lambda each: each.submission.step.at)
    queues = (*session.queues, Queue(INCIDENT_QUEUE, capacity=1, max_capacity=100, max_am_percent=0.001))
    return replace(session, applications=tuple(applications), queues=queues)
