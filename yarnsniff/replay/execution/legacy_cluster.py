"""Becomes an AM on a target older than Hadoop 2.1, whose RM requires no AM token."""

import asyncio
import math
import re
from time import monotonic

from yarnsniff.dissect.summary import describe_failure
from yarnsniff.replay.errors import ReplayError, TargetUnreachableError
from yarnsniff.replay.execution.cluster_client import AmCredentials, ClusterClient, get_application_state
from yarnsniff.replay.rpc.client import RpcClient, RpcReply
from yarnsniff.replay.rpc.connection import RemoteCallError
from yarnsniff.replay.rpc.framing import KERBEROS_UNSUPPORTED
from yarnsniff.replay.rpc.login import SimpleLogin
from yarnsniff.replay.session.bodies import encode_body
from yarnsniff.replay.session.model import Answer, get_session_methods
from yarnsniff.yarn import ids
from yarnsniff.yarn.decoding.legacy import ATTEMPT_FIELD, denormalize_request
from yarnsniff.yarn.protocols import Fields, Method

# A container without a local resource gets no working directory and cannot start. This file is small and
# comes from a package, so it has the same modification time on all nodes with the same installation.
_PLACEHOLDER_FILE = "/bin/true"
_WRONG_TIMESTAMP_PATTERN = re.compile(r"changed on src filesystem \(expected \d+, was (\d+)")
_WRONG_SERVICE_PATTERN = re.compile("Unknown (protocol|method)")
_KERBEROS_REQUIRED_PATTERN = re.compile("Authentication is required|SIMPLE authentication is not enabled")
_AM_RESOURCE = {"memory": 128}  # MB; the target rounds it up to its minimum allocation
_EXTRA_SLEEP_SECONDS = 3600  # of the placeholder AM, beyond the session's duration
_POLL_INTERVAL = 0.1
_LAUNCH_TIMEOUT_MESSAGE = "no node launched the placeholder AM within --timeout"


class LegacyClusterClient(ClusterClient):
    """A ClusterClient that converts its requests to the field names of the target's era."""

    async def call_rm(self, method: str, request: Fields) -> RpcReply:
        era = self.session.era
        request = denormalize_request(era, get_session_methods(era)[method].request_type.descriptor, request)
        try:
            return await super().call_rm(method, request)
        except RemoteCallError as error:
            if error.matches_pattern(_KERBEROS_REQUIRED_PATTERN):
                raise ReplayError(f"{self.target} requires Kerberos; {KERBEROS_UNSUPPORTED}") from None
            raise


def verify_scheduler_port(client: RpcClient, answer: Answer) -> None:
    """Raise TargetUnreachableError if `client` never connected, or `answer` comes from another service.

    Without a token login, every RPC port of the RM accepts the connection, and only the call fails.
    """
    if not client.has_connected or _WRONG_SERVICE_PATTERN.match(answer.error or ""):
        raise TargetUnreachableError(
            f"cannot reach the RM's scheduler at {client.address}: {describe_failure(None, answer.error)}; "
            "see --scheduler-port and --conf"
        )


async def start_tokenless_am(cluster: ClusterClient, application: str) -> AmCredentials:
    """Submit `application` with an unmanaged AM, which exists since 2.0.2, and wait until it is accepted."""
    fields = _build_submission_fields(cluster, {}) | {"unmanaged_am": True}
    await cluster.submit_application(application, "replay of", fields)
    report = await cluster.wait_for_report(
        lambda report: get_application_state(report) == "ACCEPTED", cluster.options.timeout
    )
    if get_application_state(report) != "ACCEPTED":
        raise cluster.build_start_error(report, "it was not accepted within --timeout")
    return _build_credentials(application)


async def start_placeholder_am(cluster: ClusterClient, application: str) -> AmCredentials:
    """Submit an application whose AM container only sleeps, and register instead of that container.

    RPC version 5 has no unmanaged AMs. `application` is used for a probe; the replay gets a new id.
    """
    modification_time = await _probe_modification_time(cluster, application)
    application = await cluster.create_application_id()
    sleep_seconds = math.ceil(cluster.session.steps[-1].at / cluster.options.speed) + _EXTRA_SLEEP_SECONDS
    fields = _build_submission_fields(cluster, _build_placeholder_context(modification_time, sleep_seconds))
    await cluster.submit_application(application, "replay of", fields)
    credentials = _build_credentials(application)
    report = await _register_until_running(cluster, credentials)
    if get_application_state(report) != "RUNNING":
        raise cluster.build_start_error(report, _LAUNCH_TIMEOUT_MESSAGE)
    return credentials


async def verify_placeholder_am(cluster: ClusterClient) -> None:
    """Raise ReplayError if the placeholder AM exited, which would cause spurious differences."""
    report = await cluster.fetch_report()
    diagnostics = report.get("diagnostics", "")
    if get_application_state(report) == "FAILED" and "AM Container for" in diagnostics:
        cause = describe_failure(None, diagnostics)
        if _WRONG_TIMESTAMP_PATTERN.search(diagnostics):
            cause = f"the modification time of {_PLACEHOLDER_FILE} differs between the nodes; try again"
        raise ReplayError(f"the placeholder AM ended during the replay: {cause}")


async def _probe_modification_time(cluster: ClusterClient, application: str) -> int:
    """Return the modification time of the placeholder file on a node, by submitting a wrong one.

    A node localizes a file only if the request has its exact time, and its error states the actual time.
    """
    fields = _build_submission_fields(cluster, _build_placeholder_context(1, 0))
    await cluster.submit_application(application, "probe (fails on purpose) for", fields)
    report = await cluster.wait_for_report(lambda _: False, cluster.options.timeout)
    if match := _WRONG_TIMESTAMP_PATTERN.search(report.get("diagnostics", "")):
        return int(match[1])
    raise cluster.build_start_error(report, _LAUNCH_TIMEOUT_MESSAGE)


def _build_placeholder_context(modification_time: int, sleep_seconds: int) -> Fields:
    resource = {
        "resource": {"scheme": "file", "port": -1, "file": _PLACEHOLDER_FILE},
        "size": -1,
        "timestamp": modification_time,
        "type": "FILE",
        "visibility": "APPLICATION",
    }
    return {
        "localResources": [{"key": "placeholder", "value": resource}],
        "command": [f"sleep {sleep_seconds}"],
    }


def _build_submission_fields(cluster: ClusterClient, launch_context: Fields) -> Fields:
    """Return the submission fields for the AM's `launch_context`, which before 2.1 has its user and size."""
    return {
        "user": cluster.user,
        "am_container_spec": launch_context | {"user": cluster.user, "resource": _AM_RESOURCE},
    }


def _build_credentials(application: str) -> AmCredentials:
    """Return the credentials of the first attempt of `application`."""
    attempt = {"application_id": ids.parse_application_id(application), "attemptId": 1}
    return AmCredentials(ids.format_attempt_id(attempt), {})


async def _register_until_running(cluster: ClusterClient, credentials: AmCredentials) -> Fields:
    """Repeat the registration until the application is past ACCEPTED or times out. Return the last report.

    Before the AM's launch, which no report shows, a registration succeeds without effect.
    A repeated registration is harmless.
    """
    operation = get_session_methods(cluster.session.era)[Method.REGISTER_AM]
    request = {ATTEMPT_FIELD: credentials.attempt, "host": "", "rpc_port": 0, "tracking_url": ""}
    body = encode_body(operation.request_type, request)
    client = cluster.create_client(cluster.scheduler_addresses, lambda: SimpleLogin(cluster.user))
    deadline = monotonic() + cluster.options.timeout
    try:
        while True:
            reply = await client.call(Method.REGISTER_AM, operation, body)
            verify_scheduler_port(client, reply.answer)
            await asyncio.sleep(_POLL_INTERVAL)
            report = await cluster.fetch_report()
            is_starting = get_application_state(report) in ("NEW", "SUBMITTED", "ACCEPTED")
            if not is_starting or monotonic() > deadline:
                return report
    finally:
        client.close()
