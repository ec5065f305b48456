"""Refuses a target on which simulated nodes would receive real jobs, or could not log in."""

from yarnsniff.analyze.formatting import format_count
from yarnsniff.dissect.summary import describe_failure
from yarnsniff.replay.cluster.client_driver import ClientDriver
from yarnsniff.replay.cluster.model import get_cluster_methods
from yarnsniff.replay.cluster.response_rules import INACTIVE_NODE_STATES
from yarnsniff.replay.cluster.target import ClusterTarget
from yarnsniff.replay.errors import ReplayError
from yarnsniff.replay.session.model import Answer
from yarnsniff.replay.session.nodes import get_node_address
from yarnsniff.replay.target import Address
from yarnsniff.yarn import ids
from yarnsniff.yarn.protocols import Fields, Method

_ACTIVE_APPLICATION_STATES = ["NEW", "NEW_SAVING", "SUBMITTED", "ACCEPTED", "RUNNING"]


async def check_target(target: ClusterTarget, clients: ClientDriver) -> tuple[int, str]:
    """Return the start time of the ResourceManager, and this machine's address on the route to it.

    Raises ReplayError if it is unreachable or secured, or has a node or an application that has not ended.
    """
    secured_error = ReplayError(
        f"{target.label} requires Kerberos, with which simulated nodes cannot log in; use a lab target"
    )
    if target.target.is_kerberos_required:
        raise secured_error
    method, client = "getNewApplication", target.create_client(target.client_addresses, "yarnsniff")
    try:
        answer = (await client.call(method, get_cluster_methods()[method], b"")).answer
    finally:
        client.close()
    if answer.status == "FATAL" and answer.has_exception("AccessControlException"):
        raise secured_error
    application_id = _require_response(answer, target.label)["application_id"]
    node_states = await fetch_node_states(clients)
    reply = await clients.call(Method.GET_APPLICATIONS, {"application_states": _ACTIVE_APPLICATION_STATES})
    application_count = len(_require_response(reply.answer, target.label).get("applications", ()))
    node_count = sum(state not in INACTIVE_NODE_STATES for state in node_states.values())
    if node_count or application_count:
        raise ReplayError(
            f"{target.label} has {format_count(node_count, 'node')} and "
            f"{format_count(application_count, 'running application')}; simulated nodes would receive real "
            "jobs, so a cluster replay requires a ResourceManager with neither, such as lab:3.4.2"
        )
    assert client.connection
    return ids.parse_application_id(application_id)["cluster_timestamp"], client.connection.local_host


async def fetch_node_states(clients: ClientDriver) -> dict[Address, str]:
    """Return the NodeState of every node that the ResourceManager knows. Raise ReplayError if that fails."""
    response = _require_response((await clients.call(Method.GET_CLUSTER_NODES, {})).answer, "the target")
    return {
        get_node_address(report["nodeId"]): str(report.get("node_state")).removeprefix("NS_")
        for report in response.get("nodeReports", ())
    }


def _require_response(answer: Answer, label: str) -> Fields:
    if not answer.ok:
        raise ReplayError(
            f"no active ResourceManager at {label}: {describe_failure(answer.exception, answer.error)}"
        )
    return answer.response
