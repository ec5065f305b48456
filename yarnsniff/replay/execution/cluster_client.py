"""Calls the target RM's client port: discovers the nodes, and submits and ends the replay's application."""

import asyncio
import getpass
import ipaddress
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from time import monotonic

from yarnsniff.dissect.summary import describe_failure
from yarnsniff.errors import YarnsniffError
from yarnsniff.replay.errors import ReplayError
from yarnsniff.replay.execution.am_token_transfer import UNREACHABLE_DIAGNOSTICS, AmTokenTransfer
from yarnsniff.replay.execution.download_stub import DownloadStub
from yarnsniff.replay.options import Options
from yarnsniff.replay.planning.allowlist import filter_fields, is_safe_user_name
from yarnsniff.replay.rpc.client import RpcClient, RpcReply
from yarnsniff.replay.rpc.connection import RemoteCallError
from yarnsniff.replay.rpc.framing import ClientFraming
from yarnsniff.replay.rpc.login import Login, UserLogin
from yarnsniff.replay.session.bodies import encode_body
from yarnsniff.replay.session.model import Session, get_session_methods
from yarnsniff.replay.session.nodes import get_node_address, list_recorded_nodes
from yarnsniff.replay.session.principals import get_short_name
from yarnsniff.replay.target import Address, Target
from yarnsniff.yarn import ids
from yarnsniff.yarn.protocols import DefaultPort, Fields, Method
from yarnsniff.yarn.records import TERMINAL_APPLICATION_STATES

_WRONG_PORT_HINT = f"; is that the RM's client port ({DefaultPort.CLIENT})?"
_PROXY_DENIED_PATTERN = re.compile("not allowed to impersonate|Unauthorized connection for super-user")
_UNKNOWN_APPLICATION_PATTERN = re.compile("ApplicationNotFoundException|kill an absent application")
_UNMANAGED_AM_FIELDS = {"unmanaged_am": True, "am_container_spec": {}}
_POLL_INTERVAL = 0.05
_AM_EXIT_TIMEOUT = 5.0  # seconds for the AM's container to exit; on a dead node it never does
_COMPLETION_TIMEOUT = 10.0  # seconds for a finished or killed application to reach a terminal state


@dataclass(frozen=True)
class AmCredentials:
    """The id of an attempt and its AM token, which is empty before RPC version 9."""

    attempt: str
    token: Fields


class ClusterClient:
    """A client of `target` that owns one run's application and download stub."""

    def __init__(self, target: Target, session: Session, options: Options, framing: ClientFraming) -> None:
        self.target, self.options, self._framing = target, options, framing
        self.session = replace(session, settings=_filter_settings(session))
        self.download_stub = DownloadStub()
        self.application: str | None = None  # set before the submission, so that cleanup covers a failed one
        self.racks_by_node: dict[Address, str] = {}  # of the running nodes
        self.clients: list[RpcClient] = []  # all that `create_client` returned
        self.last_report: Fields = {}  # of the application
        self._completion_timeout = min(_COMPLETION_TIMEOUT, options.timeout)
        self._end_time = 0.0  # when a report first showed a terminal state
        user = options.user or select_user(session)
        self._login = UserLogin(target, user, uses_proxy=True, proxy_user=options.user)
        addresses = [endpoint.client_address for endpoint in target.resource_managers]
        self._client = self.create_client(addresses, lambda: self._login)

    @property
    def user(self) -> str:
        """The application's user: `options.user`, else that of the Kerberos ticket, else the recorded one."""
        return self.options.user or self._login.ticket_user or self._login.user

    @property
    def needs_token_transfer(self) -> bool:
        """Whether the RM withholds an unmanaged AM's token, as for a Kerberos login without a proxy."""
        return not self._login.uses_proxy

    @property
    def notes(self) -> list[str]:
        """Notes for the report on how Kerberos made this run differ from the recording."""
        notes, recorded_user = [], get_short_name(self.session.user or self.user)
        if self._login.principal and not self.options.user and recorded_user != self.user:
            notes.append(
                f"The replay ran as {self.user}, the user of the Kerberos ticket, not as {recorded_user}; "
                "see --as-user."
            )
        if self.download_stub.token_payload:
            notes.append("One additional container ran on the target, to transfer the AM's token.")
        return notes

    @property
    def proxy_settings(self) -> str:
        """A description of the settings that let the ticket's user act as `user`, for error messages."""
        prefix = f"hadoop.proxyuser.{self._login.ticket_user}"
        return (
            f"{prefix}.users to {self.user} and {prefix}.hosts to {self.local_host} in the RM's core-site.xml"
        )

    @property
    def local_host(self) -> str:
        """This machine's IP address on the connection to the RM."""
        assert self._client.connection
        return self._client.connection.local_host

    @property
    def scheduler_addresses(self) -> list[Address]:
        """The scheduler addresses of all RMs, with that of the active RM first."""
        endpoints = sorted(
            self.target.resource_managers,
            key=lambda endpoint: endpoint.client_address != self._client.address,
        )
        return [endpoint.scheduler_address for endpoint in endpoints]

    def create_client(self, addresses: Sequence[Address], get_login: Callable[[], Login]) -> RpcClient:
        """Return a client for `addresses` with this run's dialect, timeout and protections."""
        client = RpcClient(addresses, self._framing, get_login, self.options.timeout, self.target.protections)
        self.clients.append(client)
        return client

    async def start_download_stub(self) -> None:
        """Start `download_stub` on `options.hold_address` or on `local_host`, unless it is running."""
        if not self.download_stub.address.port:
            configured = self.options.hold_address
            address = Address.parse(configured, 0) if configured else Address(self.local_host, 0)
            await self.download_stub.start(address)

    async def call_rm(self, method: str, request: Fields) -> RpcReply:
        """Call `method` on the RM's client port. Raise ReplayError unless it succeeds.

        If the RM does not let the ticket's user be its own proxy, the call is repeated without a proxy.
        """
        operation = get_session_methods(self.session.era)[method]
        reply = await self._client.call(method, operation, encode_body(operation.request_type, request))
        answer, message, login = reply.answer, reply.answer.error or "", self._login
        if answer.status == "NO_RESPONSE":
            hint = _WRONG_PORT_HINT if self._client.has_connected and not self.racks_by_node else ""
            raise ReplayError(f"no active ResourceManager at {self.target}: {message}{hint}")
        if login.principal and login.uses_proxy and _PROXY_DENIED_PATTERN.search(message):
            if self.user not in (login.ticket_user, login.principal):
                raise ReplayError(
                    f"{login.principal} may not act as {self.user}; omit --as-user, "
                    f"run kinit as {self.user}, or set {self.proxy_settings}"
                )
            login.uses_proxy = False
            return await self.call_rm(method, request)
        if not answer.ok:
            failure = describe_failure(answer.exception, answer.error)
            hint = _WRONG_PORT_HINT if "Unknown protocol" in message else ""
            description = f"{self._client.address} rejected {method}: {failure}{hint}"
            raise RemoteCallError(description, answer.exception, answer.error)
        return reply

    async def create_application_id(self) -> str:
        application: str = (await self.call_rm("getNewApplication", {})).answer.response["application_id"]
        return application

    async def discover_nodes(self) -> str:
        """Fill `racks_by_node`, and return a new application id.

        Raises ReplayError if the target is the recorded cluster, unless the options allow that.
        """
        application = await self.create_application_id()
        reply = await self.call_rm(Method.GET_CLUSTER_NODES, {"nodeStates": ["NS_RUNNING"]})
        self.racks_by_node = {
            get_node_address(report["nodeId"]): report.get("rackName", "")
            for report in reply.decode_with_secrets().get("nodeReports", ())
        }
        if not self.options.allow_recorded_cluster and (
            evidence := await self._detect_recorded_cluster(application)
        ):
            raise ReplayError(
                f"the target is the cluster that was recorded ({evidence}), and a replay would cause the "
                "incident there again; use --allow-recorded-cluster to replay anyway"
            )
        return application

    async def submit_application(self, application: str, purpose: str, fields: Fields) -> None:
        """Submit `application` with the session's settings and `fields`. Its name states `purpose`."""
        context = self.session.settings | {
            "application_id": application,
            "application_name": f"yarnsniff {purpose} {self.session.attempt or 'a session'}",
            "queue": self.options.queue,
        }
        self.application, self.last_report = application, {}
        await self.call_rm(Method.SUBMIT_APPLICATION, {"application_submission_context": context | fields})

    async def wait_for_report(self, condition: Callable[[Fields], bool], timeout: float) -> Fields:
        """Return the application's report once `condition` holds, it has ended or `timeout` expires."""
        deadline = monotonic() + timeout
        while True:
            report = await self.fetch_report()
            if condition(report) or self._check_completion(report) or monotonic() > deadline:
                return report
            await asyncio.sleep(_POLL_INTERVAL)

    async def fetch_report(self) -> Fields:
        """Return the application's current report, including its tokens."""
        reply = await self.call_rm(Method.GET_APPLICATION_REPORT, {"application_id": self.application})
        report: Fields = reply.decode_with_secrets().get("application_report", {})
        self.last_report = report
        return report

    async def wait_for_completion(self) -> Fields:
        """Wait a limited time for the application to reach a terminal state, and return its last report.

        After one timeout, later calls do not wait.
        """
        report = await self.wait_for_report(lambda _: False, self._completion_timeout)
        if get_application_state(report) not in TERMINAL_APPLICATION_STATES:
            self._completion_timeout = 0.0
        return report

    async def kill_application(self) -> RpcReply:
        """Kill the application and wait for its end. Raise ReplayError if the kill does not complete."""
        deadline = monotonic() + self.options.timeout
        while True:
            reply = await self.call_rm(Method.KILL_APPLICATION, {"application_id": self.application})
            if reply.answer.response.get("is_kill_completed", True):
                # For an unmanaged application, the RM reports completion before the application has ended.
                await self.wait_for_completion()
                return reply
            if monotonic() > deadline:
                raise ReplayError(
                    f"the ResourceManager did not complete the kill within {self.options.timeout:g} s"
                )
            await asyncio.sleep(_POLL_INTERVAL)

    async def terminate_application(self, is_finished: bool) -> str | None:
        """End the application, if any, and close the sockets. Return a warning if it may still be running.

        `is_finished` means that the AM has unregistered. The kill then waits, so that the final status stays.
        """
        try:
            if (
                self.application
                and get_application_state(self.last_report) not in TERMINAL_APPLICATION_STATES
            ):
                if is_finished:
                    await self.wait_for_completion()
                await self.kill_application()
        except ReplayError as error:
            if not (
                isinstance(error, RemoteCallError) and error.matches_pattern(_UNKNOWN_APPLICATION_PATTERN)
            ):
                return self.format_cleanup_warning(str(error))
        finally:
            self._client.close()
            await self.download_stub.close()
        return None

    def format_cleanup_warning(self, cause: str) -> str | None:
        """Return the warning that the application may still be running, or None if none was submitted."""
        command = f"yarn application -kill {self.application}"
        return self.application and f"{cause}; end the application with `{command}`"

    def build_start_error(self, report: Fields, default_cause: str) -> ReplayError:
        """Return the error for an AM that did not start. `default_cause` is used without diagnostics."""
        return ReplayError(
            f"the target left the application {get_application_state(report)}, for user {self.user} in queue "
            f"{self.options.queue} (see --as-user and --queue): "
            f"{describe_failure(None, report.get('diagnostics')) or default_cause}"
        )

    async def _detect_recorded_cluster(self, application: str) -> str | None:
        """Return evidence that the target is the recorded cluster, or None. `application` is a live id."""
        recorded_application = self.session.application
        if recorded_application and _get_rm_start_time(recorded_application) == _get_rm_start_time(
            application
        ):
            return "its ResourceManager started at the same millisecond"
        recorded_addresses = _collect_recorded_addresses(self.session)
        recorded_ports = {address.port for address in recorded_addresses}
        rm_addresses = [
            address
            for endpoint in self.target.resource_managers
            for address in (endpoint.client_address, endpoint.scheduler_address)
        ]
        for address in (*rm_addresses, *self.racks_by_node):
            if address.port in recorded_ports and recorded_addresses & await _resolve_non_loopback(address):
                return f"{address} is in the recording"
        return None

    def _check_completion(self, report: Fields) -> bool:
        """Return True if the application and its AM container have ended.

        A managed application has a terminal state while that container still runs, so this tells it to exit.
        """
        if get_application_state(report) not in TERMINAL_APPLICATION_STATES:
            return False
        self.download_stub.close_token_connection()
        self._end_time = self._end_time or monotonic()
        has_timed_out = monotonic() > self._end_time + _AM_EXIT_TIMEOUT
        return not self.download_stub.token_payload or _get_used_container_count(report) <= 0 or has_timed_out


def select_user(session: Session) -> str:
    """Return the recorded user's short name, or the current user's if it is absent or unsafe."""
    recorded_user = get_short_name(session.user or "")
    return recorded_user if is_safe_user_name(recorded_user) else get_short_name(getpass.getuser())


async def start_unmanaged_am(cluster: ClusterClient, application: str) -> AmCredentials:
    """Submit `application` with the replay as its AM, and wait for the AM token.

    The application has an AM container only if the token cannot be obtained otherwise.
    """
    transfer, am_fields = AmTokenTransfer(cluster.download_stub), _UNMANAGED_AM_FIELDS
    if cluster.needs_token_transfer:
        await cluster.start_download_stub()
        am_fields = transfer.build_submission_fields()
    await cluster.submit_application(application, "replay of", {"applicationType": "YARNSNIFF"} | am_fields)
    report = await cluster.wait_for_report(
        lambda report: "am_rm_token" in report or bool(transfer.get_token()), cluster.options.timeout
    )
    if token := report.get("am_rm_token") or transfer.get_token():
        return AmCredentials(report["currentApplicationAttemptId"], token)
    if cluster.needs_token_transfer and (
        UNREACHABLE_DIAGNOSTICS in report.get("diagnostics", "") or _get_used_container_count(report) > 0
    ):
        raise ReplayError(
            f"the AM's container did not reach {cluster.download_stub.address} to transfer its token; set "
            "--hold-address to an address of this machine that the nodes can reach, or, to need no "
            f"container, set {cluster.proxy_settings}"
        )
    raise cluster.build_start_error(report, "the RM issued no AM token")


def get_application_state(report: Fields) -> str:
    return str(report.get("yarn_application_state", "NEW"))


def _get_used_container_count(report: Fields) -> int:
    return int(report.get("app_resource_Usage", {}).get("num_used_containers", 0))


def _get_rm_start_time(application: str) -> int:
    return int(ids.parse_application_id(application)["cluster_timestamp"])


def _filter_settings(session: Session) -> Fields:
    """Return the submission settings of `session` that pass the allow-list."""
    field = "application_submission_context"
    request_type = get_session_methods(session.era)[Method.SUBMIT_APPLICATION].request_type
    settings: Fields = filter_fields(request_type.descriptor, {field: session.settings})[field]
    return settings


def _collect_recorded_addresses(session: Session) -> set[Address]:
    """Return the addresses of the servers and nodes in `session`."""
    addresses = set(list_recorded_nodes(session))
    for server in {step.server for step in session.steps if step.server}:
        with suppress(YarnsniffError):  # an edited session file may have any text here
            addresses.add(Address.parse(server, 0))
    return addresses


async def _resolve_non_loopback(address: Address) -> set[Address]:
    """Return `address` with its IP addresses, or nothing if all are loopback, which identifies no cluster."""
    with suppress(OSError, UnicodeError):
        entries = await asyncio.get_running_loop().getaddrinfo(*address)
        ips = [ipaddress.ip_address(entry[4][0]) for entry in entries]
        resolved = {Address(str(ip), address.port) for ip in ips if not (ip.is_loopback or ip.is_unspecified)}
        return resolved and resolved | {address}
    return set()
